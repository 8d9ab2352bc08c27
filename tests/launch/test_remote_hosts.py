"""Workers on other hosts. Here those are agents on threads, which connect over loopback."""

import contextlib
import functools
import importlib
import itertools
import os
import re
import socket
import sys
import threading
import time
from importlib.machinery import ModuleSpec

import pytest
import torch
import zmq
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import ParallelTrainError, WorkerError, cli, sync
from paralleltrain.data import FactoryDataset
from paralleltrain.launch import agent, gateway
from paralleltrain.protocol import host_messages
from paralleltrain.serialization import wire
from paralleltrain.transport import curve, keys, messaging, tcp
from paralleltrain.transport.addresses import Address
from tests.support.faults import FAULTS, chaos, die, is_first_time
from tests.support.helpers import (
    Branching,
    Journal,
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    network,
    numbered,
    optimizer_state,
    samples,
)
from tests.support.oracle import Simulation, cross_entropy_step


@pytest.mark.parametrize(
    ("sizes", "transport", "average_updaters"),
    [
        ((1, 1), "shm", True),
        ((2, 1, 2), "shm", True),
        ((1, 2), "zmq", True),
        ((2, 2), "shm", False),
    ],
    ids=str,
)
def test_hosts_train_as_one(cluster, sizes, transport, average_updaters):
    model, data = Branching(), loader(94)
    expected = Simulation(model, adam, sum(sizes), 2, average_updaters).run(data).run(data)
    options = {"averaging_frequency": 2, "average_updaters": average_updaters}
    with cluster.build(model, *sizes, optimizer=adam, transport=transport, **options) as wrapper:
        wrapper.fit(data)
        wrapper.fit(list(data))
        assert_close(model.state_dict(), expected.model.state_dict())
        assert_close(optimizer_state(wrapper.optimizer), optimizer_state(expected.optimizer))
        outputs = torch.cat([expected.model.eval()(inputs) for inputs, _ in data])
        assert_close(wrapper.predict(data), outputs.detach())
    assert [host.outcome() for host in cluster.hosts] == [None] * len(sizes[1:])


@pytest.mark.parametrize(
    "options",
    [
        {"training_mode": "shared_gradients", "warm_start": 3},
        {"training_mode": "custom", "gradients_accumulator": sync.OneBitAccumulator()},
        {"outer_optimizer": sync.OuterNesterov(momentum=0, bits=8, overlap=True)},
    ],
    ids=["shared", "one bit", "overlap"],
)
def test_rules_give_the_bits_of_one_host_also_across_a_checkpoint(
    cluster, build, tmp_path, options
):
    def run(build, **limit):
        torch.manual_seed(0)
        model = network()
        with build(model, optimizer=adam, seed=0, **options) as wrapper:
            wrapper.fit(loader(96, shuffle=True), 2, **limit)
        return model.state_dict()

    saving = {"checkpoints": tmp_path / "run"}
    run(lambda model, **given: cluster.build(model, 1, 2, **saving, **given), max_batches=30)
    resumed = run(functools.partial(build, workers=3, **saving), resume=True)
    assert_identical(resumed, run(functools.partial(build, workers=3)))


def test_what_is_longer_than_a_frame_arrives_whole(cluster):
    model = nn.Sequential(nn.Linear(5, 90_000), nn.Linear(90_000, 3)).double()
    expected = Simulation(model, adam, 2, 1, False).run(loader(16))
    wrapper = cluster.build(
        model, 1, 1, optimizer=adam, average_updaters=False, predict_step=lambda m, b: m[0](b[0])
    )
    wrapper.fit(loader(16))
    assert_close(model.state_dict(), expected.model.state_dict())
    assert_close(wrapper.predict(loader(8)), model[0](samples(8)[0]).detach())
    wrapper._driver.announce(data := os.urandom(3 * messaging.PIECE_BYTES))
    assert cluster.hosts[0].announcements == [data]


@contextlib.contextmanager
def slow_road(address, bytes_per_second):
    """Another address for it, good for one connection."""

    def carry(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
                time.sleep(len(data) / bytes_per_second)
            target.shutdown(socket.SHUT_WR)

    def serve():
        with listening.accept()[0] as near, socket.create_connection(address) as far:
            (back := threading.Thread(target=carry, args=(far, near))).start()
            carry(near, far)
            back.join()

    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.settimeout(30)
        threading.Thread(target=serve).start()
        yield Address(*listening.getsockname())


def test_a_transfer_that_outlasts_the_timeout_is_not_silence(cluster, monkeypatch):
    monkeypatch.setattr(gateway, "_LONGEST_SILENCE_SECONDS", 2.0)
    data = DataLoader(TensorDataset(torch.ones(4, 4_000_000, dtype=torch.uint8)))
    wrapper = cluster.build(network(), 1, least=2, train_step=lambda _, batch, __: batch[0][0, -1])
    with slow_road(cluster.address, 4e6) as cluster.address:
        cluster.add()
        result = wrapper.fit(data)
    assert (result.loss, result.worker_failures) == (1, 0)


def test_a_host_joins_and_leaves_in_the_middle_of_a_fit(cluster, tmp_path):
    def note(model, batch, optimizer):
        cross_entropy_step(model, samples(4), optimizer)
        state = optimizer.state[model[0].bias]
        return [int(batch[0]), int(state["step"]), optimizer.param_groups[0]["lr"]]

    def follow(event):
        seen.extend(journal.take())
        if not cluster.hosts and event.batches > 20:
            cluster.add(2)
        if len({pid for pid, _ in seen}) == 3:
            cluster.hosts[0].leave()
            if not cluster.hosts[0].thread.is_alive() and len({pid for pid, _ in seen[-200:]}) == 1:
                event.wrapper.stop_fit()

    journal, seen = Journal(tmp_path, note), []
    wrapper = cluster.build(
        network(),
        1,
        optimizer=adam,
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda k: 1 / (k + 1)
        ),
        train_step=journal,
        listeners=listener(False, on_round_end=follow),
    )
    assert wrapper.fit(numbered(10**6)).worker_failures == 0
    joined = [each for pid, each in seen if pid not in wrapper.worker_pids]
    assert min(steps for _, steps, _ in joined) > 20
    assert all(rate == pytest.approx(0.01 / (number + 1)) for number, _, rate in joined)
    assert cluster.hosts[0].outcome() is None


def test_below_the_minimum_a_fit_waits_for_a_fresh_host_or_its_deadline(cluster):
    def leave(event):
        if event.rounds == 3:
            cluster.hosts[0].leave()
            cluster.hosts[0].outcome()
            cluster.add()

    options = {"optimizer": adam, "listeners": listener(on_round_end=leave), "timeout": 8}
    model, data = network(), loader(48)
    expected = Simulation(model, adam, 2).run(data)
    with cluster.build(model, 1, 1, **options) as wrapper:
        assert wrapper.fit(data).samples == 48
    assert_close(model.state_dict(), expected.model.state_dict())
    with pytest.raises(ParallelTrainError, match=r"Only 1 of min_workers=2 .* after 0\.3 s"):
        cluster.build(model, 1, least=2, timeout=0.3).fit(data)


def test_a_remote_worker_is_replaced_and_a_remote_exception_names_its_host(cluster, tmp_path):
    def step(model, batch, optimizer):
        if batch[0] == 5 and is_first_time(tmp_path / "died"):
            die()
        return 1 / (int(batch[0]) - 21)

    wrapper = cluster.build(network(), 1, 1, train_step=step)
    result = wrapper.fit(numbered(20))
    assert (result.batches, result.worker_failures) == (20, 1)
    with pytest.raises(WorkerError, match=r"Worker 1 on .*127\.0\.0\.1.* at batch 21: ZeroDiv"):
        wrapper.fit(numbered(30))
    assert wrapper.fit(numbered(4)).batches == 4  # The host has come back by itself.


def test_hosts_that_lose_each_other_but_not_the_coordinator_do_not_hang(cluster, tmp_path):
    def step(model, batch, optimizer):
        if batch[0] == 5 and is_first_time(tmp_path / "cut"):
            tcp._GRACE_SECONDS, wait = 0, tcp.TcpCollective._wait_for
            tcp.TcpCollective._is_connected = lambda *_: False
            tcp.TcpCollective._receive = lambda self, peer: wait(self, peer, lambda: False, 0)
        return 0.0

    result = cluster.build(network(), 1, 1, train_step=step).fit(numbered(20))
    assert (result.batches, result.worker_failures) == (20, 1)


def test_a_host_gives_up_on_a_coordinator_that_is_lost(cluster):
    wrapper = cluster.build(network(), 1, least=2, train_step=lambda *_: os.getpid())
    host = cluster.add(wait_seconds=3)
    pid = int(wrapper.fit([0, 1]).loss * 2) - wrapper.worker_pids[0]
    wrapper._driver._workers._pool.kill()
    wrapper.close()
    assert "nothing is listening there" in str(host.outcome())
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_factory_loads_the_data_on_each_worker_once(cluster, tmp_path):
    def load():
        with (tmp_path / "loads").open("a") as file:
            print(os.getpid(), file=file)
        return TensorDataset(*samples(40))

    model, data = network(), DataLoader(FactoryDataset(load, length=40), 4)
    expected = Simulation(model, adam, 2).run(loader(40)).run(loader(40))
    wrapper = cluster.build(model, 1, 1, optimizer=adam)
    wrapper.fit(data, validation=data)
    wrapper.fit(data)
    assert_close(model.state_dict(), expected.model.state_dict())
    loads = (tmp_path / "loads").read_text().split()
    assert len(loads) == len({*loads} - {str(os.getpid())}) == 2
    with pytest.raises(ValueError, match="gave 40 samples here, and not 41"):
        FactoryDataset(load, length=41)[0]


def strangers(context, cluster):
    """Sockets that must get nothing: with no key, with another, and knowing only the server's."""
    plain, other, guessing = (context.socket(zmq.DEALER) for _ in range(3))
    for each, secret in ((other, keys.new_secret()), (guessing, cluster.secret)):
        each.curve_publickey, each.curve_secretkey = zmq.curve_keypair()
        each.curve_serverkey = keys.pair_for(secret, "server").public
    for each in (plain, other, guessing):
        each.linger = 0
        each.connect(cluster.address.endpoint)
        hello = host_messages.versions(), "", "", "", 1, 1
        each.send(messaging.interruption(host_messages.HELLO, *hello))
    return [plain, other, guessing]


def test_strangers_garbage_and_oversized_frames_leave_a_run_alone(cluster, monkeypatch):
    def pester(event):
        for noise in (os.urandom(5000), b"\xff" + bytes(8) + b"\x7f\x03\x01" + os.urandom(5000)):
            with contextlib.suppress(OSError), socket.create_connection(cluster.address, 5) as raw:
                raw.sendall(noise)
        with contextlib.suppress(zmq.Again):
            keyed.send(next(rubbish), zmq.DONTWAIT)
        time.sleep(0.02)

    unpacked, unpack = [], wire.decode
    monkeypatch.setattr(wire, "decode", lambda data: unpacked.append(bytes(data)) or unpack(data))
    rubbish = itertools.chain(
        [
            b"",
            b"?",
            b".\xc1",
            b".\x90",
            b".\x05",
            b"." + messaging.pack(host_messages.HELLO, 7),
        ],
        itertools.repeat(b"." + bytes(2 * messaging.PIECE_BYTES)),
    )
    model, data = network(), loader(160)
    expected = Simulation(model, adam, 2).run(data)
    wrapper = cluster.build(model, 1, 1, optimizer=adam, listeners=listener(on_round_end=pester))
    mistaken = cluster.add(secret=keys.new_secret(), wait_seconds=0.1)
    with contextlib.ExitStack() as stack:
        stack.callback((context := zmq.Context()).destroy)
        outsiders = strangers(context, cluster)
        keyed = curve.client(context, cluster.secret, cluster.address)
        keyed.connect(cluster.address.endpoint)
        assert wrapper.fit(data).worker_failures == 0
        assert not any(each.poll(0) for each in outsiders)
    assert_close(model.state_dict(), expected.model.state_dict())
    assert "the same key file" in str(mistaken.outcome())
    assert b"\xc1" in unpacked
    assert sum(b"the protocol" in each for each in unpacked) == 1
    assert max(map(len, unpacked)) < messaging.PIECE_BYTES


def test_a_torch_without_a_suffix_in_its_version_can_join(cluster, monkeypatch):
    version = torch.__version__
    monkeypatch.setattr(torch, "__version__", type(version)(version.partition("+")[0]))
    assert cluster.build(network(), 1, 1).fit(loader(40)).bytes_sent


@pytest.mark.parametrize("name", ["the protocol", "Python", "torch"])
def test_a_mismatch_is_named_on_both_sides(cluster, monkeypatch, caplog, name):
    def versions(usual=host_messages.versions):
        is_remote = threading.current_thread() is not threading.main_thread()
        return usual() | ({name: "0.9"} if is_remote else {})

    def until_refused(event):
        if not cluster.hosts[0].thread.is_alive():
            event.wrapper.stop_fit()

    monkeypatch.setattr(host_messages, "versions", versions)
    watch = listener(False, on_round_end=until_refused)
    cluster.build(network(), 1, 1, least=1, listeners=watch).fit(loader(40), epochs=None)
    assert f"{name} is 0.9 on the worker's host" in str(cluster.hosts[0].outcome())
    assert f"{name} is 0.9" in caplog.text


def test_a_host_with_other_files_or_without_them_is_refused(cluster, tmp_path, monkeypatch, caplog):
    for folder, factor in (("here", 1), ("there", 2)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.py").write_text(f"def step(*_):\n    return {factor}\n")
    monkeypatch.syspath_prepend(tmp_path / "here")
    step = importlib.import_module("mine").step
    monkeypatch.setattr(agent, "search_path", lambda: [str(tmp_path / "there")])

    def until_refused(event):
        if not cluster.hosts[-1].thread.is_alive():
            event.wrapper.stop_fit()

    watch = listener(False, on_round_end=until_refused)
    with cluster.build(network(), 1, 1, least=1, train_step=step, listeners=watch) as wrapper:
        assert {each["loss"] for each in wrapper.fit([0] * 20, epochs=None).history} <= {1}
    assert re.search(r"says: This host.s copy of mine differs", caplog.text)
    monkeypatch.setattr(
        agent.sources, "_find", lambda name, _: None if name == "mine" else ModuleSpec(name, None)
    )
    wrapper = cluster.build(network(), 1, 1, least=1, train_step=step, listeners=watch)
    assert wrapper.fit([0] * 20, epochs=None).worker_failures == 0
    assert "lacks mine, which" in str(cluster.hosts[1].outcome())
    assert "says: This host lacks mine" in caplog.text
    del sys.modules["mine"]


@pytest.mark.slow
@pytest.mark.timeout(300 + 5 * FAULTS)
@pytest.mark.parametrize("mode", ["averaging", "shared_gradients"])
def test_chaos_among_hosts(cluster, tmp_path, mode):
    def swap_hosts(dice):
        dice.choice(cluster.hosts[-2:]).leave()
        cluster.add(dice.choice([1, 2]) if FAULTS > 20 else 1)

    def build(model, **options):
        return cluster.build(model, 1, 2, least=2, training_mode=mode, **options)

    chaos(build, tmp_path, mode, swap_hosts, timeout=4)  # Hosts must also connect within it.


@pytest.mark.parametrize(
    ("content", "mode", "flags", "message"),
    [
        (None, 0o644, [], "chmod 600"),
        ("", 0o600, [], "not a paralleltrain key file"),
        ('{"paralleltrain key": 1, "secret": "abcd"}', 0o600, [], "not a paralleltrain key file"),
        ('{"paralleltrain key": 2}', 0o600, [], "Upgrade"),
        (None, 0o600, ["--workers", "0"], "--workers must be at least 1"),
        (None, 0o600, ["--devices", "gpu"], "'gpu' is not one"),
        (None, 0o600, ["--wait", "0"], "--wait must be"),
    ],
)
def test_the_worker_command_names_what_is_wrong(tmp_path, capsys, content, mode, flags, message):
    keys.write_key_file(path := tmp_path / "key")
    if content is not None:
        path.write_text(content)
    path.chmod(mode)
    assert cli.main(["worker", "127.0.0.1:9", "--key-file", str(path), *flags]) == 2
    assert message in capsys.readouterr().err
