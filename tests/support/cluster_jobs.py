"""Scripts for torchrun, SLURM and Ray: `python -m tests.support.cluster_jobs FOLDER JOB...`."""

import gc
import io
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from torch import nn

from paralleltrain import ParallelWrapper, WorkerError
from paralleltrain import earlystopping as es
from paralleltrain.launch.cluster import actors
from paralleltrain.listeners import Listener
from paralleltrain.transport.devices.backend import BackendCollective
from paralleltrain.transport.devices.peer_memory import PeerMemoryCollective
from tests.support.faults import die, is_first_time
from tests.support.helpers import listener, weights_of

DIRECT = (BackendCollective, PeerMemoryCollective)


class Epochs(Listener):
    seen = 0

    def on_epoch_end(self, event):
        self.seen += 1


class Centring(nn.Module):
    """It mixes the samples, so that no batch can be split."""

    def forward(self, inputs):
        return inputs - inputs.mean(0)


def batches():
    x = torch.randn(96, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return list(zip(x.split(8), (x[:, 0] > 0).long().split(8), strict=True))


def new_model(job, rank=0):
    torch.manual_seed(rank)
    middle = Centring() if job == "fallback" else nn.BatchNorm1d(8)
    return nn.Sequential(nn.Linear(4, 8, bias=False), middle, nn.Linear(8, 2)).double()


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.05)


def schedule(optimizer):
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])


def plain_loop(job, epochs):
    """Rank 0's weights afterwards."""
    model = new_model(job)
    scheduler = schedule(optimizer := adam(model))
    for inputs, labels in batches() * epochs:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        scheduler.step()
    return model.state_dict()


def builder(model, engine):
    return (
        ParallelWrapper.Builder(model)
        .optimizer(adam)
        .scheduler(schedule, "step")
        .loss(nn.functional.cross_entropy)
        .devices(["cpu"])
        .threads_per_worker(1)
        .progress(False)
        .timeout(200)
        .cluster(engine)
    )


def on_a_rank(folder, job):
    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    data, epochs, seen = batches(), Epochs(), {}
    made = builder(new_model(job, rank), "auto").workers(1).listeners(epochs)
    if job == "averaging":
        made.averaging_frequency(1)
    config = es.EarlyStoppingConfiguration.Builder().score_calculator(es.DataSetLoss(data))
    config.epoch_termination_conditions(es.MaxEpochs(2))
    with made.build() as wrapper:
        seen["fit"] = vars(wrapper.fit(data, epochs=2, validation=data))
        seen["fitted"] = weights_of(wrapper.model)
        seen["evaluate"] = wrapper.evaluate(data, ["accuracy"])
        seen["predict"] = wrapper.predict([x for x, _ in data])
        best = es.EarlyStoppingParallelTrainer(config.build(), wrapper, data).fit()
        seen["best"] = best.best_model.state_dict(), best.score_vs_epoch
        try:
            wrapper.fit([*data[:4], (torch.zeros(8, 5).double(), data[0][1])])
        except WorkerError as error:
            seen["failure"] = str(error)
        logging.getLogger("paralleltrain").addHandler(logging.StreamHandler(log := io.StringIO()))
        if rank == 0:
            wrapper.evaluate(data)
    seen["warned"] = "1 more call(s)" in log.getvalue()
    for name in ("model", "optimizer", "scheduler"):
        seen[name] = getattr(wrapper, name).state_dict()
    torch.save({**seen, "epochs heard": epochs.seen}, folder / f"{job}-{rank}.pt")


def ours():
    """The actors and all workers."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        line = " ".join(process.info["cmdline"] or ())
        if "ray::WorkerHost" in line or "launch/bootstrap.py" in line:
            found.append(process)
    return found


def start_ray(folder, **resources):
    import ray

    # Without this file, Ray's head asks the clouds' metadata services where it runs.
    os.environ["HOME"] = str(folder)
    (folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    ray.init("local", include_dashboard=False, object_store_memory=100 << 20, **resources)


def on_rays_gpus(folder, device, place):
    """Ray takes its GPUs on trust. Unless a task holds it, an actor gets the driver's."""
    import ray

    start_ray(folder, num_cpus=2, num_gpus=2)
    if place == "task":
        ray.get(ray.remote(num_gpus=1)(fit_on_rays_gpus).remote(folder, device))
    else:
        fit_on_rays_gpus(folder, device)


def fit_on_rays_gpus(folder, device):
    with builder(new_model("ray"), "ray").devices([device]).build() as wrapper:
        fit = vars(wrapper.fit(batches()))
        workers = (each for each in ours() if "ray::" not in each.cmdline()[0])
        gpus = [each.environ().get("CUDA_VISIBLE_DEVICES", "0") for each in workers]
    torch.save({"fit": fit, "gpus": gpus, "model": wrapper.model.state_dict()}, folder / "ray.pt")


def on_rays_head(folder):
    """This process sees no GPU. After the first epoch, all of the actors are killed."""

    def loss(outputs, labels):
        for each in (each for each in gc.get_objects() if type(each) in DIRECT):
            (folder / f"{outputs.device.type}-{type(each).__name__}").touch()
        if outputs.is_cpu:
            (folder / "cpu-step").touch()
        return nn.functional.cross_entropy(outputs, labels)

    def kill(event):
        for each in () if event.epoch else ours():
            if "ray::" in each.cmdline()[0]:
                each.kill()
            else:
                gpus.append(each.environ()["CUDA_VISIBLE_DEVICES"])

    start_ray(folder, num_cpus=2, num_gpus=2)
    gpus, actors.visible_gpus = [], tuple
    made = ParallelWrapper.Builder(new_model("ray")).optimizer(adam).scheduler(schedule, "step")
    with made.loss(loss).listeners(listener(on_epoch_end=kill)).cluster("ray").build() as wrapper:
        seen = {"fit": vars(wrapper.fit(batches(), 3)), "gpus": gpus, "own": wrapper.worker_pids}
    torch.save({**seen, "model": wrapper.model.state_dict()}, folder / "ray.pt")


def on_devices(folder, *devices):
    """Its workers note which collectives they have."""

    def loss(outputs, labels):
        (group,) = (each for each in gc.get_objects() if type(each) in DIRECT)
        for each in (group, group._hosts.between._shared):
            (folder / type(each).__name__).touch()
        return nn.functional.cross_entropy(outputs, labels)

    rank = int(os.environ["SLURM_PROCID"])
    made = builder(new_model("devices", rank), "auto").devices(devices).loss(loss)
    with made.averaging_frequency(1).build() as wrapper:
        wrapper.fit(batches())
    torch.save(wrapper.model.state_dict(), folder / f"devices-{rank}.pt")


def on_ray(folder):
    start_ray(folder, num_cpus=1)
    data = batches()
    with builder(new_model("ray"), "ray").workers(2).build() as wrapper:
        first = wrapper.fit(data)
        # The process namespace is this test's own, so these are its processes.
        (actor,) = (each for each in ours() if "ray::" in each.cmdline()[0])
        actor.kill()
        # This fit finds the loss, and may end before the actor is back.
        assert wrapper.fit(data).samples == 96
        second = wrapper.fit(data)
    _, left = psutil.wait_procs(ours(), timeout=5)  # Ray ends an actor in the background.
    seen = {"first": vars(first), "second": vars(second), "left": [p.cmdline() for p in left]}
    torch.save({**seen, "model": wrapper.model.state_dict()}, folder / "ray.pt")


def restarted(folder, address):
    """Rank 0 has the job started again in its second epoch. Another host waits at `address`."""

    def interrupt(event):
        if event.batches == 16 and is_first_time(folder / "interrupted"):
            if "SLURM_JOB_ID" not in os.environ:
                die()
            subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=True)
            time.sleep(3)  # For its SIGTERM.

    rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    seed = rank + (folder / "interrupted").exists()
    made = builder(new_model("restarted", seed), "auto").workers(1)
    made.listen(address, folder / "key", min_workers=3).checkpoints(folder / "run", 5)
    with made.listeners(listener(on_round_end=interrupt)).build() as wrapper:
        result = wrapper.fit(batches(), epochs=3, resume=True)
    torch.save((vars(result), wrapper.model.state_dict()), folder / f"restarted-{rank}.pt")


SPECIAL = {
    "ray": on_ray,
    "ray-gpus": on_rays_gpus,
    "ray-head": on_rays_head,
    "devices": on_devices,
    "restarted": restarted,
}

if __name__ == "__main__":
    for job in sys.argv[2:]:
        name, *arguments = job.split(",")
        special = SPECIAL.get(name)
        special(Path(sys.argv[1]), *arguments) if special else on_a_rank(Path(sys.argv[1]), job)
