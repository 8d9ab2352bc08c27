"""Workers whose devices exchange directly: what reaches the host, and what a death leaves."""

import copy
import os
import signal
import threading
from dataclasses import replace

import psutil
import pytest
import torch
from torch import nn

from paralleltrain import sync
from paralleltrain.config.placement import Listening
from paralleltrain.transport import device_collective
from paralleltrain.transport.devices import backend, peer_memory, streamed
from tests.support.faults import die, is_first_time
from tests.support.helpers import adam, assert_close, listener
from tests.support.oracle import Simulation, cross_entropy_step, plain_loop


def network(width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 3)).double()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def batches(count):
    inputs = torch.randn(count, 8, 5, generator=torch.Generator().manual_seed(0)).double()
    return [(each, each[:, :3].argmax(1)) for each in inputs]


@pytest.fixture
def over_backend(accelerator):
    if len(set(accelerator.devices)) == 1:
        pytest.skip("NCCL needs two GPUs.")
    return {"devices": accelerator.devices, "transport": "torch"}


@pytest.fixture(params=["auto", "torch"])
def direct(request, accelerator):
    """Builder options for peer memory, and for the device's backend."""
    if request.param == "torch":
        return request.getfixturevalue("over_backend")
    return {"devices": accelerator.devices, "transport": "auto"}


def fewest_between_steps(worker, name):
    """Over a round's end. Which rounds have a snapshot depends on the clock."""
    return min(getattr(worker.steps(n, n + 1), name) for n in range(2, worker.backward_passes - 1))


@pytest.mark.parametrize("outer", [None, sync.OuterNesterov(lr=1, momentum=0)], ids=["", "outer"])
def test_averaging_leaves_the_weights_on_the_devices(build, accelerator, direct, outer):
    workers = 2 if direct["transport"] == "torch" else 3
    model, data = network(2001), batches(12 * workers - 1)
    expected = Simulation(model, adam, workers, average_updaters=not outer).run(data)
    wrapper = build(model, optimizer=adam, workers=workers, outer_optimizer=outer, **direct)
    with accelerator.counting() as counted:
        wrapper.fit(data)
    assert_close(model.state_dict(), expected.model.state_dict())
    if direct["transport"] == "auto":
        assert not any(psutil.Process(pid).net_connections("tcp") for pid in wrapper.worker_pids)
    for worker in counted.workers:
        assert fewest_between_steps(worker, "bytes_to_host") < 1000, worker
        assert not worker.races, worker


@pytest.mark.parametrize(
    ("rule", "waits"),
    [
        (sync.EncodedGradientsAccumulator(threshold=0.01), 3),
        (sync.TopKAccumulator(0.01), 5),
        (sync.OneBitAccumulator(), 3),
    ],
    ids=lambda each: type(each).__name__,
)
def test_only_a_rules_message_reaches_the_host(build, accelerator, rule, waits):
    def fit(**options):
        model = network(2001)
        build(model, training_mode="custom", gradients_accumulator=rule, **options).fit(batches(24))
        return model.state_dict()

    with accelerator.counting() as counted:
        weights = fit(devices=accelerator.devices)
    torch.testing.assert_close(weights, fit(), rtol=1e-4, atol=1e-5)
    size = sum(each.nbytes for each in weights.values())
    for worker in counted.workers:
        assert fewest_between_steps(worker, "bytes_to_host") < size / 4, worker
        steady = worker.steps(2, 10).entries
        blocking = [e for e in steady if e.kind == "blocking_to_host" and "codecs/" in e.what]
        assert 0 < len(blocking) <= 8 * waits, worker.steps(2, 10)


def arm(marker, fault, call=6):
    """In each worker, once. The fault takes the place of one of worker 1's calls on its device."""
    kind = device_collective.DeviceCollective
    if hasattr(kind, "calls"):
        return
    kind.calls = 0
    for each in (backend.BackendCollective, peer_memory.PeerMemoryCollective):

        def run(self, *given, usual=each._run):
            self.calls += 1
            is_due = self.calls == call and self.rank == 1 and is_first_time(marker)
            fault() if is_due else usual(self, *given)

        each._run = run


def faulty_step(marker, fault):
    def step(model, batch, optimizer):
        arm(marker, fault)
        return cross_entropy_step(model, batch, optimizer)

    return step


def assert_goes_on(wrapper):
    """With the same batch for all, any group takes a plain loop's steps, one in each round."""
    expected, data = copy.deepcopy(wrapper.model), batches(1) * 16
    survivor = wrapper.worker_pids[0]
    result = wrapper.fit(data)
    assert (result.worker_failures, result.samples) == (1, 128)
    assert survivor in wrapper.worker_pids
    # The replacement joins a new group, with new handles and a new communicator.
    assert wrapper.fit(data).rounds == 8
    plain_loop(expected, sgd(expected), data[:1] * (result.rounds + 8))
    assert_close(wrapper.model.state_dict(), expected.state_dict())


def test_the_survivor_of_a_death_goes_on_and_leaks_nothing(build, accelerator, direct, tmp_path):
    step = faulty_step(tmp_path / "died", die)
    wrapper = build(network(), train_step=step, workspace_mode="none", fresh=True, **direct)
    with accelerator.counting() as counted:
        assert_goes_on(wrapper)
    living = [each for each in counted.workers if each.pid in wrapper.worker_pids]
    assert [each.live_bytes < peer_memory.LEAST_SLOT_BYTES for each in living] == [True, True]


def test_what_an_abort_leaves_is_not_committed(build, over_backend, tmp_path):
    """Worker 1's device has ended a round's last call, but it dies before worker 0's has."""
    step = faulty_step(tmp_path / "died", lambda: threading.Timer(0.5, die).start())
    snapshots = listener(on_round_end=lambda event: event.model)
    wrapper = build(network(), train_step=step, listeners=snapshots, fresh=True, **over_backend)
    assert_goes_on(wrapper)


def test_only_the_worker_that_hangs_is_taken_for_hung(build, over_backend, tmp_path):
    step = faulty_step(tmp_path / "hung", lambda: os.kill(os.getpid(), signal.SIGSTOP))
    assert_goes_on(build(network(), train_step=step, timeout=1.5, fresh=True, **over_backend))


def as_in_a_cluster(*given, parse=Listening.parse):
    return replace(parse(*given), expected=2, trusts_network=True)


def test_a_clusters_ranks_use_the_backend_and_form_a_group_again(
    cluster, over_backend, tmp_path, monkeypatch
):
    def step(model, batch, optimizer):
        peer_memory.PeerMemoryCollective._publish = None
        return faulty_step(tmp_path / "died", die)(model, batch, optimizer)

    monkeypatch.setattr(Listening, "parse", as_in_a_cluster)
    own, other = over_backend["devices"]
    wrapper = cluster.build(network(), 1, train_step=step, devices=[own])
    cluster.add(device=other)
    assert_goes_on(wrapper)


def test_a_worker_whose_device_stays_stuck_is_replaced_without_blame(build, accelerator, tmp_path):
    def step(model, batch, optimizer):
        if not (tmp_path / "died").exists():
            streamed.STUCK_SECONDS = 0.1
            streamed.StreamedCollective._running = lambda self: self._last
        return faulty_step(tmp_path / "died", die)(model, batch, optimizer)

    options = {"devices": accelerator.devices, "max_worker_failures": 1}
    wrapper = build(network(), train_step=step, fresh=True, **options)
    before = wrapper.worker_pids
    result = wrapper.fit(batches(16))
    assert (result.worker_failures, result.samples) == (1, 128)
    assert not set(before) & set(wrapper.worker_pids)


class Arming:
    """It arms the process that unpickles it."""

    def __init__(self, *given):
        self.given = given

    def __setstate__(self, state):
        vars(self).update(state)
        if os.getpid() != self.given[0]:
            arm(*self.given[1:])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("call", [40, *map(slow, range(41, 48))])
@pytest.mark.parametrize("place", ["cluster", *map(slow, ["auto", "torch", "listen"])])
def test_the_synchronous_mode_gives_a_plain_loops_result_despite_a_death(
    synchronous, cluster, over_backend, tmp_path, monkeypatch, place, call
):
    model, data = nn.Sequential(nn.BatchNorm1d(5).double(), network()), batches(24)
    expected, devices = copy.deepcopy(model), over_backend["devices"]
    plain_loop(expected, adam(expected), data)
    model.arming = Arming(os.getpid(), tmp_path / "died", die, call)
    if place == "cluster":
        monkeypatch.setattr(Listening, "parse", as_in_a_cluster)
    if place in ("auto", "torch"):
        wrapper = synchronous(model, optimizer=adam, devices=devices, transport=place, fresh=True)
    else:
        options = {"optimizer": adam, "averaging_frequency": None, "devices": devices[:1]}
        wrapper = cluster.build(model, 1, least=2, **options)
        cluster.add(device=devices[1])
    result = wrapper.fit(data)
    assert (result.worker_failures, result.fallback) == (1, None)
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize(("device", "transport"), [slow("cpu", "auto"), slow(None, "zmq")])
def test_hosts_whose_devices_cannot_reach_each_other_agree(cluster, accelerator, device, transport):
    for frequency in (None, 1):
        model, data = nn.Sequential(nn.BatchNorm1d(5).double(), network()), batches(12)
        expected = Simulation(model, adam, 3 if frequency else 1).run(data).model
        options = {"optimizer": adam, "averaging_frequency": frequency, "transport": transport}
        with cluster.build(model, 2, least=3, devices=accelerator.devices, **options) as wrapper:
            host = cluster.add(device=device or accelerator.devices[0])
            assert wrapper.fit(data).fallback is None
        assert host.outcome() is None
        assert_close(model.state_dict(), expected.state_dict())
