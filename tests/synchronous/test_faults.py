"""The result stays a plain loop's when workers die or join, and when a checkpoint is resumed."""

import functools
import os
import random
import signal
import time

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

from paralleltrain import TrainingMode
from paralleltrain.protocol import control_block, synchronous
from paralleltrain.state import shared_weights
from paralleltrain.worker import exchange, replica, rounds
from paralleltrain.worker.splitting import trial
from paralleltrain.worker.strategies import gradient_mean, replicated, sharded
from tests.support.faults import Armed, die, is_first_time
from tests.support.helpers import listener
from tests.synchronous.cases import (
    CASES,
    IN_THE_DRIVER,
    Case,
    Counting,
    assert_same,
    network,
    with_options,
)

COMMON = {
    "exchanging": (exchange.Exchange, "gather"),
    "trying": (trial.Trial, "_split_pass"),
    "voting": (rounds.Rounds, "_vote"),
    "staging": (replicated.Replicated, "snapshot"),
    "saving changes": (synchronous.ChangeStore, "write"),
    "committing": (control_block.WorkerStatus, "commit"),
    "settling": (replica.Replica, "end_segment"),
}
PHASES = {
    "sharded": COMMON
    | {
        "deciding": (sharded.Sharded, "step_weights"),
        "planning": (shared_weights.SharedWeights, "plan_step"),
        "stepping": (shared_weights.SharedWeights, "step_slice"),
    },
    "replicated": COMMON
    | {
        "averaging": (gradient_mean.GradientAverager, "_store"),
        "stepping": (replicated.Replicated, "optimizer_step"),
    },
}
OPTIMIZERS = {"sharded": with_options(optim.Adam), "replicated": with_options(optim.RMSprop)}


def model_with_state():
    return nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), Counting())


def arming(kind, phase, is_after, marker, driver):
    """Runs on a worker as it unpickles the job. The victim is the first to get to the phase."""
    owner, name = PHASES[kind][phase]
    usual, calls = getattr(owner, name), iter(range(1 << 30))
    patience = {"trying": 2, "settling": 0, "exchanging": 70}.get(phase, 1)

    def dying(*given, **named):
        if next(calls) >= patience and is_first_time(marker):
            die(is_after and usual(*given, **named))
        return usual(*given, **named)

    if os.getpid() != driver and not marker.exists():
        setattr(owner, name, dying)
    return Armed()


@pytest.mark.sampled("is_after", [False, True])
@pytest.mark.parametrize("is_after", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(("kind", "phase"), [(k, each) for k in PHASES for each in PHASES[k]])
def test_a_worker_dies_in_any_phase(synchronous, tmp_path, kind, phase, is_after):
    schedule = functools.partial(optim.lr_scheduler.ExponentialLR, gamma=0.97)
    case = Case(model_with_state, optimizer=OPTIMIZERS[kind], scheduler=schedule)
    model, options, batches = case.made()
    options["loss"] = Armed(arming, kind, phase, is_after, tmp_path / "died", os.getpid())
    wrapper = synchronous(model, **options, workers=3, fresh=True, prefetch_buffer=3)
    result = wrapper.fit(batches)
    wanted, _, optimizer, _ = case.plain_loop()
    assert (result.worker_failures, result.fallback, result.batches) == (1, None, 50)
    assert_same(model, wanted)
    assert_same(wrapper.optimizer, optimizer)
    assert model[2].calls == 50


@pytest.mark.parametrize("name", ["step with a closure", "step that sets the rate", "sparse adam"])
def test_all_workers_die_at_once(synchronous, name):
    model, options, batches = CASES[name].made()
    marks = [20]

    def strike(event):
        if marks and event.batches >= marks[0]:
            marks.pop()
            for pid in event.wrapper.worker_pids:
                os.kill(pid, signal.SIGKILL)

    striking = listener(False, on_round_end=strike)
    wrapper = synchronous(model, **options, fresh=True, prefetch_buffer=2, listeners=striking)
    result = wrapper.fit(batches)
    assert (result.worker_failures, result.fallback) == (2, None)
    assert_same(model, CASES[name].plain_loop()[0])


def test_workers_die_in_the_middle_of_their_slices(synchronous):
    """With so many weights for so few samples, much of the time goes into the update."""
    case = Case(
        lambda: network(nn.Linear(8, 20000), nn.Linear(20000, 8)),
        optimizer=with_options(optim.Adam, lr=1e-5),
        sizes=(4,),
    )
    model, options, batches = case.made(150)
    marks, dice = list(range(10, 120, 15)), random.Random(0)

    def strike(event):
        if marks and event.batches >= marks[0]:
            marks.pop(0)
            time.sleep(dice.random() / 200)
            os.kill(dice.choice(event.wrapper.worker_pids), signal.SIGKILL)

    options |= {"listeners": listener(False, on_round_end=strike), "prefetch_buffer": 4}
    result = synchronous(model, **options, fresh=True, max_worker_failures=20).fit(batches)
    assert result.worker_failures > 0
    assert_same(model, case.plain_loop(150)[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch norm of images", "step with two optimizers"])
def test_a_remote_host_joins_and_leaves(cluster, name):
    case, sent = CASES[name], []

    def follow(event):
        sent.append(event.bytes_sent)
        if not cluster.hosts and event.batches > 5:
            cluster.add(2)
        if not event.bytes_sent:
            time.sleep(0.1)
        elif len(set(sent)) == 20:
            cluster.hosts[0].leave()
        elif len(set(sent[-10:])) == 1:
            event.wrapper.stop_fit()

    model, options, batches = case.made(1000)
    options |= {"listeners": listener(on_round_end=follow), "averaging_frequency": None}
    result = cluster.build(model, 1, **options).fit(batches)
    assert (result.fallback, len(set(sent)) >= 20) == (None, True)
    assert_same(model, case.plain_loop(result.batches)[0])


@pytest.mark.parametrize("name", ["schedule", "accumulation", "counters", "step with a closure"])
def test_a_checkpoint_is_resumed_on_other_workers(synchronous, tmp_path, name):
    case, done = CASES[name], 0
    for where in ({"workers": 2}, {"workers": 3}, IN_THE_DRIVER, {"workers": 1}, {"workers": 5}):
        model, options, batches = case.made()
        done += len(batches) // 5
        with synchronous(model, **options, **where, checkpoints=tmp_path) as wrapper:
            assert wrapper.fit(batches, max_batches=done, resume=True).fallback is None
    wanted, _, optimizer, _ = case.plain_loop()
    assert_same(model, wanted)
    assert_same(wrapper.optimizer, optimizer)


@pytest.mark.parametrize("where", [{}, {"transport": "zmq"}, IN_THE_DRIVER], ids=str)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(synchronous, tmp_path, where):
    def run(directory, *limits):
        for limit in limits:
            model, options, batches = Case(lambda: network(nn.Dropout(0.3))).made(20)
            with synchronous(model, **options, **where, seed=3, checkpoints=directory) as wrapper:
                wrapper.fit(batches, None, max_batches=limit, resume=True)
        return model

    assert_same(run(tmp_path / "a", 7, 23, 30), run(tmp_path / "b", 30), tolerance=0)


def test_a_checkpoint_of_averaging_in_mid_round_goes_on_synchronously(synchronous, build, tmp_path):
    model, options, batches = Case().made(10)
    with build(model, **options, checkpoints=tmp_path) as first:
        first.fit(batches, max_batches=3)
    resumed, options, _ = Case().made(10)
    result = synchronous(resumed, **options, checkpoints=tmp_path).fit(batches, resume=True)
    for inputs, labels in batches[3:]:
        first.optimizer.zero_grad()
        functional.cross_entropy(model(inputs), labels).backward()
        first.optimizer.step()
    assert result.batches == 7
    assert_same(resumed, model)


def test_whole_batches_give_the_step_of_ddp(build):
    model, options, batches = Case(sizes=(8,)).made(12)
    wrapper = build(model, **options, training_mode=TrainingMode.SYNCHRONOUS, full_batch=False)
    wrapper.fit(batches)
    wanted, options, _ = Case().made(0)
    optimizer = options["optimizer"](wanted)
    for pair in zip(batches[::2], batches[1::2], strict=True):
        inputs, labels = map(torch.cat, zip(*pair, strict=True))
        optimizer.zero_grad()
        functional.cross_entropy(wanted(inputs), labels).backward()
        optimizer.step()
    assert_same(model, wanted)
