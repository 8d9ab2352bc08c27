"""An exception as one line, with the place in the user's code where it arose."""

import contextlib
import re
import site
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from paralleltrain.errors import ParallelTrainError, WorkerError

_PACKAGE = Path(__file__).parent.parent
_FRAME = re.compile(r'^\s*File "([^<].*)", line (\d+)', re.MULTILINE)


class CodeError(ParallelTrainError):
    """The user's own code has raised an exception."""


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """Around a call of the user's code."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise CodeError(f"{what} raised {_summary(error)}") from error


def message_for(error: Exception) -> str:
    if isinstance(error, WorkerError):
        text, trace = error.args[0], error.traceback
    elif isinstance(error, ParallelTrainError):
        text, trace = str(error), _trace(error.__cause__)
    elif is_refusal(error):
        text, trace = str(error), None
    else:
        text, trace = _summary(error), _trace(error)
    if not trace:
        return text
    is_users = isinstance(error, CodeError) or not isinstance(error, ParallelTrainError)
    return f"{text.rstrip('.')}{_place(trace, is_users)}. Add --traceback for more."


def is_refusal(error: Exception) -> bool:
    """Whether this library has refused a setting. A user's listener may raise the same classes."""
    if isinstance(error, ParallelTrainError):
        return False
    is_own = Path(traceback.extract_tb(error.__traceback__)[-1].filename).is_relative_to(_PACKAGE)
    return is_own and isinstance(error, ValueError | TypeError | ImportError)


def _summary(error: BaseException) -> str:
    text = error.msg if isinstance(error, SyntaxError) else str(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _trace(error: BaseException | None) -> str | None:
    return None if error is None else "".join(traceback.format_exception(error, chain=False))


def _place(trace: str, is_users: bool) -> str:
    installed = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    frames = [
        (Path(file), line)
        for file, line in _FRAME.findall(trace)
        if not Path(file).is_relative_to(_PACKAGE) and file != contextlib.__file__
    ]
    own = [each for each in frames if not any(map(each[0].is_relative_to, installed))]
    if is_users and not own:  # The user's code may itself be installed. It was called first.
        own = frames[:1]
    return " ({}, line {})".format(*own[-1]) if own else ""
