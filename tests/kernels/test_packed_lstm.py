"""An LSTM on packed sequences gives torch's outputs, states and gradients."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_sequence

from paralleltrain.kernels import packed_lstm
from tests.kernels.compare import assert_as_plain, gradients

pytestmark = pytest.mark.usefixtures("overrides")


def sequences(lengths=(3, 9, 1, 9, 5)):
    return [torch.randn(each, 3, requires_grad=True) for each in lengths]


def outputs(layer, inputs, start=None):
    output, state = layer(pack_sequence(inputs, enforce_sorted=False), start)
    return output.data, *state


def with_gradients(layer, inputs, start=None):
    results = outputs(layer, inputs, start)
    return results, gradients(results, [*inputs, *(start or ()), *layer.parameters()])


def test_any_layer_and_batch(calls):
    flags = [st.booleans()] * 4

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.integers(1, 19), min_size=1, max_size=5), st.integers(1, 3), *flags)
    def check(lengths, layers, is_bidirectional, has_bias, has_start, is_training):
        def run():
            layer = nn.LSTM(3, 4, layers, has_bias, bidirectional=is_bidirectional)
            shape = layers * (1 + is_bidirectional), len(lengths), 4
            start = tuple(torch.randn(shape, requires_grad=True) for _ in range(2))
            inputs = sequences(lengths)
            return with_gradients(layer.train(is_training), inputs, start if has_start else None)

        calls.clear()
        assert_as_plain(run)
        assert calls["lstm"] == layers * (1 + is_bidirectional)

    check()


def twice_differentiated(has_bias):
    layer, inputs = nn.LSTM(3, 4, bias=has_bias, bidirectional=True), sequences()
    first = gradients(outputs(layer, inputs), inputs, create_graph=True)
    return gradients(first, [*inputs, *layer.parameters()])


def with_one(value):
    inputs = [each.detach() for each in sequences()]
    inputs[0][1, 0] = value
    return outputs(nn.LSTM(3, 4, 2, bidirectional=True), inputs)


def weight_dropped():
    layer = nn.LSTM(3, 4)
    nn.utils.parametrize.register_parametrization(layer, "weight_hh_l0", nn.Dropout())
    return with_gradients(layer, sequences())


FAST = {
    # So few elements are dropped by torch's own draws.
    "dropout": lambda: with_gradients(nn.LSTM(3, 4, 3, dropout=0.5), sequences()),
    "no dropout": lambda: with_gradients(nn.LSTM(3, 4, 2, dropout=0.5).eval(), sequences()),
    "no gradients": torch.no_grad()(lambda: outputs(nn.LSTM(3, 4).eval(), sequences())),
    "double backward": lambda: twice_differentiated(True),
    "double backward, no bias": lambda: twice_differentiated(False),
    "weight norm": lambda: with_gradients(
        parametrizations.weight_norm(nn.LSTM(3, 4), "weight_ih_l0"), sequences()
    ),
    "weight drop": weight_dropped,
    "infinite": lambda: with_one(torch.inf),
    "huge": lambda: with_one(1e20),
    "NaN": lambda: with_one(torch.nan),
}
LEFT_TO_TORCH = {
    "projection": lambda: with_gradients(nn.LSTM(3, 4, proj_size=2), sequences()),
    "float64": lambda: outputs(nn.LSTM(3, 4).double(), [x.double() for x in sequences()]),
    "mostly padding": lambda: outputs(nn.LSTM(3, 4), sequences([60, *[1] * 9])),
    "fp16": torch.autocast("cpu", torch.float16)(lambda: outputs(nn.LSTM(3, 4), sequences())),
}


@pytest.mark.parametrize("name", FAST | LEFT_TO_TORCH)
def test_other_uses(calls, name):
    assert_as_plain((FAST | LEFT_TO_TORCH)[name])
    assert bool(calls["lstm"]) == (name in FAST)


@pytest.mark.parametrize("hides_bf16", [False, True])
def test_autocast(calls, monkeypatch, hides_bf16):
    def run():
        layer, inputs = nn.LSTM(3, 4, 2), sequences()
        with torch.autocast("cpu"):
            results = outputs(layer, inputs)
        return results, gradients(results, layer.parameters())

    if hides_bf16:
        monkeypatch.setattr(packed_lstm, "cpu_has_bf16", lambda: False)
    assert_as_plain(run, tolerance=0.05)
    assert bool(calls["lstm"]) == packed_lstm.cpu_has_bf16()
