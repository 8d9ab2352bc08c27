"""Whether loading samples moves a data set on, so that copies of it would repeat one another."""

import io
import queue
import random
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from paralleltrain.compat.openmp import on_one_thread
from paralleltrain.input.batches import Loaded
from paralleltrain.input.indices import Fetcher, fetcher_for, has_fixed_order, is_map_style
from paralleltrain.input.references import References, Snapshot, has_weights
from paralleltrain.input.seeds import PrivateRandom
from paralleltrain.serialization.pickling import GLOBAL_GENERATORS
from paralleltrain.serialization.user_code import is_users

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

#: For each DataLoader that has been probed, the paths of what loading changes.
_moving: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()
#: For each that has processes of its own, whether loading does nothing that those would hide.
_stateless: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class Loaders(NamedTuple):
    """The processes that can take the place of a DataLoader's own."""

    #: A loader that has more keeps its own.
    most: float = 0
    #: They are forks of workers on devices. Without them, each batch would pass through the driver.
    serve_devices: bool = False
    #: No two workers share a batch.
    load_whole_batches: bool = False


NO_LOADERS = Loaders()


def references_of(loader: Any) -> References:
    """Of the parts of a DataLoader that workers would get."""
    return References({"dataset": loader.dataset, "collate_fn": loader.collate_fn})


def fetcher_among(loaders: Loaders, data: Any) -> Fetcher | None:
    """As `fetcher_for`, where those can take the place of the loader's own processes."""
    if (fetcher := fetcher_for(data)) is not None or not is_map_style(data):
        return fetcher
    is_plain = data.worker_init_fn is None and data.multiprocessing_context is None
    is_plain &= not data.timeout and has_fixed_order(data)
    is_plain &= loaders.serve_devices or not data.persistent_workers
    fetcher = Fetcher(data.dataset, data.collate_fn, data.num_workers)
    # With another collate_fn, each worker would load the whole batch.
    is_plain &= fetcher.stacks_samples or loaders.load_whole_batches
    if is_plain and data.num_workers <= loaders.most:
        if data not in _stateless:
            _stateless[data] = may_be_forked(data) and _loads_without_trace(data)
        return fetcher if _stateless[data] else None
    return None


def may_be_forked(loader: Any) -> bool:
    """Whether it holds nothing that belongs to one process, or that wants several threads."""
    references = references_of(loader)
    held = [each for _, each in references.objects.values()]
    return Fetcher(loader.dataset, loader.collate_fn).may_be_probed and not (
        _holds_position(references)
        or "get_worker_info" in references.names
        or any(isinstance(each, io.IOBase) or has_weights(each) or _caches(each) for each in held)
        or any(isinstance(each, torch.Tensor) and not each.is_cpu for each in held)
    )


def watch_for_changes(loader: Any) -> Callable[[], str | None]:
    """The result says what has changed in the data set since now, if anything."""
    references = references_of(loader)
    before = Snapshot(references.objects.values(), references.variables.values())
    return lambda: next((f"Loading changes {path}." for path, _ in before.changes()), None)


def _caches(value: Any) -> bool:
    """Whether it, or one of its methods, is an `lru_cache`, whose filling cannot be seen."""
    kinds = (each for each in type(value).__mro__ if is_users(each.__module__))
    members = (member for kind in kinds for member in vars(kind).values())
    return any(hasattr(type(each), "cache_info") for each in (value, *members))


def _loads_without_trace(loader: Any) -> bool:
    before = _snapshot(references_of(loader))
    try:
        with PrivateRandom(0), on_one_thread():
            Fetcher(loader.dataset, loader.collate_fn)([0])
        return not any(before.changes())
    except Exception:
        return False
    finally:
        before.put_back()


def own_generators(references: References) -> list[tuple[str, Any]]:
    """With their paths. The global ones are left out, and one that has no state."""
    found = (
        each for each in references.of_type(*_GENERATORS) if id(each[1]) not in GLOBAL_GENERATORS
    )
    return [each for each in found if not isinstance(each[1], random.SystemRandom)]


def has_position(loader: Any) -> bool:
    """Whether it is known to have one, or holds a generator, an iterator or an open file."""
    fetcher = fetcher_for(loader)
    if fetcher is None or fetcher.is_plain:
        return False
    return bool(moving_paths(loader)) or _holds_position(references_of(loader))


def moving_paths(data: Any) -> frozenset[str]:
    return _moving.get(data, frozenset()) if fetcher_for(data) else frozenset()


def note_moving(data: Any, paths: Iterable[str]) -> None:
    """As an earlier process has found them."""
    if (found := frozenset(paths)) and fetcher_for(data):
        _moving[data] = found


def needs_probe(loader: Any, fetcher: Fetcher) -> bool:
    is_known = loader in _moving or _stateless.get(loader, False)
    return fetcher.may_be_probed and not fetcher.is_plain and not is_known


def probe(loader: Any, fetcher: Fetcher, indices: list[Any]) -> Loaded | None:
    """Load a batch here. It is returned, and must be used, if that has moved the data set on.

    Filling a cache or opening a file on first use is no move. It is undone, as workers do it for
    themselves.
    """
    before = _snapshot(references := references_of(loader))
    try:
        batch = fetcher(indices)
    except Exception:  # Whoever loads it next reports that.
        before.put_back()
        return None
    changes = dict(before.changes())
    moved = {path for path, is_fill in changes.items() if not is_fill}
    if changes and not moved:
        if _holds_position(references := references_of(loader)):
            moved = set(changes)
        else:  # A count of visits begins as a cache does.
            filled = _snapshot(references)
            fetcher(indices)
            moved = {path for path, _ in filled.changes()}
            (filled if moved else before).put_back()
    _moving[loader] = frozenset(moved)
    return Loaded(batch, len(indices)) if moved else None


def holds_stream(references: References) -> bool:
    return any(
        _is_readable(each) for _, each in references.of_type(Iterator, io.IOBase, queue.Queue)
    )


def _holds_position(references: References) -> bool:
    return bool(own_generators(references)) or holds_stream(references)


def _is_readable(stream: Any) -> bool:
    return not isinstance(stream, io.IOBase) or (not stream.closed and stream.readable())


def _snapshot(references: References) -> Snapshot:
    # Normalising a sample in place is no position.
    objects = references.objects.values()
    kept = (e for e in objects if not isinstance(e[1], torch.Tensor | np.ndarray) or _counts(*e))
    return Snapshot(kept, references.variables.values())


def _counts(path: str, array: Any) -> bool:
    """Whether it is an attribute or a variable, and not one of a list's samples."""
    return not any(step.isdigit() for step in path.split(".")[-2:])
