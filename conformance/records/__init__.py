"""One record for each op. A module here that defines `RECORD` is enrolled by being here."""

import importlib
import pkgutil
from typing import Any

from ..harness.record import Record

_NAMES = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]
_MODULES = [importlib.import_module(f".{name}", __name__) for name in _NAMES]
RECORDS: dict[str, Record[Any]] = {module.RECORD.op: module.RECORD for module in _MODULES}
