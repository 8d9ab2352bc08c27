"""On devices, a job ends with a plain loop's result, in no more than a plain loop's memory."""

import copy
import dataclasses
import functools
import os
import random
import signal
import time

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from paralleltrain.worker import staged_state
from paralleltrain.worker.strategies import device_sharded
from tests.support.faults import Armed, die, is_first_time
from tests.support.helpers import listener
from tests.synchronous.cases import (
    CASES,
    OPTIMIZERS,
    Bag,
    Case,
    assert_same,
    classes,
    convolutions,
    ids,
    images,
    with_options,
)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class Assorted(nn.Module):
    """Several buckets, with every kind of weight that a bucket has to mind."""

    def __init__(self):
        super().__init__()
        self.first, self.frozen = nn.Linear(6, 320), nn.Linear(320, 320).requires_grad_(False)
        self.convolution = nn.Conv2d(5, 20, 3, bias=False).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(20)
        self.twice, self.tied = nn.Linear(720, 720), nn.Linear(6, 320)
        self.tied.weight = self.first.weight
        self.rare, self.never = nn.Linear(720, 200), nn.Linear(200, 200)
        self.last = nn.Linear(720, 4)

    def forward(self, inputs):
        # As cuDNN's `flatten_parameters` does.
        self.last.weight.data = self.last.weight.data.clone()
        hidden = self.frozen(self.first(inputs).tanh() + self.tied(inputs))
        hidden = self.norm(self.convolution(hidden.view(-1, 5, 8, 8))).flatten(1)
        for _ in range(2):
            hidden = checkpoint(self.twice, hidden.tanh(), use_reentrant=True)
        output, rows = self.last(hidden), (inputs[:, 0] > 1.3).nonzero()[:, 0]
        return output.index_add(0, rows, self.rare(hidden[rows])[:, :4]) if len(rows) else output


def in_groups(model):
    weights, others = ([p for p in model.parameters() if (p.ndim > 1) == k] for k in (True, False))
    return optim.AdamW([{"params": weights}, {"params": others, "lr": 3e-4}], lr=1e-4, eps=1e-6)


def clipping_step(model, batch, optimizer):
    """Its second pass, and each later step, finds gradients from before."""
    for scale in (1.0, 0.5):
        loss = functional.cross_entropy(model(batch[0] * scale), batch[1])
        loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    return loss


ASSORTED = Case(
    Assorted,
    optimizer=in_groups,
    scheduler=functools.partial(optim.lr_scheduler.OneCycleLR, max_lr=[1e-3, 3e-3], total_steps=9),
    clip_grad_norm=0.5,
)
JOBS = {
    "sharded": ASSORTED,
    "accumulated": dataclasses.replace(ASSORTED, accumulate=2),
    "train_step": Case(Assorted, optimizer=with_options(optim.SGD), train_step=clipping_step),
}


#: These cases create tensors on the CPU.
ON_CPU = ("in-batch negatives", "cache", "step that clips")


@functools.cache
def plain_loop(name, steps=6):
    return JOBS[name].plain_loop(steps)


def assert_trained(wrapper, wanted):
    assert_same(wrapper.model, wanted[0])
    assert_same(wrapper.optimizer, wanted[2])


@pytest.mark.parametrize(
    ("name", "workers"),
    [("sharded", 1), ("accumulated", 2), ("train_step", 2), *(slow(each, 3) for each in JOBS)],
)
def test_it_gives_a_plain_loops_result(synchronous, accelerator, name, workers):
    model, options, batches = JOBS[name].made(6)
    wrapper = synchronous(model, **options, devices=accelerator.devices[:workers], workers=workers)
    for part in (batches[:4], batches[4:]):
        assert wrapper.fit(part).fallback is None
    assert_trained(wrapper, plain_loop(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", [each for each in (*CASES, *OPTIMIZERS) if each not in ON_CPU])
def test_every_case_does(synchronous, accelerator, name):
    case = CASES.get(name) or Case(optimizer=OPTIMIZERS[name])
    model, options, batches = case.made(12)
    wrapper = synchronous(model, **options, devices=accelerator.devices)
    assert wrapper.fit(batches).fallback is None
    assert_trained(wrapper, case.plain_loop(12))


def deep():
    """As in a language model, one weight is a third of all."""
    layers = [nn.Linear(6, 512), *(nn.Linear(512, 512) for _ in range(12)), nn.Linear(512, 3072)]
    return nn.Sequential(*(nn.Sequential(each, nn.LayerNorm(each.out_features)) for each in layers))


def floats(count):
    return [(inputs.float(), labels) for inputs, labels in map(classes, [6] * count)]


def size_of(model):
    return sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize(("workers", "most"), [(1, 4.2), (2, 3.2), slow(3, 2.7)])
def test_memory_falls_with_the_workers_and_steps_do_not_wait(
    synchronous, accelerator, workers, most
):
    model, batches = deep(), floats(7)
    options = {"optimizer": with_options(optim.Adam), "clip_grad_norm": 1.0, "workers": workers}
    with accelerator.counting() as counted:
        wrapper = synchronous(model, **options, devices=accelerator.devices[:workers])
        wrapper.fit(batches, 2, validation=batches[:2])
        model[0][0].weight.data.mul_(0.5)  # The replicas take this, and are then built anew.
        wrapper.evaluate(batches[:2])
        model[0][0].bias.requires_grad_(False)
        wrapper.evaluate(batches[:2])
        wrapper.fit(batches[:2])
    assert len(counted.workers) == workers
    for worker in counted.workers:
        assert worker.peak_bytes <= most * size_of(model)
        assert not worker.races, worker
        steps = [worker.steps(n, n + 1) for n in range(worker.backward_passes - 1)]
        # The others have a trial or a snapshot, which may come at any time on a slow machine.
        quiet = [each for each in steps if each.bytes_to_host < 1000 and not each.blocking_to_host]
        assert len(quiet) >= 4, steps
        assert not any(each.device_waits or each.stream_waits for each in quiet), quiet


def plain_step(model, batch, optimizer):
    loss = functional.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


@pytest.mark.parametrize(
    "options",
    [{"train_step": plain_step, "averaging_frequency": None}, {"averaging_frequency": 2}],
    ids=["train_step", "averaging"],
)
def test_whole_replicas_have_no_second_copy_of_anything(build, accelerator, options):
    """A plain loop with momentum takes three times the weights."""
    model, batches = deep(), floats(8)
    with accelerator.counting() as counted:
        momentum = with_options(optim.SGD, momentum=0.9)
        wrapper = build(model, optimizer=momentum, **options, devices=accelerator.devices)
        wrapper.fit(batches, validation=batches[:2])
        model[0][0].bias.requires_grad_(False)
        wrapper.fit(batches[:4])
    for worker in counted.workers:
        assert worker.peak_bytes <= 3.3 * size_of(model)


@pytest.mark.parametrize("fused", [None, slow(True)])
def test_an_averaging_round_moves_buffers_and_counters_together(build, accelerator, fused):
    layers = (nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6)) for _ in range(20))
    options = {"optimizer": with_options(optim.Adam, fused=fused), "devices": accelerator.devices}
    model = nn.Sequential(*layers)
    with accelerator.counting() as counted:
        build(model, **options).fit(floats(12))
    assert [int(each[1].num_batches_tracked) for each in model] == [6] * 20
    for worker in counted.workers:
        rounds = worker.steps(2, 5)
        assert rounds.blocking_to_host + rounds.blocking_to_device + rounds.waits <= 3 * 8, rounds
        assert rounds.async_to_host + rounds.async_to_device <= 3 * 12, rounds


def test_a_listener_that_scores_other_weights_changes_no_training(synchronous, accelerator):
    case, scores = Case(optimizer=with_options(optim.Adam, lr=0.01)), []
    model, options, batches = case.made(4)
    first = copy.deepcopy(model)

    def score_first_weights(event):
        trained = copy.deepcopy(model.state_dict())
        for values in (first.state_dict(), trained):
            for name, each in model.state_dict().items():
                each.data.copy_(values[name])
            scores.extend([] if values is trained else [event.wrapper.evaluate(batches[:1])])

    watching = listener(on_round_end=score_first_weights)
    wrapper = synchronous(model, **options, devices=accelerator.devices, listeners=watching)
    wrapper.fit(batches)
    assert_trained(wrapper, case.plain_loop(4))
    loss = functional.cross_entropy(first(batches[0][0]), batches[0][1]).item()
    assert [each["loss"] for each in scores] == pytest.approx([loss] * 4)


def test_a_model_that_is_on_the_device_stays_there(synchronous, accelerator):
    case = Case(optimizer=with_options(optim.Adam, lr=0.01))
    model, options, batches = case.made(6)
    wrapper = synchronous(model.to(accelerator.device), **options, devices=accelerator.devices)
    wrapper.fit(batches[:3], validation=batches[:1])
    wrapper.optimizer.load_state_dict(copy.deepcopy(wrapper.optimizer.state_dict()))
    wrapper.fit(batches[3:])
    wanted, _, optimizer, _ = case.plain_loop(6)
    assert wrapper.optimizer.state[model[0].bias]["exp_avg"].device == accelerator.device
    for found, expected in ((model, wanted), (wrapper.optimizer, optimizer)):
        found, expected = (each.state_dict() for each in (found, expected))
        found, expected = (each.get("state", each) for each in (found, expected))
        torch.testing.assert_close(found, expected, check_device=False)


class Mixed(nn.Module):
    """One worker's share of the float32 weights is empty."""

    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Linear(6, 4), nn.Linear(4, 4).double()

    def forward(self, inputs):
        return self.wide(self.narrow(inputs).double())


def test_all_workers_skip_a_step_that_overflows_in_one_share(synchronous, accelerator):
    model, batches = Mixed(), floats(5)
    batches[2][0][0, 0] = 1e30
    wanted = copy.deepcopy(model)
    optimizer = optim.Adam(wanted.parameters(), lr=0.01)
    options = {"optimizer": with_options(optim.Adam, lr=0.01), "precision": "fp16"}

    def small_loss(output, target):
        return functional.cross_entropy(output, target) / 100

    wrapper = synchronous(model, **options, loss=small_loss, devices=accelerator.devices)
    assert wrapper.fit(batches).fallback is None
    for inputs, labels in batches[:2] + batches[3:]:
        optimizer.zero_grad()
        small_loss(wanted(inputs), labels).backward()
        optimizer.step()
    assert [int(each["step"]) for each in wrapper.optimizer.state.values()] == [4] * 4
    assert_same(model, wanted, tolerance=1e-3)


PHASES = {
    "gathering": (device_sharded.DeviceSharded, "_gather", 12),
    "staging": (staged_state.StagedState, "stage", 1),
}


def arming(phase, marker, driver):
    owner, name, patience = PHASES[phase]
    usual, calls = getattr(owner, name), iter(range(1 << 30))

    def dying(*given):
        result = usual(*given)
        return die() if next(calls) >= patience and is_first_time(marker) else result

    if os.getpid() != driver and not marker.exists():
        setattr(owner, name, dying)
    return Armed()


@pytest.mark.parametrize("phase", ["gathering", slow("staging")])
def test_a_death_loses_nothing(synchronous, accelerator, tmp_path, phase):
    model, options, batches = ASSORTED.made(6)
    options["loss"] = Armed(arming, phase, tmp_path / "died", os.getpid())
    wrapper = synchronous(model, **options, devices=accelerator.devices, workers=3, fresh=True)
    result = wrapper.fit(batches)
    assert (result.worker_failures, result.fallback, result.samples) == (1, None, 76)
    assert_trained(wrapper, plain_loop("sharded"))


@pytest.mark.slow
def test_deaths_at_any_moment_lose_nothing(synchronous, accelerator):
    case = Case(convolutions, images, with_options(optim.Adam, eps=1e-4))
    model, options, batches = case.made(400)
    marks, dice = [1, 100, 200], random.Random(0)

    def strike(event):
        if marks and event.batches >= marks[0]:
            marks.pop(0)
            os.kill(dice.choice(event.wrapper.worker_pids), signal.SIGKILL)

    options |= {"listeners": listener(False, on_round_end=strike), "max_worker_failures": 9}
    wrapper = synchronous(model, **options, devices=accelerator.devices, workers=3, fresh=True)
    result = wrapper.fit(batches)
    assert result.worker_failures > 0
    assert_trained(wrapper, case.plain_loop(400))


@pytest.mark.parametrize("between", ["one device", slow("cpu")])
def test_a_checkpoint_is_resumed_on_other_workers(synchronous, accelerator, tmp_path, between):
    other = (["cpu"], 3) if between == "cpu" else (accelerator.devices[:1], 1)
    places = [(accelerator.devices, 2), other, (accelerator.devices, 2)]
    for number, (devices, workers) in enumerate(places, 1):
        model, options, batches = ASSORTED.made(6)
        where = {"devices": devices, "workers": workers, "checkpoints": tmp_path}
        with synchronous(model, **options, **where) as wrapper:
            assert wrapper.fit(batches, max_batches=2 * number, resume=True).fallback is None
    assert_trained(wrapper, plain_loop("sharded"))


@pytest.mark.slow
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(synchronous, accelerator, tmp_path):
    def run(folder, *limits):
        for limit in limits:
            model, options, batches = CASES["unused weights"].made(12)
            where = {"devices": accelerator.devices, "workers": 3, "checkpoints": tmp_path / folder}
            with synchronous(model, **options, **where, seed=3) as wrapper:
                wrapper.fit(batches, max_batches=limit, resume=True)
        return model

    assert_same(run("broken", 5, 12), run("whole", 12), tolerance=0)


class Looking(Bag):
    """Nothing but its gradient shows that the table is sparse."""

    def forward(self, ids):
        return self.head(functional.embedding(ids, self.table.weight, sparse=True).mean(1))


def test_a_sparse_gradient_makes_whole_replicas(synchronous, accelerator):
    case = Case(Looking, ids, with_options(optim.SGD, lr=0.1))
    model, options, batches = case.made(4)
    wrapper = synchronous(model, **options, devices=accelerator.devices)
    assert wrapper.fit(batches).fallback is None
    assert_trained(wrapper, case.plain_loop(4))


@pytest.mark.parametrize("here", ["device", slow("cpu")])
def test_the_drivers_host_gets_the_state_of_the_others(cluster, accelerator, here):
    model, options, batches = ASSORTED.made(6)
    devices = ["cpu"] if here == "cpu" else accelerator.devices[:1]
    where = {"devices": devices, "averaging_frequency": None, "least": 3}
    wrapper = cluster.build(model, 1, **options, **where)
    cluster.add(2, device=accelerator.devices[1])
    assert wrapper.fit(batches).fallback is None
    assert_trained(wrapper, plain_loop("sharded"))


@pytest.mark.slow
def test_a_host_that_leaves_takes_none_of_the_state_along(cluster, accelerator):
    case, sent = Case(convolutions, images, with_options(optim.Adam, eps=1e-4)), []

    def follow(event):
        sent.append(event.bytes_sent)
        if not event.bytes_sent:
            time.sleep(0.05)
        elif len(set(sent)) == 6:
            cluster.hosts[0].leave()
        if event.bytes_sent and len(sent) > 5 and len(set(sent[-5:])) == 1:
            event.wrapper.stop_fit()

    model, options, batches = case.made(1000)
    options |= {"listeners": listener(on_round_end=follow), "averaging_frequency": None}
    wrapper = cluster.build(model, 1, **options, devices=accelerator.devices[:1])
    cluster.add(2, device=accelerator.devices[1])
    result = wrapper.fit(batches)
    assert (result.fallback, len(set(sent)) >= 6) == (None, True)
    assert_trained(wrapper, case.plain_loop(result.batches))
