"""What a step prints and logs goes to the driver, where the user's handlers and notebook are."""

import builtins
import contextlib
import inspect
import io
import logging
import os
import pathlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from paralleltrain.errors import NotSplitError
from paralleltrain.protocol import messages
from paralleltrain.serialization.user_code import is_users

_PLAIN = (bool, int, float, str, type(None))
_SAY_THINGS_ONCE = ("torch", "transformers", "numba", "py.warnings")
# They write caches, which are no part of a step's result.
_CACHE_WRITERS = ("importlib", "numba", "tempfile", "torch._", "torch.utils.cpp_ext", "triton")


class Output(io.TextIOBase):
    """Stands in for standard output during a step, and for all loggers' handlers for good."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send, self._stdout, self._line = send, sys.stdout, ""
        #: Tells the driver which step's output this is, as workers that share one all say the same.
        self._step: int | None = None
        usual = logging.Logger.callHandlers

        def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
            return self._log(record) if _owns_socket() else usual(logger, record)

        logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign, assignment]

    def begin(self, step: int) -> None:
        self._step, self._stdout, sys.stdout = step, sys.stdout, self

    def end(self) -> None:
        self.flush()
        self._step, sys.stdout = None, self._stdout

    def write(self, text: str) -> int:
        if self._step is None or not _owns_socket():
            return self._stdout.write(text)
        self._line += text
        if text.endswith("\n"):
            self.flush()
        return len(text)

    def flush(self) -> None:
        if self._line and _owns_socket():
            line, self._line = self._line, ""
            self._send(messages.PRINTED, self._step, _printable(line))

    def fileno(self) -> int:
        return self._stdout.fileno()

    def _log(self, record: logging.LogRecord) -> None:
        fields = {name: value for name, value in vars(record).items() if type(value) in _PLAIN}
        fields["msg"] = _message_of(record)
        if record.exc_info:
            fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
        fields = {n: _printable(v) if type(v) is str else v for n, v in fields.items()}
        self._send(messages.LOGGED, self._step, fields)


@contextlib.contextmanager
def silenced() -> Iterator[io.StringIO]:
    """Yields what is printed and logged meanwhile."""
    said, usual = io.StringIO(), logging.Logger.callHandlers

    def keep(_: logging.Logger, record: logging.LogRecord) -> None:
        if not record.name.startswith(_SAY_THINGS_ONCE):
            print(_message_of(record), file=said)

    logging.Logger.callHandlers = keep  # type: ignore[method-assign, assignment]
    try:
        with contextlib.redirect_stdout(said):
            yield said
    finally:
        logging.Logger.callHandlers = usual  # type: ignore[method-assign]


@contextlib.contextmanager
def refusing_writes() -> Iterator[None]:
    """Around a step that several workers share, each of which would write the same file."""
    path: Any = pathlib.Path  # In Python 3.10 it keeps `io.open` under another name.
    usual = builtins.open, io.open, path.open, torch.save
    builtins.open = io.open = path.open = _open
    torch.save = _save
    try:
        yield
    finally:
        builtins.open, io.open, path.open, torch.save = usual


def _open(file: Any, mode: str = "r", *arguments: Any, _usual: Any = open, **options: Any) -> Any:
    if not set(mode).isdisjoint("wax+"):
        _refuse_write(file)
    return _usual(file, mode, *arguments, **options)


def _save(obj: Any, f: Any, *arguments: Any, _usual: Any = torch.save, **options: Any) -> None:
    _refuse_write(f)
    _usual(obj, f, *arguments, **options)


def _refuse_write(file: Any) -> None:
    if not isinstance(file, str | os.PathLike) or file == os.devnull or not _owns_socket():
        return
    frame = inspect.currentframe()
    while frame and not is_users(module := frame.f_globals.get("__name__", "")):
        if module.startswith(_CACHE_WRITERS):
            return
        frame = frame.f_back
    raise NotSplitError(
        f"The step writes to {os.fspath(file)}, as every worker would. Do that in a listener."
    )


def _message_of(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except Exception:  # Logging never ends a program.
        return f"{record.msg} {record.args}"


def _owns_socket() -> bool:
    return threading.current_thread() is threading.main_thread()


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
