"""Whatever code does with a convolution's result, it cannot tell that its order has changed."""

import contextlib
import pickle
import warnings

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from paralleltrain.kernels import batch_norm
from paralleltrain.kernels.channels_last import ChannelsLast, channels_last_for
from tests.kernels.compare import assert_as_plain, gradients

pytestmark = [
    pytest.mark.usefixtures("small_images"),
    pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*backward hook"),
]


def is_channels_last(tensor):
    with torch._C.DisableTorchFunction():
        return not tensor.is_contiguous() and tensor.permute(0, 2, 3, 1).is_contiguous()


def conv(x):
    return nn.Conv2d(x.shape[1], 4, 3, padding=1)(x)


def flat(x):
    return x.view(-1)


def excited(x):
    scale = functional.adaptive_avg_pool2d(x, 1).view(len(x), -1).sigmoid()
    return x * scale.view(len(x), -1, 1, 1).expand_as(x)


def added_in_place(x):
    y = conv(x)
    y += x
    y *= 0.5
    return y


STAY = {
    "x + y": lambda x: x + conv(x),
    "x * y": lambda x: x * conv(x).sigmoid(),
    "x += y": added_in_place,
    "numbers": lambda x: 1 - 2 * (-x / 3) + 1 / (1 + x**2),
    "by channel": lambda x: x * torch.randn(x.shape[1], 1, 1),
    "usual order": lambda x: x + torch.randn(x.shape),
    "relu in place": lambda x: nn.ReLU(inplace=True)(x + 0),
    "hardswish": nn.Hardswish(),
    "silu": nn.SiLU(),
    "prelu": lambda x: nn.PReLU(x.shape[1])(x),
    "max pool": lambda x: functional.max_pool2d(x, 2, ceil_mode=True),
    "max pool layer": nn.MaxPool2d(3, 1, 1),
    "average pool": nn.AvgPool2d(3, 2, 1),
    "adaptive pool": nn.AdaptiveAvgPool2d(3),
    "nearest": nn.Upsample(size=(7, 5)),
    "bilinear": nn.Upsample(size=(5, 7), mode="bilinear"),
    "zero padding": nn.ZeroPad2d(1),
    "replication": nn.ReplicationPad2d(1),
    "channel dropout": nn.Dropout2d(),
    "batch norm": lambda x: nn.BatchNorm2d(x.shape[1], eps=0.1)(x),
    "frozen batch norm": lambda x: nn.BatchNorm2d(x.shape[1]).eval()(x),
    "cat": lambda x: conv(torch.cat([x, torch.randn(x.shape)], dim=1)),
    "transposed": lambda x: nn.ConvTranspose2d(x.shape[1], 4, 3, padding=1)(x),
    "depthwise": lambda x: nn.Conv2d(4, 4, 3, padding="same", groups=4)(x),
    "lazy": lambda x: nn.LazyBatchNorm2d(eps=0.1)(nn.LazyConv2d(4, 1)(x)),
    "weight norm": lambda x: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))(x),
    "spectral norm": lambda x: nn.utils.spectral_norm(nn.Conv2d(4, 4, 3, padding=1))(x),
    "excitation": excited,
    "excitation by convolution": lambda x: x * conv(x.mean((2, 3), keepdim=True)).sigmoid(),
}


class Viewing(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x

    @staticmethod
    def backward(context, gradient):
        return (flat(gradient) * flat(context.saved_tensors[0]).cos()).view_as(gradient)


viewing = Viewing.apply  # As users keep it, from before any step.


class Marked(torch.Tensor):
    pass


def written_through_views(x):
    alias = y = x + 0
    y[:, 0] = 1
    flat(alias)[::2] *= 3
    return y.relu_()


def into_the_usual_order(x):
    whole = torch.ones(2, *x.shape)
    whole[1].add_(x)
    return whole[1]


def with_out(x):
    with torch.no_grad():
        flat(out := torch.add(x, 1, out=torch.empty(0)))
    return x * out


def hooked_after_a_write(x):
    flat(y := x + 0)
    y.mul_(3).register_hook(lambda gradient: flat(gradient).clamp(-0.1, 0.1).view_as(gradient))
    return y


def hook_that_reads_an_activation(x):
    y = conv(x)
    y.register_hook(lambda gradient: gradient * flat(x).cos().view_as(x))
    return y


def with_backward_hook(register):
    def hook(_, of_inputs, of_outputs):
        return (flat(of_inputs[0]) + flat(of_outputs[0])).view_as(of_inputs[0]), *of_inputs[1:]

    register(layer := nn.Tanh(), hook)
    return layer


def noisy(x):
    return functional.dropout(x * torch.randn_like(x)).tanh()


def checkpointed(is_reentrant):
    layer = nn.Conv2d(4, 4, 1)
    return lambda x: checkpoint(lambda x: noisy(layer(x)), x, use_reentrant=is_reentrant)


def restored_in_inference_mode(x):
    with torch.inference_mode():
        flat(x)
    return x.square()


def pickled(x):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        flat(x)
        return x + flat(pickle.loads(pickle.dumps(x))).view_as(x).detach()


def own_dispatch(x, factor=2):
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(own_dispatch, (x,), x)
    return flat(x).view_as(x) * factor


def to_script(x):
    return x.view(-1).tanh().view_as(x)


LEAVE = {
    "view": lambda x: flat(x).view_as(x),
    "writes": written_through_views,
    "write to another": into_the_usual_order,
    "out": with_out,
    "keywords": lambda x: torch.relu_(input=torch.add(input=x, other=x)),
    "weight by keyword": lambda x: functional.conv2d(x, weight=torch.randn(4, 4, 1, 1)),
    "as a weight": lambda x: flat(torch.conv2d(torch.ones(4, 9, 9), x / 9)).mean() + x,
    "five axes": lambda x: flat(x * torch.randn(2, 1, 1, 1, 1)).view(2, *x.shape).sum(0),
    "three axes": lambda x: x + flat(x.sum(0)).view(x.shape[1:]) + flat(x.mean(3)).mean(),
    "the user's channels-last": lambda x: (
        conv(x.contiguous(memory_format=torch.channels_last)).contiguous() + 0
    ),
    "one pixel": lambda x: functional.interpolate(
        functional.adaptive_avg_pool2d(x, 1).detach(), x.shape[2:]
    ).add(x),
    "one channel": lambda x: conv(nn.Conv2d(4, 1, 1)(x).clone()),
    "instance norm": lambda x: nn.InstanceNorm2d(4, eps=0.1)(functional.pad(x, (1, 0))),
    "group norm": lambda x: nn.GroupNorm(2, 4, eps=0.1)(x),
    "autograd function": viewing,
    "subclass": lambda x: (x + 0).as_subclass(Marked).mul_(2).as_subclass(torch.Tensor),
    "alias": lambda x: flat(x.as_subclass(torch.Tensor)).view_as(x),
    "hook after a write": hooked_after_a_write,
    "hook that reads": hook_that_reads_an_activation,
    "full backward hook": with_backward_hook(nn.Module.register_full_backward_hook),
    "backward hook": with_backward_hook(nn.Module.register_backward_hook),
    "inference mode": restored_in_inference_mode,
    "pickle": pickled,
    "vmap": lambda x: torch.vmap(lambda each: flat(each).view_as(each).sin())(x),
    "func.grad": lambda x: torch.func.grad(lambda x: flat(x).sin().sum())(x),
    "own dispatch": own_dispatch,
    "script": lambda x: torch.jit.script(to_script)(x),
    "script module": lambda x: torch.jit.script(nn.Tanh())(x),
    "checkpoint": lambda x: checkpointed(False)(x),
    "reentrant checkpoint": lambda x: checkpointed(True)(x),
}
USES = STAY | LEAVE


def through(names, shape=(3, 2, 6, 5), inspect=lambda x: None):
    """The uses between two convolutions, with every result and gradient seen through a view."""
    input, first = torch.randn(shape, requires_grad=True), nn.Conv2d(shape[1], 4, 3, padding=1)
    for _ in range(12):  # As in a deep network, enough is gained to move again after a restoring.
        torch.conv2d(input.detach(), first.weight.detach(), padding=1)
    x = first(input)
    for name in names:
        x = USES[name](x)
    inspect(x)
    last = nn.Conv2d(4, 2, 1)
    output = flat(last(x)).clone()
    (output * torch.arange(len(output)).sin()).sum().backward()
    leaves = input, *first.parameters(), *last.parameters()
    return flat(x), output, [flat(each.grad) for each in leaves]


@pytest.mark.parametrize("name", USES)
def test_each_use(calls, name):
    orders = []
    assert_as_plain(
        lambda: through([name], inspect=lambda x: orders.append(is_channels_last(x))), ChannelsLast
    )
    assert calls["layout"]
    assert name in LEAVE or orders == [False, True]


def test_any_chain_of_uses(calls):
    shapes = st.tuples(*map(st.sampled_from, ([2, 5], [1, 3], [1, 4, 7], [1, 5])))

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.sampled_from(list(USES)), min_size=1, max_size=4), shapes)
    def check(names, shape):
        assume("the user's channels-last" not in names[1:])  # A plain loop's views may fail.
        assert_as_plain(lambda: through(names, shape), ChannelsLast, 2e-3)

    check()
    assert calls["layout"] > 200


def network():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 4, 3, bias=False)
    return nn.Sequential(*layers)


def gradient_penalty():
    model, input = network(), torch.randn(4, 2, 8, 8, requires_grad=True)
    (slope,) = torch.autograd.grad(model(input).square().mean(), input, create_graph=True)
    (slope.view(4, -1).norm(dim=1) - 1).square().mean().backward()
    return [flat(each.grad) for each in model.parameters()], model.state_dict()


def grad_cam():
    model, kept = network(), []
    for each in model:
        each.register_forward_hook(lambda _, inputs, output: kept.append(output))
    score = model(torch.randn(4, 2, 8, 8)).square().sum()
    kept[1].retain_grad()
    slopes = torch.autograd.grad(score, kept[2:], retain_graph=True)
    score.backward()
    return [flat(each) for each in (*slopes, kept[1].grad, *kept)]


def evaluation_before_training():
    model, input = network(), torch.randn(4, 2, 8, 8)
    (model.eval()(input) * model.train()(input)).mean().backward()
    return [each.grad for each in model.parameters()], model.state_dict()


@pytest.mark.parametrize("run", [gradient_penalty, grad_cam, evaluation_before_training])
def test_other_passes(calls, run):
    assert_as_plain(run, ChannelsLast, 5e-4)
    assert calls["batch norm"]


def test_autocast(calls):
    def run():
        model = network()
        with torch.autocast("cpu"):
            output = model(torch.randn(4, 2, 8, 8))
        return output, gradients([output.mean(0) / 10], model.parameters()), model.state_dict()

    assert_as_plain(run, ChannelsLast, 0.05)
    assert calls["batch norm"]


def test_an_input_in_channels_last_order_stays_the_users(calls):
    with ChannelsLast():
        output = conv(torch.randn(2, 5, 5, 3).permute(0, 3, 1, 2))
    assert is_channels_last(output)
    assert not calls


def test_a_step_that_keeps_needing_the_usual_order_stops_moving():
    def orders(between):
        x = torch.randn(2, 4, 5, 5)
        with mode:
            return [(is_channels_last(x := conv(x)), between(x))[0] for _ in range(3)]

    mode = ChannelsLast()
    assert orders(flat) == [True, False, False]
    assert orders(torch.relu_) == [True, True, True]


def test_a_patched_function_runs_once(calls, monkeypatch):
    relu = functional.relu
    monkeypatch.setattr(functional, "relu", lambda x, inplace=False: relu(x, inplace) + 1)
    assert_as_plain(lambda: through(["relu in place"]), ChannelsLast)
    assert calls["layout"]


def test_what_is_kept_is_restored_and_torch_is_as_before_even_after_an_error():
    def patched():
        return torch.autograd.Function.__base__.apply, vars(torch.ScriptFunction)["__call__"]

    before, mode = patched(), ChannelsLast()
    for _ in range(2):
        with contextlib.suppress(ZeroDivisionError), mode:
            kept = conv(torch.randn(2, 3, 5, 5))
            assert is_channels_last(kept)
            raise ZeroDivisionError
        assert kept.is_contiguous()
        assert patched() == before


def test_it_is_used_only_where_it_suits(monkeypatch):
    def is_used(*layers):
        return isinstance(channels_last_for(layers), ChannelsLast)

    assert is_used(nn.LazyConv2d(2, 1))
    assert not is_used(nn.Linear(2, 2))
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
    for other in (encoder, torch.jit.script(nn.Tanh()), nn.GroupNorm(1, 4), nn.InstanceNorm2d(4)):
        assert not is_used(network(), other)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not is_used(network())


def test_batch_norm_is_accurate_on_many_images_with_a_plain_background(one_thread):
    input = torch.randn(64, 8, 56, 56).where(torch.rand(64, 1, 56, 56) < 0.3, 0.7) + 3
    moved = input.contiguous(memory_format=torch.channels_last)
    wanted = functional.batch_norm(input.double(), None, None, training=True)
    found = batch_norm.batch_norm(moved, None, None, training=True)
    torch.testing.assert_close(found.double(), wanted, rtol=1e-5, atol=5e-5)
