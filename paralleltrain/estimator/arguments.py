"""The arguments that `model_fn` and `input_fn` get, and checks of those that the user gives."""

import contextlib
import functools
import inspect
import reprlib
from collections.abc import Callable, Iterable, Mapping
from types import NoneType
from typing import Any, get_args

from paralleltrain.config.settings import Check
from paralleltrain.input.seeds import PrivateRandom


class ModeKeys:
    """What `model_fn` and `input_fn` are called for. The values are TensorFlow's."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"


#: The Estimator's method for each mode.
METHODS = {ModeKeys.TRAIN: "train", ModeKeys.EVAL: "evaluate", ModeKeys.PREDICT: "predict"}


class UserFunction:
    """A function that gets, by name, those of the `offered` arguments that it declares."""

    def __init__(self, name: str, function: Any, offered: tuple[str, ...]) -> None:
        if not callable(function):
            raise TypeError(
                f"{name} takes a function, not a {type(function).__name__}. Pass `lambda: ...`."
            )
        self._function: Callable[..., Any] = function
        self.names: list[str] = []
        parameters: Iterable[inspect.Parameter] = ()
        with contextlib.suppress(ValueError):  # Many built-in functions have no signature.
            parameters = inspect.signature(function).parameters.values()
        bound = function.keywords if isinstance(function, functools.partial) else {}
        for each in parameters:
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) or each.name in bound:
                continue
            if each.name in offered and each.kind is not each.POSITIONAL_ONLY:
                self.names.append(each.name)
            elif each.default is each.empty:
                raise ValueError(
                    f"{name} needs the argument {each.name!r}, but is offered only "
                    f"{', '.join(offered)}, by name. Rename it, or give it a default."
                )

    def __call__(self, **offered: Any) -> Any:
        return self._function(**{name: offered[name] for name in self.names})


def seeded(seed: int | None) -> contextlib.AbstractContextManager[None]:
    """As after `torch.manual_seed(seed)`, but the caller's generators stay as they were."""
    return contextlib.nullcontext() if seed is None else PrivateRandom(seed % 2**32)


def by_name(name: str, value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} takes a dict with names as its keys, not {reprlib.repr(value)}.")
    return dict(value)


def listed(name: str, value: Any) -> tuple[Any, ...]:
    if value is None:
        return ()
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{name} takes a list, not {reprlib.repr(value)}. Put it in one.")
    return tuple(value)


def check_fields(instance: Any, **checks: Check) -> None:
    """Keep the checked forms of a frozen dataclass's fields. An optional one may stay None."""
    for name, check in checks.items():
        value, hint = getattr(instance, name), instance.__dataclass_fields__[name].type
        if value is not None or NoneType not in get_args(hint):
            vars(instance)[name] = check(name, value)
