"""What a DataLoader keeps private."""

import weakref
from typing import Any

from torch.utils.data import DataLoader

_replaced: weakref.WeakSet[Any] = weakref.WeakSet()


def iterates_as_usual(loader: DataLoader[Any]) -> bool:
    """Whether its class leaves the making of batches to torch."""
    kind = type(loader)
    return kind.__iter__ is DataLoader.__iter__ and kind._get_iterator is DataLoader._get_iterator


def has_started_workers(loader: DataLoader[Any]) -> bool:
    """Of a loader with persistent workers."""
    return loader._iterator is not None or loader in _replaced


def count_as_started(loader: DataLoader[Any]) -> None:
    """Other processes have taken the place of its persistent workers."""
    _replaced.add(loader)


def drop_workers(loader: DataLoader[Any]) -> None:
    """End its persistent workers. Its next pass starts new ones."""
    loader._iterator = None
    _replaced.discard(loader)


def take_workers(data: Any) -> Any:
    """Leave a loader's persistent workers to the pass that has begun, which `iter` would reset."""
    if not isinstance(data, DataLoader):
        return None
    taken, data._iterator = data._iterator, None
    return taken


def return_workers(loader: DataLoader[Any], taken: Any) -> None:
    if loader._iterator is None:
        loader._iterator = taken
