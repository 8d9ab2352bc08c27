"""Networks whose gradients hang on rounding are split, unless they do mix samples."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from paralleltrain.compat import switches


class Deep(nn.Module):
    def __init__(self, before=lambda inputs: inputs, depth=20):
        super().__init__()
        blocks = ([nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU()] for _ in range(depth))
        self.first, self.before, self.last = nn.Conv2d(3, 8, 1), before, nn.Linear(8, 4)
        self.body = nn.Sequential(*(layer for block in blocks for layer in block))

    def forward(self, inputs):
        return self.last(self.body(self.before(self.first(inputs))).mean((2, 3)))


def batch():
    return torch.randn(16, 3, 24, 24), torch.randint(4, (16,))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def step(model, batch, optimizer, is_narrow=True):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, is_narrow):
        loss = functional.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss


def weights_after(model, batch, is_narrow):
    step(model := copy.deepcopy(model), batch, sgd(model), is_narrow)
    return parameters_to_vector(model.parameters())


@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "bf16"}, {"train_step": step}],
    ids=["float32", "bf16", "own autocast"],
)
def test_they_are_split_and_round_no_worse_than_a_plain_loop(synchronous, options):
    torch.manual_seed(0)
    model, (inputs, labels) = Deep(depth=8 if options else 40), batch()
    exact = weights_after(copy.deepcopy(model).double(), (inputs.double(), labels), False)
    plain = weights_after(model, (inputs, labels), bool(options))
    assert synchronous(model, optimizer=sgd, **options).fit([(inputs, labels)]).fallback is None
    assert (parameters_to_vector(model.parameters()) - exact).norm() < 3 * (plain - exact).norm()


def with_scaled_gradient(inputs):
    inputs.register_hook(lambda gradient: gradient / gradient.norm())
    return inputs


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "mixing",
    [lambda x: x + 0.01 * x.roll(1, 0), with_scaled_gradient],
    ids=["a little", "in backward alone"],
)
def test_those_that_mix_samples_are_not(synchronous, mixing, precision):
    torch.manual_seed(0)
    wrapper = synchronous(Deep(mixing), optimizer=sgd, precision=precision)
    assert "mixes the samples" in wrapper.fit([batch()]).fallback


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_full_float32_puts_the_switches_back(precision):
    original = switches.read_switches()
    try:
        torch.set_float32_matmul_precision(precision)
        before = switches.read_switches()
        with switches.full_float32():
            assert not torch.backends.cudnn.allow_tf32
            assert not {"high", "medium", "tf32", "bf16"} & set(switches.read_switches().values())
        assert switches.read_switches() == before
    finally:
        switches.set_switches(original)
