"""Who loads a DataLoader's index lists: the workers, from a copy of the data set, or the driver."""

import contextlib
import functools
import logging
import time
import weakref
from typing import Any

from paralleltrain.errors import DataError
from paralleltrain.input import probing
from paralleltrain.input.cursor import Batch, Cursor
from paralleltrain.launch.pool import Pool
from paralleltrain.protocol import messages
from paralleltrain.protocol.object_store import ObjectRef
from paralleltrain.serialization import pickling

logger = logging.getLogger("paralleltrain")

# In nominal seconds: a copy that is made without further thought, and loading and sending a sample
# from a plain list or from any other data set.
_CHEAP, _PLAIN_SAMPLE, _SAMPLE = 0.05, 2e-5, 1e-3


class SharedDatasets:
    """A call pays for what it reads. The driver loads until that has cost as much as a copy."""

    def __init__(self, pool: Pool, loaders: probing.Loaders) -> None:
        self._pool = pool
        self._fetcher_for = functools.partial(probing.fetcher_among, loaders)
        self._loader: weakref.ref[Any] | None = None
        self._ref: ObjectRef | None = None
        self._loaded: ObjectRef | None = None
        #: For how much longer the driver loads before it makes the copy.
        self._seconds_left = 0.0

    def forget(self) -> None:
        """User code may have changed the data set."""
        self._loader = None

    def begin_group(self) -> None:
        self._loaded = None

    def offer(self, loader: Any) -> bool:
        """Whether a pass over this training data can read index lists."""
        if self._loader is None or self._loader() is not loader:
            if self._fetcher_for(loader) is None:
                return False
            self._loader, self._ref, self._seconds_left = weakref.ref(loader), None, 0
            if probing.has_position(loader):
                return False
            self._seconds_left = _cost_of(loader)
            self._ref = None if self._seconds_left else self._put(loader, "training data")
        return self._ref is not None or self._seconds_left > 0

    def for_task(self, loader: Any) -> ObjectRef | None:
        if (fetcher := self._fetcher_for(loader)) is None or probing.has_position(loader):
            return None
        each = _PLAIN_SAMPLE if fetcher.is_plain else _SAMPLE
        try:  # A part of a large data set, such as a Subset, would bring all of it along.
            is_worth_it = len(loader) * loader.batch_sampler.batch_size * each >= _cost_of(loader)
        except (TypeError, AttributeError, NotImplementedError):
            is_worth_it = True
        return self._put(loader, "evaluation data") if is_worth_it else None

    def prepare(self, cursor: Cursor, batches: list[Batch], position: int) -> list[Batch]:
        """A step's index lists as they are, if the workers can load them, and otherwise loaded."""
        if cursor.loads_in_driver or not self.offer(cursor.data):
            return cursor.load_here(batches, position)[0]
        if self._ref is None:
            # Workers report an error. And what a data set draws depends on who loads it, so the
            # clock may decide that only for one that draws nothing.
            began = time.perf_counter()
            with contextlib.suppress(DataError):
                loaded, has_drawn = cursor.load_here(batches, position)
                self._seconds_left -= time.perf_counter() - began
                if self._seconds_left > 0 and not has_drawn:
                    return loaded
            self._ref, self._seconds_left = self._put(cursor.data, "training data"), 0
            if self._ref is None:
                return cursor.load_here(batches, position)[0]
        if self._ref is not self._loaded:
            self._pool.post_to_all(messages.LoadDataset(self._ref))
            self._loaded = self._ref
        return batches

    def _put(self, loader: Any, name: str) -> ObjectRef | None:
        try:
            packed = pickling.dump_shared(self._fetcher_for(loader))
            return self._pool.objects.put_if_changed(name, *packed)
        except Exception as error:
            logger.info("The %s will be loaded in this process, not by workers: %s", name, error)
            return None


def _cost_of(loader: Any) -> float:
    """The seconds that a copy would take; 0 if they are few."""
    seconds = probing.references_of(loader).sending_seconds
    return 0 if seconds < _CHEAP else seconds
