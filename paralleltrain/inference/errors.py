"""How a request can fail, other than by the model's own exception."""

from paralleltrain.errors import ParallelTrainError


class ClosedError(ParallelTrainError):
    def __str__(self) -> str:
        return "This ParallelInference is closed. Build another to go on serving."


class TimedOutError(ParallelTrainError, TimeoutError):
    """A request waited for longer than `timeout`."""


def timed_out(seconds: float, cause: str) -> TimedOutError:
    return TimedOutError(
        f"No answer within the timeout of {seconds:g} s: {cause}. Unless the model is stuck, "
        "raise timeout, add workers or send fewer requests."
    )
