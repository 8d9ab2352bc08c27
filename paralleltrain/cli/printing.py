"""Results go to standard output, and all else to standard error."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

logger = logging.getLogger("paralleltrain")


def printable(text: str) -> str:
    """With control characters escaped, as a file's text must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def show_error(message: str) -> None:
    print(f"paralleltrain: {_line(message)}", file=sys.stderr)


def show(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # As with `| head`. Python would fail again in flushing at its exit.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def show_figures(figures: Mapping[str, Any], as_json: bool) -> None:
    encoded = json.dumps(figures, default=_plain)
    if as_json:  # JSON has no word for what is not finite.
        return show(json.dumps(json.loads(encoded, parse_constant=lambda _: None)))
    plain = json.loads(encoded)
    show("\n".join(printable(f"{name}: {_text(value)}") for name, value in plain.items()))


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    handler, before = logging.StreamHandler(), (logger.level, logger.propagate)
    handler.setFormatter(_Formatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    # A factory's module may call basicConfig, which would show each line twice.
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before[0])
        logger.propagate = before[1]


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " * (record.levelno >= logging.WARNING)
        return label + _line(record.getMessage())


def _line(message: str) -> str:
    joined = " ".join(filter(None, (line.strip() for line in message.split("\n"))))
    # The library's advice is for a caller of `fit`.
    return printable(joined.replace("resume=True", "--resume"))


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_text(each)}" for name, each in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(map(_text, value)) or "none"
    if isinstance(value, float):
        return f"{value:.6g}"
    return "none" if value is None else str(value)
