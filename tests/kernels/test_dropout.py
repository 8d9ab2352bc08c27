"""The faster dropout draws other numbers than torch's, from the same distribution."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from paralleltrain.kernels import fast_kernels


@pytest.fixture(autouse=True)
def _replaced(overrides):
    with fast_kernels():
        yield


@pytest.mark.parametrize("rate", [1e-20, 1e-4, 1 / 256, 0.1, 0.5, 0.9, 0.9999])
def test_the_rate_and_the_scale(calls, rate):
    count = 1_000_003
    output = functional.dropout(torch.ones(count), rate)
    kept = output[output != 0]
    assert abs(count - len(kept) - count * rate) <= 4 * (count * rate * (1 - rate)) ** 0.5
    assert torch.allclose(kept, torch.tensor(1 / (1 - rate)))
    assert calls["dropout"] == 1


def test_draws_are_independent_and_follow_the_seed():
    def mask(seed=None):
        _ = seed is None or torch.manual_seed(seed)
        return functional.dropout(torch.ones(100_000), 0.3)

    first, second = mask(1), mask()
    assert torch.equal(first, mask(1))
    others = torch.stack([first, second, mask(2), first.roll(1), first.roll(8)])
    assert (others.corrcoef() - torch.eye(5)).abs().max() < 0.02


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_the_type_the_strides_and_the_gradient_are_torchs(calls, dtype, order):
    input = (torch.rand(9, 10, 11, 12, dtype=dtype) + 1).permute(order).requires_grad_()
    output = functional.dropout(input)
    output.sum().backward()
    assert (output.dtype, output.stride(), calls["dropout"]) == (dtype, input.stride(), 1)
    assert torch.equal(input.grad, 2 * (output != 0).to(dtype))
    assert torch.equal(output, input * input.grad)


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_])
def test_checkpointing_draws_the_same_again(calls, is_reentrant, kind):
    input = kind(torch.ones(10_000))
    output = checkpoint(functional.dropout, input, use_reentrant=is_reentrant)
    output.sum().backward()
    assert torch.equal(output, input.grad)
    assert calls["dropout"] == 2


def test_what_drops_nothing_or_everything_is_torchs(calls):
    input = torch.ones(10_000)
    assert functional.dropout(input, 0.0) is functional.dropout(input, training=False) is input
    assert not functional.dropout(input, 1.0).any()
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        torch.dropout(input, 1.5, True)
    assert not calls


def on_another_default_device(input):
    with torch.device("meta"):
        return functional.dropout(input)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "make",
    [
        lambda input: torch.jit.trace(nn.Dropout(), input, check_trace=False),
        lambda input: torch.jit.script(nn.Dropout()),
        lambda input: torch.fx.experimental.proxy_tensor.make_fx(nn.Dropout())(input),
        lambda input: torch.inference_mode()(functional.dropout),
        lambda input: torch.vmap(functional.dropout, randomness="different"),
        lambda input: on_another_default_device,
    ],
    ids=["trace", "script", "make_fx", "inference", "vmap", "default device"],
)
def test_each_call_draws_anew(make):
    import torch.fx.experimental.proxy_tensor

    input = torch.ones(2, 10_000)
    function = make(input)
    first, second = function(input), function(input)
    assert first.is_cpu
    assert first.mean().item() == pytest.approx(1, abs=0.05)
    assert not torch.equal(first, second)
    assert not torch.equal(*first)
