"""Keeping a framework's objects in the driver, and lending attributes for the length of a call."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from paralleltrain.errors import NotSplitError


def needs_driver(what: str, fix: str) -> NoReturn:
    """On a worker. The driver then takes the step or scores the batch, where its mode allows."""
    raise NotSplitError(f"The step {what}, which these workers cannot do. {fix}")


class Absent:
    """Stands on a worker for an object that has stayed in the driver."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        self._refuse(f".{attribute}")

    def _refuse(self, use: Any = "", *_: Any, **__: Any) -> NoReturn:
        name = f"{self._name}{use if isinstance(use, str) and use.startswith('.') else ''}"
        needs_driver(f"uses {name}", "Use that between epochs instead.")

    __getitem__ = __len__ = __contains__ = _refuse


@contextlib.contextmanager
def lending(owner: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """The owner has these for a while, and is then as before, so workers see no change."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes.keys() - before.keys():
            own.pop(name, None)
        own.update(before)
