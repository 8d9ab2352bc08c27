"""Whether a loss can be had from the parts of a batch, as the modes that average need it to."""

import math
from collections.abc import Callable
from typing import Any

import torch

from paralleltrain.errors import DataError
from paralleltrain.input.seeds import generators_kept
from paralleltrain.job import steps
from paralleltrain.job.job import Job, evaluating
from paralleltrain.job.losses.calls import LossWatcher
from paralleltrain.metrics.late import now

_FIX = (
    "In this mode full_batch(True) gives the loss each worker's part alone. Leave full_batch out, "
    "or use the default training mode, in which the loss sees the whole batch."
)


def summed_loss_error() -> DataError:
    return DataError(f'The loss is a sum over the batch, as with reduction="sum". {_FIX}')


def check(job: Job, batch: Any, samples: int, output: Any, target: Any) -> None:
    """Raise unless the losses of two halves of this batch join up to the loss of all of it."""
    splitter = job.splitter
    assert splitter is not None

    def loss_on(rows: slice) -> tuple[float, float]:
        own, count = splitter.cut(batch, samples, rows), rows.stop - rows.start
        with LossWatcher(count) as watcher:
            if job.loss is None:
                given = steps.forward(job, own, "train_step")
            else:
                given = type(splitter)().cut((output, target), samples, rows)
            loss, means = steps.measured(steps.loss_of(job, *given, "train_step"))
        weight = steps.weight_of(job, own, count)
        return now(means)["loss"], now(steps.counted(job, watcher.reduction_of(loss), weight))

    exact = job.precision == "fp32" and all(p.element_size() > 2 for p in job.parameters())
    buffers = [(each, each.clone()) for root in job.modules()[1:] for each in root.buffers()]
    try:
        with torch.no_grad(), evaluating(*job.modules()), generators_kept():
            is_mixed = _differs(loss_on, samples, 1e-3 if exact else 5e-2, job.device)
    except Exception:  # It cannot be cut along its first axis, so this test says nothing.
        return
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)
    if is_mixed:
        raise DataError(
            "The loss of a batch is not the mean of its parts' losses, as it compares samples with "
            f"each other or is no mean. {_FIX}"
        )


def _differs(
    loss_on: Callable[[slice], tuple[float, float]],
    samples: int,
    tolerance: float,
    device: torch.device,
) -> bool:
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, enabled=bool(others), device_type=device.type):
        (whole, _), (again, _) = (loss_on(slice(0, samples)) for _ in range(2))
        halves = [loss_on(slice(0, samples // 2)), loss_on(slice(samples // 2, samples))]
    if not math.isclose(whole, again, rel_tol=1e-6):  # It is random, has state or is NaN.
        return False
    total = sum(weight for _, weight in halves)
    joined = sum(loss * weight / total for loss, weight in halves if weight)
    scale = max(abs(loss) for loss, weight in halves if weight)
    return abs(joined - whole) > tolerance * scale
