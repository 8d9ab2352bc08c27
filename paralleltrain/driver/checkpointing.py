"""A fit's checkpoints: when they are due, their writing, and the listeners' part in them."""

import collections
import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from paralleltrain.checkpoint import checkpoint
from paralleltrain.checkpoint.directory import BaseDirectory
from paralleltrain.checkpoint.locations import directory_at
from paralleltrain.errors import CheckpointError
from paralleltrain.listeners.checkpoints import CheckpointListener
from paralleltrain.listeners.trigger import Trigger
from paralleltrain.state.counters import Counters
from paralleltrain.state.train_state import TrainState

logger = logging.getLogger("paralleltrain")

_LEAST_WRITE_SECONDS = 600.0
#: The pauses after which a write that has failed is tried again.
_RETRY_SECONDS = (0.2, 1.0, 3.0)
#: Within a run's directory, for the state after a failure that may have left a step half done.
AT_FAILURE = "at-failure"


class _Series:
    """The checkpoints that one CheckpointListener asks for."""

    def __init__(self, listener: CheckpointListener, counters: Counters) -> None:
        self.directory = directory_at(listener.directory, listener.keep, listener.keep_every)
        self.trigger = Trigger(
            batches=listener.every_batches,
            samples=listener.every_samples,
            epochs=listener.every_epochs,
            steps=listener.every_steps,
            seconds=listener.every_seconds,
        )
        self._counters = counters
        self.mark_saved()

    def mark_saved(self) -> None:
        self.is_behind, self.saved_batches = False, self._counters.all_batches
        self.trigger.restart(*self._counts())

    @property
    def is_due(self) -> bool:
        return self.trigger.is_due(*self._counts())

    def _counts(self) -> tuple[int, int, int, int]:
        total = self._counters.total
        return total.batches, total.samples, len(self._counters.history), total.steps


class _Writing:
    """One checkpoint on its way to some directories. A thread writes it, which no signal tears."""

    def __init__(self, directories: Sequence[BaseDirectory], packed: checkpoint.Packed) -> None:
        self.failures: dict[BaseDirectory, Exception] = {}
        self._packed: checkpoint.Packed | None = packed
        self._is_done, self._is_hurried = threading.Event(), threading.Event()
        self._is_abandoned = False
        self._thread = threading.Thread(
            target=self._write, args=(directories,), name="paralleltrain-checkpoint", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    @property
    def has_failed(self) -> bool:
        return self._is_done.is_set() and bool(self.failures)

    def hurry(self) -> None:
        """Try nothing again."""
        self._is_hurried.set()

    def wait(self, seconds: float) -> None:
        if self._thread.ident is None:
            return
        # Not `join` alone, which takes the thread for ended once a signal has interrupted it.
        if not self._is_done.wait(seconds):
            self._is_abandoned = True
            self.hurry()
            raise CheckpointError(
                f"Writing a checkpoint has taken more than {seconds:g} s. If the disk or the "
                "network can be that slow, raise timeout(seconds)."
            )
        self._thread.join(seconds)

    def _write(self, directories: Sequence[BaseDirectory]) -> None:
        try:
            for pause in (*_RETRY_SECONDS, None):
                self._try(directories)
                if not (directories := list(self.failures)) or pause is None:
                    return
                if pause == _RETRY_SECONDS[0] and not self._is_hurried.is_set():
                    logger.warning("%s Trying again.", self.failures[directories[0]])
                if self._is_hurried.wait(pause):
                    return
        finally:
            self._packed = None
            self._is_done.set()

    def _try(self, directories: Sequence[BaseDirectory]) -> None:
        self.failures = {}
        for directory in directories:
            try:
                if self._packed is not None and not self._is_abandoned:
                    directory.add(self._packed, lambda: not self._is_abandoned)
            except CheckpointError as error:
                self.failures[directory] = error
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                failure = CheckpointError(f"Could not write to {directory.path}: {cause}")
                self.failures[directory], failure.__cause__ = failure, error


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
        self._writing: _Writing | None = None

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
            held.callback(self._end_writing)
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

    def steps_until_due(self) -> float:
        due = min((each.trigger.due_at_steps for each in self._series), default=math.inf)
        return due - self._counters.total.steps

    def needs_pause(self) -> bool:
        """Whether the clock has made one due, or the last one has failed."""
        if self._writing is not None and self._writing.has_failed:
            return True
        return any(each.trigger.is_due() for each in self._series)

    def save_if_due(self, capture: Callable[[], checkpoint.Packed]) -> bool:
        """Whether one was. Training goes on while it is written, but not once that has failed."""
        due = [each for each in self._series if each.is_behind and each.is_due]
        if due or (self._writing is not None and self._writing.has_failed):
            # Waiting first keeps a slow disk from piling up copies in memory.
            self._wait()
        if due:
            self._begin(due, packed := capture())
            if packed.tables:
                self._wait()
        return bool(due)

    def save_last(self, capture: Callable[[], checkpoint.Packed]) -> bool:
        self._wait(raises=False)  # What has failed is behind, and is made up for now.
        if behind := [each for each in self._series if each.is_behind]:
            self._begin(behind, capture())
            self._wait()
        return bool(behind)

    def save_after_failure(self, capture: Callable[[], checkpoint.Packed], is_exact: bool) -> None:
        """Unless it `is_exact`, a resumed run would differ, so it is put where none looks."""
        try:
            self._wait(raises=False)
            batches = self._counters.all_batches
            if not (behind := [each for each in self._series if each.saved_batches != batches]):
                return
            if is_exact:
                self._begin(behind, capture(), retries=False)
                self._wait()
                return
            aside = directory_at(behind[0].directory.path / AT_FAILURE, 1, None)
            with aside.locked():
                aside.add(capture())
            logger.warning("The state at the failure has been saved in %s.", aside.path)
        except Exception as error:  # It must not hide the failure itself.
            logger.warning("The state at the failure could not be saved. %s", error)

    def _begin(
        self, due: Sequence[_Series], packed: checkpoint.Packed, retries: bool = True
    ) -> None:
        for each in due:
            each.mark_saved()
        self._writing = _Writing([each.directory for each in due], packed)
        if not retries:
            self._writing.hurry()
        self._writing.start()

    def _wait(self, raises: bool = True) -> None:
        if (writing := self._writing) is None:
            return
        try:
            writing.wait(self._timeout)
        except CheckpointError:
            self._writing = None
            raise
        self._writing = None
        for each in self._series:
            self._newest_own[each.directory.path] = each.directory.newest
            if each.directory in writing.failures:
                each.is_behind, each.saved_batches = True, -1
        if raises and writing.failures:
            raise next(iter(writing.failures.values()))

    def _end_writing(self) -> None:
        """However the fit ends, nothing may write once the directories are unlocked."""
        interruption, deadline = None, time.monotonic() + self._timeout
        while self._writing is not None and time.monotonic() < deadline:
            try:
                self._writing.hurry()
                self._wait(raises=False)
            except (KeyboardInterrupt, SystemExit) as error:
                interruption = error
        if interruption is not None:
            raise interruption


def listener_states(listeners: Sequence[Any]) -> dict[str, Any]:
    return {name: each.state_dict() for name, each in _stateful(listeners).items()}


def restore_listeners(listeners: Sequence[Any], states: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the states that no listener has taken."""
    own = _stateful(listeners)
    for name, state in states.items():
        if name in own:
            own[name].load_state_dict(state)
        else:
            logger.warning(
                "The checkpoint has state for the listener %s, which this fit lacks. Its "
                "checkpoints keep that state as it is.",
                name,
            )
    return {name: state for name, state in states.items() if name not in own}


def _stateful(listeners: Sequence[Any]) -> dict[str, Any]:
    """The listeners that are checkpointed, by their class's name and their number within it."""
    found, seen = {}, collections.Counter[str]()
    for listener in listeners:
        if all(callable(getattr(listener, n, None)) for n in ("state_dict", "load_state_dict")):
            name = type(listener).__name__
            seen[name] += 1
            found[name if seen[name] == 1 else f"{name} {seen[name]}"] = listener
    return found
