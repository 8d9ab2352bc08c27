"""Under `accumulate`, a train_step gives what it would give for the step's batches joined."""

import copy
import functools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from paralleltrain import TrainingMode, WorkerError
from paralleltrain.embeddings import HostDeviceMix
from tests.support.oracle import Simulation
from tests.synchronous.cases import (
    IN_THE_DRIVER,
    assert_same,
    classes,
    ids,
    momentum,
    network,
    some_ignored,
)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
PLACES = [{"workers": 2}, IN_THE_DRIVER, slow({"workers": 1}), slow({"workers": 5})]


def clipping(model, batch, optimizer, reduction="mean"):
    model.zero_grad()
    loss = cross_entropy(model(batch[0]), batch[1], reduction=reduction)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.3 if reduction == "mean" else 9)
    optimizer.step()
    return loss


def clearing_last(model, batch, optimizer):
    inputs = batch[0].clone().requires_grad_()
    loss = cross_entropy(checkpoint(model, inputs, use_reentrant=True), batch[1])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    return loss


def by_closure(model, batch, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        return loss

    return optimizer.step(closure)


def in_two_passes(model, batch, optimizer):
    optimizer.zero_grad()
    for scale in (1.0, 0.5):
        loss = cross_entropy(model(batch[0] * scale), batch[1])
        loss.backward()
    optimizer.step()
    return loss


def with_two_optimizers(model, batch, optimizers):
    for name, network_ in model.items():
        model.zero_grad()
        loss = cross_entropy(network_(batch[0]), batch[1])
        loss.backward()
        optimizers[name].step()
    return loss


def joined(batches, size=3):
    groups = (batches[at : at + size] for at in range(0, len(batches), size))
    return [tuple(map(torch.cat, zip(*each, strict=True))) for each in groups]


def uneven(make, count=11):
    return [make((13, 9, 6, 11)[number % 4]) for number in range(count)]


STEPS = {
    "clipping tokens": (clipping, some_ignored),
    "a sum": (functools.partial(clipping, reduction="sum"), classes),
    "clearing last": (clearing_last, classes),
    "closure": (by_closure, some_ignored),
    "two passes": (in_two_passes, classes),
}


@pytest.mark.parametrize("where", PLACES, ids=str)
@pytest.mark.sampled("name", ["clipping tokens"], list(STEPS)[1:3], list(STEPS)[3:])
@pytest.mark.parametrize("name", STEPS)
def test_the_step_is_that_of_the_joined_batch(synchronous, name, where):
    (step, make), model = STEPS[name], network().double()
    wanted, batches = copy.deepcopy(model), uneven(make)
    schedule = functools.partial(optim.lr_scheduler.ExponentialLR, gamma=0.8)
    options = {"optimizer": momentum, "scheduler": schedule, "train_step": step, **where}
    result = synchronous(model, accumulate=3, **options).fit(batches)
    scheduler = schedule(optimizer := momentum(wanted))
    for batch in joined(batches):
        step(wanted, batch, optimizer)
        scheduler.step()
    assert (result.fallback, result.steps, result.batches) == (None, 4, 11)
    assert_same(model, wanted)


@pytest.mark.parametrize("where", PLACES[:2], ids=str)
def test_each_optimizer_gets_its_own_sum(synchronous, where):
    model, batches = nn.ModuleDict({"a": network(), "b": network()}).double(), uneven(some_ignored)
    wanted = copy.deepcopy(model)
    own, plain = ({name: momentum(part) for name, part in m.items()} for m in (model, wanted))
    wrapper = synchronous(
        model, optimizer=own, train_step=with_two_optimizers, accumulate=3, **where
    )
    assert wrapper.fit(batches).fallback is None
    for batch in joined(batches):
        with_two_optimizers(wanted, batch, plain)
    assert_same(model, wanted)


@pytest.mark.parametrize("where", PLACES[:2], ids=str)
def test_batch_weight_gives_the_usual_loop_with_batch_norm(synchronous, where):
    model, batches = network(nn.BatchNorm1d(8)).double(), uneven(some_ignored, 12)
    wanted = copy.deepcopy(model)
    options = {"optimizer": momentum, "train_step": clipping, "batch_weight": lambda _: 1, **where}
    assert synchronous(model, accumulate=3, **options).fit(batches).fallback is None
    optimizer = momentum(wanted)
    for number, (inputs, labels) in enumerate(batches, 1):
        (cross_entropy(wanted(inputs), labels) / 3).backward()
        if number % 3 == 0:
            nn.utils.clip_grad_norm_(wanted.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model, wanted)


def scaled(scaler, model, batch, optimizer):
    optimizer.zero_grad()
    loss = cross_entropy(model(batch[0]), batch[1])
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    scaler.step(optimizer)
    scaler.update()
    return loss


@pytest.mark.parametrize("where", PLACES[:2], ids=str)
def test_a_loss_scale_moves_once_in_a_step(synchronous, where):
    model, batches = network().double(), uneven(classes, 15)
    wanted, scalers = copy.deepcopy(model), [torch.amp.GradScaler("cpu", growth_interval=2)]
    scalers.append(copy.deepcopy(scalers[0]))
    options = {"optimizer": momentum, "train_step": functools.partial(scaled, scalers[0]), **where}
    assert synchronous(model, accumulate=3, **options).fit(batches).fallback is None
    optimizer = momentum(wanted)
    for batch in joined(batches):
        scaled(scalers[1], wanted, batch, optimizer)
    assert scalers[0].state_dict() == scalers[1].state_dict()
    assert_same(model, wanted)


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(1, 5), min_size=1, max_size=9), st.integers(2, 4))
def test_skipped_batches_count_for_nothing(here, sizes, size):
    def step(model, batch, optimizer):
        return None if len(batch[0]) < 3 else by_closure(model, batch, optimizer)

    model, batches = network().double(), list(map(classes, sizes))
    wanted = copy.deepcopy(model)
    with here(model, optimizer=momentum, train_step=step, accumulate=size) as wrapper:
        wrapper.fit(batches)
    optimizer = momentum(wanted)
    for at in range(0, len(batches), size):
        for batch in joined([each for each in batches[at : at + size] if len(each[0]) >= 3], size):
            step(wanted, batch, optimizer)
    assert_same(model, wanted)


def test_with_averaging_each_worker_accumulates(build):
    model, batches = network().double(), uneven(classes, 17)
    wanted = Simulation(model, momentum, 2, 2).run(joined(batches), step=clipping).model
    options = {"optimizer": momentum, "train_step": clipping, "averaging_frequency": 2}
    build(model, accumulate=3, **options).fit(batches)
    assert_same(model, wanted)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(40, 5, sparse=True), nn.Linear(5, 4)

    def forward(self, rows):
        return self.head(self.table(rows).sum(1))


@pytest.mark.parametrize(
    "options",
    [
        {"training_mode": TrainingMode.SYNCHRONOUS, "full_batch": False},
        slow({"training_mode": TrainingMode.SYNCHRONOUS}),
        slow({"training_mode": TrainingMode.SHARED_GRADIENTS}),
        slow({"full_batch": True}),
        slow({"table_placement": HostDeviceMix()}),
    ],
    ids=str,
)
def test_every_mode_accumulates_sparse_gradients_as_the_built_in_step_does(build, options):
    model, batches = Bag().double(), uneven(ids, 14)
    wanted = copy.deepcopy(model)
    with build(wanted, accumulate=3, **options) as wrapper:
        wrapper.fit(batches)

    def step(model, batch, optimizer):
        optimizer.zero_grad()
        (loss := cross_entropy(model(batch[0]), batch[1])).backward()
        optimizer.step()
        return loss

    assert build(model, accumulate=3, train_step=step, **options).fit(batches).fallback is None
    assert_same(model, wanted)


@pytest.mark.parametrize("workers", [slow(2), slow(1), None])
def test_on_devices(synchronous, accelerator, workers):
    model, batches = network().double(), uneven(some_ignored)
    wanted, where = copy.deepcopy(model), {"workers": workers}
    if workers is None:
        model.to(accelerator.device)
        where = IN_THE_DRIVER
    devices = {"devices": accelerator.devices[:workers] if workers else None}
    options = {"optimizer": momentum, "train_step": clipping, **where, **devices}
    assert synchronous(model, accumulate=3, **options).fit(batches).fallback is None
    optimizer = momentum(wanted)
    for batch in joined(batches):
        clipping(wanted, batch, optimizer)
    assert_same(model.cpu(), wanted)


def without_backward(model, batch, optimizer):
    loss = cross_entropy(model(batch[0]), batch[1])
    model[0].weight.grad = torch.autograd.grad(loss, model[0].weight)[0]
    optimizer.step()


def without_update(model, batch, optimizer):
    cross_entropy(model(batch[0]), batch[1]).backward()


def irregular(model, batch, optimizer):
    for _ in range(1 + (len(batch[0]) == 9)):
        clipping(model, batch, optimizer)


@pytest.mark.parametrize(
    ("step", "text"),
    [
        (without_backward, "gradients from backward"),
        (without_update, "for every batch"),
        (irregular, "in the same way"),
    ],
)
def test_a_step_that_cannot_accumulate_is_refused_before_it_trains(here, step, text):
    model = network().double()
    before = copy.deepcopy(model)
    with pytest.raises(WorkerError, match=text):
        here(model, train_step=step, accumulate=3).fit(uneven(classes))
    assert_same(model, before)


def test_lbfgs_is_refused(here):
    with pytest.raises(ValueError, match="LBFGS"):
        here(
            network(),
            optimizer=lambda m: optim.LBFGS(m.parameters()),
            train_step=by_closure,
            accumulate=2,
        )
