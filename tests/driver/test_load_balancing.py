"""Load balancing gives a slower worker fewer steps of each round."""

import itertools
import os
import time
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim.lr_scheduler import StepLR

from paralleltrain import TrainingMode, sync
from paralleltrain.driver.assignment import LoadBalancer
from tests.support.helpers import Journal, assert_close, listener, loader, network, numbered
from tests.support.oracle import Simulation, cross_entropy_step


def next_round(turns):
    turns.begin(0)
    slots = []
    while not turns.is_round_whole:
        slots.append(turns.take(len(slots)))
    return slots


@given(st.lists(st.floats(1, 20), min_size=1, max_size=6), st.integers(1, 8))
def test_a_round_ends_at_about_one_time_on_every_worker(paces, frequency):
    turns = LoadBalancer(len(paces), frequency)
    assert next_round(turns) == list(range(len(paces))) * frequency
    for slot, pace in enumerate(paces):
        turns.note(slot, 5, 5 * pace)
    steps, end = Counter(next_round(turns)), frequency * max(paces)
    assert min(steps.values()) == frequency
    for slot, pace in enumerate(paces):
        assert abs(steps[slot] * pace - end) <= max(pace / 2, 0.14 * end) + 1e-6


def test_the_steps_follow_a_pace_that_changes():
    turns = LoadBalancer(2, 2)
    for paces, expected in (((1, 3), [6, 2]), ((1, 1), [2, 2]), ((1000, 1), [2, 64])):
        for _ in range(200):
            for slot, steps in Counter(next_round(turns)).items():
                turns.note(slot, steps, steps * paces[slot])
        assert [next_round(turns).count(slot) for slot in (0, 1)] == expected


class Uneven(Journal):
    """It trains, and one worker dawdles."""

    slow_pid = 0

    def __call__(self, model, batch, optimizer):
        time.sleep(0.03 if os.getpid() == self.slow_pid else 0.001)
        super().__call__(model, batch, optimizer)
        return cross_entropy_step(model, batch, optimizer)


def uneven_job(build, folder, count, **options):
    step = Uneven(
        folder, lambda _, batch, optimizer: [int(batch[2]), optimizer.param_groups[0]["lr"]]
    )
    wrapper = build(network(), train_step=step, load_balancing=True, **options)
    step.slow_pid = wrapper.worker_pids[0]
    return wrapper, step, [(*batch, torch.tensor(n)) for n, batch in enumerate(loader(4 * count))]


def test_a_slow_worker_takes_fewer_steps_and_the_rounds_are_still_means(build, transport, tmp_path):
    ends = [0]
    wrapper, step, batches = uneven_job(
        build,
        tmp_path,
        120,
        transport=transport,
        averaging_frequency=2,
        scheduler=lambda optimizer: StepLR(optimizer, 1, 0.99),
        listeners=listener(False, on_round_end=lambda event: ends.append(event.batches)),
    )
    expected = Simulation(wrapper.model, lambda m: torch.optim.SGD(m.parameters(), 0.1), 2)
    wrapper.fit(batches)

    taken = sorted((number, rate, pid) for pid, (number, rate) in step.take())
    assert [number for number, *_ in taken] == list(range(120))
    assert [rate for _, rate, _ in taken] == pytest.approx([0.1 * 0.99**n for n in range(120)])
    assert sum(pid == step.slow_pid for *_, pid in taken) < 45
    for start, stop in itertools.pairwise(ends):
        weights = [0, 0]
        for number, rate, pid in taken[start:stop]:
            rank = wrapper.worker_pids.index(pid)
            expected.optimizers[rank].param_groups[0]["lr"] = rate
            cross_entropy_step(expected.models[rank], batches[number], expected.optimizers[rank])
            weights[rank] += 1
        expected._average(weights)
    assert_close(wrapper.model.state_dict(), expected.model.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"training_mode": TrainingMode.SHARED_GRADIENTS},
        {"warm_start": 5},
        {"prefetch_buffer": 0},
        {"workers": 3, "average_updaters": False},
    ],
    ids=str,
)
def test_a_balanced_run_counts_every_batch_once_across_a_resume(build, tmp_path, options):
    options = {"checkpoints": tmp_path / "saved", "averaging_frequency": 2, **options}
    wrapper, step, batches = uneven_job(build, tmp_path, 50, **options)
    wrapper.fit(batches, max_batches=23)
    first = step.take()
    wrapper.close()
    wrapper, step, batches = uneven_job(build, tmp_path, 50, **options)
    assert wrapper.fit(batches, resume=True).batches == 27
    assert sorted(number for _, (number, _) in first + step.take()) == list(range(50))


def test_a_balanced_run_survives_a_death(build, tmp_path):
    def step(model, batch, optimizer):
        if int(batch[0]) == 31 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return 1.0

    result = build(network(), workers=3, train_step=step, load_balancing=True).fit(numbered(90))
    assert (result.samples, result.worker_failures) == (90, 1)


def test_joint_steps_cannot_be_balanced(build):
    rule = {"training_mode": TrainingMode.CUSTOM, "gradients_accumulator": sync.OneBitAccumulator()}
    with pytest.raises(ValueError, match="load_balancing has no effect under OneBitAccumulator"):
        build(network(), load_balancing=True, **rule)
