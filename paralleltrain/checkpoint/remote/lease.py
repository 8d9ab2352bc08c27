"""One writer at a time, in a store that has no locks.

A writer puts a file of its own name, and has the lease if a listing then shows no other. Of two
that try at once, at least one sees the other. The holder keeps rewriting a second file, so a rival
can tell a live one from a dead one without comparing clocks.
"""

import contextlib
import itertools
import logging
import secrets
import threading
import time

from paralleltrain.checkpoint.directory import in_use
from paralleltrain.checkpoint.remote.store import Store
from paralleltrain.errors import CheckpointError
from paralleltrain.system import writing

logger = logging.getLogger("paralleltrain")

HEARTBEAT_SECONDS = 5.0
EXPIRY_SECONDS = 20.0
_LEASE, _HEARTBEAT = ".lease-", ".heartbeat-"
_MOST_TRIES = 6
# A fit's end must not wait long for what expires by itself.
_CALL_SECONDS = 10.0


class Lease:
    def __init__(self, store: Store) -> None:
        self._store, self._owner = store, writing.unique_name()
        self._is_released = threading.Event()
        self._heartbeat = threading.Thread(
            target=self._beat, name="paralleltrain-lease", daemon=True
        )

    def acquire(self) -> None:
        self._store.make_folder()
        for _ in range(_MOST_TRIES):
            self._outlast_others()
            if self._claim():
                return self._heartbeat.start()
            time.sleep(secrets.SystemRandom().uniform(0, HEARTBEAT_SECONDS / 5))
        raise in_use(self._store.url)

    def is_held(self) -> bool:
        """Not once the directory has been deleted, or a rival has taken this process for dead."""
        return not self._is_released.is_set() and self._owner in self._owners()

    def acquire_again(self) -> None:
        self._store.make_folder()
        if self._is_released.is_set() or self._owners() or not self._claim():
            raise CheckpointError(
                f"Another run has taken over {self._store.url}, as this one could not reach it for "
                "a while, or as it was deleted. Give each run a directory of its own."
            )

    def withdraw(self) -> None:
        self._store.remove(_LEASE + self._owner)

    def release(self) -> None:
        self._is_released.set()
        if self._heartbeat.ident is not None:
            self._heartbeat.join(3 * _CALL_SECONDS)

    def _claim(self) -> bool:
        self._store.write(_LEASE + self._owner, b"")
        if self._owners() == {self._owner}:
            return True
        self.withdraw()
        return False

    def _owners(self, kind: str = _LEASE) -> set[str]:
        return {name.removeprefix(kind) for name in self._store.entries() if name.startswith(kind)}

    def _outlast_others(self) -> None:
        """Raises if one shows that it lives."""
        beating, others = self._owners(_HEARTBEAT), self._owners()
        ended = set(filter(writing.has_ended, others))
        silent = {name: self._store.read(_HEARTBEAT + name) for name in others - ended}
        if silent:
            logger.warning(
                "Another run holds %s. Waiting up to %g s to see whether it has ended.",
                self._store.url,
                EXPIRY_SECONDS,
            )
        deadline = time.monotonic() + EXPIRY_SECONDS
        while silent and time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS / 5)
            silent = {name: silent[name] for name in self._owners() & silent.keys()}
            if any(self._store.read(_HEARTBEAT + n) not in (b, None) for n, b in silent.items()):
                raise in_use(self._store.url)
        # Not those that have withdrawn meanwhile, as they may have tried again, and won.
        for name in {*ended, *silent, *(beating - others)}:
            self._store.remove(_LEASE + name)
            self._store.remove(_HEARTBEAT + name)

    def _beat(self) -> None:
        # Never the lease's own file, which would come back after a rival has removed it.
        store = Store(self._store.url, _CALL_SECONDS)
        for count in itertools.count():
            with contextlib.suppress(CheckpointError):  # The next save reports any trouble.
                store.write(_HEARTBEAT + self._owner, b"%d" % count)
            if self._is_released.wait(HEARTBEAT_SECONDS):
                break
        with contextlib.suppress(CheckpointError):
            store.remove(_LEASE + self._owner)
            store.remove(_HEARTBEAT + self._owner)
