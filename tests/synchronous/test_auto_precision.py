"""`precision("auto")`, with the hardware's answer given by each test."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

from paralleltrain import ParallelWrapper
from paralleltrain.compat.processors import cpu_has_bf16
from paralleltrain.config import auto_precision


@pytest.fixture
def hardware(monkeypatch):
    return lambda has: monkeypatch.setattr(auto_precision, "cpu_has_bf16", lambda: has)


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 4))


def batches():
    return [(torch.randn(8, 256), torch.randint(4, (8,))) for _ in range(3)]


def chosen(builder):
    return builder.precision("auto").config.chosen().precision


@pytest.mark.parametrize(("has_bf16", "precision"), [(True, "bf16"), (False, "fp32")])
def test_it_trains_as_the_precision_that_it_reports(here, hardware, has_bf16, precision):
    hardware(has_bf16)
    model, named, data = wide(), wide(), batches()
    wrapper = here(model, precision="auto")
    assert wrapper.settings.precision == precision
    wrapper.fit(data)
    here(named, precision=precision).fit(data)
    torch.testing.assert_close(model.state_dict(), named.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "model",
    [
        lambda: wide().double(),
        lambda: wide().half(),
        lambda: wide().bfloat16(),
        lambda: nn.Linear(128, 128),
        lambda: nn.Conv2d(8, 16, 3),
        lambda: nn.Sequential(nn.Embedding(100_000, 8), nn.Linear(8, 2)),
    ],
)
def test_other_types_and_small_layers_get_no_autocast(hardware, model):
    hardware(True)
    assert chosen(ParallelWrapper.Builder(model()).devices(["cpu"])) == "fp32"


def test_hosts_that_it_cannot_see_get_float32(hardware):
    hardware(True)
    assert chosen(ParallelWrapper.Builder(wide()).cluster("ray")) == "fp32"


@pytest.mark.parametrize(("majors", "precision"), [((8, 9), "bf16"), ((8, 7), "fp32")])
def test_every_gpu_must_have_it(monkeypatch, majors, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: (majors[gpu.index], 0))
    assert auto_precision.choose_precision(nn.Linear(4, 4), ["cuda:0", "cuda:1"]) == precision


def test_both_settings_come_from_the_environment(hardware, monkeypatch):
    hardware(True)
    monkeypatch.setenv("PARALLELTRAIN_PRECISION", "auto")
    monkeypatch.setenv("PARALLELTRAIN_COMPILE", "on")
    settings = ParallelWrapper.Builder(wide()).devices(["cpu"]).from_env().config.chosen()
    assert (settings.precision, settings.compile) == ("bf16", True)


def test_a_checkpoint_resumes_on_other_hardware(here, hardware, tmp_path):
    model, data = wide(), batches()
    hardware(True)
    here(model, precision="auto", checkpoints=tmp_path).fit(data)
    resumed, wanted = wide(), copy.deepcopy(model)
    hardware(False)
    here(resumed, precision="auto", checkpoints=tmp_path).fit(data, epochs=2, resume=True)
    here(wanted).fit(data)
    torch.testing.assert_close(resumed.state_dict(), wanted.state_dict())


class Reader(nn.Module):
    def __init__(self, packs):
        super().__init__()
        self.packs, self.lstm, self.last = packs, nn.LSTM(8, 192), nn.Linear(192, 4)

    def forward(self, inputs, lengths):
        if self.packs:
            inputs = pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False)
        return self.last(self.lstm(inputs if self.packs else inputs.transpose(0, 1))[1][0][0])


@pytest.mark.skipif(not cpu_has_bf16(), reason="This processor has no bf16.")
@pytest.mark.parametrize("packs", [False, True])
def test_an_lstm_trains_under_it(here, packs):
    model = Reader(packs)
    batch = torch.randn(6, 5, 8), torch.tensor([5, 2, 4, 3, 5, 1]), torch.randint(4, (6,))
    before = functional.cross_entropy(model(*batch[:2]), batch[2]).item()
    wrapper = here(model, precision="auto")
    wrapper.fit([batch] * 10)
    assert wrapper.settings.precision == "bf16"
    assert wrapper.evaluate([batch])["loss"] < before - 0.02
