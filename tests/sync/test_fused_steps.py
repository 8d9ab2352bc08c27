"""The quicker optimizer steps against torch's own, bit for bit."""

import copy
import functools
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

from paralleltrain import DivergedError
from paralleltrain.sync.stepping import Stepper, stepper, updates
from tests.support.helpers import adam, assert_identical, loader, momentum, network, optimizer_state
from tests.support.oracle import plain_loop

pytestmark = pytest.mark.usefixtures("one_thread")

WITH_KERNELS = [
    functools.partial(optim.SGD, momentum=0.9),
    functools.partial(optim.SGD, momentum=0.5, dampening=0.3),
    functools.partial(optim.SGD, momentum=0.9, nesterov=True),
    optim.Adam,
    functools.partial(optim.Adam, betas=(0.6, 0.9), eps=1e-3),
    optim.AdamW,
]
OTHERS = [
    optim.SGD,
    functools.partial(optim.SGD, momentum=0.9, maximize=True),
    functools.partial(optim.Adam, betas=(0.5, 0.9)),
    functools.partial(optim.Adam, amsgrad=True),
    functools.partial(optim.AdamW, fused=True),
    functools.partial(optim.Adam, fused=True, maximize=True),
    functools.partial(optim.Adam, fused=True, amsgrad=True),
    optim.RMSprop,
    optim.Adagrad,
]


class Twins:
    """Equal parameters, of which torch steps one set and a Stepper the other."""

    def __init__(self, make, parameters):
        self.ours, self.theirs = parameters, copy.deepcopy(parameters)
        self.optimizers = make(self.ours), make(self.theirs)
        self.stepper = Stepper(self.optimizers[0])

    def step(self, times=1, skipping=None):
        for _ in range(times):
            for index, (mine, other) in enumerate(zip(self.ours, self.theirs, strict=True)):
                mine.grad = None if index == skipping else torch.randn_like(mine)
                other.grad = copy.deepcopy(mine.grad)
            self.stepper.step()
            self.optimizers[1].step()
        assert_identical(self.ours, self.theirs)
        assert_identical(*map(optimizer_state, self.optimizers))


@pytest.mark.parametrize("make", WITH_KERNELS + OTHERS)
@settings(max_examples=12)
@given(
    st.floats(0, 1),
    st.sampled_from([0, 0.01]),
    st.integers(0, 200) | st.just(updates._BLOCK + 7),
)
def test_a_step_gives_torchs_bits(make, rate, decay, length):
    torch.manual_seed(length)
    parameters = [torch.randn(shape) for shape in [(length,), (2, 3, 4, 5), (3,), ()]]
    parameters[1] = parameters[1].contiguous(memory_format=torch.channels_last)
    twins = Twins(functools.partial(make, lr=rate, weight_decay=decay), parameters)
    twins.step(2)
    twins.step(skipping=2)
    twins.step()


def test_kernels_that_differ_from_torch_are_named_and_not_used(monkeypatch, caplog):
    probe = functools.cache(stepper._kernels_match_torch.__wrapped__)
    monkeypatch.setattr(stepper, "_kernels_match_torch", probe)
    monkeypatch.setattr(updates.Momentum, "__call__", lambda *_: True)
    twins = Twins(WITH_KERNELS[0], [torch.randn(70, requires_grad=True)])
    twins.step(3)
    assert "The fused kernels for SGD do not give the bits" in caplog.text


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"),
    reason="the kernels round as torch's code for these processors does",
)
@pytest.mark.parametrize("make", WITH_KERNELS)
def test_kernels_take_the_step_and_see_what_is_not_finite(make):
    twins = Twins(make, [torch.randn(70, requires_grad=True) for _ in range(2)])
    twins.step(2)
    assert twins.stepper.saw_all_finite
    twins.step(skipping=1)
    assert not twins.stepper.saw_all_finite
    twins.step()
    twins.ours[1].grad[33] = torch.inf
    twins.stepper.step()
    assert not twins.stepper.saw_all_finite


CHANGES = {
    "moved": lambda weight, state: setattr(weight, "data", weight.data.clone()),
    "transposed": lambda weight, state: setattr(weight, "data", weight.data.t()),
    "state replaced": lambda _, state: state.update({k: v * 2 for k, v in state.items()}),
    "state dropped": lambda _, state: state.clear(),
    "shortened": lambda weight, state: [
        setattr(each, "data", each.data[:2]) for each in (weight, *state.values()) if each.dim()
    ],
}


@pytest.mark.parametrize("make", [WITH_KERNELS[0], optim.Adam])
@pytest.mark.parametrize("change", CHANGES)
def test_a_step_follows_changes_to_the_tensors(make, change):
    twins = Twins(make, [torch.randn(6, 6)])
    twins.step(3)
    for (weight,), optimizer in zip((twins.ours, twins.theirs), twins.optimizers, strict=True):
        weight.grad = None
        CHANGES[change](weight, optimizer.state[weight])
    twins.step(3)


def test_an_optimizers_hooks_and_own_methods_still_run():
    calls = []

    class Own(optim.SGD):
        def zero_grad(self):
            calls.append("zero")

    for kind in (optim.SGD, Own):
        optimizer = kind([weight := torch.zeros(3)], momentum=0.9)
        optimizer.register_step_post_hook(lambda *_: calls.append("step"))
        quick, weight.grad = Stepper(optimizer), torch.ones(3)
        quick.step(), quick.step(), quick.zero_grad()
        assert (weight.grad is None) == (kind is optim.SGD)
    assert calls == ["step"] * 4 + ["zero"]


@pytest.mark.parametrize("make", [adam, momentum])
def test_one_worker_has_a_plain_loops_bits_in_float32(build, make):
    model, data = network(dtype=torch.float32), loader(48, dtype=torch.float32)
    expected = copy.deepcopy(model)
    plain_loop(expected, optimizer := make(expected), data, epochs=2)
    wrapper = build(model, workers=1, optimizer=make)
    wrapper.fit(data, 2)
    assert_identical(model.state_dict(), expected.state_dict())
    assert_identical(optimizer_state(wrapper.optimizer), optimizer_state(optimizer))


@pytest.mark.parametrize("make", [adam, momentum])
def test_divergence_under_the_kernels_is_not_shared(build, make):
    model, batches = network(dtype=torch.float32), list(loader(48, dtype=torch.float32))
    batches[7][0][0] = torch.nan
    with pytest.raises(DivergedError) as caught:
        build(model, optimizer=make).fit(batches)
    assert caught.value.rank == 1
    assert all(each.isfinite().all() for each in model.parameters())


@pytest.mark.real_start
def test_workers_train_without_importing_torchs_compiler(build):
    def loss(output, target):
        return nn.functional.cross_entropy(output, target) * 0 + ("torch._dynamo" in sys.modules)

    wrapper = build(network(dtype=torch.float32), fresh=True, optimizer=adam, loss=loss)
    assert wrapper.fit(loader(48, dtype=torch.float32), 2).loss == 0
