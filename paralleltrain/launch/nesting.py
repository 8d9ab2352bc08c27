"""Keeping a worker from building a wrapper, whose own workers would do the same, without end."""

import sys
import traceback

from paralleltrain.errors import ParallelTrainError

# Not an environment variable, which would also bind any program that a step starts.
_is_worker = False


def mark_as_worker() -> None:
    global _is_worker
    _is_worker = True


def refuse_in_worker() -> None:
    if not _is_worker:
        return
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    modules = (f.f_globals.get("__name__") for f in frames if f.f_code.co_name == "<module>")
    if (module := next(modules, None)) in (None, "__main__"):
        raise ParallelTrainError(
            "build() was called inside a worker, which cannot have a wrapper of its own. Build it "
            "in your script, and not in a model, a step or a data set."
        )
    raise ParallelTrainError(
        f"The module {module} calls build() when it is imported, and each worker imports it to "
        "load your classes and functions. Move that code into a function, or under "
        '`if __name__ == "__main__":`.'
    )
