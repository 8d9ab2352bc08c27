"""CNTK's names for the library's TensorBoard listener and its profiler."""

import os
from pathlib import Path

from torch import nn

from paralleltrain import checks
from paralleltrain.errors import ParallelTrainError
from paralleltrain.listeners import TensorBoardListener
from paralleltrain.listeners.output import Output
from paralleltrain.profiler import Profile, Profiler


class TensorBoardProgressWriter(TensorBoardListener):
    """Writes each summary and score, and with `freq` also every so many minibatches."""

    def __init__(self, freq: int | None = None, log_dir: str | os.PathLike[str] = ".") -> None:
        super().__init__(log_dir, checks.count_or_none("freq", freq))


def log_number_of_parameters(model: nn.Module) -> int:
    """Print how many there are to train, and return that. `summary` lists them by layer."""
    trained = [each for each in checks.model(model).parameters() if each.requires_grad]
    count = sum(each.numel() for each in trained)
    print(f"Training {count:,} parameters in {len(trained):,} parameter tensors.", flush=True)
    return count


#: Between `start_profiler` and `stop_profiler`, the one profiler by the folder of its report.
started_profiler: dict[Path, Profiler] = {}


def start_profiler(dir: str | os.PathLike[str] = "profiler", sync_gpu: bool = True) -> None:
    """Have sessions time their workers, from each one's 21st minibatch, until `stop_profiler`."""
    if started_profiler:
        raise ParallelTrainError("The profiler has been started already. Call stop_profiler first.")
    profiler = Profiler(max_batch_num=None, operators=False, sync_gpu=sync_gpu)
    started_profiler[checks.folder("dir", dir)] = profiler


def stop_profiler() -> Profile | None:
    """Write the last session's summary.txt and trace.json, and return its Profile.

    None, and no files, if it timed nothing.
    """
    if not started_profiler:
        raise ParallelTrainError("The profiler has not been started. Call start_profiler first.")
    folder, profiler = started_profiler.popitem()
    try:
        found = profiler.result
    except ParallelTrainError:
        return None
    summary = Output(folder / "summary.txt")
    with summary.preparing():
        summary.replace(f"{found}\n".encode())
        found.save_trace(folder / "trace.json")
    return found
