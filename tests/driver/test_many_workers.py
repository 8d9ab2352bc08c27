"""The driver's work in a synchronous step is the same for any number of workers."""

import os
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks import cores
from paralleltrain import StepResult
from paralleltrain.metrics.accumulator import MetricAccumulator
from tests.support.helpers import listener


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"transport": "zmq"}, marks=pytest.mark.slow)],
    ids=["sharded", "replicated"],
)
def test_calls_messages_and_bytes_do_not_grow(synchronous, options):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

    options |= {"prefetch_buffer": 0, "scheduler": schedule}
    few, many = (
        cores.per_step(synchronous(cores.model(), workers=each, fresh=True, **options), 20)
        for each in (2, 5)
    )
    for data, counts in many.items():
        assert counts[cores.SENT] > 0
        # Timing decides whether a batch or a report goes in a message of its own.
        assert max(counts[cores.SENT], counts[cores.RECEIVED]) <= 2, data
        for kind in (cores.CALLS, cores.BYTES_SENT, cores.BYTES_RECEIVED):
            assert 0 < counts[kind] <= 1.3 * few[data][kind], (data, kind)


def test_the_memory_of_large_batches_is_used_again(synchronous):
    batches = [(torch.randn(64, 512), torch.randint(3, (64,))) for _ in range(60)]
    sizes = []

    def note(event):
        files = (f"/proc/self/fd/{each}" for each in os.listdir("/proc/self/fd"))
        shared = [f for f in files if os.path.exists(f) and "paralleltrain" in os.readlink(f)]
        sizes.append(sum(os.stat(each).st_blocks * 512 for each in shared))

    noting = listener(False, on_round_end=note)
    synchronous(nn.Linear(512, 3), prefetch_buffer=2, listeners=noting).fit(batches)
    assert max(sizes) - sizes[0] < 12 * batches[0][0].nbytes


@pytest.mark.parametrize("victim", [0, 1])
def test_no_metric_is_lost_with_the_worker_that_reports(synchronous, victim):
    """There are more of them than the control block keeps."""
    names, events = [f"metric number {each}" for each in range(20)], []

    def loss(output, target):
        return StepResult(
            functional.cross_entropy(output, target), metrics=dict.fromkeys(names, 2.0)
        )

    def strike(event):
        events.append(event.metrics)
        if len(events) == 5:
            os.kill(event.wrapper.worker_pids[victim], signal.SIGKILL)

    batches = [(torch.randn(7, 4), torch.randint(3, (7,))) for _ in range(150)]
    options = {"loss": loss, "listeners": listener(False, on_round_end=strike)}
    result = synchronous(nn.Linear(4, 3), **options, workers=3, fresh=True).fit(batches)
    assert (result.worker_failures, result.batches, result.samples) == (1, 150, 1050)
    assert events == [pytest.approx(dict.fromkeys(names, 2.0))] * 150


def test_adding_copies_has_the_bits_of_adding_each():
    part = MetricAccumulator(1, 3, 5, 0.0, {"loss": [0.1, 1 / 3], "none": [9.0, 0.0]}, {}, 0.3)
    at_once, in_turn = MetricAccumulator(), MetricAccumulator()
    at_once.add_copies(part, 63)
    for _ in range(63):
        in_turn.add(part)
    assert at_once == in_turn
