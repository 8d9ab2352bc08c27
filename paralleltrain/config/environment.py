"""Settings from PARALLELTRAIN_* environment variables."""

import contextlib
import logging
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from paralleltrain import checks
from paralleltrain.config.settings import CHECKS, Check

logger = logging.getLogger("paralleltrain")

PREFIX = "PARALLELTRAIN_"
_TRUTHS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


def settings_from(variables: Mapping[str, str], outranked: Container[str]) -> dict[str, Any]:
    """The checked settings that the variables hold, but for those that were set explicitly."""
    texts = texts_in(variables, CHECKS).items()
    return {n: parsed(CHECKS[n], variable_of(n), text) for n, text in texts if n not in outranked}


def variable_of(name: str) -> str:
    return PREFIX + name.upper()


def texts_in(variables: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """The text of each name that is set. Any other variable with the prefix gets a warning."""
    known = {variable_of(name): name for name in names}
    texts = {}
    for variable, raw in variables.items():
        # An env file may leave its quotes or a carriage return in the value.
        text = raw.strip().strip("\"'").strip()
        if variable not in known and variable.upper().startswith(PREFIX):
            hint = checks.suggestion(variable, known, cutoff=0.85)
            logger.warning("%s is not a setting, and is ignored.%s", variable, hint)
        elif variable in known and text:
            texts[known[variable]] = text
    return texts


def parsed(check: Check, blamed: str, text: str) -> Any:
    """The value that `check` makes of the text."""
    if check is checks.flag:
        if text.lower() not in _TRUTHS:
            raise ValueError(
                f"{blamed} takes 1, true, yes or on, or else 0, false, no or off; not {text!r}."
            )
        return _TRUTHS[text.lower()]
    try:
        if check is CHECKS["devices"]:
            return check(blamed, map(literal, re.findall(r"[^\s,;\[\]\"']+", text.lower())))
        return check(blamed, literal(text))
    except (TypeError, OverflowError) as error:  # Text has no type to get wrong.
        raise ValueError(str(error)) from None


def literal(text: str) -> int | float | str:
    """The number that the text spells, or else the word, in which a hyphen is an underscore."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text.replace("-", "_") if text[:1].isalpha() else text
