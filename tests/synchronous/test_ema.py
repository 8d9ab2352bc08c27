"""`ema` gives what torch's AveragedModel gives in a plain loop, wherever the steps run."""

import copy
import functools
import logging
import os
import random
import signal
import time

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn, update_bn

from paralleltrain import TrainingMode, sync
from paralleltrain.embeddings import HostDeviceMix
from tests.support.faults import Armed, die, is_first_time
from tests.support.helpers import (
    Branching,
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    network,
    weights_of,
)
from tests.support.oracle import cross_entropy_step
from tests.synchronous.cases import IN_THE_DRIVER
from tests.synchronous.test_faults import PHASES, arming

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
DECAY = 0.8
PLACES = {
    "shared weights": {"workers": 3},
    "replicas": {"workers": 2, "transport": "zmq"},
    "train_step": {"workers": 2, "train_step": cross_entropy_step},
    "driver": IN_THE_DRIVER,
}


class Plain:
    """A plain loop over a copy of the model."""

    def __init__(self, model, optimizer=adam, use_buffers=False):
        self.model = copy.deepcopy(model)
        self.optimizer = optimizer(self.model)
        average = get_ema_multi_avg_fn(DECAY)
        self.ema = AveragedModel(self.model, multi_avg_fn=average, use_buffers=use_buffers)

    def train(self, batches):
        for batch in batches:
            cross_entropy_step(self.model, batch, self.optimizer)
            self.ema.update_parameters(self.model)
        return self

    def assert_same(self, ema_model):
        """Integers are always the model's own, where torch's `use_buffers` would round a mean."""
        counts = {n: each for n, each in self.model.named_buffers() if not each.is_floating_point()}
        wanted = self.ema.module.state_dict() | counts
        assert_close(dict(ema_model.state_dict()), dict(wanted), check_device=False)


def with_norm():
    return network(nn.Softsign(), nn.BatchNorm1d(8))


@pytest.mark.sampled("use_buffers", [False, True])
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_it_is_torchs_in_listeners_and_between_calls(synchronous, place, use_buffers):
    def look(event):
        plain.train(batches[seen[-1] % 7 : event.batches])
        seen.append(event.batches)
        plain.assert_same(held)

    model, batches, seen = with_norm(), list(loader(54, 8)), [0]
    plain, watch = Plain(model, use_buffers=use_buffers), listener(on_round_end=look, every_steps=3)
    wrapper = synchronous(
        model, optimizer=adam, ema=(DECAY, use_buffers), listeners=watch, **PLACES[place]
    )
    held = wrapper.ema_model
    assert wrapper.fit(batches, validation=batches).fallback is None
    plain.train(batches[6:]).assert_same(held)
    wrapper.set_listeners()
    with torch.no_grad():
        for each in (model, plain.model):
            each[0].weight.mul_(0.5)
    wrapper.fit(batches)
    wrapper.close()
    plain.train(batches).assert_same(held)
    assert_close(model.state_dict(), plain.model.state_dict())
    assert (seen, wrapper.ema_model is held, held.training) == ([0, 3, 6], True, False)


@pytest.mark.parametrize("place", ["shared weights", "driver", slow("replicas")])
def test_weights_that_are_tied_frozen_unused_or_unfrozen_later(synchronous, place):
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5), network()).double()
    model[2].weight = model[1].weight
    model[0].requires_grad_(False)
    model.register_parameter("unused", nn.Parameter(torch.ones(3).double()))
    plain, data = Plain(model), loader(32, 8)
    wrapper = synchronous(model, optimizer=adam, ema=DECAY, **PLACES[place])
    for first, last in ((False, True), (True, False), (True, True)):
        for each in (model, plain.model):
            each[0].requires_grad_(first), each[3].requires_grad_(last)
        assert wrapper.fit(data).fallback is None
        plain.train(data).assert_same(wrapper.ema_model)
    assert wrapper.ema_model[2].weight is wrapper.ema_model[1].weight


@pytest.mark.parametrize("place", ["shared weights", "driver", slow("replicas")])
def test_it_is_current_between_the_steps_of_the_users_own_loop(synchronous, place):
    def halved(batch):
        return batch[0] / 2, batch[1]

    plain = Plain(model := with_norm())
    options = {"transform_batch": halved, "metrics": "accuracy", **PLACES[place]}
    wrapper = synchronous(model, optimizer=adam, ema=DECAY, **options)
    held = wrapper.ema_model
    for batch in loader(48, 8):
        assert set(wrapper.step(batch).metrics) == {"accuracy"}
        plain.train([halved(batch)]).assert_same(held)


def test_a_shared_weight_without_a_gradient_is_still_averaged(synchronous):
    class Sometimes(Branching):
        steps = 0

        def forward(self, inputs):
            self.steps += 1
            return self.rare(self.body(inputs)) if self.steps % 3 == 2 else self.body(inputs)

    plain, data = Plain(model := Sometimes()), loader(56, 8)
    wrapper = synchronous(model, optimizer=adam, ema=DECAY)
    assert wrapper.fit(data).fallback is None
    plain.train(data).assert_same(wrapper.ema_model)


def test_it_starts_from_what_is_loaded_and_never_writes_to_the_model(here):
    wrapper, data = here(model := with_norm(), ema=DECAY), loader(32, 8)
    model[0].requires_grad_(False)
    model.load_state_dict(with_norm().state_dict())
    assert_identical(wrapper.ema_model.state_dict(), model.state_dict())
    wrapper.fit(data)
    before = weights_of(model)
    update_bn(data, wrapper.ema_model)
    wrapper.ema_model[0].weight.zero_()
    assert_identical(weights_of(model), before)
    assert not torch.equal(wrapper.ema_model[2].running_mean, model[2].running_mean)
    assert here(network()).ema_model is None


@pytest.mark.sampled("place", ["shared weights"], ["driver"])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_it_goes_on_from_an_average_that_is_loaded(synchronous, place, earlier_steps):
    data = list(loader(48, 8))
    plain = Plain(with_norm(), use_buffers=True).train(data)
    wrapper = synchronous(with_norm(), optimizer=adam, ema=(DECAY, True), **PLACES[place])
    for batch in data[:earlier_steps]:
        wrapper.step(batch)
    wrapper.model.load_state_dict(plain.model.state_dict())
    wrapper.optimizer.load_state_dict(copy.deepcopy(plain.optimizer.state_dict()))
    wrapper.ema_model.load_state_dict(plain.ema.module.state_dict())
    for batch in data[:2]:
        wrapper.step(batch)
    plain.train(data[:2]).assert_same(wrapper.ema_model)


def test_lazy_layers_masks_and_sixteen_bits(here):
    model = nn.Sequential(nn.LazyLinear(3, dtype=torch.bfloat16))
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    seen, data = [], [(x.bfloat16(), y) for x, y in loader(160)]
    watch = listener(on_round_end=lambda _: seen.append(model[0].weight.detach().double()))
    wrapper = here(model, ema=(0.999, True), listeners=watch)
    assert nn.parameter.is_lazy(wrapper.ema_model[0].weight)
    wrapper.fit(data)
    wanted = functools.reduce(lambda mean, each: mean.lerp(each, 0.001), seen)
    assert_identical(wrapper.ema_model[0].weight.data, wanted.bfloat16())
    assert not torch.equal(wanted.bfloat16(), seen[0].bfloat16())
    assert_identical(wrapper.ema_model.mask, model.mask)


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 3))
def test_it_moves_once_in_each_step_however_fits_are_cut(here, limits, size):
    model, batch = network(), next(iter(loader(4)))
    plain = Plain(model).train([batch] * sum(limits))
    with here(model, optimizer=adam, ema=DECAY, accumulate=size) as wrapper:
        for limit in limits:
            wrapper.fit([batch] * 4 * size, None, max_steps=limit)
    plain.assert_same(wrapper.ema_model)


def test_a_checkpoint_is_resumed_anywhere(synchronous, tmp_path, caplog):
    start, batches = with_norm(), list(loader(96, 8))
    options = {"optimizer": adam, "checkpoints": tmp_path}
    for number, where in enumerate([*PLACES.values(), {"workers": 2}], 1):
        with synchronous(copy.deepcopy(start), ema=(DECAY, True), **options, **where) as wrapper:
            held = wrapper.ema_model
            wrapper.fit(batches, max_steps=2 * number, resume=True)
        Plain(start, use_buffers=True).train(batches[: 2 * number]).assert_same(held)
    with caplog.at_level(logging.WARNING, "paralleltrain"):
        assert not caplog.text
        synchronous(copy.deepcopy(start), **options, **IN_THE_DRIVER).fit(batches, resume=True)
    assert "add ema(decay)" in caplog.text


def test_it_may_be_added_to_a_run(here, tmp_path):
    start, batches = network(), list(loader(24))
    here(copy.deepcopy(start), optimizer=adam, checkpoints=tmp_path).fit(batches, max_steps=2)
    wrapper = here(copy.deepcopy(start), optimizer=adam, checkpoints=tmp_path, ema=DECAY)
    wrapper.fit(batches, resume=True)
    plain = Plain(start).train(batches[:2])
    plain.ema.n_averaged.zero_()
    plain.train(batches[2:]).assert_same(wrapper.ema_model)


DEATHS = [(kind, phase) for kind in PHASES for phase in PHASES[kind]]
QUICK = [("sharded", "stepping")]


@pytest.mark.parametrize("is_after", [False, slow(True)], ids=["before", "after"])
@pytest.mark.parametrize(("kind", "phase"), [d if d in QUICK else slow(*d) for d in DEATHS])
def test_a_worker_dies_in_any_phase(synchronous, tmp_path, kind, phase, is_after):
    optimizer = adam if kind == "sharded" else lambda m: optim.RMSprop(m.parameters(), eps=1e-4)
    model, data = with_norm(), loader(400, 10)
    plain = Plain(model, optimizer, use_buffers=True).train(data)
    loss = Armed(arming, kind, phase, is_after, tmp_path / "died", os.getpid())
    options = {"optimizer": optimizer, "loss": loss, "workers": 3, "prefetch_buffer": 3}
    wrapper = synchronous(model, ema=(DECAY, True), fresh=True, **options)
    result = wrapper.fit(data)
    assert (result.worker_failures, result.fallback) == (1, None)
    plain.assert_same(wrapper.ema_model)


def striking(marks):
    dice = random.Random(0)

    def strike(event):
        if marks and event.batches >= marks[0]:
            marks.pop(0)
            time.sleep(dice.random() / 200)
            os.kill(dice.choice(event.wrapper.worker_pids), signal.SIGKILL)

    return listener(False, on_round_end=strike)


@pytest.mark.slow
def test_workers_die_in_the_middle_of_their_slices(synchronous):
    model, data = network(nn.Linear(8, 20000), nn.Linear(20000, 8)), loader(600)
    optimizer = lambda model: optim.Adam(model.parameters(), lr=1e-5)  # noqa: E731
    plain = Plain(model, optimizer).train(data)
    options = {"listeners": striking(list(range(10, 120, 15))), "prefetch_buffer": 4}
    wrapper = synchronous(
        model, optimizer=optimizer, ema=DECAY, fresh=True, max_worker_failures=20, **options
    )
    assert wrapper.fit(data).worker_failures > 0
    plain.assert_same(wrapper.ema_model)


@pytest.mark.parametrize("place", ["sharded", *map(slow, ["one worker", "a death", "driver"])])
def test_on_devices(synchronous, accelerator, tmp_path, place):
    model, data = with_norm(), loader(400 if place == "a death" else 54, 8)
    plain = Plain(model, use_buffers=True)
    where = {
        "sharded": {"devices": accelerator.devices},
        "one worker": {"devices": accelerator.devices[:1], "workers": 1},
        "a death": {
            "devices": accelerator.devices,
            "fresh": True,
            "loss": Armed(
                arming, "replicated", "committing", False, tmp_path / "died", os.getpid()
            ),
            "prefetch_buffer": 2,
        },
        "driver": IN_THE_DRIVER,
    }[place]
    if place == "driver":
        model.to(accelerator.device)
    wrapper = synchronous(model, optimizer=adam, ema=(DECAY, True), checkpoints=tmp_path, **where)
    for _ in range(2):
        assert wrapper.fit(data, validation=data).fallback is None
        plain.train(data).assert_same(wrapper.ema_model)
    assert (tmp_path / "died").exists() == (place == "a death")
    assert wrapper.ema_model[0].weight.device == model[0].weight.device


class ByRounds:
    """A listener that keeps torch's average of the model that each round leaves."""

    def __init__(self, model):
        self.ema, self.steps = AveragedModel(model), 0

    def on_round_end(self, event):
        self.ema.multi_avg_fn = get_ema_multi_avg_fn(DECAY ** (event.steps - self.steps))
        self.ema.update_parameters(event.model)
        self.steps = event.steps


MODES = {
    "averaging": {"averaging_frequency": 2},
    "shared gradients": {"training_mode": TrainingMode.SHARED_GRADIENTS},
    "whole batches": {"training_mode": TrainingMode.SYNCHRONOUS, "full_batch": False},
    "split batches": {"averaging_frequency": 2, "full_batch": True},
    "outer optimizer": {"outer_optimizer": sync.OuterNesterov(), "transport": "zmq"},
    "warm start": {"warm_start": 4, "accumulate": 2},
}


@pytest.mark.parametrize("mode", [*list(MODES)[:1], *map(slow, list(MODES)[1:])])
def test_in_other_modes_it_follows_the_agreed_weights_and_sends_nothing(build, mode):
    start, data, found = network(), loader(52), []
    watch = ByRounds(start)
    for options in ({"listeners": watch}, {"ema": DECAY}):
        with build(
            model := copy.deepcopy(start), optimizer=adam, seed=0, **MODES[mode], **options
        ) as wrapper:
            found.append((wrapper.fit(data, 2).bytes_sent, weights_of(model)))
    assert_close(wrapper.ema_model.state_dict(), watch.ema.module.state_dict())
    assert found[1][0] == pytest.approx(found[0][0], rel=0.02)
    assert_identical(found[1][1], found[0][1])


@pytest.mark.parametrize("mode", [slow("averaging"), "shared gradients"])
def test_in_other_modes_a_resumed_run_has_the_bits_of_an_unbroken_one(build, tmp_path, mode):
    def run(directory, *limits):
        for limit in limits:
            options = {"seed": 0, "checkpoints": tmp_path / directory, **MODES[mode]}
            with build(copy.deepcopy(start), ema=DECAY, **options) as wrapper:
                wrapper.fit(loader(52), 2, max_batches=limit, resume=True)
        return wrapper.ema_model.state_dict()

    start = network()
    assert_identical(run("broken", 1, 7, None), run("unbroken", None))


@pytest.mark.slow
@pytest.mark.parametrize("on_devices", [False, True])
def test_with_averaging_it_survives_a_death(build, request, tmp_path, on_devices):
    """The weights fall by 1 in every step of every worker, however many there are."""

    def step(model, batch, optimizer):
        model.weight.data -= 1
        if model.weight[0, 0] < -20 and is_first_time(tmp_path / "died"):
            die()
        return 0.0

    model, rounds = nn.Linear(5, 3).double(), []
    devices = request.getfixturevalue("accelerator").devices if on_devices else ["cpu"]
    watch = listener(False, on_round_end=lambda event: rounds.append(event.steps))
    options = {"listeners": watch, "prefetch_buffer": 2, "devices": devices}
    first = model.weight[0, 0].item()
    wrapper = build(model, train_step=step, ema=0.99, fresh=True, **options)
    assert wrapper.fit(loader(400)).worker_failures == 1
    wrapper.close()
    wanted = first - 1
    for number in range(1, len(rounds)):
        kept = 0.99 ** (rounds[number] - rounds[number - 1])
        wanted = wanted * kept + (first - number - 1) * (1 - kept)
    assert wrapper.ema_model.weight[0, 0].item() == pytest.approx(wanted, rel=1e-9)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"ema": 1}, "below 1"),
        ({"ema": 0.9, "table_placement": HostDeviceMix()}, "table_placement"),
    ],
)
def test_what_cannot_be_averaged_is_refused(build, options, text):
    with pytest.raises(ValueError, match=text):
        build(network(), **options)
