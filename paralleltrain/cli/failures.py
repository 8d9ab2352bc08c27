"""An exception as one line, and as an exit code."""

import contextlib
import re
import site
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from paralleltrain.errors import ParallelTrainError, WorkerError

_PACKAGE = Path(__file__).parent.parent
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+)', re.MULTILINE)
_MORE = " Add --traceback for more."

_Frames = Sequence[tuple[str, int | None]]


class CodeError(ParallelTrainError):
    """The user's own code has raised an exception."""


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Around a call of the user's code."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise CodeError(f"{culprit} raised {_located(error)}") from error


def message_for(error: Exception) -> str:
    if isinstance(error, CodeError):
        return f"{error}{_MORE}"
    if isinstance(error, WorkerError):
        frames = [(file, int(line)) for file, line in _FRAME.findall(error.traceback or "")]
        if not frames:
            return error.args[0]
        return f"{error.args[0].rstrip('.')}{_place(_user_frames(frames))}.{_MORE}"
    if isinstance(error, ParallelTrainError):
        place = _place(_user_frames(_frames(error.__cause__))) if error.__cause__ else ""
        return f"{str(error).rstrip('.')}{place}." if place else str(error)
    return str(error) if _is_refusal(error) else f"{_located(error)}{_MORE}"


def exit_code(error: Exception) -> int:
    return 2 if _is_refusal(error) else 1


def _is_refusal(error: Exception) -> bool:
    """Whether this library has refused a setting. A user's listener may raise the same classes."""
    if isinstance(error, ParallelTrainError):
        return False
    is_own = Path(_frames(error)[-1][0]).is_relative_to(_PACKAGE)
    return is_own and isinstance(error, ValueError | TypeError | ImportError)


def _located(error: BaseException) -> str:
    frames, text = _frames(error), str(error)
    if isinstance(error, SyntaxError) and error.filename:
        frames, text = [(error.filename, error.lineno)], error.msg
    outside = [
        (file, line)
        for file, line in frames
        if not Path(file).is_relative_to(_PACKAGE) and not file.endswith("contextlib.py")
    ]
    # The user's code may itself be installed. Then it is what was called first.
    place = _place(_user_frames(frames) or [each for each in outside if each[0][:1] != "<"][:1])
    return f"{type(error).__name__}{': ' * bool(text)}{text.rstrip('.')}{place}."


def _frames(error: BaseException) -> _Frames:
    return [(each.filename, each.lineno) for each in traceback.extract_tb(error.__traceback__)]


def _user_frames(frames: _Frames) -> _Frames:
    installed = [str(_PACKAGE), sysconfig.get_path("stdlib"), site.getusersitepackages()]
    installed += site.getsitepackages()
    return [
        (file, line)
        for file, line in frames
        if not file.startswith("<") and not any(map(Path(file).is_relative_to, installed))
    ]


def _place(frames: _Frames) -> str:
    return " ({}, line {})".format(*frames[-1]) if frames else ""
