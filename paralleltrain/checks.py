"""Checks of arguments, each raising an error that names the argument and what it takes."""

import inspect
import math
import numbers
import operator
import reprlib
from collections.abc import Sequence
from typing import Any


def whole_number(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} takes a whole number, not {reprlib.repr(value)}.")
    number = int(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}.")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {number}.")
    return number


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} takes a number, not {reprlib.repr(value)}.")
    bounds = [
        ("above", above, operator.gt),
        ("at least", at_least, operator.ge),
        ("below", below, operator.lt),
        ("at most", at_most, operator.le),
    ]
    given = [(words, limit, holds) for words, limit, holds in bounds if limit is not None]
    if not math.isfinite(value) or not all(holds(value, limit) for _, limit, holds in given):
        wanted = " and ".join(f"{words} {limit:g}" for words, limit, _ in given)
        raise ValueError(f"{name} must be a finite number {wanted}, not {value}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} takes True or False, not {value!r}.")
    return value


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    if isinstance(value, str) and value.lower() in options:
        return value.lower()
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} takes one of {', '.join(map(repr, options))}, not {value!r}.")


def function(name: str, value: Any, form: str) -> Any:
    if isinstance(value, type):
        raise TypeError(
            f"{name} takes a function {form}, not the class {value.__name__}. "
            f"Pass an instance, as in {name}({value.__name__}())."
        )
    if not callable(value):
        raise TypeError(f"{name} takes a function {form}, not a {type(value).__name__}.")
    try:
        inspect.signature(value, follow_wrapped=False).bind(*form.split(","))
    except TypeError as error:
        raise TypeError(f"{name} is called as {form}, which this one refuses: {error}.") from None
    except ValueError:  # Many built-in functions have no signature.
        pass
    return value
