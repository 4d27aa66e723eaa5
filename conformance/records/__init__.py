"""One record for each op. A module here that defines `RECORD` is enrolled by being here."""

import importlib
import pkgutil
from typing import Any

from ..record import Record

_MODULES = [importlib.import_module(f".{m.name}", __name__) for m in pkgutil.iter_modules(__path__)]
RECORDS: dict[str, Record[Any]] = {module.RECORD.op: module.RECORD for module in _MODULES}
