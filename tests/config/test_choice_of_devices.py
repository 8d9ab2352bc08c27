"""Which devices workers get, and what follows a job to any accelerator."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from paralleltrain import NotEnoughMemoryError, ParallelInference, ParallelWrapper, device_count
from paralleltrain import estimator as est
from paralleltrain.config import settings
from paralleltrain.config.settings import Settings
from paralleltrain.estimator.placement import placement_calls
from paralleltrain.system import resources
from paralleltrain.system.resources import usable_cores
from tests.launch.test_worker_lifetime import shared_bytes
from tests.support.helpers import adam, assert_close, loader, network, pretend_gpus
from tests.support.oracle import Simulation, plain_loop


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


def test_the_synchronous_mode_refuses_devices_of_different_kinds(synchronous, accelerator):
    with pytest.raises(ValueError, match=r"different kinds.*averaging_frequency"):
        synchronous(network(), devices=["cpu", accelerator.devices[0]])


@pytest.mark.parametrize("frequency", [None, 1], ids=["synchronous", "averaging"])
def test_the_host_holds_no_replica_for_a_worker_on_a_device(
    build, accelerator, monkeypatch, frequency
):
    model = nn.Sequential(nn.Linear(5, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 3)).double()
    size = sum(each.nbytes for each in model.parameters())
    # What is sent, two snapshots with Adam's moments, and the driver's own moments.
    monkeypatch.setattr(resources, "available_memory", lambda: 9.1 * size + 400e6)
    options = {"optimizer": adam, "averaging_frequency": frequency}
    with pytest.raises(NotEnoughMemoryError):
        build(model, optimizer=adam)
    wrapper = build(model, devices=accelerator.devices, **options)
    wrapper.fit(loader(16))
    assert 6 * size < shared_bytes(wrapper.worker_pids[0]) < 7.5 * size


def test_one_device_trains_without_a_worker_if_the_host_has_no_room_for_snapshots(
    here, accelerator, monkeypatch
):
    model, data = network(), loader(24)
    expected = copy.deepcopy(model)
    plain_loop(expected, adam(expected), data)
    monkeypatch.setattr(settings, "visible_gpus", lambda: accelerator.devices[:1])
    monkeypatch.setattr(resources, "available_memory", lambda: 1e6)
    wrapper = here(model, optimizer=adam)
    with accelerator.counting() as counted:
        wrapper.fit(data)
    assert not wrapper.worker_pids
    assert_close(model.state_dict(), expected.state_dict())
    assert counted.here.backward_passes == len(data)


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
