"""Flat buffers on the workers' devices: GPUs if there are any, and else the stand-in."""

import functools
import os
import signal
from unittest import mock

import pytest
import torch
from torch import nn

from paralleltrain import WorkerError, sync
from paralleltrain.config.settings import CHECKS, Settings
from paralleltrain.diagnostics import timing
from paralleltrain.embeddings import HostDeviceMix, ParameterServer
from tests.support import recommender
from tests.support.helpers import (
    Branching,
    adam,
    assert_close,
    listener,
    loader,
    network,
    optimizer_state,
)
from tests.support.oracle import Simulation, cross_entropy_step


@pytest.fixture
def on_device(build, accelerator):
    """Like `build`."""
    return functools.partial(build, devices=accelerator.devices)


@pytest.mark.parametrize("average_updaters", [True, False])
def test_averaging_on_the_device(build, on_device, average_updaters):
    model, twin, data = Branching(), Branching(), loader(78)
    twin.load_state_dict(model.state_dict())
    expected = Simulation(model, adam, 2, 2, average_updaters).run(data).run(data)
    options = {"optimizer": adam, "averaging_frequency": 2, "average_updaters": average_updaters}
    wrapper, on_host = on_device(model, **options), build(twin, **options)
    for _ in range(2):
        assert wrapper.fit(data).bytes_sent == pytest.approx(on_host.fit(data).bytes_sent, rel=0.05)
    assert_close(model.state_dict(), expected.model.state_dict())
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(expected.optimizer))
    assert wrapper.evaluate(data)["loss"] == pytest.approx(on_host.evaluate(data)["loss"])


class HostOnly(sync.SyncRule):
    def exchange(self, round):
        mean = torch.from_numpy(round.local.numpy() * round.group.share)
        round.group.all_reduce(mean)
        round.local.copy_(round.agreed.copy_(mean))


@pytest.mark.parametrize(
    "rule",
    [
        sync.DecayingTopKAccumulator(),
        sync.TopKAccumulator(0.1),
        sync.OneBitAccumulator(),
        HostOnly(),
    ],
    ids=lambda rule: type(rule).__name__,
)
def test_sync_rules_on_the_device(build, on_device, rule):
    def run(build):
        torch.manual_seed(0)
        model = network(nn.BatchNorm1d(8))
        options = {"training_mode": "custom", "gradients_accumulator": rule, "warm_start": 2}
        with build(model, **options) as wrapper:
            wrapper.fit(loader(40), 2)
            wrapper.fit(loader(40))
        return model.state_dict()

    torch.testing.assert_close(run(on_device), run(build), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"lr_scaling": "auto"},
        {"outer_optimizer": sync.OuterNesterov(orthogonalize=True), "averaging_frequency": 4},
        {"training_mode": "shared_gradients"},
    ],
    ids=["automatic gain", "orthogonal outer step", "whole rounds of the default rule"],
)
def test_other_ways_to_end_a_round_on_the_device(build, on_device, options):
    def run(build):
        torch.manual_seed(0)
        with build(model := network(), **options) as wrapper:
            wrapper.fit(loader(80))
        return model.state_dict()

    torch.testing.assert_close(run(on_device), run(build), rtol=1e-4, atol=1e-5)


def test_a_listener_sees_each_round_and_a_death_leaves_a_whole_one(on_device):
    def dying(model, batch, optimizer):
        if len(batch[0]) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return cross_entropy_step(model, batch, optimizer)

    model, data, seen = network(), loader(162), []
    rounds = Simulation(model, adam, workers=2).run(data).rounds
    watch = listener(on_round_end=lambda event: seen.append(event.model[0].weight.clone()))
    wrapper = on_device(
        model, optimizer=adam, train_step=dying, listeners=watch, max_worker_failures=0
    )
    wrapper.fit(data, max_batches=6)
    assert_close(seen, [each["0.weight"] for each in rounds[1:4]])
    wrapper.set_listeners()
    with pytest.raises(WorkerError, match="SIGKILL"):
        wrapper.fit(data)
    assert_close(model.state_dict(), rounds[int(wrapper.optimizer.state[model[0].bias]["step"])])


@pytest.mark.real_start
@pytest.mark.usefixtures("one_thread")
def test_a_parent_that_has_run_a_threaded_backward_pass_fits_twice(build):
    torch.set_num_threads(2)
    nn.Linear(512, 512)(torch.randn(512, 512)).sum().backward()
    model, data = network(), loader(24)
    expected = Simulation(model, adam, workers=2).run(data).run(data)
    wrapper = build(model, optimizer=adam, fresh=True)
    wrapper.fit(data)
    wrapper.fit(data)
    assert_close(model.state_dict(), expected.model.state_dict())


@pytest.mark.sampled("transport", ["shm", "zmq"])
@pytest.mark.parametrize("has_cpu_worker", [False, True])
def test_a_parent_whose_model_has_run_on_a_device_fits_twice(
    build, accelerator, transport, has_cpu_worker
):
    model, data, device = network(), loader(24), accelerator.devices[0]
    expected = Simulation(model, adam, workers=2).run(data).run(data)
    model.to(device)(data.dataset.tensors[0].to(device)).sum().backward()
    devices = ["cpu", device] if has_cpu_worker else accelerator.devices
    wrapper = build(model, optimizer=adam, devices=devices, transport=transport)
    wrapper.fit(data)
    wrapper.fit(data)
    assert not model[0].weight.is_cpu
    assert_close(model.state_dict(), expected.model.state_dict(), check_device=False)


@pytest.mark.parametrize("precision", [pytest.param("bf16", marks=pytest.mark.slow), "fp16"])
def test_mixed_precision_learns_on_a_device(build, accelerator, precision):
    model, data = network(dtype=torch.float32), loader(200, dtype=torch.float32)
    wrapper = build(model, devices=accelerator.devices, precision=precision)
    wrapper.fit(data, 5)
    assert wrapper.evaluate(data, ["accuracy"])["accuracy"] > 0.8


@pytest.mark.parametrize(
    "placement", [None, HostDeviceMix(), ParameterServer(vocab_cache_size=14)], ids=str
)
def test_tables_train_beside_layers_on_the_device(on_device, placement):
    model, batches = recommender.Recommender(), recommender.clicks(9)
    oracle = recommender.with_placed_tables if placement else recommender.with_replicas
    expected = oracle(model, batches, 2)
    wrapper = on_device(model, **recommender.options(table_placement=placement))
    wrapper.fit(batches)
    assert_close(recommender.state_of(model, wrapper.optimizer), expected)


@pytest.mark.parametrize("sync_gpu", [True, False])
def test_timers_wait_for_the_device_only_if_asked(sync_gpu):
    timer = timing.PhaseTimer(torch.device("cuda:0"))
    timer.begin(False, sync_gpu)
    timer.begin_step(timed=True)
    with mock.patch.object(torch.cuda, "synchronize") as synchronize:
        timer.switch(timing.Phase.FORWARD)
    assert synchronize.called is sync_gpu


def test_any_accelerator_that_torch_has_can_be_named():
    with mock.patch.object(torch.xpu, "device_count", return_value=2):
        devices = CHECKS["devices"]("devices", ["xpu", "xpu:1"])
    placement = Settings(devices=devices).placement()
    assert (placement.devices, placement.flat_buffers_on_device) == (("xpu:0", "xpu:1"), True)
    with pytest.raises(ValueError, match="sees 0 XPU device"):
        CHECKS["devices"]("devices", ["xpu"])
