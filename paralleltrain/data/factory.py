"""A data set that each process loads for itself, in place of being sent it."""

import uuid
from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset

from paralleltrain import checks

# A worker is sent its data sets afresh for each call, and keeps the last few that it has loaded.
_MOST_KEPT = 4
_kept: dict[str, Any] = {}


class FactoryDataset(Dataset[Any]):
    """Stands for the map-style data set that `factory()` returns. Only the factory travels.

    Args:
        length: Its length, if this process should not have to load it to find out.
    """

    _is_made_by_workers = True

    def __init__(self, factory: Callable[[], Any], length: int | None = None) -> None:
        if not callable(factory):
            raise TypeError(
                f"factory takes a function that returns a data set, not a {type(factory).__name__}."
            )
        self._factory = factory
        self._length = checks.count_or_none("length", length)
        self._name = uuid.uuid4().hex
        self._loaded: Any = None
        self._is_a_copy = False

    def __len__(self) -> int:
        if self._length is None:
            self._length = len(self._dataset())
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self._dataset()[index]

    def __getitems__(self, indices: list[Any]) -> Any:
        if get_many := getattr(self._dataset(), "__getitems__", None):
            return get_many(indices)
        return [self._loaded[index] for index in indices]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_length": len(self), "_loaded": None, "_is_a_copy": True}

    def _dataset(self) -> Any:
        if self._loaded is None:
            loaded = _kept.pop(self._name) if self._name in _kept else self._factory()
            if self._length not in (None, len(loaded)):
                raise ValueError(
                    f"The factory gave {len(loaded)} samples here, and not {self._length}. It must "
                    "give the same data set on every host."
                )
            self._loaded = loaded
            if self._is_a_copy:
                _kept[self._name] = loaded
                for name in list(_kept)[:-_MOST_KEPT]:
                    del _kept[name]
        return self._loaded
