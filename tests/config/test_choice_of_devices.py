"""Which devices workers get, and what follows a job to any accelerator."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from paralleltrain import ParallelInference, ParallelWrapper, device_count
from paralleltrain import estimator as est
from paralleltrain.config.settings import Settings
from paralleltrain.estimator.placement import placement_calls
from paralleltrain.system.resources import usable_cores
from tests.support.helpers import adam, assert_close, loader, network, pretend_gpus
from tests.support.oracle import Simulation


def test_gpus_that_torch_counts_but_cannot_use_are_left_alone(monkeypatch):
    pretend_gpus(monkeypatch, 300, usable=False)
    assert device_count() == usable_cores()
    assert set(Settings().placement().devices) == {"cpu"}
    with ParallelInference.Builder(nn.Linear(2, 1)).build() as server:
        assert server.output(torch.ones(1, 2)).shape == (1, 1)
    with pytest.raises(ValueError, match="cuda:1, which torch sees but cannot use"):
        ParallelWrapper.Builder(network()).devices(["cuda:1"])
    with pytest.raises(ValueError, match="sees no GPU"):
        placement_calls(est.RunConfig(chip="gpu"), None)


def test_a_device_and_a_cpu_average_together_and_free_their_memory(build, accelerator):
    model, data = network(nn.BatchNorm1d(8)), loader(24)
    expected = Simulation(model, adam, workers=2).run(data).run(data)
    devices = ["cpu", accelerator.devices[0]]
    wrapper = build(model, optimizer=adam, devices=devices, workspace_mode="none")
    wrapper.fit(data)
    wrapper.fit(data)
    assert_close(model.state_dict(), expected.model.state_dict())


def test_autocast_and_tensors_on_the_device_reach_the_workers(build, accelerator):
    weights = torch.ones(3, device=accelerator.device)

    def loss(scores, labels):
        assert (scores.dtype, weights.device) == (torch.bfloat16, scores.device)
        return F.cross_entropy(scores.float(), labels, weights)

    model = network(dtype=torch.float32)
    before = model[0].weight.detach().clone()
    wrapper = build(model, loss=loss, devices=accelerator.devices)
    with torch.autocast(accelerator.type, torch.bfloat16):
        wrapper.fit(loader(24, dtype=torch.float32))
    assert not torch.equal(model[0].weight, before)
