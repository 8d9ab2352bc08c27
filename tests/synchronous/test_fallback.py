"""What cannot be split exactly trains in the user's process, and still gives the right result."""

import logging
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import DivergedError, StepResult, WorkerError
from tests.synchronous.cases import (
    IN_THE_DRIVER,
    Case,
    assert_same,
    classes,
    network,
    numbers,
    step_with,
    with_rare_term,
)

LOSSES = []
COUNT = 0


class Wrapping(nn.Module):
    """Runs `function(self, inputs)` ahead of a network."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.layers, self.function = network(), function
        self.register_buffer("seen", torch.zeros(6))
        vars(self).update(attributes)

    def forward(self, inputs):
        return self.layers(self.function(self, inputs))


def wrapping(function, **attributes):
    return Case(lambda: Wrapping(function, **{n: each() for n, each in attributes.items()}))


def carrying(model, inputs):
    mixed, model.state = inputs + model.state, inputs.mean(0).detach()
    return mixed


def observing(model, inputs):
    torch.maximum(model.seen, inputs.amax(0), out=model.seen)
    return inputs


def observing_late(model, inputs):
    """No trial falls on step 21, which calls no new function."""
    model.calls += 1
    observing(model, inputs * torch.full((6,), model.calls == 21))
    return inputs


def mixing_late(model, inputs):
    model.calls += 1
    return inputs - inputs.mean(0) if model.calls >= 16 else inputs


def mixing_at_times(model, inputs):
    """No trial is due at a multiple of 10."""
    model.calls += 1
    return inputs if model.calls % 10 else inputs - inputs.mean(0)


def mixing_with_known_code(model, inputs):
    model.calls += 1
    return inputs - inputs.mean(0) * (model.calls > 12)


def mixing_in_a_branch(model, inputs):
    """It calls no function that it has not called before."""
    inputs = inputs - inputs.mean(1, keepdim=True)
    return inputs - inputs.mean(0, keepdim=True) if inputs[:, 0].max() > 2.2 else inputs


def mixing_by_a_mask(model, inputs):
    model.calls += 1
    return inputs - inputs.mean(0) * torch.full((6,), model.calls > 12)


def remembering_size(model, inputs):
    model.size = len(inputs)
    return inputs


def counting_globally(_, inputs):
    global COUNT
    COUNT += 1
    return inputs * (1 + COUNT / 100)


def logging_step(model, batch, optimizer):
    loss = step_with(lambda m, x, y: functional.cross_entropy(m(x), y))(model, batch, optimizer)
    LOSSES.append(loss)
    return loss


def accumulating_step(model, batch, optimizer):
    loss = functional.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    model.calls += 1
    if model.calls % 3 == 0:
        optimizer.step()
        optimizer.zero_grad()
    return loss


def scoring_by_maximum(model, batch, optimizer):
    loss = step_with(lambda m, x, y: functional.cross_entropy(m(x), y))(model, batch, optimizer)
    return StepResult(loss, metrics={"peak": batch[0].max()})


class TimeMajor(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 4)

    def forward(self, inputs):
        return self.lstm(inputs)[0]


def with_hook():
    model = network()
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return model


CASES = {
    "centring": (wrapping(lambda _, x: x - x.mean(0)), "gradient of layers.0.weight"),
    "mixup": (wrapping(lambda _, x: 0.7 * x + 0.3 * x.roll(1, 0)), "mixes the samples"),
    "time-major input": (Case(TimeMajor), "mixes the samples"),
    "fixed size": (
        Case(lambda: Wrapping(lambda _, x: x.view(13, 6)), sizes=(13,)),
        "RuntimeError: shape",
    ),
    "carried state": (wrapping(carrying, state=lambda: torch.zeros(6)), "changes model.state"),
    "observer": (wrapping(observing), "the buffer model.seen"),
    "late observer": (wrapping(observing_late, calls=int), "has changed a buffer"),
    "late mixing": (wrapping(mixing_late, calls=int), "mixes the samples"),
    "mixing at times": (wrapping(mixing_at_times, calls=int), "mixes the samples"),
    "mixing with known code": (wrapping(mixing_with_known_code, calls=int), "mixes the samples"),
    "mixing in a branch": (wrapping(mixing_in_a_branch), "mixes the samples"),
    "rare selection's length": (
        with_rare_term(lambda e, mask: e[mask].sum() / max(len(e[mask]), 1), least=1.7),
        "mixes the samples",
    ),
    "attribute": (wrapping(remembering_size, size=int), "the attribute model.size"),
    "global counter": (wrapping(counting_globally), "test_fallback.COUNT"),
    "global list": (Case(train_step=logging_step), "test_fallback.LOSSES"),
    "own accumulation": (
        Case(lambda: Wrapping(lambda _, x: x, calls=0), train_step=accumulating_step),
        "did not step an optimizer",
    ),
    "metric": (Case(train_step=scoring_by_maximum), "the reported peak"),
    "root of a part": (
        Case(batch=numbers, train_step=step_with(lambda m, x, y: (m(x) - y).norm())),
        "mixes the samples",
    ),
    "gradient hook": (Case(with_hook), "0.weight has a gradient hook"),
    "lock": (wrapping(lambda _, x: x, lock=threading.Lock), "model.lock cannot be pickled"),
}


@pytest.fixture(autouse=True)
def globals_reset():
    global COUNT
    COUNT = 0
    LOSSES.clear()


@pytest.mark.parametrize("name", CASES)
def test_it_gives_a_plain_loops_result_and_says_why(synchronous, name, caplog):
    global COUNT
    case, reason = CASES[name]
    model, options, batches = case.made()
    wrapper = synchronous(model, **options, fresh="global" in name)
    with caplog.at_level(logging.WARNING, "paralleltrain"):
        result = wrapper.fit(batches)
    assert reason in result.fallback
    assert [result.fallback in each.message for each in caplog.records] == [True]
    assert (result.batches, wrapper.worker_pids) == (50, [])
    counted, logged, COUNT = COUNT, LOSSES.copy(), 0
    wanted, _, optimizer, losses = case.plain_loop()
    assert_same(model, wanted)
    assert_same(wrapper.optimizer, optimizer)
    assert getattr(model, "calls", None) == getattr(wanted, "calls", None)
    assert counted == COUNT
    assert logged == pytest.approx(losses if name == "global list" else [], rel=1e-12)


def test_a_late_finding_says_which_steps_had_no_trial(synchronous):
    model, options, batches = wrapping(mixing_by_a_mask, calls=int).made(20)
    assert "The 7 step(s) before" in synchronous(model, **options).fit(batches).fallback


@pytest.mark.filterwarnings("error")
def test_a_step_may_step_its_own_scheduler(synchronous):
    def made():
        model, options, batches = Case().made(6)
        optimizer = options["optimizer"](model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)

        def step(*arguments):
            loss = step_with(lambda m, x, y: functional.cross_entropy(m(x), y))(*arguments)
            scheduler.step()
            return loss

        return model, optimizer, step, batches

    wanted, optimizer, step, batches = made()
    for batch in batches:
        step(wanted, batch, optimizer)
    model, optimizer, step, batches = made()
    wrapper = synchronous(model, optimizer=optimizer, loss=None, train_step=step)
    assert "scheduler()" in wrapper.fit(batches).fallback
    assert_same(model, wanted)


def test_evaluation_and_later_fits_stay_there_too(synchronous):
    case = CASES["centring"][0]
    model, options, batches = case.made(4)
    wrapper = synchronous(model, **options)
    wrapper.fit(batches[:2])
    assert wrapper.fit(batches[2:]).fallback is not None
    wanted = case.plain_loop(4)[0]
    with torch.no_grad():
        torch.testing.assert_close(wrapper.predict(batches[:1]), wanted(batches[0][0]))
    assert model.training
    assert wrapper.worker_pids == []


class Noisy(nn.Module):
    """Dropout, and a draw for each sample, as in a VAE or a diffusion model."""

    def __init__(self):
        super().__init__()
        self.layers = network(nn.Dropout(0.5), nn.BatchNorm1d(8))
        self.attention = nn.MultiheadAttention(2, 1, dropout=0.3, batch_first=True)

    def forward(self, inputs):
        times = torch.randint(1, 9, (len(inputs), 1)) * torch.rand(len(inputs), 1)
        tokens = (inputs + times * torch.randn_like(inputs)).view(-1, 3, 2)
        return self.layers(self.attention(tokens, tokens, tokens)[0].flatten(1))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_draws_for_each_sample_are_split(synchronous, precision):
    batches = [(inputs.float(), labels) for inputs, labels in map(classes, [32] * 20)]
    wrapper = synchronous(Noisy(), workers=3, precision=precision)
    assert wrapper.fit(batches).fallback is None


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: 0.7 * x + 0.3 * x[torch.randperm(len(x))],
        lambda _, x: x * torch.rand(()),
        lambda _, x: x + torch.from_numpy(np.random.randn(*x.shape)),
    ],
    ids=["permutation", "one number", "NumPy"],
)
def test_other_draws_are_not(synchronous, function):
    model, options, batches = wrapping(function).made(3)
    assert "mixes the samples" in synchronous(model, **options).fit(batches).fallback


def test_workers_drop_out_differently(synchronous):
    model = nn.Sequential(nn.Linear(1, 200, bias=False), nn.Dropout(0.5))
    nn.init.zeros_(model[0].weight)
    wrapper = synchronous(model, loss=lambda output, _: output.sum())
    assert wrapper.fit([(torch.ones(2, 1), torch.ones(2))]).fallback is None
    assert len(model[0].weight.unique()) == 3  # Kept by neither worker, by one, and by both.


def test_a_batch_that_does_not_pickle_is_trained_there(synchronous):
    case = Case(train_step=lambda m, batch, o: scoring_by_maximum(m, batch[:2], o).loss)
    model, options, batches = case.made(6)
    batches[3] = (*batches[3], threading.Lock())
    assert "cannot be sent" in synchronous(model, **options).fit(batches).fallback
    assert_same(model, case.plain_loop(6)[0])


@pytest.mark.parametrize("where", [{}, IN_THE_DRIVER], ids=["workers", "driver"])
def test_a_bad_batch_raises_and_is_no_reason_to_fall_back(synchronous, where):
    case = Case(sizes=(8,))
    model, options, batches = case.made(12)
    data = TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
    good, data.tensors[1][50] = data.tensors[1][50].item(), 99
    wrapper, loader = synchronous(model, **options, **where), DataLoader(data, 8)
    with pytest.raises(WorkerError, match="batch 6: IndexError: Target 99"):
        wrapper.fit(loader)
    assert_same(model, case.plain_loop(6)[0])
    data.tensors[1][50] = good
    result = wrapper.fit(loader)
    assert (result.batches, result.fallback) == (6, None)
    assert_same(model, case.plain_loop(12)[0])


@pytest.mark.parametrize("where", [{}, IN_THE_DRIVER], ids=["workers", "driver"])
def test_a_gradient_that_is_not_finite_never_reaches_the_weights(synchronous, where):
    model, options, batches = Case().made(12)
    batches[6][0][-1] = torch.nan
    with pytest.raises(DivergedError, match="batch 6"):
        synchronous(model, **options, **where).fit(batches)
    assert_same(model, Case().plain_loop(6)[0])
