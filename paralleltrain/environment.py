"""Settings from PARALLELTRAIN_* environment variables."""

import contextlib
import difflib
import logging
import re
from collections.abc import Container, Mapping
from typing import Any

from paralleltrain import checks
from paralleltrain.settings import CHECKS

logger = logging.getLogger("paralleltrain")

PREFIX = "PARALLELTRAIN_"
_TRUTHS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


def settings_from(variables: Mapping[str, str], outranked: Container[str]) -> dict[str, Any]:
    """The checked settings that the variables hold, but for those that were set explicitly."""
    known = {PREFIX + name.upper(): name for name in CHECKS}
    settings = {}
    for variable, raw in variables.items():
        # An env file may leave its quotes or a carriage return in the value.
        text = raw.strip().strip("\"'").strip()
        name = known.get(variable)
        if name is None:
            close = difflib.get_close_matches(variable.upper(), known, 1, 0.85)
            hint = f" Did you mean {close[0]}?" if close else ""
            logger.warning("%s is not a setting, and is ignored.%s", variable, hint)
        elif text and name not in outranked:
            settings[name] = parsed(variable, name, text)
    return settings


def parsed(variable: str, name: str, text: str) -> Any:
    """The checked value of the setting `name`. Errors blame `variable`."""
    try:
        return CHECKS[name](variable, _parse(name, text))
    except TypeError as error:  # Text has no type to get wrong.
        raise ValueError(str(error)) from None


def _parse(name: str, text: str) -> Any:
    if name == "devices":
        words = re.findall(r"[^\s,;\[\]\"']+", text.lower())
        return [int(word) if word.isdecimal() else word for word in words]
    if CHECKS[name] is checks.flag:
        return _TRUTHS.get(text.lower(), text)
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return text
