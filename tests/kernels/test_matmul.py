"""Matrix products by oneDNN give what torch's own do."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from paralleltrain.kernels import fast_kernels, sizes
from tests.kernels.compare import assert_as_plain, gradients

pytestmark = pytest.mark.usefixtures("overrides")

LAYOUTS = {
    "rows": lambda rows, columns: torch.randn(rows, columns),
    "columns": lambda rows, columns: torch.randn(columns, rows).t(),
    "offset": lambda rows, columns: torch.randn(rows + 1, columns)[1:],
    "sliced rows": lambda rows, columns: torch.randn(rows, columns + 3)[:, 1:-2],
    "sliced columns": lambda rows, columns: torch.randn(columns, rows + 3)[:, 1:-2].t(),
    "stepped": lambda rows, columns: torch.randn(2 * rows, 2 * columns)[::2, ::2],
    "one row": lambda rows, columns: torch.randn(columns).expand(rows, -1),
    "one column": lambda rows, columns: torch.randn(rows, 1).expand(-1, columns),
    "negated": lambda rows, columns: torch._neg_view(torch.randn(rows, columns)),
}
BIASES = [
    lambda rows, columns: None,
    lambda rows, columns: torch.randn(columns),
    lambda rows, columns: torch.randn(2 * columns)[::2],
    lambda rows, columns: torch.randn(1).expand(columns),
    lambda rows, columns: torch.randn(()),
    lambda rows, columns: torch.randn(rows, 1),
    lambda rows, columns: torch.randn(rows, columns),
]
SIZES = st.sampled_from([1, 8, 9, 16, 31, 79, 300])


def test_any_product_and_its_gradients(calls):
    layouts = st.sampled_from(list(LAYOUTS))

    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(SIZES, SIZES, SIZES, layouts, layouts, st.sampled_from(BIASES))
    def check(rows, inner, columns, of_left, of_right, make_bias):
        def run():
            operands = [LAYOUTS[of_left](rows, inner), LAYOUTS[of_right](inner, columns)]
            bias = make_bias(rows, columns)
            operands = [each.requires_grad_() for each in (bias, *operands) if each is not None]
            result = (torch.mm if bias is None else torch.addmm)(*operands)
            assert result.is_contiguous()
            return result, gradients([result], operands)

        assert_as_plain(run, tolerance=5e-4)

    check()
    assert calls["matmul"] > 50


def operands():
    return torch.randn(24), torch.randn(79, 24), torch.randn(24, 24)


def into_a_slice(bias, left, right):
    whole = torch.zeros(79, 30)
    out = whole[:, 3:27]
    assert torch.addmm(bias, left, right, out=out) is out
    return whole, out._version


def not_finite(bias, left, right):
    left[0, 0], left[78, 1], right[2, 2], bias[3] = torch.nan, torch.inf, -torch.inf, torch.inf
    return torch.addmm(bias, left, right)


def twice_differentiated(*tensors):
    tensors = [each.requires_grad_() for each in tensors]
    first = gradients([torch.addmm(*tensors).div(5).tanh()], tensors, create_graph=True)
    return gradients(first, tensors)


def forward_mode(bias, left, right):
    return torch.func.jvp(torch.mm, (left, right), (left + 1, right + 1))


def inferred(bias, left, right):
    with torch.inference_mode():
        return functional.linear(left, torch.nn.Parameter(right), bias)


def out_under_autocast(bias, left, right):
    with torch.autocast("cpu"):
        return torch.mm(left, right, out=torch.empty(79, 24))


class Marked(torch.Tensor):
    pass


def subclass(bias, left, right):
    result = left.as_subclass(Marked) @ right.requires_grad_()
    assert type(result) is Marked
    result.sum().backward()
    assert type(right.grad) is torch.Tensor
    return result, right.grad


FAST = {
    "out": into_a_slice,
    "not finite": not_finite,
    "double backward": twice_differentiated,
    "forward mode": forward_mode,
    "inference mode": inferred,
    "vmap": lambda bias, left, right: torch.vmap(lambda row: row[None] @ right)(left),
    "three axes": lambda bias, left, right: functional.linear(left.repeat(3, 1, 1), right, bias),
}
LEFT_TO_TORCH = {
    "beta": lambda bias, left, right: torch.addmm(bias * torch.nan, left, right, beta=0),
    "alpha": lambda *tensors: torch.addmm(*tensors, alpha=2),
    "out to resize": lambda *tensors: torch.addmm(*tensors, out=torch.empty(0)),
    "out as bias": lambda bias, left, right: torch.addmm(out := left + 1, left, right, out=out),
    "float64": lambda *tensors: torch.addmm(*(each.double() for each in tensors)),
    "sparse": lambda bias, left, right: torch.mm(left.to_sparse(), right),
    "autocast": torch.autocast("cpu")(torch.addmm),
    "out under autocast": out_under_autocast,
    "subclass": subclass,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", FAST | LEFT_TO_TORCH)
def test_other_uses(calls, name):
    assert_as_plain(lambda: (FAST | LEFT_TO_TORCH)[name](*operands()))
    assert bool(calls["matmul"]) == (name in FAST)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda bias, left, right: torch.mm(left, left),
        lambda bias, left, right: torch.mm(left[None], right),
        lambda bias, left, right: torch.mm(left, bias),
        lambda bias, left, right: torch.mm(left, right.double()),
        lambda bias, left, right: torch.addmm(bias[1:], left, right),
        lambda bias, left, right: torch.mm(left, right, out=left.long()),
        lambda bias, left, right: torch.mm(left.requires_grad_(), right, out=torch.empty(79, 24)),
    ],
)
def test_torchs_errors_stay(mistake):
    with pytest.raises(RuntimeError) as wanted:
        mistake(*operands())
    with fast_kernels(), pytest.raises(RuntimeError) as found:
        mistake(*operands())
    assert str(found.value).splitlines()[0] == str(wanted.value).splitlines()[0]


def test_there_are_few_round_sizes_and_they_are_near():
    for size in range(1, 5000):
        assert (
            0.8 * size <= sizes.rounded_down(size) <= size <= sizes.rounded_up(size) < 1.25 * size
        )
    assert len(set(map(sizes.rounded_down, range(1024, 2048)))) == 4
