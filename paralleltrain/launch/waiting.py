"""Ending a call's wait for other hosts early, when it has been told to stop."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_conditions: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("conditions", default=())


@contextlib.contextmanager
def waits_ended_by(condition: Callable[[], bool]) -> Iterator[None]:
    """Once it holds, this thread's call goes on with the workers that it has."""
    token = _conditions.set((*_conditions.get(), condition))
    try:
        yield
    finally:
        _conditions.reset(token)


def should_stop_waiting() -> bool:
    return any(condition() for condition in _conditions.get())
