"""What a step changes ends as in a plain loop, or a mode that would lose it refuses the step."""

import copy
import itertools
import random
from random import random as draw

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from paralleltrain import DivergedError, SideEffectError, StepResult
from tests.reach.modes import SPLIT, both_modes, step_with
from tests.support.helpers import (
    assert_close,
    assert_identical,
    listener,
    loader,
    network,
    weights_of,
)
from tests.support.oracle import Simulation, cross_entropy_step, plain_loop
from tests.synchronous.cases import IN_THE_DRIVER


def change_of(kind, model):
    """A function that makes a change, and one that reads what it has changed."""
    teacher, log, counter, total = copy.deepcopy(model), [], itertools.count(), 0
    table, ids = np.zeros(3), iter(range(5000))
    model.plain, scheduler = torch.zeros(()), torch.optim.lr_scheduler.StepLR
    model.register_buffer("graph", torch.eye(3).to_sparse(), persistent=False)
    scheduler = scheduler(torch.optim.SGD(teacher.parameters()), 1)
    scheduler.optimizer.step()

    def count():
        nonlocal total
        total += 1

    return {
        "log": (lambda: log.append(1), lambda: len(log)),
        "total": (count, lambda: total),
        "counter": (lambda: next(counter), lambda: repr(counter)),
        "ids": (lambda: next(ids), lambda: len(list(ids))),
        "table": (lambda: np.add(table, 1, out=table), table.tolist),
        "teacher.0.bias": (lambda: teacher[0].bias.data.add_(1), teacher[0].bias.tolist),
        "model.plain": (lambda: model.plain.add_(1), model.plain.item),
        "model.graph": (lambda: model.graph.mul_(2), lambda: model.graph.sum().item()),
        "scheduler": (lambda: scheduler.step(), lambda: scheduler.last_epoch),
    }[kind]


KINDS = ("log", "total", "counter", "ids", "table", "teacher.0.bias", "model.plain", "model.graph")
KINDS += ("scheduler",)


def changing(kind, is_due):
    torch.manual_seed(0)
    model = network()
    change, read = change_of(kind, model)
    model.calls = 0

    def step(model, batch, optimizer):
        model.calls += 1
        if is_due(model.calls):
            change()
        return cross_entropy_step(model, batch, optimizer)

    return model, step, read


@pytest.mark.parametrize("kind", KINDS)
def test_a_rare_change_between_trials_is_a_plain_loops(build, kind):
    wanted, step, read_wanted = changing(kind, lambda calls: calls in (11, 13))
    plain_loop(wanted, torch.optim.SGD(wanted.parameters(), lr=0.1), loader(56), step=step)
    model, step, read = changing(kind, lambda calls: calls in (11, 13))
    assert build(model, train_step=step, **SPLIT).fit(loader(56)).fallback
    assert read() == read_wanted()
    assert_close(model.state_dict(), wanted.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_averaging_refuses_the_first_step_that_would_lose_a_change(build, kind):
    model, step, _ = changing(kind, lambda _: True)
    before = weights_of(model)
    with pytest.raises(SideEffectError, match=f"changes {kind}"):
        build(model, train_step=step).fit(loader(16))
    assert_identical(model.state_dict(), before)


CHANGES_OF_LAYERS = {
    "mode": lambda model: model[1].eval(),
    "freezing": lambda model: model[0].requires_grad_(False),
    "layer": lambda model: model.__setitem__(2, nn.ReLU()),
    "hook": lambda model: model[2].register_forward_hook(lambda *given: 2 * given[2]),
}


@both_modes
@pytest.mark.parametrize("kind", CHANGES_OF_LAYERS)
def test_a_steps_change_to_the_layers_lasts(build, mode, kind):
    def step(model, batch, optimizer):
        model.calls += 1
        if model.calls == 3:
            CHANGES_OF_LAYERS[kind](model)
        return cross_entropy_step(model, batch, optimizer)

    wanted = network(nn.BatchNorm1d(8))
    wanted.calls = 0
    wrapper = build(model := copy.deepcopy(wanted), train_step=step, **mode)
    if mode is not SPLIT and kind in ("layer", "hook"):
        with pytest.raises(SideEffectError, match="layers or hooks"):
            wrapper.fit(loader(20))
        return
    plain_loop(wanted, torch.optim.SGD(wanted.parameters(), lr=0.1), loader(20), 2, step=step)
    for _ in range(2):
        wrapper.fit(loader(20))
        wrapper.close()
    assert_close(model.state_dict(), wanted.state_dict())


class Remembering(nn.Module):
    def __init__(self, carries):
        super().__init__()
        self.layers, self.carries, self.mask, self.last = network(), carries, None, None

    def forward(self, inputs):
        if self.mask is None:
            self.mask = torch.arange(5) > 0
        if self.carries and self.last is not None:
            inputs = inputs + self.last[0]
        self.last = (inputs.detach(),)
        return self.layers(inputs * self.mask)


def test_averaging_allows_a_cache_a_cast_and_a_kept_activation(build):
    def step(model, batch, optimizer):
        teacher.eval().float()(batch[0].float())
        return cross_entropy_step(wrapped, batch, optimizer)

    model, teacher, batches = Remembering(False), network(nn.BatchNorm1d(8)), list(loader(24))
    wanted = Simulation(model, lambda each: torch.optim.SGD(each.parameters(), lr=0.1), 2)
    wrapped = nn.Sequential(model)
    build(model, train_step=step).fit(batches)
    assert_close(model.state_dict(), wanted.run(batches).model.state_dict())
    assert_identical((model.mask, model.last), (wanted.model.mask, (batches[4][0],)))


def test_averaging_refuses_a_carried_state_unless_one_worker_has_every_batch(build):
    with pytest.raises(SideEffectError, match=r"changes model\.last"):
        build(Remembering(True), averaging_frequency=4).fit(loader(32))
    wanted = Remembering(True)
    wrapper = build(model := copy.deepcopy(wanted), workers=1)
    plain_loop(wanted, torch.optim.SGD(wanted.parameters(), lr=0.1), loader(16), 2)
    for _ in range(2):
        wrapper.fit(loader(16))
    assert_close((model.state_dict(), model.last), (wanted.state_dict(), wanted.last))


def test_generators_that_a_job_holds_draw_anew_on_each_worker_and_in_each_call(build, capsys):
    def step(*_):
        numbers = torch.rand((), generator=own).item(), new.random(), old.rand(), plain.random()
        print(*numbers, draw())
        return 0.0

    own, plain = torch.Generator().manual_seed(0), random.Random(0)
    new, old = np.random.default_rng(0), np.random.RandomState(0)
    wrapper = build(network(), train_step=step)
    for _ in range(2):
        wrapper.fit(loader(16))
    assert len(set(capsys.readouterr().out.split())) == 2 * 4 * 5


@pytest.mark.parametrize("mode", [SPLIT, {}], ids=["synchronous", "averaging"])
def test_what_an_evaluation_collects_is_complete_and_in_order(build, mode):
    def score(model, batch):
        if batch[0][0, 0] in wanted_firsts[3:]:
            firsts.append(batch[0][0, 0].item())
        return cross_entropy(model(batch[0]), batch[1])

    model, batches, firsts, activations = network(), list(loader(32)), [], []
    wanted_firsts = [each[0][0, 0].item() for each in batches]
    wanted = sum(cross_entropy(model(x), y).item() for x, y in batches) / 8
    wrapper = build(model, eval_step=score, **mode)
    for _ in range(3):
        assert wrapper.evaluate(batches) == {"loss": pytest.approx(wanted), "samples": 32}
    assert firsts == wanted_firsts[3:] * 3
    with model[0].register_forward_hook(lambda *given: activations.append(given[2])):
        wrapper.predict(batches)
    assert_close(activations, [model[0](x).detach() for x, _ in batches])
    assert wrapper.fit(batches).fallback is None


@pytest.mark.parametrize(
    "save",
    [lambda *given: torch.save(*given), lambda _, path: path.write_text("")],
    ids=["torch", "open"],
)
def test_a_step_writes_each_file_once(build, tmp_path, save):
    def step(model, batch, optimizer):
        model.calls += 1
        if model.calls % 3 == 0:
            save(batch[0], tmp_path / f"{model.calls}-{len(batch[0])}")
        return cross_entropy_step(model, batch, optimizer)

    model = network()
    model.calls = 0
    assert "writes to" in build(model, train_step=step, **SPLIT).fit(loader(24)).fallback
    assert sorted(each.name for each in tmp_path.iterdir()) == ["3-4", "6-4"]


def with_outsiders():
    torch.manual_seed(0)
    model, head = network(), nn.Sequential(nn.Linear(3, 3), nn.Softsign()).double()
    scale = torch.zeros((), dtype=torch.float64, requires_grad=True)
    trained = [*model.parameters(), *head.parameters(), scale]

    def loss(output, target):
        return cross_entropy(head(output) * scale.exp(), target)

    return model, torch.optim.SGD(trained, lr=0.1, momentum=0.9), loss, trained


@both_modes
def test_tensors_and_networks_outside_the_model_are_trained_and_resumed(build, mode, tmp_path):
    model, optimizer, loss, wanted = with_outsiders()
    plain_loop(model, optimizer, loader(16), 2, step=step_with(loss))
    for epochs in (1, 2):
        model, optimizer, loss, trained = with_outsiders()
        with build(model, optimizer=optimizer, loss=loss, checkpoints=tmp_path, **mode) as wrapper:
            assert wrapper.fit(loader(16), epochs, resume=True).fallback is None
    assert_close(trained, wanted)


def with_other_state():
    torch.manual_seed(0)
    model, history, weight = Remembering(True), [], 1.0
    teacher, noise = network(), torch.Generator().manual_seed(1)
    teachers = torch.optim.Adam(teacher.parameters())

    def step(model, batch, optimizer):
        nonlocal weight
        inputs = batch[0] + torch.randn(batch[0].shape, generator=noise) * weight
        loss = step_with(cross_entropy)(model, (inputs, teacher(inputs).softmax(1)), optimizer)
        for own, other in zip(teacher.parameters(), model.parameters(), strict=True):
            own.data.lerp_(other.data, 0.1)
        teacher(inputs).square().mean().backward()
        teachers.step()
        teachers.zero_grad()
        weight *= 0.9
        history.append(loss.item())
        return StepResult(loss)

    return model, step, lambda: (model.state_dict(), teacher.state_dict(), history, weight)


def test_a_checkpoint_holds_what_a_step_has_changed_outside_the_model(build, tmp_path):
    model, step, wanted = with_other_state()
    plain_loop(model, torch.optim.SGD(model.parameters(), lr=0.1), loader(16), 3, step=step)
    for epochs in (1, 2, 3):
        model, step, read = with_other_state()
        with build(model, train_step=step, checkpoints=tmp_path, **SPLIT) as wrapper:
            wrapper.fit(loader(16), epochs, resume=True)
    assert_close(read(), wanted())


@pytest.mark.parametrize("where", [{}, SPLIT, SPLIT | IN_THE_DRIVER], ids=str)
def test_a_buffer_that_becomes_nan_ends_the_fit(build, where):
    def spoil(layer, _):
        layer.calls += 1
        layer.average.add_(torch.nan if layer.calls == 3 else 1)

    model = network()
    model.calls = 0
    model.register_buffer("average", torch.zeros(2))
    model.register_buffer("mask", torch.tensor([-torch.inf, torch.nan]))
    model.register_forward_pre_hook(spoil)
    with pytest.raises(DivergedError, match="buffer average"):
        build(model, **where).fit(loader(32))
    assert where.get("workers", 2) is None or model.average.tolist() == [2, 2]


def test_a_checkpoint_holds_what_a_listener_has_changed(build, tmp_path):
    def run(folder, epochs):
        torch.manual_seed(0)
        average, rounds = torch.optim.swa_utils.AveragedModel(model := network()), []
        hook = listener(on_round_end=lambda _: rounds.append(average.update_parameters(model)))
        options = {"listeners": hook, "checkpoints": tmp_path / folder, **SPLIT, **IN_THE_DRIVER}
        build(model, **options).fit(loader(16), epochs, resume=True)
        return average.state_dict(), len(rounds)

    run("resumed", 1)
    assert_identical(run("resumed", 2), run("unbroken", 2))


def test_a_printed_count_is_the_whole_batchs(build, capsys):
    def step(model, batch, optimizer):
        print(f"{int((batch[1] >= 0).sum())}/{len(batch[1])}")
        return cross_entropy_step(model, batch, optimizer)

    assert "prints" in build(network(), train_step=step, **SPLIT).fit(loader(16, 8)).fallback
    assert capsys.readouterr().out.split() == ["8/8", "8/8"]


@both_modes
def test_resuming_on_the_same_wrapper_keeps_what_was_changed_between_fits(build, mode, tmp_path):
    def change(model, optimizer):
        model[0].weight.data.mul_(0.5)
        optimizer.param_groups[0]["lr"] /= 2

    wanted = copy.deepcopy(model := network())
    optimizer = torch.optim.SGD(wanted.parameters(), lr=0.1)
    wrapper = build(model, checkpoints=tmp_path, **mode)
    for epochs in (1, 2, 3):
        plain_loop(wanted, optimizer, loader(16))
        change(wanted, optimizer)
        wrapper.fit(loader(16), epochs, resume=True)
        change(model, wrapper.optimizer)
    assert_close(model.state_dict(), wanted.state_dict())
