"""Changes to the caller's pipeline that last for one request."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def replaced(owner: object, method: str, function: Callable[..., Any]) -> Iterator[None]:
    with _undone([vars(owner)], lambda: setattr(owner, method, function)):
        yield


def applied(
    model: torch.nn.Module, change: Callable[[], object]
) -> contextlib.AbstractContextManager[None]:
    """Calls `change`, and afterwards takes back the attributes and submodules that it set."""
    return _undone([t for part in model.modules() for t in (vars(part), part._modules)], change)


@contextlib.contextmanager
def _undone(tables: list[dict[str, Any]], change: Callable[[], object]) -> Iterator[None]:
    copies = [dict(table) for table in tables]
    with contextlib.ExitStack() as undo:
        try:
            change()
        finally:
            for table, before in zip(tables, copies, strict=True):
                for name, value in table.items():
                    if name not in before:
                        undo.callback(table.pop, name, None)
                    elif value is not before[name]:
                        undo.callback(table.update, {name: before[name]})
        yield
