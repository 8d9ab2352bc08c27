"""Whether loading samples moves a data set on, so that copies of it would repeat one another."""

import io
import queue
import random
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from paralleltrain.input.batches import Loaded
from paralleltrain.input.indices import Fetcher, fetcher_for
from paralleltrain.input.reach import Reach, Snapshot

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

#: For each DataLoader that has been probed, the paths of what loading changes.
_moving: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()


def reach_of(loader: Any) -> Reach:
    """Of the parts of a DataLoader that workers would get."""
    return Reach({"dataset": loader.dataset, "collate_fn": loader.collate_fn})


def own_generators(reach: Reach) -> list[tuple[str, Any]]:
    """With their paths. The global ones are left out, and one that has no state."""
    shared: list[Any] = [np.random.seed, np.random.rand, random.seed]
    skipped = [torch.default_generator, *(getattr(each, "__self__", None) for each in shared)]
    return [
        (path, each)
        for path, each in reach.of_type(*_GENERATORS)
        if not isinstance(each, random.SystemRandom) and not any(each is one for one in skipped)
    ]


def has_position(loader: Any) -> bool:
    """Whether it is known to have one, or holds a generator, an iterator or an open file."""
    fetcher = fetcher_for(loader)
    if fetcher is None or fetcher.is_plain:
        return False
    return bool(moving_paths(loader)) or _holds_position(reach_of(loader))


def moving_paths(data: Any) -> frozenset[str]:
    return _moving.get(data, frozenset()) if fetcher_for(data) else frozenset()


def note_moving(data: Any, paths: Iterable[str]) -> None:
    """As an earlier process has found them."""
    if (found := frozenset(paths)) and fetcher_for(data):
        _moving[data] = found


def needs_probe(loader: Any, fetcher: Fetcher) -> bool:
    return not fetcher.is_plain and loader not in _moving


def probe(loader: Any, fetcher: Fetcher, indices: list[Any]) -> Loaded | None:
    """Load a batch here. It is returned, and must be used, if that has moved the data set on.

    Filling a cache or opening a file on first use is no move. It is undone, as workers do it for
    themselves.
    """
    before = _snapshot(reach := reach_of(loader))
    try:
        batch = fetcher(indices)
    except Exception:  # Whoever loads it next reports that.
        before.put_back()
        return None
    changes = dict(before.changes())
    moved = {path for path, is_fill in changes.items() if not is_fill}
    if changes and not moved:
        if _holds_position(reach := reach_of(loader)):
            moved = set(changes)
        else:  # A count of visits begins as a cache does.
            filled = _snapshot(reach)
            fetcher(indices)
            moved = {path for path, _ in filled.changes()}
            (filled if moved else before).put_back()
    _moving[loader] = frozenset(moved)
    return Loaded(batch, len(indices)) if moved else None


def holds_stream(reach: Reach) -> bool:
    return any(_is_readable(each) for _, each in reach.of_type(Iterator, io.IOBase, queue.Queue))


def _holds_position(reach: Reach) -> bool:
    return bool(own_generators(reach)) or holds_stream(reach)


def _is_readable(stream: Any) -> bool:
    return not isinstance(stream, io.IOBase) or (not stream.closed and stream.readable())


def _snapshot(reach: Reach) -> Snapshot:
    # Normalising a sample in place is no position.
    objects = reach.objects.values()
    kept = (e for e in objects if not isinstance(e[1], torch.Tensor | np.ndarray) or _counts(*e))
    return Snapshot(kept, reach.variables.values())


def _counts(path: str, array: Any) -> bool:
    """Whether it is an attribute or a variable, and not one of a list's samples."""
    return not any(step.isdigit() for step in path.split(".")[-2:])
