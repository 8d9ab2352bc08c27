"""A scheduler's state as plain values, with that of any scheduler that it wraps."""

from collections.abc import Collection
from typing import Any

from torch import nn

from paralleltrain.serialization import tree

#: The only key of the dict that stands for an object with state of its own.
_INNER = "inner state"


def state_of(scheduler: Any) -> Any:
    return tree.without_objects(_opened(scheduler.state_dict(), [id(scheduler)]))


def restore(scheduler: Any, saved: Any) -> None:
    scheduler.load_state_dict(_completed(saved, scheduler.state_dict()))


def _opened(value: Any, outer: Collection[int]) -> Any:
    if type(value) is dict:
        return {key: _opened(each, outer) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_opened(each, outer) for each in value)
    if _has_state(value) and id(value) not in outer:
        return {_INNER: _opened(value.state_dict(), [*outer, id(value)])}
    return value


def _completed(saved: Any, live: Any) -> Any:
    """What was stored, with the live scheduler's values for what could not be."""
    if type(saved) is dict and list(saved) == [_INNER]:
        if _has_state(live):
            restore(live, saved[_INNER])
        return live
    if type(saved) is dict and type(live) is dict:
        return live | {key: _completed(value, live.get(key)) for key, value in saved.items()}
    if type(saved) in (list, tuple) and type(live) is type(saved) and len(saved) == len(live):
        return type(saved)(map(_completed, saved, live))
    return saved


def _has_state(value: Any) -> bool:
    """Optimizers and modules are stored elsewhere."""
    is_optimizer = hasattr(value, "param_groups")
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return (
        not isinstance(value, nn.Module | type) and not is_optimizer and all(map(callable, methods))
    )
