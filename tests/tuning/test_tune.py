"""`tune`. Where speed decides, sleeping makes the differences far larger than any noise."""

import copy
import os
import re
import threading
import time

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

from paralleltrain import ParallelTrainError, ParallelWrapper, TrainingMode, sync, tune
from paralleltrain.driver import workers as driver
from paralleltrain.tuning import search
from paralleltrain.tuning.trials import Trials
from tests.support.defaults import PlainTwin, named_or_not
from tests.support.helpers import (
    adam,
    assert_identical,
    listener,
    loader,
    network,
    optimizer_state,
    weights_of,
)
from tests.support.oracle import cross_entropy_step


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(search, "usable_cores", lambda: 2)


def builder_for(model, rate=0.01):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    builder = ParallelWrapper.Builder(model).optimizer(optimizer).devices(["cpu"])
    return builder.loss(nn.functional.cross_entropy).progress(False)


def slow_step(model, batch, optimizer):
    time.sleep(0.025)  # On a busy machine, a round itself can take 15 ms.
    return cross_entropy_step(model, batch, optimizer)


def loss_with_nap(seconds):
    def loss(output, target):
        time.sleep(seconds())
        return nn.functional.cross_entropy(output, target)

    return loss


@named_or_not
def test_by_default_it_chooses_by_speed_and_keeps_a_plain_loops_result(capsys, workers):
    plain, data = PlainTwin(), loader(40, 8)
    builder = ParallelWrapper.Builder(plain.model).optimizer(adam).progress(False)
    builder.loss(loss_with_nap(lambda: 0.05 * (torch.get_num_threads() > 1)))
    tune(builder.workers(workers) if workers else builder, data, seconds=0.3)
    assert builder.config.given() == {"progress": False, "workers": 2, "threads_per_worker": 1}
    printed = capsys.readouterr().out
    assert printed.endswith("next time: .workers(2).threads_per_worker(1)\n")
    assert ("default" in printed) is not bool(workers)
    with builder.build() as wrapper:
        assert wrapper.fit(data, 2).fallback is None
    plain.assert_trained(plain.model.state_dict(), data, 2)


def test_it_sets_nothing_where_the_users_process_is_fastest(capsys, lender, monkeypatch):
    monkeypatch.setattr(driver, "Pool", lender)
    own = os.getpid()
    builder = ParallelWrapper.Builder(network()).optimizer(adam)
    tune(
        builder.loss(loss_with_nap(lambda: 0.05 * (os.getpid() != own))), loader(40, 8), seconds=0.1
    )
    assert builder.config.given() == {}
    assert re.search(r"default +default +[\d,]+ +chosen", capsys.readouterr().out)


@pytest.mark.parametrize(("kept", "why"), [([], "The step changes"), ([threading.Lock()], "lock")])
def test_it_sets_nothing_for_a_job_that_cannot_be_split(capsys, kept, why):
    def step(model, batch, optimizer):
        kept.append(0)
        return cross_entropy_step(model, batch, optimizer)

    builder, before = builder_for(network()).train_step(step), list(kept)
    tune(builder, loader(40, 8))
    assert (builder.config.tuned, kept) == (set(), before)
    assert re.match(f"Nothing was chosen, .* own process.*{why}", capsys.readouterr().out)


def test_whole_batches_keep_their_mode_and_rate():
    builder = tune(builder_for(network()).full_batch(False).workers(2), loader(64), seconds=0.1)
    assert builder.config.tuned == {"threads_per_worker"}
    assert builder.config.chosen().training_mode is TrainingMode.SYNCHRONOUS


def test_when_averaging_it_chooses_more_workers_and_a_higher_rate_and_touches_nothing(
    capsys, tmp_path
):
    model, heard = network(nn.BatchNorm1d(8)), []
    data = loader(640, 32, shuffle=True, generator=torch.Generator().manual_seed(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    cross_entropy_step(model, next(iter(data)), optimizer)
    scheduler = OneCycleLR(optimizer, 0.02, total_steps=30)
    builder = builder_for(model).optimizer(optimizer).scheduler(scheduler).train_step(slow_step)
    builder.listeners(listener(on_fit_start=heard.append)).checkpoints(tmp_path / "saved")
    builder.training_mode("averaging")

    def everything():
        states = weights_of(model), optimizer_state(optimizer), optimizer.param_groups[0]["lr"]
        return copy.deepcopy((states, data.generator.get_state(), torch.get_rng_state()))

    before = everything()
    assert tune(builder, data, seconds=4) is builder
    assert_identical(everything(), before)
    assert (scheduler.last_epoch, heard, (tmp_path / "saved").exists()) == (0, [], False)

    printed = capsys.readouterr().out
    assert re.search(r"^ *2 +1 +\d+ +(sqrt|linear) .* chosen$", printed, re.M), printed
    assert re.search(r"2 workers trained [\d.]+ times as many", printed)
    with builder.build() as wrapper:
        assert len(wrapper.worker_pids) == 2
        assert wrapper.fit(data).samples == 640


def test_it_says_when_one_process_is_best(capsys):
    def step(model, batch, optimizer):
        time.sleep(0.002 if torch.get_num_threads() == 2 else 0.02)
        return cross_entropy_step(model, batch, optimizer)

    builder = builder_for(network()).train_step(step).averaging_frequency(2)
    tune(builder, loader(640, 32), seconds=1)
    printed = capsys.readouterr().out
    assert "One process is best" in printed
    assert ".workers(1).threads_per_worker(2).averaging_frequency(2).lr_scaling('none')" in printed


def test_it_makes_rounds_rarer_where_they_are_dear(monkeypatch):
    class Dear(sync.SyncRule):
        def exchange(self, round):
            time.sleep(0.01)

    monkeypatch.setenv("PARALLELTRAIN_WORKERS", "2")
    builder = builder_for(network()).training_mode("custom").gradients_accumulator(Dear())
    chosen = tune(builder.lr_scaling("sqrt").from_env(), loader(640), seconds=1.6).config.chosen()
    assert (chosen.workers, chosen.lr_scaling) == (2, "sqrt")
    assert chosen.averaging_frequency >= 3


def test_trials_start_alike_on_the_same_workers():
    data, settings = loader(64, shuffle=True, generator=torch.Generator()), {"workers": 2}
    trials = Trials(builder_for(network(nn.Dropout())).training_mode("averaging").config, data)
    try:
        first = trials.run(settings, 1, batches=30)
        pids = trials._wrapper.worker_pids
        assert trials.run(settings | {"lr_scaling": "linear"}, 1, batches=30).loss != first.loss
        assert trials.run(settings, 1, batches=30).loss == first.loss
        assert trials._wrapper.worker_pids == pids
    finally:
        trials.close()


def test_a_rate_that_diverges_is_not_chosen(capsys):
    def step(model, batch, optimizer):
        loss = cross_entropy_step(model, batch, optimizer)
        if optimizer.param_groups[0]["lr"] > limit:
            model[0].weight.data.fill_(torch.nan)
        return loss

    def tuned():
        builder = builder_for(network()).train_step(step).workers(2).averaging_frequency(1)
        return tune(builder, loader(64), seconds=0.3)

    limit = 0.011
    assert tuned().config.chosen().lr_scaling == "none"
    assert capsys.readouterr().out.count("diverged") == 2
    limit = 0
    with pytest.raises(ParallelTrainError, match="diverged in every trial"):
        tuned()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda b: (network(), loader(8), 1), "takes a ParallelWrapper.Builder"),
        (lambda b: (ParallelWrapper.Builder(network()), loader(8), 1), "No optimizer"),
        (lambda b: (b, iter(loader(8)), 1), "iterator only once"),
        (lambda b: (b, loader(8).dataset, 1), "iterable of batches"),
        (lambda b: (b, loader(8), 0), "seconds must be"),
        (lambda b: (b, [], 1), "The data is empty"),
        (lambda b: (b.channels_last(True), loader(8), 1), "no 4-D weights"),
    ],
)
def test_mistakes_are_named(arguments, message):
    builder, data, seconds = arguments(builder_for(network()))
    with pytest.raises((TypeError, ValueError), match=message):
        tune(builder, data, seconds=seconds)


def test_it_keeps_the_users_settings_and_chooses_its_own_anew(capsys, caplog, monkeypatch):
    monkeypatch.setenv("PARALLELTRAIN_WORKER", "1")
    builder = builder_for(network()).workers(2).averaging_frequency(2).from_env()
    for _ in range(2):
        tune(builder, loader(64), seconds=0.2)
        printed = capsys.readouterr().out
        assert "Kept as you set them: workers, averaging_frequency." in printed
        assert all(scaling in printed for scaling in ("none", "sqrt", "linear"))
    assert caplog.text.count("PARALLELTRAIN_WORKER is not a setting") == 2
    tune(builder.threads_per_worker(1).lr_scaling("sqrt"), loader(64))
    assert capsys.readouterr().out.startswith("Nothing is left to tune")
