"""A driver with no workers of its own. It counts a round only once it has fetched the state."""

import copy
import functools
import itertools
import math
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import ParallelTrainError, embeddings, sync
from paralleltrain.config.placement import Listening
from paralleltrain.driver import in_flight
from paralleltrain.launch import agent, host
from paralleltrain.protocol import host_messages
from paralleltrain.transport.devices import peer_memory, staged
from tests.support import ROOT
from tests.support.faults import chaos, die, is_first_time
from tests.support.helpers import (
    Branching,
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    most_batches_held,
    network,
    optimizer_state,
)
from tests.support.oracle import Simulation, plain_loop
from tests.synchronous.cases import Case, Counting, assert_same, with_options

STEPS = 24
WITH_STATE = Case(
    lambda: nn.Sequential(nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6), Counting()),
    optimizer=with_options(optim.Adam),
    scheduler=functools.partial(optim.lr_scheduler.ExponentialLR, gamma=0.97),
)


@pytest.fixture
def headless(cluster):
    """With a host for each size, and in the default mode."""
    return lambda model, *sizes, **options: cluster.build(
        model, 0, *sizes, **{"averaging_frequency": None, **options}
    )


@pytest.fixture
def fetch_after(monkeypatch):
    def set_to(seconds):
        monkeypatch.setattr(in_flight, "_FIRST_SECONDS", seconds)
        monkeypatch.setattr(in_flight, "_USUAL_SECONDS", seconds)
        monkeypatch.setattr(in_flight, "_FETCHING_PART", math.inf)

    return set_to


@pytest.fixture
def hosts_die_with_workers(monkeypatch):
    """Such a host loses all that it had, says nothing, and comes back as a new one."""

    def crash(*_):
        raise agent._Disconnected("it has crashed")

    monkeypatch.setattr(host.LocalHost, "replace", crash)


def dying_at(call, marker):
    """A hook for a `Counting`, whose count goes back with a lost segment."""

    def hook(module, _):
        if module.calls == call and is_first_time(marker):
            die()

    return hook


def assert_plain_loops(wrapper, steps=STEPS):
    wanted, _, optimizer, losses = WITH_STATE.plain_loop(steps)
    assert_same(wrapper.model, wanted)
    assert_same(wrapper.optimizer, optimizer)
    assert (wrapper.model[2].calls, wrapper.scheduler.last_epoch) == (steps, steps)
    return losses


def test_the_drivers_objects_get_a_plain_loops_result(headless, cluster, fetch_after):
    fetch_after(0)
    model, options, batches = WITH_STATE.made(STEPS)
    heard = []
    hearing = listener(False, on_round_end=lambda event: heard.append(event.loss))
    with headless(model, 2, 1, listeners=hearing, **options) as wrapper:
        first = wrapper.fit(batches, max_batches=10)
        assert_plain_loops(wrapper, 10)
        assert (first.fallback, wrapper.worker_pids) == (None, [])
        assert wrapper.fit(batches).bytes_sent > 0
        assert heard == pytest.approx(assert_plain_loops(wrapper), rel=1e-6)
    assert [each.outcome() for each in cluster.hosts] == [None, None]


@pytest.mark.parametrize("is_on_device", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_users_changes_reach_fits_and_tasks(headless, cluster, request, is_on_device):
    model, data = network(), loader(16)
    expected = copy.deepcopy(model)
    wrapper, optimizer = headless(model, least=2, optimizer=adam), adam(expected)
    for each in request.getfixturevalue("accelerator").devices if is_on_device else ["cpu"] * 2:
        cluster.add(device=each)
    for _ in range(2):
        wrapper.fit(data)
        plain_loop(expected, optimizer, data)
        for each in (model, expected):
            each[0].bias.data += 1
    inputs, labels = data.dataset.tensors
    assert_close(wrapper.predict(data), wanted := expected(inputs).detach())
    loss = functional.cross_entropy(wanted, labels).item()
    assert wrapper.evaluate(data)["loss"] == pytest.approx(loss)
    assert wrapper._driver.fallback is None
    wrapper.close()


@pytest.mark.usefixtures("hosts_die_with_workers")
@pytest.mark.parametrize("sizes", [(1,), pytest.param((1, 2), marks=pytest.mark.slow)], ids=str)
def test_a_host_is_lost_in_a_step_and_in_a_fetch(
    headless, fetch_after, monkeypatch, tmp_path, sizes
):
    def read(*given, usual=host_messages.answer_to_read):
        if next(reads) == 1:  # A part of the state has come.
            raise agent._Disconnected("it has crashed")
        return usual(*given)

    reads, heard = itertools.count(), []
    fetch_after(math.inf)
    monkeypatch.setattr(host_messages, "answer_to_read", read)
    model, options, batches = WITH_STATE.made(STEPS)
    model[2].register_forward_pre_hook(dying_at(19, tmp_path / "died"))
    hearing = listener(False, on_round_end=lambda event: heard.append(event.loss))
    saving = {"checkpoints": (tmp_path / "run", 12), "listeners": hearing}
    wrapper = headless(model, *sizes, **saving, **options)
    result = wrapper.fit(batches)
    assert (result.batches, result.fallback) == (STEPS, None)
    assert result.worker_failures >= 2
    assert heard == pytest.approx(assert_plain_loops(wrapper), rel=1e-6)


@pytest.mark.slow
def test_a_synchronous_run_resumes_on_other_hosts(headless, tmp_path):
    for sizes, limit in (((1, 1), 10), ((1,), STEPS)):
        model, options, batches = WITH_STATE.made(STEPS)
        with headless(model, *sizes, checkpoints=tmp_path / "run", **options) as wrapper:
            wrapper.fit(batches, max_batches=limit, resume=True)
        assert_plain_loops(wrapper, limit)


def test_a_stop_and_ctrl_c_leave_a_whole_round_to_go_on_from(headless, fetch_after):
    def stop(event):
        if event.batches == 2:
            event.wrapper.stop_fit()

    def interrupting():
        yield from batches[done:20]
        os.kill(os.getpid(), signal.SIGINT)
        yield from batches[20:]

    fetch_after(0)
    model, options, batches = WITH_STATE.made(STEPS)
    stopping = listener(False, on_round_end=stop)
    wrapper = headless(model, 1, listeners=stopping, prefetch_buffer=2, **options)
    done = wrapper.fit(batches).batches
    assert 2 <= done < 10
    assert_plain_loops(wrapper, done)
    stopping.on_round_end, rest = lambda _: None, interrupting()
    with pytest.raises(KeyboardInterrupt):
        wrapper.fit(rest)
    assert done < model[2].calls <= 20
    assert_plain_loops(wrapper, model[2].calls)
    wrapper.fit(rest)
    assert_plain_loops(wrapper)


@pytest.mark.parametrize("sizes", [(2, 1), pytest.param((3,), marks=pytest.mark.slow)], ids=str)
def test_averaging_and_its_validation_match_a_simulation(headless, fetch_after, sizes):
    fetch_after(0)
    model, data, held_out = Branching(), loader(94), loader(12)
    expected = Simulation(model, adam, 3, 2, False).run(data).run(data)
    options = {"optimizer": adam, "averaging_frequency": 2, "average_updaters": False}
    wrapper = headless(model, *sizes, **options)
    result = wrapper.fit(data, 2, validation=held_out)
    assert_close(model.state_dict(), expected.model.state_dict())
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(expected.optimizer))
    inputs, labels = held_out.dataset.tensors
    loss = functional.cross_entropy(expected.model.eval()(inputs), labels).item()
    assert result.history[-1]["val_loss"] == pytest.approx(loss)
    wrapper.close()


@pytest.mark.slow
def test_a_replicated_table_comes_back_whole(headless, fetch_after):
    fetch_after(0)
    model = nn.Sequential(nn.Embedding(50, 5, sparse=True), network()).double()
    data = DataLoader(TensorDataset(torch.randint(50, (96,)), torch.randint(3, (96,))), 6)
    expected = copy.deepcopy(model)
    plain_loop(expected, optim.SGD(expected.parameters(), lr=0.1), data)
    assert headless(model, 1, 1, prefetch_buffer=2).fit(data).fallback is None
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.slow
def test_a_job_that_falls_back_trains_in_the_driver(headless):
    model, data = network(nn.Softmax(0)), loader(32, 8)
    expected = copy.deepcopy(model)
    plain_loop(expected, adam(expected), data)
    assert "mixes the samples" in headless(model, 2, optimizer=adam).fit(data).fallback
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.slow
def test_a_worker_command_is_killed_and_the_other_one_goes_on(headless, cluster, tmp_path):
    def kill_host(module, _):
        if module.calls == 19 and is_first_time(tmp_path / "killed"):
            os.kill(os.getppid(), signal.SIGKILL)
            die()

    model, options, batches = WITH_STATE.made(STEPS)
    model[2].register_forward_pre_hook(kill_host)
    command = f"-m paralleltrain worker {cluster.address} --key-file {tmp_path / 'key'}"
    command = [sys.executable, *command.split(), "--workers", "1", "--devices", "cpu"]
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    hosts = [subprocess.Popen(command, env=variables) for _ in range(2)]
    try:
        with headless(model, least=1, **options) as wrapper:
            result = wrapper.fit(batches)
            assert (result.batches, result.worker_failures, result.fallback) == (STEPS, 1, None)
            assert_plain_loops(wrapper)
        assert sorted(each.wait(30) for each in hosts) == [-signal.SIGKILL, 0]
    finally:
        for each in hosts:
            each.kill()
            each.wait()


RULES = {
    "one bit": {"training_mode": "custom", "gradients_accumulator": sync.OneBitAccumulator()},
    "shared": {"training_mode": "shared_gradients", "warm_start": 3},
    "overlap": {"outer_optimizer": sync.OuterNesterov(momentum=0, bits=8, overlap=True)},
}


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_rules_give_the_bits_of_local_workers_across_a_checkpoint(
    headless, build, fetch_after, tmp_path, rule
):
    def run(build, **limit):
        torch.manual_seed(0)
        with build(network(), optimizer=adam, seed=0, **rule) as wrapper:
            wrapper.fit(loader(96, shuffle=True), 2, **limit)
        return wrapper.model.state_dict(), optimizer_state(wrapper.optimizer)

    fetch_after(0)
    saving = functools.partial(headless, checkpoints=tmp_path / "run")
    local = functools.partial(build, averaging_frequency=None)
    run(lambda model, **given: saving(model, 1, 1, **given), max_batches=30)
    resumed = run(lambda model, **given: saving(model, 2, **given), resume=True)
    assert_identical(resumed, run(local))


@pytest.mark.slow
def test_the_driver_repeats_only_the_step_that_has_raised(headless, fetch_after):
    def loss(outputs, labels):
        if os.getpid() == driver:
            here.append(len(labels))
        return functional.cross_entropy(outputs, labels)

    fetch_after(math.inf)
    driver, here, model, data = os.getpid(), [], network(), list(loader(48))
    expected = copy.deepcopy(model)
    plain_loop(expected, adam(expected), data[:9])
    data[9][1].fill_(7)
    with pytest.raises(ParallelTrainError, match=r"batch 9.*out of bounds"):
        headless(model, 2, optimizer=adam, loss=loss).fit(data)
    assert len(here) == 1
    assert_close(model.state_dict(), expected.state_dict())


def test_batches_that_wait_for_a_fetch_take_bounded_memory(headless, fetch_after, monkeypatch):
    fetch_after(math.inf)
    monkeypatch.setattr(in_flight, "available_memory", lambda: 2_000_000)
    monkeypatch.setattr(in_flight, "_BYTES_BETWEEN_LOOKS", 0)
    options = {"train_step": lambda *_: 1.0, "prefetch_buffer": 2, "averaging_frequency": 1}
    assert 5 <= most_batches_held(headless(network(), 1, **options), 100_000, 40) < 12


@pytest.mark.slow
def test_workers_skip_what_was_dispatched_beyond_a_stop(headless, fetch_after):
    fetch_after(0)
    stopping = listener(False, on_round_end=lambda event: event.wrapper.stop_fit())
    options = {"train_step": lambda *_: time.sleep(0.3) or 1.0, "averaging_frequency": 1}
    assert headless(network(), 1, listeners=stopping, **options).fit(loader(400)).batches < 16


@pytest.mark.slow
def test_without_any_host_a_fit_ends_at_its_deadline_with_what_it_has_counted(headless, cluster):
    def leave(event):
        cluster.hosts[0].leave()
        cluster.hosts[0].outcome()

    model, data = network(), loader(16)
    expected = copy.deepcopy(model)
    plain_loop(expected, adam(expected), data)
    wrapper = headless(model, 1, optimizer=adam, listeners=listener(on_epoch_end=leave), timeout=2)
    with pytest.raises(ParallelTrainError, match=r"Only 0 of min_workers=1 .* after 2 s"):
        wrapper.fit(data, 2)
    assert_close(model.state_dict(), expected.state_dict())


def test_what_needs_a_worker_beside_the_driver_is_refused(headless):
    table = nn.Embedding(9, 3, sparse=True)
    with pytest.raises(ValueError, match="table_placement needs a worker beside the driver"):
        headless(table, least=1, table_placement=embeddings.HostDeviceMix())
    with pytest.raises(ValueError, match="With local_workers=False, there is no worker here"):
        headless(network(), least=1, devices=["cpu"])
    with pytest.raises(ValueError, match="Leave local_workers out"):
        headless(network(), least=1, cluster="auto")


@pytest.mark.usefixtures("hosts_die_with_workers")
def test_the_hosts_devices_exchange_directly(headless, cluster, accelerator, monkeypatch, tmp_path):
    def as_in_a_cluster(*given, parse=Listening.parse):
        return replace(parse(*given), expected=2, trusts_network=True)

    def loss(outputs, labels):
        assert outputs.device.type != "cpu"
        staged.StagedCollective._run = peer_memory.PeerMemoryCollective._run = None
        return functional.cross_entropy(outputs, labels)

    if len(set(accelerator.devices)) == 1:
        pytest.skip("NCCL needs two GPUs.")
    monkeypatch.setattr(Listening, "parse", as_in_a_cluster)
    model, options, batches = WITH_STATE.made(STEPS)
    model[2].register_forward_pre_hook(dying_at(19, tmp_path / "died"))
    wrapper = headless(model, least=2, **options | {"loss": loss})
    for each in accelerator.devices:
        cluster.add(device=each)
    result = wrapper.fit(batches)
    assert (result.batches, result.fallback) == (STEPS, None)
    assert result.worker_failures > 0
    assert next(model.parameters()).is_cpu
    assert_plain_loops(wrapper)
    wrapper.close()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["averaging", "shared_gradients"])
def test_chaos(headless, fetch_after, tmp_path, mode):
    def build(model, **options):
        return headless(model, 2, 1, least=1, training_mode=mode, **options)

    fetch_after(0.02)
    chaos(build, tmp_path, mode, timeout=5)
