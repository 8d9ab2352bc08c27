"""What can go wrong at run time. Wrong settings raise ValueError or TypeError instead."""


class ParallelTrainError(RuntimeError):
    """Base of every failure at run time."""


class WorkerError(ParallelTrainError):
    """A worker raised an exception, died, or stayed silent past the timeout.

    Attributes:
        rank: The worker's number, from 0.
        traceback: The worker's traceback as text; None if it died or went silent.
    """

    def __init__(self, message: str, rank: int, traceback: str | None = None) -> None:
        super().__init__(message, rank, traceback)
        self.rank = rank
        self.traceback = traceback

    def __str__(self) -> str:
        return self.args[0] if self.traceback is None else f"{self.args[0]}\n\n{self.traceback}"


class DivergedError(WorkerError):
    """A worker's weights or shared gradients stopped being finite. Nothing of them was shared."""


class ServerError(ParallelTrainError):
    """A parameter server is lost, and with it the rows that it had not yet given back."""

    def __init__(self, server: int, fate: str) -> None:
        super().__init__(server, fate)
        self.server, self.fate = server, fate

    def __str__(self) -> str:
        return (
            f"Parameter server {self.server} {self.fate}. Your model has the weights that it had "
            "when training last paused. With checkpoints, go on by fit(..., resume=True)."
        )


class CheckpointError(ParallelTrainError):
    """A checkpoint or a saved model cannot be written, or cannot be used."""


class DataError(ParallelTrainError, ValueError):
    """The data is empty, has the wrong form, or failed while it was read."""


class NotPicklableError(ParallelTrainError, TypeError):
    """Something that the workers need cannot be sent to them."""


class NotEnoughMemoryError(ParallelTrainError, MemoryError):
    """The replicas or the data do not fit in this machine's memory."""


class SideEffectError(ParallelTrainError):
    """A step changes something that the named training mode cannot bring back from its workers."""


class NotSplitError(BaseException):
    """Workers cannot give a plain loop's result. It passes through a step that catches exceptions.

    Attributes:
        reason: For the user: the cause, and how to get the speed back.
        cause: One of the constants below.
        position: That of the batch in its pass, if a worker has reported one.
    """

    #: The step mixes samples; it raised; it changed state that cannot be kept; or it needs weights
    #: of its own on each worker.
    INEXACT, RAISED, CHANGED_STATE, NEEDS_REPLICAS = "inexact", "raised", "state", "replicas"
    #: The step ran code that no trial has seen. The reason holds what trials have seen.
    UNTRIED = "untried"

    def __init__(self, reason: str, cause: str = INEXACT, position: int | None = None) -> None:
        super().__init__(reason, cause)
        self.reason, self.cause, self.position = reason, cause, position


class NotFiniteError(FloatingPointError):
    """Training has diverged on this worker."""
