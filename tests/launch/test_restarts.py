"""Runs that outlive their driver."""

import collections
import contextlib
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

from paralleltrain import ParallelTrainError
from paralleltrain.launch import gateway, processes
from paralleltrain.transport import keys
from tests.support import ROOT, cluster_jobs, restarts
from tests.support.faults import FAULTS
from tests.support.helpers import adam, assert_close, listener, loader, network
from tests.support.oracle import plain_loop
from tests.support.processes import is_running, run_isolated


def interrupted_by_sigterm(cluster, folder):
    signalling = listener(on_epoch_end=lambda _: os.kill(os.getpid(), signal.SIGTERM))
    wrapper = cluster.build(network(), 1, 1, listeners=signalling, checkpoints=folder / "run")
    with pytest.raises(SystemExit, match="143"):
        wrapper.fit(loader(32), 2)
    wrapper.close()


def interrupted_between_calls(cluster, _, error=KeyboardInterrupt):
    with contextlib.suppress(BaseException), cluster.build(network(), 1, 1) as wrapper:
        wrapper.fit(loader(32))
        raise error


@pytest.mark.parametrize("run", [interrupted_by_sigterm, interrupted_between_calls])
def test_hosts_wait_for_an_interrupted_run_and_end_with_a_finished_one(cluster, tmp_path, run):
    run(cluster, tmp_path)
    with cluster.build(network(), 1, least=2, timeout=20) as wrapper:
        assert wrapper.fit(loader(32)).rounds == len(loader(32)) / 2
    assert [host.outcome() for host in cluster.hosts] == [None]


def test_hosts_end_with_a_script_that_exits_with_0(cluster, tmp_path):
    interrupted_between_calls(cluster, tmp_path, SystemExit(0))
    assert cluster.hosts[0].outcome() is None


def test_hosts_end_if_a_call_has_followed_the_one_that_raised(cluster):
    failing = listener(on_epoch_end=lambda _: 1 / 0)
    with cluster.build(network(), 1, 1, listeners=failing) as wrapper:
        with pytest.raises(ZeroDivisionError):
            wrapper.fit(loader(32))
        wrapper.evaluate(loader(32))
    assert cluster.hosts[0].outcome() is None


def test_a_port_in_use_is_waited_for_and_then_named(cluster, monkeypatch):
    with socket.create_server(cluster.address) as held:
        with monkeypatch.context() as patched:
            patched.setattr(gateway, "_PORT_SECONDS", 0.2)
            with pytest.raises(ParallelTrainError, match="is free"):
                cluster.build(network(), 1)
        threading.Timer(0.3, held.close).start()
        assert cluster.build(network(), 1, 1).fit(loader(32)).samples == 32


JOB = '-m tests.support.cluster_jobs "$FOLDER" restarted,127.0.0.1:5555'
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
AuthType=auth/none
AuthInfo=cred_expire=5
CredType=cred/none
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def trains_on_with_the_host_that_has_waited(launch, folder, repeated, **options):
    """The host's command is started once, and must exit with 0."""
    host = '"$PYTHON" -m paralleltrain worker 127.0.0.1:5555 --key-file "$FOLDER/key" --workers 1'
    keys.write_key_file(folder / "key")
    run_isolated(f"{host} --devices cpu & host=$!; {launch}; wait $host", folder, **options)
    for rank in range(2):
        result, weights = torch.load(folder / f"restarted-{rank}.pt")
        assert (result["batches"], result["fallback"]) == (repeated, None)
        assert [each["samples"] for each in result["history"]] == [96] * 3
        assert_close(weights, cluster_jobs.plain_loop("restarted", epochs=3))


@pytest.mark.slow
def test_torchrun_restarts_a_job_whose_rank_0_is_killed(short_folder):
    launch = f'"$PYTHON" -m torch.distributed.run --nproc-per-node 2 --max-restarts 1 {JOB}'
    trains_on_with_the_host_that_has_waited(launch, short_folder, pytest.approx(23.5, abs=2.5))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("sbatch"), reason="needs SLURM's commands and daemons")
def test_slurm_requeues_a_job(short_folder):
    host = socket.gethostname().partition(".")[0]
    (short_folder / "slurm.conf").write_text(SLURM_CONF.format(host=host, folder=short_folder))
    (short_folder / "job").write_text(f'#!/bin/sh\ncd "{ROOT}"\nsrun "$PYTHON" {JOB}\n')
    launch = (
        "ip address add 127.0.0.2/8 dev lo; "  # With only 127.0.0.1, SLURM resolves no address.
        'export SLURM_CONF="$FOLDER/slurm.conf"; cd "$FOLDER"; mkdir spool; '
        "slurmctld -D & slurmd -D & "
        "sbatch --wait --requeue --ntasks 2 --open-mode append job || { cat *.out; false; }"
    )
    trains_on_with_the_host_that_has_waited(launch, short_folder, 20, as_root=True)


def rounds_of(script, server):
    """The driver's process and its count of batches, after each round of each run."""
    while script.poll() is None:
        with contextlib.suppress(TimeoutError, ConnectionError), server.accept()[0] as run:
            while report := run.recv(100):
                run.send(b".")
                yield json.loads(report)


def strike(kind, driver, remote_workers, cluster, dice):
    """Whether there was a living victim."""
    if kind == "a host leaves":
        dice.choice(cluster.hosts[-2:]).leave()
        cluster.hosts.sort(key=lambda host: not host._leaving.is_set())
        return bool(cluster.add(dice.choice([1, 1, 2])))
    # The driver's first child is the server that forks its workers.
    own = sorted(driver.children(), key=psutil.Process.create_time)[1:]
    workers = list(filter(is_running, own + remote_workers))
    victims, number = {
        "a worker is killed": (dice.sample(workers, min(len(workers), 1)), signal.SIGKILL),
        "a worker hangs": (dice.sample(workers, min(len(workers), 1)), signal.SIGSTOP),
        "all workers are killed": (workers, signal.SIGKILL),
        "the driver is killed": ([driver], signal.SIGKILL),
        "the driver is terminated": ([driver], signal.SIGTERM),
        "all are killed": ([driver, *workers], signal.SIGKILL),
    }[kind]
    for victim in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(number)
    return bool(victims)


#: The first ones are those of a short run.
KINDS = [
    *("the driver is killed", "a worker is killed", "the driver is terminated", "a host leaves"),
    *("all are killed", "all workers are killed", "a worker is killed", "the driver is killed"),
    *["a worker is killed"] * 24,
    *["the driver is killed", "a host leaves", "all workers are killed"] * 5,
    *("the driver is terminated", "all are killed", "a worker hangs"),
]


@pytest.mark.timeout(300 + 10 * FAULTS)
@pytest.mark.sampled("mode", ["synchronous"])
@pytest.mark.parametrize("mode", ["synchronous", "averaging", "shared_gradients"])
def test_chaos_with_the_drivers_death_trains_each_sample_once(cluster, tmp_path, mode):
    dice, epochs = random.Random(mode), FAULTS + 3
    marks = sorted(dice.sample(range(FAULTS * restarts.BATCHES), FAULTS))
    kinds = (KINDS * FAULTS)[:FAULTS]
    dice.shuffle(kinds)
    struck, drivers = collections.Counter(), set()
    command = [sys.executable, "-m", restarts.__name__, tmp_path, cluster.address, mode, epochs]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.bind(f"\0{cluster.address}")
        server.listen()
        server.settimeout(0.1)
        environment = processes.worker_environment(threads=1)
        script = subprocess.Popen(
            list(map(str, command)), cwd=ROOT, env=environment, start_new_session=True
        )
        try:
            bystanders = set(psutil.Process().children())
            for _ in range(2):
                cluster.add(wait_seconds=120)
            for pid, batches in rounds_of(script, server):
                drivers.add(pid)
                if marks and batches >= marks[0]:
                    time.sleep(dice.random() / 200)
                    remote = [
                        each for each in psutil.Process().children() if each not in bystanders
                    ]
                    with contextlib.suppress(psutil.NoSuchProcess):
                        if strike(kinds[-1], psutil.Process(pid), remote, cluster, dice):
                            struck[kinds.pop()] += 1
                            marks.pop(0)
        finally:
            if script.poll() is None:
                os.killpg(script.pid, signal.SIGKILL)
            script.wait()
    print(f"{len(drivers)} drivers; {dict(struck)}")
    assert (script.returncode, struck.total()) == (0, FAULTS)
    assert len(drivers) > FAULTS / 10 + 1
    assert [host.error for host in cluster.hosts if host.error] == []

    lines = [json.loads(each) for each in (tmp_path / "epochs").read_text().splitlines()]
    assert {each["epoch"] for each in lines} == set(range(epochs))
    model, data, weights = restarts.new_model(), restarts.loader(mode), []
    scheduler = restarts.schedule(epochs, optimizer := adam(model))
    for _ in range(epochs * (mode == "synchronous")):
        plain_loop(model, optimizer, data, scheduler=scheduler)
        weights.append(model.layers.weight.detach().clone())
    for line in lines:
        done = line["epoch"] + 1
        assert line["samples"] == done * restarts.SAMPLES
        assert line["steps"] == done * restarts.BATCHES
        if mode == "synchronous":
            found = torch.tensor(line["weight"], dtype=torch.float64)
            torch.testing.assert_close(found, weights[done - 1], rtol=0, atol=1e-9)
        else:
            assert line["times trained"] == [1]
            assert mode != "averaging" or line["disagreement"] == 0
