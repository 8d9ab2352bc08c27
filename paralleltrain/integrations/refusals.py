"""Finding what the user's object changes about its framework, and refusing it by name."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any


def framework_class(value: Any, name: str, packages: Collection[str]) -> type | None:
    """Found without importing the framework, which may not be installed."""
    classes = (each for each in type(value).__mro__ if each.__name__ == name)
    return next((each for each in classes if each.__module__.partition(".")[0] in packages), None)


def overridden(value: Any, base: type, unless_from: type = object) -> set[str]:
    """The methods and properties of `base` that its subclass or the object itself replaces."""
    names = set(dir(base)).difference(dir(unless_from))
    own = {name: inspect.getattr_static(base, name) for name in names if not name.startswith("__")}
    return {
        name
        for name, each in own.items()
        if (callable(each) or isinstance(each, property | staticmethod | classmethod))
        and inspect.getattr_static(value, name) is not each
    }


def check_ignored(ignore: Collection[str]) -> frozenset[str]:
    if isinstance(ignore, str) or not all(isinstance(each, str) for each in ignore):
        raise TypeError(f"ignore takes a list of names, not {ignore!r}.")
    return frozenset(ignore)


def refuse(function: str, problems: Mapping[str, str], ignored: Collection[str]) -> None:
    """Raise for all at once. `problems` has a sentence or two for each name."""
    if left := {name: text for name, text in problems.items() if name not in ignored}:
        lines = "".join(f"\n- {text}" for text in left.values())
        raise ValueError(
            f"{function} cannot honour the following.{lines}\n"
            f"To train without them, pass ignore={sorted(left)}."
        )


def check_kept(function: str, made: Any, config: Any) -> None:
    """Refuse a later call of the Builder that would leave part of the framework's job out."""
    steps = "loss", "train_step", "batch_weight"
    replaced = [
        name for name in steps if config.functions.get(name) is not made.functions.get(name)
    ]
    replaced += ["optimizer"] * (config.optimizer is not made.optimizer)
    if replaced:
        raise ValueError(
            f"{replaced[0]}(...) cannot be set on the Builder of {function}, which has taken that "
            "from your own object. Change it there."
        )
