"""Training goes on when workers die. CHAOS_FAULTS sets how many each chaos run has."""

import copy
import functools
import os
import signal
import time

import psutil
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

from paralleltrain import TrainerContext, WorkerError, sync
from paralleltrain.launch import processes
from tests.support.faults import FAULTS, chaos, die, is_first_time
from tests.support.helpers import (
    Journal,
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    network,
    numbered,
    optimizer_state,
)
from tests.support.oracle import Simulation, cross_entropy_step


def dying_once_at(inputs, marker):
    def step(model, batch, optimizer):
        if torch.equal(batch[0], inputs) and is_first_time(marker):
            die()
        return cross_entropy_step(model, batch, optimizer)

    return step


@pytest.fixture
def held_back(monkeypatch):
    """Replacements stay stopped until this is called."""
    start, stopped = processes.start_worker, []

    def start_stopped(launch, inherited):
        process = start(launch, inherited)
        if not launch.endpoints:
            os.kill(process.pid, signal.SIGSTOP)
            stopped.append(process.pid)
        return process

    def release():
        while stopped:
            os.kill(stopped.pop(), signal.SIGCONT)

    monkeypatch.setattr(processes, "start_worker", start_stopped)
    return release


@pytest.mark.parametrize("transport", ["shm", "zmq", "torch"])
def test_survivors_go_on_and_the_newcomer_gets_all_state(build, transport, held_back, tmp_path):
    model, data = network(), loader(96)
    batches, rates = list(data), [0.01 * 0.95**step for step in range(48)]
    three, two = (Simulation(model, adam, workers) for workers in (3, 2))
    options = {"train_step": dying_once_at(batches[7][0], tmp_path / "died"), "optimizer": adam}
    options["scheduler"] = lambda optimizer: StepLR(optimizer, 1, 0.95)
    wrapper = build(model, workers=3, transport=transport, **options)
    first, lost, third = wrapper.worker_pids

    def hand_over(old, new):
        for each, optimizer in zip(new.models, new.optimizers, strict=True):
            each.load_state_dict(old.model.state_dict())
            optimizer.load_state_dict(copy.deepcopy(old.optimizer.state_dict()))

    result = wrapper.fit(data)
    assert (result.batches, result.samples, result.worker_failures) == (24, 96, 1)
    hand_over(three.run(batches[:6], rates=rates), two)
    two.run(batches[6:], first=6, rates=rates)
    assert_close(model.state_dict(), two.model.state_dict())

    held_back()
    assert wrapper.fit(data).worker_failures == 0
    hand_over(two, three)
    three.run(batches, rates=rates[24:])
    assert_close(model.state_dict(), three.model.state_dict())
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(three.optimizer))
    assert wrapper.worker_pids[::2] == [first, third]
    assert not psutil.pid_exists(lost)


def test_a_replacement_joins_in_the_middle_of_a_fit(build, tmp_path):
    def note(model, batch, optimizer):
        if batch[0] == 5 and is_first_time(tmp_path / "died"):
            die()
        return optimizer.param_groups[0]["lr"]

    def until_joined(event):
        seen.extend(journal.take())
        if len({pid for pid, _ in seen}) == 3:
            event.wrapper.stop_fit()

    journal, seen = Journal(tmp_path, note), []
    watch = listener(False, on_round_end=until_joined)
    wrapper = build(network(), train_step=journal, listeners=watch, lr_scaling="linear")
    assert wrapper.fit(numbered(10**6)).worker_failures == 1
    survivor, newcomer = wrapper.worker_pids
    assert {rate for pid, rate in seen if pid == newcomer} == {0.2}
    assert {rate for pid, rate in seen if pid == survivor} <= {0.1, 0.2}


@pytest.mark.parametrize("mode", ["averaging", "shared_gradients"])
def test_a_lone_workers_death_leaves_the_bits_alone(build, tmp_path, mode):
    def run(marker):
        torch.manual_seed(0)
        model, data = network(nn.Dropout()), loader(80)
        step = dying_once_at(list(data)[13][0], marker)
        options = {"train_step": step, "optimizer": adam, "averaging_frequency": 3}
        with build(model, workers=1, training_mode=mode, **options) as wrapper:
            return wrapper.fit(data, 2).worker_failures, model.state_dict()

    (failures, broken), (none, whole) = run(tmp_path / "died"), run(tmp_path / "died")
    assert (failures, none) == (1, 0)
    assert_identical(broken, whole)


def test_a_batch_that_keeps_killing_workers_is_named(build, caplog):
    def step(model, batch, optimizer):
        return os._exit(7) if batch[0] == 5 else 0.0

    wrapper = build(network(), train_step=step, max_worker_failures=2)
    with pytest.raises(WorkerError, match=r"code 7 at batch 5\. Batch 5 has now ended 3 workers"):
        wrapper.fit(numbered(9))
    assert caplog.text.count("Going on from the last completed round") == 2
    assert wrapper.worker_pids == []


def test_deaths_with_progress_between_them_do_not_add_up(build, tmp_path):
    def step(model, batch, optimizer=None):
        time.sleep(0.15 * (batch[0] % 4 == 1).item())  # So that predictions are sent meanwhile.
        if batch[0] % 4 == 3 and is_first_time(tmp_path / f"{int(batch[0])} {model.training}"):
            die()
        return 0.0 if model.training else batch[0]

    wrapper = build(network(), workers=1, train_step=step, predict_step=step, max_worker_failures=1)
    result = wrapper.fit(numbered(12))
    assert (result.batches, result.worker_failures) == (12, 3)
    assert wrapper.predict(numbered(12)).tolist() == list(range(12))


@pytest.mark.parametrize("workers", [1, 2])
def test_the_reported_loss_has_a_dead_workers_part(build, tmp_path, workers):
    def step(model, batch, optimizer):
        if batch[0] == 15 and is_first_time(tmp_path / "died"):
            die()
        return float(batch[0]) ** 2

    result = build(network(), workers=workers, train_step=step).fit(numbered(20))
    assert result.loss == pytest.approx(sum(n**2 for n in range(20)) / 20)


def test_an_exception_is_not_tried_again(build, tmp_path):
    def note(model, batch, optimizer):
        (tmp_path / str(os.getpid())).touch()
        raise ArithmeticError

    with pytest.raises(WorkerError, match="ArithmeticError"):
        build(network(), train_step=note, workers=1).fit(numbered(9))
    assert len(list(tmp_path.iterdir())) == 1


def test_a_silent_worker_is_replaced(build, tmp_path):
    def step(model, batch, optimizer):
        time.sleep(3600 if batch[0] == 3 and is_first_time(tmp_path / "slept") else 0)
        return 0.0

    result = build(network(), train_step=step, timeout=1.5).fit(numbered(9))
    assert result.batches == 9
    assert result.worker_failures >= 1


def test_predictions_stay_whole_and_in_order(build, tmp_path):
    def step(model, batch):
        if batch[0][0] in (30, 60) and is_first_time(tmp_path / str(int(batch[0][0]))):
            die()
        return batch[0]

    wrapper = build(network(), predict_step=step)
    assert wrapper.predict(iter(numbered(101, 3))).tolist() == list(range(101))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_death_under_a_listener_that_evaluates(build):
    def score(event):
        if event.rounds == 2:
            os.kill(event.wrapper.worker_pids[0], signal.SIGKILL)
        counts.append((event.batches, event.wrapper.evaluate(loader(9))["samples"]))

    counts, watch = [], listener(on_round_end=score)
    wrapper = build(network(), listeners=watch, training_mode="shared_gradients")
    result = wrapper.fit(loader(240))
    assert (result.samples, result.worker_failures, len(counts)) == (240, 1, result.rounds)
    assert counts[-1] == (60, 9)


def test_a_checkpoint_of_the_survivors_resumes_on_all(build, tmp_path, held_back):
    def run(**limit):
        step = dying_once_at(list(data)[3][0], tmp_path / "died")
        options = {"training_mode": "shared_gradients", "optimizer": adam, "train_step": step}
        with build(network(), checkpoints=tmp_path / "run", **options) as wrapper:
            return wrapper.fit(data, resume=True, **limit)

    data = loader(80)
    assert run(max_batches=9).worker_failures == 1
    rest = run()
    assert (rest.batches, rest.history[0]["samples"]) == (11, 80)


class Sized(sync.SyncRule):
    def __init__(self, rank, workers):
        self.place = rank, workers

    def exchange(self, round):
        assert self.place == (round.group.rank, round.group.workers)
        round.agreed += 1e-3


class SizedContext(TrainerContext):
    def create(self, rank, workers, accumulator):
        return Sized(rank, workers)


@pytest.mark.parametrize(
    "options",
    [
        {"training_mode": "custom", "trainer_factory": SizedContext()},
        {"training_mode": "custom", "gradients_accumulator": sync.EncodedGradientsAccumulator(3)},
        {"training_mode": "custom", "gradients_accumulator": sync.OneBitAccumulator()},
        {"outer_optimizer": sync.OuterNesterov(momentum=0, bits=8, overlap=True)},
        {"warm_start": 12, "workspace_mode": "none"},
    ],
    ids=["own", "dl4j", "one bit", "overlap", "warm"],
)
def test_every_mode_survives(build, tmp_path, options):
    data = loader(96)
    step = dying_once_at(list(data)[7][0], tmp_path / "died")
    wrapper = build(network(), workers=3, optimizer=adam, train_step=step, **options)
    result = wrapper.fit(data, 2, validation=data)
    assert [each["samples"] for each in result.history] == [96, 96]
    assert (result.batches, result.worker_failures) == (48, 1)


@pytest.mark.timeout(300 + 5 * FAULTS)
@pytest.mark.parametrize(
    ("mode", "transport"),
    [("averaging", "shm"), ("shared_gradients", "zmq")]
    + [("averaging", "zmq"), ("shared_gradients", "torch")] * (FAULTS > 20),
)
def test_chaos(build, tmp_path, mode, transport):
    options = {"workers": 3, "training_mode": mode, "transport": transport, "fresh": True}
    chaos(functools.partial(build, **options), tmp_path, mode)
