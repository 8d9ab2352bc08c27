"""A loop over `step` gives what the same loop gives in plain PyTorch, wherever steps run."""

import copy
import gc
import io
import os
import random
import signal
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional

from paralleltrain import (
    DataError,
    DivergedError,
    ParallelWrapper,
    StepResult,
    WorkerError,
    WorkspaceMode,
)
from tests.support.helpers import adam, assert_identical, listener, weights_of
from tests.support.oracle import cross_entropy_step
from tests.synchronous.cases import CASES, Case, assert_same, classes, network, numbers
from tests.synchronous.places import CASE, PLACES
from tests.worker.test_steps_on_devices import JOBS, STEPS, assert_never_waits, placed  # noqa: F401

slow = pytest.mark.slow
places = pytest.mark.parametrize(
    "place", ["shared weights", pytest.param("replicas", marks=slow), "driver"]
)
SETTINGS = {"gain": 1.0}
OFFSET = 0.0


class Scaled(nn.Module):
    power = 1.0

    def __init__(self):
        super().__init__()
        self.scale, self.table = 1.0, [1.0]
        self.register_buffer("shift", torch.zeros(8))

    def forward(self, inputs):
        factor = self.scale * self.table[0] * self.power * SETTINGS["gain"]
        return inputs * factor + self.shift + OFFSET


def scaled():
    return network(Scaled(), nn.Softsign(), nn.BatchNorm1d(8))


def unfreeze(model, optimizer, _):
    model[-1].bias.requires_grad_(not model[-1].bias.requires_grad)


def new_head(model, optimizer, _):
    model[-1] = copy.deepcopy(model[-1])
    for group in optimizer.param_groups:
        group["params"] = [p for p in group["params"] if any(p is q for q in model.parameters())]
    optimizer.add_param_group({"params": list(model[-1].parameters()), "lr": 0.003})
    for each in [p for p in optimizer.state if not any(p is q for q in model.parameters())]:
        del optimizer.state[each]


def reload(model, optimizer, _):
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    file.seek(0)
    weights, state = torch.load(file)
    model.load_state_dict({k: v * 0.9 if v.is_floating_point() else v for k, v in weights.items()})
    optimizer.load_state_dict(state)


def clamp(model, *_):
    with torch.no_grad():
        model[0].weight.clamp_(-0.3, 0.3)


HERE = sys.modules[__name__]
#: What a user may do between two steps, given the model, the optimizer and a number near 1.
CHANGES = {
    "rate": lambda m, o, x: o.param_groups[0].update(lr=0.01 * x),
    "clamp": clamp,
    "through data": lambda m, o, x: m[0].weight.data.mul_(x),
    "new data": lambda m, o, x: setattr(m[0].weight, "data", m[0].weight.data * x),
    "buffer": lambda m, o, x: m[1].shift.data.add_(x / 10),
    "attribute": lambda m, o, x: setattr(m[1], "scale", x),
    "list": lambda m, o, x: m[1].table.__setitem__(0, x),
    "class": lambda m, o, x: setattr(Scaled, "power", x),
    "dict": lambda m, o, x: SETTINGS.update(gain=x),
    "global": lambda m, o, x: setattr(HERE, "OFFSET", x - 1),
    "mode": lambda m, o, x: m[3].train(not m[3].training),
    "hook": lambda m, o, x: m[2].register_forward_hook(lambda _, __, output: output * x),
    "freeze": unfreeze,
    "head": new_head,
    "moments": lambda m, o, x: [each["exp_avg"].mul_(x / 2) for each in o.state.values()],
    "reset": lambda m, o, x: o.state.clear(),
    "reload": reload,
}


@pytest.fixture
def reset(monkeypatch):
    # What other test modules assign to libraries could keep the quick look for changes out of use.
    monkeypatch.setattr("paralleltrain.serialization.patches._targets_of_modules", lambda *_: [])

    def reset():
        monkeypatch.setattr(Scaled, "power", 1.0)
        monkeypatch.setattr(HERE, "OFFSET", 0.0)
        monkeypatch.setitem(SETTINGS, "gain", 1.0)

    reset()
    return reset


def both_loops(make_wrapper, case, steps, loop):
    """`loop(model, optimizer, batches, step)` with a wrapper's step, and with a plain one."""
    model, options, batches = case.made(steps)
    wrapper = make_wrapper(model, **options)
    found = loop(model, wrapper.optimizer, batches, lambda batch: wrapper.step(batch).loss)
    plain, options, batches = case.made(steps)
    optimizer = options["optimizer"](plain)
    wanted = loop(plain, optimizer, batches, lambda b: cross_entropy_step(plain, b, optimizer))
    assert found == pytest.approx(wanted, abs=1e-8)
    assert_same(model, plain, 1e-8)
    assert_same(wrapper.optimizer, optimizer, 1e-8)
    return wrapper


@places
def test_a_loop_with_its_own_scheduler_and_validation_gives_the_plain_loops_weights(
    synchronous, place
):
    def loop(model, optimizer, batches, step):
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=len(batches))
        figures = []
        for number, batch in enumerate(batches):
            figures.append(step(batch))
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # Such as that the optimizer has not stepped.
                scheduler.step()
            if number % 4 == 3:
                model.eval()
                with torch.no_grad():
                    figures.append(functional.cross_entropy(model(batch[0]), batch[1]).item())
                model.train()
        return figures

    wrapper = both_loops(lambda m, **o: synchronous(m, **o, **PLACES[place]), CASE, 20, loop)
    assert len(wrapper.worker_pids) == (PLACES[place]["workers"] or 0)


@places
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=slow)])
def test_any_change_between_steps_counts_from_the_next(synchronous, reset, place, seed):
    def loop(model, optimizer, batches, step):
        reset()
        dice, losses = random.Random(seed), []
        changes = dice.sample(sorted(CHANGES), len(CHANGES))
        for number, batch in enumerate(batches):
            losses.append(step(batch))
            if number % 2:  # So that each comes after a step that has found nothing changed.
                CHANGES[changes.pop()](model, optimizer, dice.uniform(0.7, 1.3))
        return [*losses, step(batches[0])]

    def make(model, **options):
        return synchronous(model, **options, **PLACES[place])

    wrapper = both_loops(make, Case(scaled, optimizer=adam), 2 * len(CHANGES), loop)
    assert len(wrapper.worker_pids) == (PLACES[place]["workers"] or 0)


@places
def test_steps_mix_with_the_wrappers_other_calls(synchronous, place):
    model, options, batches = CASE.made(12)
    wrapper = synchronous(model, **options, **PLACES[place])
    for batch in batches[:4]:
        wrapper.step(batch)
        model[0].bias.data.add_(1)
        wanted = copy.deepcopy(model).eval()(batch[0])
        torch.testing.assert_close(wrapper.predict([batch]), wanted)
        model[0].bias.data.sub_(1)
    wrapper.fit(batches[4:8])
    wrapper.step(batches[8])
    wrapper.close()
    for batch in batches[9:]:
        with torch.inference_mode():
            wrapper.step(batch)
    assert_same(model, CASE.plain_loop(12)[0], 1e-7)


@pytest.mark.parametrize("place", ["shared weights", "driver"])
def test_accumulation_clipping_and_the_builders_schedule_are_honoured(synchronous, place):
    case = Case(
        accumulate=3,
        clip_grad_norm=0.3,
        scheduler=lambda optimizer: optim.lr_scheduler.ExponentialLR(optimizer, 0.8),
    )
    model, options, batches = case.made(4)
    wrapper = synchronous(model, **options, **PLACES[place])
    with pytest.raises(ValueError, match=r"accumulate\(3\), step takes all 3"):
        wrapper.step(batches[0])
    groups = [batches[:3], batches[3:5], batches[5:8], batches[8:9], batches[9:]]
    weights = [wrapper.step(*group).weight for group in groups]
    assert weights == [sum(len(each[0]) for each in group) for group in groups]
    plain = case.made(4)[0]
    optimizer = case.optimizer(plain)
    scheduler = case.scheduler(optimizer)
    for group in groups:
        inputs, labels = map(torch.cat, zip(*group, strict=True))
        optimizer.zero_grad()
        functional.cross_entropy(plain(inputs), labels).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        optimizer.step()
        scheduler.step()
    assert_same(model, plain)


@pytest.mark.parametrize("place", ["shared weights", "driver"])
def test_the_batch_hook_metrics_and_the_moving_average_are_honoured(synchronous, place):
    def mixed(batch):
        return 0.8 * batch[0] + 0.2 * batch[0].flip(0), batch[1]

    model, options, batches = Case().made(5)
    plain = copy.deepcopy(model)
    extras = {"transform_batch": mixed, "metrics": ["accuracy"], "ema": 0.5}
    wrapper = synchronous(model, **options, **extras, **PLACES[place])
    optimizer = options["optimizer"](plain)
    average = optim.swa_utils.AveragedModel(plain, avg_fn=lambda old, new, _: (old + new) / 2)
    for batch in batches:
        result, (inputs, labels) = wrapper.step(batch), mixed(batch)
        accuracy = (plain(inputs).argmax(1) == labels).double().mean().item()
        assert result.metrics["accuracy"] == pytest.approx(accuracy)
        assert result.loss == pytest.approx(cross_entropy_step(plain, (inputs, labels), optimizer))
        average.update_parameters(plain)
        assert_same(wrapper.ema_model, average.module)


@slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("place", ["shared weights", "driver"])
def test_any_job_gives_a_plain_loops_result(synchronous, place, name):
    case = CASES[name]
    model, options, batches = case.made(6)
    wrapper, size = synchronous(model, **options, **PLACES[place]), case.accumulate or 1
    for start in range(0, len(batches), size):
        wrapper.step(*batches[start : start + size])
    assert_same(model, case.plain_loop(6)[0], 1e-8)


@pytest.mark.parametrize("place", ["shared weights", "driver"])
def test_a_train_steps_result_comes_back_and_its_optimizer_is_left_as_it_was(synchronous, place):
    case = JOBS["own step"]
    model, options, batches = case.made(3)
    wrapper = synchronous(model, **options, **PLACES[place])
    results = [wrapper.step(each) for each in batches]
    assert [each.loss for each in results] == pytest.approx(case.plain_loop(3)[3])
    assert all(isinstance(each, StepResult) and each.metrics["size"] > 0 for each in results)
    assert "step" not in vars(wrapper.optimizer)


@pytest.mark.parametrize("place", ["shared weights", pytest.param("replicas", marks=slow)])
def test_deaths_between_steps_and_within_one_lose_nothing(synchronous, place, tmp_path):
    driver = os.getpid()

    def loss(output, target):
        if os.getpid() != driver and (tmp_path / str(os.getpid())).exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return functional.cross_entropy(output, target)

    model, options, batches = CASE.made(12)
    wrapper = synchronous(model, **options | {"loss": loss}, **PLACES[place], fresh=True)
    losses, victims = [], []
    for number, batch in enumerate(batches):
        losses.append(wrapper.step(batch).loss)
        if number == 2:
            victims.append(wrapper.worker_pids[0])
            os.kill(victims[0], signal.SIGKILL)
        if number == 6:
            victims.append(wrapper.worker_pids[1])
            (tmp_path / str(victims[1])).touch()
    assert set(victims).isdisjoint(wrapper.worker_pids)
    wanted, _, optimizer, wanted_losses = CASE.plain_loop(12)
    assert losses == pytest.approx(wanted_losses)
    assert_same(model, wanted, 1e-7)
    assert_same(wrapper.optimizer, optimizer, 1e-7)


@pytest.mark.parametrize("place", ["shared weights", "driver"])
def test_a_bad_batch_raises_and_the_loop_can_go_on(synchronous, place):
    case = Case()
    model, options, batches = case.made(6)
    wrapper = synchronous(model, **options, **PLACES[place])
    for number, batch in enumerate(batches):
        wrapper.step(batch)
        if number == 1:
            with pytest.raises(WorkerError, match="shapes"):
                wrapper.step((batch[0][:, :2], batch[1]))
        if number == 3:
            with pytest.raises(DivergedError):
                wrapper.step((batch[0] * torch.nan, batch[1]))
    assert_same(model, case.plain_loop(6)[0])


def test_a_seed_fixes_the_draws_and_the_users_generators_stay_as_they_were(here):
    def run(seed):
        model, options, _ = Case(lambda: network(nn.Dropout(0.5))).made(0)
        wrapper, batch = here(model, **options | {"optimizer": still}, seed=seed), classes(64)
        before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
        losses = [wrapper.step(batch).loss for _ in range(3)]
        assert torch.equal(torch.get_rng_state(), before[0])
        assert (random.getstate(), np.random.get_state()[1].tolist()) == before[1:]
        return losses

    def still(model):
        return optim.SGD(model.parameters(), lr=0)

    assert run(1) == run(1) != run(2)
    assert len(set(run(None))) == 3


def test_workers_take_over_in_the_middle_of_a_loop(here, monkeypatch):
    monkeypatch.setattr("paralleltrain.driver.synchronous.sizing._LEAST_GAIN", 0)
    monkeypatch.setattr("paralleltrain.driver.synchronous.sizing._START_SECONDS", 0.001)
    model, options, batches = CASE.made(30)
    wrapper = here(model, **options)
    for batch in batches:
        wrapper.step(batch)
    assert wrapper.worker_pids or wrapper.placement.workers == 1
    assert_same(model, CASE.plain_loop(30)[0], 1e-7)


def test_without_a_workspace_each_step_gives_its_memory_back(synchronous):
    model, options, batches = CASE.made(2)
    wrapper = synchronous(model, **options, workspace_mode=WorkspaceMode.NONE)
    for batch in batches:
        wrapper.step(batch)
        assert model[0].weight.untyped_storage().resizable()  # It is not in shared memory.
    assert_same(model, CASE.plain_loop(2)[0], 1e-7)


def test_a_wrapper_that_is_dropped_after_a_step_goes_at_once():
    model, options, batches = CASE.made(2)
    builder = ParallelWrapper.Builder(model).optimizer(options["optimizer"]).loss(options["loss"])
    wrapper = builder.build()
    wrapper.step(batches[0])
    gc.disable()
    try:
        reference, wrapper = weakref.ref(wrapper), None
        assert reference() is None
    finally:
        gc.enable()


def by_epoch(optimizer):
    return optim.lr_scheduler.StepLR(optimizer, 1)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"averaging_frequency": 2}, "needs the synchronous mode"),
        ({"full_batch": False}, "needs the synchronous mode"),
        ({"checkpoints": "folder"}, r"checkpoints\(\.\.\.\)"),
        ({"listeners": listener(on_epoch_end=print)}, "has a Listener"),
        ({"scheduler": (by_epoch, "epoch")}, "a StepLR"),
        (
            {"scheduler": lambda each: optim.lr_scheduler.ReduceLROnPlateau(each)},
            "a ReduceLROnPlateau",
        ),
    ],
)
def test_what_a_step_cannot_honour_is_refused_by_name(synchronous, options, named):
    model = network().double()
    wrapper, before = synchronous(model, **options), weights_of(model)
    with pytest.raises(ValueError, match=named):
        wrapper.step(classes(8))
    assert_identical(weights_of(model), before)


def test_a_loop_that_steps_the_builders_scheduler_again_is_stopped(here):
    wrapper = here(network().double(), scheduler=(by_epoch, "step"))
    wrapper.step(classes(8))
    wrapper.scheduler.step()
    with pytest.raises(ValueError, match="has stepped the Builder's StepLR"):
        wrapper.step(classes(8))


def test_wrong_batches_are_refused(here):
    wrapper, (inputs, labels) = here(network().double()), classes(8)
    with pytest.raises(TypeError, match=r"step\(\(inputs, targets\)\)"):
        wrapper.step(inputs, labels)
    with pytest.raises(DataError, match="Detach it"):
        wrapper.step((nn.Linear(6, 6).double()(inputs), labels))
    with pytest.raises(DataError, match="batch"):
        wrapper.step(inputs)
    assert wrapper.step((inputs, labels)).loss > 0


@pytest.mark.parametrize("name", ["usual", "own step"])
def test_on_a_device_only_reading_the_result_waits(placed, accelerator, name):  # noqa: F811
    case = JOBS[name]
    model, options, batches = case.made(STEPS)
    wrapper = placed(model, 0, **options)
    with accelerator.counting() as counted:
        results = [wrapper.step(each) for each in batches]
    assert_never_waits(counted.here)
    wanted, _, _, losses = case.plain_loop(STEPS)
    assert [each.loss for each in results] == pytest.approx(losses)
    assert copy.deepcopy(results[0]).weight == case.count(batches[0])
    assert_same(copy.deepcopy(model).cpu(), wanted)


@pytest.mark.parametrize("later", [0, 4])
def test_on_a_device_divergence_is_raised_late_and_the_weights_stay_good(placed, later):  # noqa: F811
    case = Case(batch=numbers, loss=functional.mse_loss, optimizer=adam)
    model, options, batches = case.made(3)
    wrapper = placed(model, 0, **options)
    for batch in [*batches, (batches[0][0] * torch.nan, batches[0][1])]:
        result = wrapper.step(batch)
    assert np.isnan(result.loss)

    def go_on():
        for _ in range(later):
            wrapper.step(batches[0])
        wrapper.close()

    with pytest.raises(DivergedError, match="batch 3"):
        go_on()
    wanted = case.plain_loop(3)[0]
    assert_same(copy.deepcopy(model).cpu(), wanted)
    assert {float(each["step"]) for each in wrapper.optimizer.state.values()} == {3}


@slow
def test_steps_on_two_devices(placed):  # noqa: F811
    model, options, batches = CASE.made(6)
    wrapper = placed(model, 2, **options)
    losses = [wrapper.step(each).loss for each in batches]
    wanted, _, _, wanted_losses = CASE.plain_loop(6)
    assert losses == pytest.approx(wanted_losses)
    assert_same(model, wanted, 1e-7)
