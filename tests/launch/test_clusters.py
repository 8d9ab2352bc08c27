"""Builder.cluster: discovery, the ranks' meeting, and real runs under torchrun, SLURM and Ray."""

import importlib.util
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from paralleltrain import DataError, DivergedError, ParallelTrainError
from paralleltrain.config.placement import Listening
from paralleltrain.config.settings import Settings
from paralleltrain.driver import broadcast
from paralleltrain.job.job import Job
from paralleltrain.launch.cluster import actors, discovery, rendezvous
from paralleltrain.launch.cluster.discovery import discover
from paralleltrain.launch.cluster.roles import share_of, take_role
from paralleltrain.state.train_state import TrainState
from paralleltrain.state.values import same_value
from paralleltrain.transport.addresses import Address
from paralleltrain.worker.strategies.averaging import Averaging
from tests.support.cluster_jobs import adam, batches, new_model, plain_loop
from tests.support.helpers import assert_close, pretend_gpus
from tests.support.oracle import Simulation
from tests.support.processes import run_isolated

TORCHRUN = {
    "RANK": "3",
    "WORLD_SIZE": "4",
    "LOCAL_RANK": "1",
    "LOCAL_WORLD_SIZE": "2",
    "MASTER_ADDR": "localhost",
    "MASTER_PORT": "29500",
}
SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "6",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_NODEID": "3",
    "SLURM_LOCALID": "0",
}
ADDRESS = Address("127.0.0.1", 5555)


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    monkeypatch.setattr(discovery, "usable_cores", lambda: 8)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TORCHRUN, (3, 4, 1, 2, 4)),
        (SLURM, (6, 7, 0, 1, 8)),
        (SLURM | TORCHRUN, (3, 4, 1, 2, 4)),
        (SLURM | {"WORLD_SIZE": "7", "SLURM_CPUS_PER_TASK": "3"}, (6, 7, 0, 1, 3)),
        (SLURM | {"SLURM_NODEID": "2", "SLURM_CPUS_ON_NODE": "4"}, (6, 7, 0, 2, 2)),
    ],
)
def test_a_rank_is_found(variables, expected):
    rank = discover("auto", variables)
    assert (rank.number, rank.size, rank.local_number, rank.local_size, rank.cores) == expected


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": ""},
        {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"},
        SLURM | {"SLURM_STEP_ID": "4294967290"},
        SLURM | {"SLURM_PTY_PORT": "1"},
    ],
    ids=["nothing", "sbatch", "salloc", "a shell"],
)
def test_auto_finds_no_engine(variables):
    assert discover("auto", variables) is None


@pytest.mark.parametrize(
    ("engine", "variables", "message"),
    [
        ("torchrun", {}, "WORLD_SIZE is not set"),
        ("auto", {"WORLD_SIZE": "2"}, "RANK is not set"),
        ("auto", TORCHRUN | {"RANK": "4"}, "RANK is '4'.* from 0 to 3"),
        ("auto", TORCHRUN | {"MASTER_PORT": "http"}, "MASTER_PORT is 'http'"),
        ("auto", TORCHRUN | {"LOCAL_WORLD_SIZE": ""}, "LOCAL_WORLD_SIZE is not set"),
        ("slurm", {"SLURM_JOB_ID": "7"}, "srun"),
        ("slurm", SLURM | {"SLURM_STEP_TASKS_PER_NODE": "2(x3)"}, "add up to the 7"),
        ("slurm", SLURM | {"SLURM_NODEID": "4"}, "SLURM_NODEID"),
    ],
)
def test_wrong_variables_are_named(engine, variables, message):
    with pytest.raises(ValueError, match=message):
        discover(engine, variables)


@pytest.mark.parametrize(
    ("gpus", "settings", "devices", "threads"),
    [
        (0, Settings(), ("cpu",) * 4, 1),
        (0, Settings(workers=2), ("cpu",) * 2, 2),
        (4, Settings(), ("cuda:1", "cuda:3"), 2),
        (4, Settings(workers=1), ("cuda:1",), 4),
        (1, Settings(), ("cuda:0",), 4),
        (4, Settings(devices=("cuda:2", "cuda:0")), ("cuda:0",), 4),
    ],
)
def test_ranks_share_their_node(monkeypatch, gpus, settings, devices, threads):
    pretend_gpus(monkeypatch, gpus)
    placement = share_of(settings, discover("auto", TORCHRUN)).placement()
    assert (placement.devices, placement.threads) == (devices, threads)


def ranks_in(folder, size):
    rank = discover("slurm", SLURM | {"SLURM_SUBMIT_DIR": str(folder)})
    return [replace(rank, number=number, size=size) for number in range(size)]


def test_ranks_meet_despite_an_earlier_attempts_notes(tmp_path):
    first, *others = ranks_in(tmp_path, 3)
    first.store.put("ask-1", b"stale")
    for secret in (b"one", b"two"):
        with ThreadPoolExecutor() as threads:
            total = threads.submit(rendezvous.serve, first, ADDRESS, secret, 1, 10)
            heard = list(threads.map(lambda rank: rendezvous.join(rank, 2, 10), others))
        assert (total.result(), heard) == (5, [(ADDRESS, secret, 5)] * 2)
        assert not list(tmp_path.iterdir())


def test_a_missing_rank_is_named(tmp_path):
    first, second = ranks_in(tmp_path, 2)
    with pytest.raises(ParallelTrainError, match=r"Rank\(s\) 1 of 2 did not.*all nodes share"):
        rendezvous.serve(first, ADDRESS, b"key", 1, 0.01)
    with pytest.raises(ParallelTrainError, match="Rank 0 did not"):
        rendezvous.join(second, 1, 0.01)
    assert not list(tmp_path.iterdir())


def test_notes_are_their_owners_alone(tmp_path):
    store = ranks_in(tmp_path, 1)[0].store
    store.put("note", b"key")
    (path,) = tmp_path.iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    with pytest.raises(ParallelTrainError, match="not yours alone"):
        store.get("note")


def objects(width=2):
    job = Job(nn.Linear(2, width))
    return TrainState(job, torch.optim.SGD(job.model.parameters()), (), 1, Averaging())


class OwnError(OSError):
    pass


@pytest.mark.parametrize(
    ("raised", "kind", "message"),
    [
        (DivergedError("not finite", 1), DivergedError, "not finite"),
        (DataError("empty"), DataError, "On rank 0: empty"),
        (OwnError("full"), OSError, "On rank 0: OwnError: full"),
    ],
)
def test_rank_0s_failure_is_raised_on_the_others(raised, kind, message):
    def fail():
        raise raised

    call, sent = broadcast.Call("fit", 1, True), []
    with pytest.raises(kind):
        broadcast.run_and_send(fail, call, objects(), sent.append)
    with pytest.raises(kind, match=message):
        broadcast.receive(sent[0], call, objects())


def test_ranks_that_differ_are_told():
    call, sent = broadcast.Call("fit", 1, True), []
    broadcast.run_and_send(lambda: None, call, objects(), sent.append)
    with pytest.raises(ParallelTrainError, match="does not fit this rank: weight"):
        broadcast.receive(sent[0], call, objects(width=3))
    with pytest.raises(ParallelTrainError, match=r"has called predict .*but rank 0 fit"):
        broadcast.receive(sent[0], broadcast.Call("predict", 1, False), objects())
    names = [
        broadcast.call_name("fit", data, epochs=2, samples=math.inf) for data in ([0], iter([0]))
    ]
    assert names == ["fit(1 batches, epochs=2)", "fit(epochs=2)"]


def test_auto_trains_locally_without_an_engine(build, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "TORCHELASTIC_")) or name in TORCHRUN:
            monkeypatch.delenv(name)
    wrapper = build(nn.Linear(2, 2), cluster="auto")
    assert wrapper.fit([(torch.randn(4, 2), torch.zeros(4).long())] * 2).samples == 8
    with pytest.raises(ValueError, match="cluster takes one of 'torchrun'"):
        build(nn.Linear(2, 2), cluster="mpi")


def result_on_both_ranks(folder, job):
    """Of the job's first fit."""
    first, second = (torch.load(folder / f"{job}-{rank}.pt") for rank in range(2))
    assert (first.pop("epochs heard"), second.pop("epochs heard")) == (4, 0)
    assert "shapes cannot be multiplied" in first["failure"]
    assert (first.pop("warned"), second.pop("warned")) == (False, True)
    assert [name for name in first if not same_value(first[name], second[name])] == []
    if job != "averaging":
        assert_close(first["fitted"], dict(plain_loop(job, epochs=2)))
    return first["fit"]


def assert_split(fit, count):
    assert (fit["samples"], fit["rounds"], fit["fallback"]) == (8 * count, count, None)
    assert fit["bytes_sent"] > 0


def test_two_torchrun_agents_end_with_the_same_results(short_folder):
    agent = (
        '"$PYTHON" -m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --node-rank {} '
        '-m tests.support.cluster_jobs "$FOLDER" averaging synchronous fallback'
    )
    run_isolated(f"{agent.format(1)} & {agent.format(0)}; wait $!", short_folder)
    averaged = result_on_both_ranks(short_folder, "averaging")
    assert (averaged["samples"], averaged["rounds"]) == (192, 12)
    assert_split(result_on_both_ranks(short_folder, "synchronous"), 24)
    assert result_on_both_ranks(short_folder, "fallback")["fallback"]


def run_two_slurm_tasks(job, folder):
    task = (
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 "
        'SLURM_NODEID=0 SLURM_PROCID={0} SLURM_LOCALID={0} SLURM_SUBMIT_DIR="$FOLDER" '
        f'"$PYTHON" -m tests.support.cluster_jobs "$FOLDER" {job}'
    )
    run_isolated(f"{task.format(1)} & {task.format(0)}; wait $!", folder)


def test_two_slurm_tasks_end_with_a_plain_loops_result(short_folder):
    run_two_slurm_tasks("synchronous", short_folder)
    assert_split(result_on_both_ranks(short_folder, "synchronous"), 24)


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [1, 2])
def test_ranks_of_one_node_take_the_fast_paths(accelerator, short_folder, gpus):
    devices = accelerator.devices[:gpus]
    run_two_slurm_tasks(",".join(["devices", *devices]), short_folder)
    kind = "Backend" if len(set(devices)) == 2 else "PeerMemory"
    assert {f"{kind}Collective", "_Neighbours"} <= set(os.listdir(short_folder))
    rates = [0.05] * 5 + [0.005] * 7
    expected = Simulation(new_model("devices"), adam, 2).run(batches(), rates=rates)
    assert_close(torch.load(short_folder / "devices-1.pt"), expected.model.state_dict())


@pytest.mark.parametrize(
    ("transport", "has_key", "trusts_network"),
    [("auto", False, True), ("torch", False, True), ("shm", False, False), ("torch", True, False)],
)
def test_a_key_or_a_named_transport_keeps_nccl_off(monkeypatch, transport, has_key, trusts_network):
    for name, value in (TORCHRUN | {"RANK": "0", "LOCAL_RANK": "0"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(rendezvous, "serve", lambda *_: 4)
    given = Listening(ADDRESS, b"key", 1) if has_key else None
    role = take_role("torchrun", Settings(transport=transport), given)
    assert role.placement.listening.trusts_network is trusts_network


def test_rays_gpus_are_used_whether_or_not_the_driver_has_one(monkeypatch):
    def planned(**settings):
        own, count = actors.plan_workers(ray, Settings(**settings))
        return own.devices, count

    ray = SimpleNamespace(cluster_resources=lambda: {"CPU": 8, "GPU": 4})
    monkeypatch.setattr(actors, "visible_gpus", tuple)
    assert (planned(), planned(workers=1)) == (((), 4), ((), 1))
    assert planned(devices=("cpu",)) == (("cpu",), 7)
    monkeypatch.setattr(actors, "visible_gpus", lambda: ("cuda:0",))
    assert planned() == (("cuda:0",), 3)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_a_head_without_a_gpu_trains_on_rays_gpus_and_outlives_them(accelerator, short_folder):
    if len(set(accelerator.devices)) == 1:
        pytest.skip("needs two GPUs")
    run_isolated('"$PYTHON" -m tests.support.cluster_jobs "$FOLDER" ray-head', short_folder)
    seen = torch.load(short_folder / "ray.pt")
    assert (sorted(seen["gpus"]), seen["own"]) == (["0", "1"], [])
    # Stand-ins have no UUID, so two actors' first devices pass for one, and use peer memory.
    assert list(short_folder.glob(f"{accelerator.type}-*Collective"))
    assert not list(short_folder.glob("cpu-*"))
    assert_split(seen["fit"], 36)
    assert seen["fit"]["worker_failures"] == 2
    assert_close(seen["model"], plain_loop("ray", epochs=3))


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
@pytest.mark.parametrize("place", ["script", "task"])
def test_no_actor_trains_on_the_gpu_of_the_drivers_worker(accelerator, short_folder, place):
    if len(set(accelerator.devices)) == 1:
        pytest.skip("needs two GPUs")
    job = f"ray-gpus,{accelerator.device},{place}"
    run_isolated(f'"$PYTHON" -m tests.support.cluster_jobs "$FOLDER" {job}', short_folder)
    seen = torch.load(short_folder / "ray.pt")
    assert sorted(seen["gpus"]) == ["0", "1"]
    assert_split(seen["fit"], 12)
    assert_close(seen["model"], plain_loop("ray", epochs=1))


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_ray_restarts_an_actor_and_nothing_outlives_close(short_folder):
    run_isolated('"$PYTHON" -m tests.support.cluster_jobs "$FOLDER" ray', short_folder)
    seen = torch.load(short_folder / "ray.pt")
    assert_split(seen["first"], 12)
    assert_split(seen["second"], 12)
    assert_close(seen["model"], plain_loop("ray", epochs=3))
    assert seen["left"] == []


@pytest.mark.parametrize(
    ("variables", "are_shared"),
    [
        ({}, True),
        ({"SLURM_GPUS_PER_TASK": "2"}, False),
        ({"SLURM_NTASKS_PER_GPU": "1"}, False),
        ({"SLURM_GPU_BIND": "closest"}, False),
        ({"SLURM_GPUS_PER_TASK": "2", "SLURM_GPU_BIND": "none"}, True),
        ({"SLURM_TRES_BIND": "gres/gpu:per_task:2"}, False),
        ({"SLURM_TRES_BIND": "gres/nic:closest+gres/gpu:verbose,none"}, True),
        ({"SLURM_TRES_BIND": "gres/nic:closest"}, True),
    ],
)
def test_old_and_new_slurm_say_whether_tasks_have_their_own_gpus(variables, are_shared):
    assert discover("slurm", SLURM | variables).shares_gpus == are_shared
