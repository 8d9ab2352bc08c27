"""A fit's checkpoints: when they are due, their writing, and the listeners' part in them."""

import collections
import contextlib
import logging
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from paralleltrain.checkpoint import checkpoint
from paralleltrain.checkpoint.directory import Directory
from paralleltrain.errors import CheckpointError
from paralleltrain.listeners.checkpoints import CheckpointListener
from paralleltrain.listeners.trigger import Trigger
from paralleltrain.state.counters import Counters
from paralleltrain.state.train_state import TrainState

logger = logging.getLogger("paralleltrain")

_LEAST_WRITE_SECONDS = 600.0


class _Series:
    """The checkpoints that one CheckpointListener asks for."""

    def __init__(self, listener: CheckpointListener, counters: Counters) -> None:
        self.directory = Directory(listener.directory, listener.keep, listener.keep_every)
        self.trigger = Trigger(
            batches=listener.every_batches,
            samples=listener.every_samples,
            epochs=listener.every_epochs,
            seconds=listener.every_seconds,
        )
        self._counters = counters
        self.is_failing = False
        self.mark_saved()

    def mark_saved(self) -> None:
        self.is_behind = False
        self.trigger.restart(*self._counts())

    @property
    def is_due(self) -> bool:
        return self.trigger.is_due(*self._counts())

    def _counts(self) -> tuple[int, int, int]:
        total = self._counters.total
        return total.batches, total.samples, len(self._counters.history)


class Checkpointing:
    """With no CheckpointListener, nothing is ever due."""

    def __init__(
        self, listeners: Sequence[CheckpointListener], state: TrainState, timeout: float
    ) -> None:
        if len({each.directory for each in listeners}) < len(listeners):
            raise ValueError("Two sets of checkpoints share a directory. Give each its own.")
        self._series = [_Series(each, state.counters) for each in listeners]
        self._counters, self._newest_own = state.counters, state.last_checkpoints
        self._timeout = max(timeout, _LEAST_WRITE_SECONDS)
        self._writer: threading.Thread | None = None

    def __bool__(self) -> bool:
        return bool(self._series)

    @contextlib.contextmanager
    def holding_directories(self, resume: bool) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            for directory in (each.directory for each in self._series):
                held.enter_context(directory.locked())
                if not resume and directory.newest not in (0, self._newest_own.get(directory.path)):
                    raise CheckpointError(
                        f"{directory.path} holds checkpoints of another run, which this one would "
                        "push out. Pass resume=True to go on from them, or use another directory."
                    )
            self._begin_run_if_new()
            held.callback(self._wait_for_writer)
            yield

    def _begin_run_if_new(self) -> None:
        """Totals leave out earlier fits without checkpoints, such as a pre-training."""
        directories = [each.directory for each in self._series]
        if not any(each.newest or self._newest_own.get(each.path) == 0 for each in directories):
            self._counters.restart()
            for each in self._series:
                self._newest_own[each.directory.path] = 0
                each.mark_saved()

    def resume(self, restore: Callable[[checkpoint.Checkpoint], None]) -> None:
        """From the first directory that has a checkpoint, if any has."""
        loaded = next(filter(None, (each.directory.load() for each in self._series)), None)
        if loaded is not None:
            restore(loaded)
            logger.info(
                "Resumed from %s, after %d batches", loaded.path, self._counters.total.batches
            )
        for each in self._series:
            self._newest_own[each.directory.path] = each.directory.newest
            each.mark_saved()

    def note_progress(self) -> None:
        for each in self._series:
            each.is_behind = True

    def batches_until_due(self) -> float:
        due = min((each.trigger.due_at_batches for each in self._series), default=math.inf)
        return due - self._counters.total.batches

    def samples_until_due(self) -> float:
        due = min((each.trigger.due_at_samples for each in self._series), default=math.inf)
        return due - self._counters.total.samples

    def is_time_due(self) -> bool:
        return any(each.trigger.is_due() for each in self._series)

    def save_if_due(self, capture: Callable[[], checkpoint.Packed]) -> bool:
        """Whether one was. Training goes on, also if the writing fails."""
        if due := [each for each in self._series if each.is_behind and each.is_due]:
            # Waiting first keeps a slow disk from piling up copies in memory.
            self._wait_for_writer()
            packed = capture()
            for each in due:
                each.mark_saved()
            self._writer = threading.Thread(
                target=self._write, args=(due, packed), name="paralleltrain-checkpoint", daemon=True
            )
            self._writer.start()
            if packed.tables:
                self._wait_for_writer()
        return bool(due)

    def save_last(self, capture: Callable[[], checkpoint.Packed]) -> bool:
        self._wait_for_writer()
        if behind := [each for each in self._series if each.is_behind]:
            packed = capture()
            for each in behind:
                self._add(each, packed)
        return bool(behind)

    def _write(self, due: Sequence[_Series], packed: checkpoint.Packed) -> None:
        for each in due:
            try:
                self._add(each, packed)
            except Exception as error:
                if not each.is_failing:
                    logger.error("%s Training goes on, and tries again at each mark.", error)
                each.is_behind = each.is_failing = True
            else:
                each.is_failing = False

    def _add(self, series: _Series, packed: checkpoint.Packed) -> None:
        try:
            series.directory.add(packed)
        finally:
            self._newest_own[series.directory.path] = series.directory.newest

    def _wait_for_writer(self) -> None:
        if (writer := self._writer) is not None:
            self._writer = None
            writer.join(self._timeout)
            if writer.is_alive():
                raise CheckpointError(
                    f"Writing a checkpoint has taken more than {self._timeout:g} s. If the disk "
                    "can be that slow, raise timeout(seconds)."
                )


def listener_states(listeners: Sequence[Any]) -> dict[str, Any]:
    return {name: each.state_dict() for name, each in _stateful(listeners).items()}


def restore_listeners(listeners: Sequence[Any], states: Mapping[str, Any]) -> None:
    own = _stateful(listeners)
    for name, state in states.items():
        if name in own:
            own[name].load_state_dict(state)
        else:
            logger.warning(
                "The checkpoint has state for the listener %s, which this fit lacks.", name
            )


def _stateful(listeners: Sequence[Any]) -> dict[str, Any]:
    """The listeners that are checkpointed, by their class's name and their number within it."""
    found, seen = {}, collections.Counter[str]()
    for listener in listeners:
        if all(callable(getattr(listener, n, None)) for n in ("state_dict", "load_state_dict")):
            name = type(listener).__name__
            seen[name] += 1
            found[name if seen[name] == 1 else f"{name} {seen[name]}"] = listener
    return found
