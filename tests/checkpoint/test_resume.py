"""A resumed run gives the bits of an unbroken one."""

import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import sync
from paralleltrain.checkpoint import checkpoint
from paralleltrain.listeners import CheckpointListener
from tests.support import ROOT, oracle, resumable
from tests.support.checkpoints import Counting, alone, saved
from tests.support.helpers import (
    Journal,
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    momentum,
    network,
    numbered,
    samples,
)
from tests.support.resumable import MODES, data, new_model, options, outcome


@pytest.fixture
def run(build):
    """`run(model, data, fit's arguments, Builder's options)` returns the closed wrapper."""

    def run(model, batches, arguments, **settings):
        with build(model, **settings) as wrapper:
            wrapper.result = wrapper.fit(batches, **arguments)
        return wrapper

    return run


@pytest.mark.parametrize("mode", MODES)
def test_every_checkpoint_leads_to_the_bits_of_a_run_without_any(run, tmp_path, mode):
    unbroken = run(new_model(), data(), {"epochs": 2}, **options(mode))
    marks = (tmp_path / "all", 20, 0.04, None)
    saving = run(new_model(), data(), {"epochs": 2}, checkpoints=marks, **options(mode))
    assert_identical(outcome(saving), outcome(unbroken))

    every = saved(tmp_path / "all")
    assert len(every) >= 4
    for source in [*every[: -1 : -(-len(every) // 4)], every[-1]]:
        folder, again = alone(source, tmp_path / "one"), {"epochs": 2, "resume": True}
        resumed = run(new_model(seed=1), data(), again, checkpoints=folder, **options(mode))
        assert_identical(outcome(resumed), outcome(unbroken))
        for figures, wanted in zip(resumed.result.history, unbroken.result.history, strict=True):
            assert figures == pytest.approx({**wanted, "seconds": figures["seconds"]})
    assert (resumed.result.batches, resumed.result.loss) == (0, unbroken.result.loss)


@pytest.mark.parametrize("mode", MODES)
def test_stopping_inside_a_round_leaves_no_trace(run, tmp_path, mode):
    unbroken = run(new_model(), data(), {"epochs": 2}, **options(mode))
    # A joint step cannot be cut in two.
    limits = [2, 14, 16, 40, None] if mode == "one bit" else [2, 5, 13, 14, 40, None]
    batches = []
    for number, limit in enumerate(limits):
        arguments = {"epochs": 2, "max_batches": limit, "resume": True}
        part = run(new_model(number), data(), arguments, checkpoints=tmp_path, **options(mode))
        batches.append(part.result.batches)
    assert_identical(outcome(part), outcome(unbroken))
    assert list(itertools.accumulate(batches)) == [*limits[:-1], 80]


def test_a_stopped_fit_returns_and_saves_the_closed_round(run, tmp_path):
    model = network()
    wanted = oracle.Simulation(model, adam, 2, frequency=3).run(list(loader(160))[:13]).model
    settings = {"optimizer": adam, "averaging_frequency": 3, "checkpoints": tmp_path}
    run(model, loader(160), {"max_batches": 13}, **settings)
    finished = run(network(), loader(160), {"max_batches": 13, "resume": True}, **settings)
    assert_close(model.state_dict(), wanted.state_dict())
    assert_identical(finished.model.state_dict(), model.state_dict())


def test_a_change_to_the_resumed_model_outranks_the_open_round(run, tmp_path):
    def zero(event):
        nn.init.zeros_(event.model[0].weight)

    frozen = {"optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=0.0)}
    run(network(), loader(40), {"max_batches": 3}, checkpoints=tmp_path, **frozen)
    changing = {"listeners": listener(on_fit_start=zero), **frozen}
    resumed = run(network(), loader(40), {"resume": True}, checkpoints=tmp_path, **changing)
    assert not resumed.model[0].weight.any()


class Shuffler:
    """A sampler with a generator and a count of its own."""

    def __init__(self, generator):
        self.generator, self.epoch = generator, 0

    def __iter__(self):
        self.epoch += 1
        order = list(range(30))
        self.generator.shuffle(order)
        return iter(np.roll(order, self.epoch).tolist())


class Unsized:
    def __iter__(self):
        return iter(numbered(30, 4, shuffle=True))


def endless(_):
    while True:
        yield from numbered(30, 4, shuffle=True)


KINDS_OF_DATA = {
    "own generator": lambda seed: numbered(
        30, 4, shuffle=True, generator=torch.Generator().manual_seed(seed)
    ),
    "own sampler": lambda seed: numbered(30, 4, sampler=Shuffler(np.random.default_rng(seed))),
    "RandomState": lambda seed: numbered(30, 4, sampler=Shuffler(np.random.RandomState(seed))),
    "random.Random": lambda seed: numbered(30, 4, sampler=Shuffler(random.Random(seed))),
    "persistent": lambda _: numbered(
        30, 4, shuffle=True, num_workers=1, persistent_workers=True, worker_init_fn=int
    ),
    "list": lambda _: list(numbered(30, 4)),
    "unsized": lambda _: Unsized(),
    "endless": endless,
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", KINDS_OF_DATA)
def test_the_data_goes_on_at_the_very_sample(run, tmp_path, caplog, kind):
    journal = Journal(tmp_path)
    settings = {"train_step": journal, "workers": 1, "seed": 3}

    def order():
        return [number for _, ids in journal.take() for number in ids]

    run(network(), KINDS_OF_DATA[kind](0), {"epochs": None, "max_samples": 80}, **settings)
    wanted = order()
    for number, limit in enumerate([9, 10, 30, 47, 80]):
        arguments = {"epochs": None, "max_samples": limit, "resume": True}
        batches = KINDS_OF_DATA[kind](number)
        run(network(), batches, arguments, checkpoints=tmp_path / "run", **settings)
    assert order() == wanted
    assert not caplog.records


def test_a_stream_that_has_moved_on_loses_nothing_more(run, tmp_path, caplog):
    journal = Journal(tmp_path)
    settings = {"train_step": journal, "checkpoints": tmp_path / "run"}
    for first, limit in [(0, 5), (100, 8)]:
        stream = ([torch.tensor([number])] for number in itertools.count(first))
        run(network(), stream, {"max_batches": limit, "resume": True}, **settings)
    assert journal.take_ids() == [0, 1, 2, 3, 4, 100, 101, 102]
    assert not caplog.records


def test_a_stream_keeps_its_buffer_within_one_process(build, tmp_path):
    journal = Journal(tmp_path)
    wrapper = build(network(), train_step=journal, checkpoints=tmp_path / "run")
    stream = iter(numbered(40))
    wrapper.fit(stream, epochs=None, max_batches=5)
    wrapper.fit(stream, epochs=None, resume=True)
    assert journal.take_ids() == list(range(40))


class Awkward(nn.Module):
    """All the state that is neither a parameter nor an optimizer's dense tensor."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.table = nn.Embedding(3, 3, sparse=True)
        self.head, self.tied = nn.Linear(5, 3), nn.Linear(5, 3)
        self.tied.weight = self.head.weight
        self.trailing = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.register_buffer("recent", torch.zeros(3), persistent=False)
        self.register_buffer("late", None)
        self.register_buffer("phase", torch.ones(2, dtype=torch.complex128))
        self.calls, self.notes = 0, {"seen": (0, torch.zeros(1))}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state

    def forward(self, inputs):
        self.calls += 1
        self.notes = {"seen": (self.notes["seen"][0] + 1, self.notes["seen"][1] + inputs.mean())}
        self.recent = 0.9 * self.recent + inputs[0, :3]
        self.late = inputs[0] if self.late is None else 0.5 * (self.late + inputs[0])
        self.trailing.data.lerp_(self.head.bias.data, 0.1)
        extra = self.convolution(inputs[0, :3].expand(1, 2, 3, 3)).mean() + self.table(
            inputs[:1, :3].argmax(1)
        )
        shift = self.recent + self.trailing + self.notes["seen"][1] * inputs[:, :3]
        return self.head(inputs + self.late) / self.calls + self.tied(inputs) + extra + shift


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return nn.functional.cross_entropy(output * self.scale, target)


def test_all_the_state_of_every_worker_is_kept(run, tmp_path):
    def part(seed, **arguments):
        torch.manual_seed(seed)
        model, loss = Awkward(), Tempered()
        scaler = torch.amp.GradScaler("cpu", init_scale=3.0, growth_factor=1.1, growth_interval=3)

        def step(model, batch, optimizers):
            model.zero_grad()
            loss.zero_grad()
            value = loss(model(batch[0]), batch[1])
            (value * scaler.get_scale()).backward()
            scaler.scale(value)
            for optimizer in optimizers.values():
                scaler.step(optimizer)
            scaler.update()
            return value

        dense = [each for each in model.parameters() if each is not model.table.weight]
        optimizers = {
            "dense": torch.optim.Adam([*dense, loss.scale], lr=0.01),
            "sparse": momentum(model.table),
        }
        settings = {"optimizer": optimizers, "loss": loss, "train_step": step, "seed": 0}
        if "resume" in arguments:
            settings["checkpoints"] = tmp_path
        run(model, loader(44, dtype=torch.float32), {"epochs": 2, **arguments}, **settings)
        return [model.state_dict(), model.recent, model.calls, loss.scale, scaler.get_scale()]

    unbroken = part(0)
    for seed, limit in enumerate([5, 12, None]):
        resumed = part(seed, max_batches=limit, resume=True)
    assert_identical(resumed, unbroken)
    assert unbroken[-1] == pytest.approx(3 * 1.1**4)


def test_what_a_listener_changed_is_restored_and_settings_are_not(run, tmp_path, caplog):
    def thaw(event):
        if event.epoch == 0:
            event.model[0].requires_grad_(True)
            event.model[1].eval()
            event.model[2].p = 0.1

    def part(home, **arguments):
        model = new_model(dtype=torch.float64)
        model[0].requires_grad_(False)
        model.home = home
        settings = {"listeners": listener(on_epoch_end=thaw), "checkpoints": tmp_path / home[0]}
        return run(model, loader(20), arguments, **settings).model

    unbroken = part("a", epochs=3)
    part("b1", epochs=2)
    resumed = part("b2", epochs=3, resume=True)
    assert_identical(resumed.state_dict(), unbroken.state_dict())
    assert resumed.home == "b2"
    assert "model.home was 'b1', and is now 'b2'" in caplog.text


SCHEDULERS = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [2, 9]),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3, scale_fn=lambda x: 1 / x),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0, threshold=0.9),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingWarmRestarts(o, 4)], [5]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_go_on(run, tmp_path, name):
    settings = {"optimizer": momentum, "scheduler": SCHEDULERS[name], "seed": 0}
    unbroken = run(new_model(dtype=torch.float64), loader(20), {"epochs": 3}, **settings)
    for seed, limit in enumerate([7, None]):
        arguments = {"epochs": 3, "max_batches": limit, "resume": True}
        model = new_model(seed, torch.float64)
        resumed = run(model, loader(20), arguments, checkpoints=tmp_path, **settings)
    assert_identical(outcome(resumed), outcome(unbroken))


@pytest.mark.parametrize("mode", MODES)
def test_another_number_of_workers_goes_on_with_every_sample_once(run, tmp_path, mode):
    def note_and_train(model, batch, optimizer):
        journal(model, batch[2:], optimizer)
        return oracle.cross_entropy_step(model, batch, optimizer)

    journal = Journal(tmp_path)
    inputs, targets = samples(160, torch.float32)
    batches = DataLoader(TensorDataset(inputs, targets, torch.arange(160)), 4, shuffle=True)
    settings = {**options(mode), "train_step": note_and_train, "checkpoints": tmp_path / "run"}
    for workers, limit in [(2, 13), (3, 27), (1, 50), (2, 160)]:
        arguments = {"epochs": 4, "max_batches": limit, "resume": True}
        wrapper = run(new_model(limit), batches, arguments, workers=workers, **settings)
    assert journal.take_ids() == sorted(list(range(160)) * 4)
    assert wrapper.scheduler.last_epoch == 160
    assert (wrapper.model.eval()(inputs).argmax(1) == targets).double().mean() > 0.7


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("mode", ["top-k", "dl4j", "overlapped"])
def test_regrouping_drops_no_unsent_update(run, tmp_path, mode, workers):
    """Each step adds 1 to a weight, and nothing else does."""

    def count(model, batch, optimizer):
        model.weight.data += 1
        return 0.0

    settings, model = {**MODES[mode], "train_step": count}, nn.Linear(1, 1, bias=False).double()
    if mode == "overlapped":
        settings["outer_optimizer"] = sync.OuterNesterov(lr=1, momentum=0, overlap=True)
    if mode == "dl4j":
        del settings["gradients_accumulator"]
        settings["threshold_algorithm"] = sync.FixedThreshold(2.5)
    nn.init.zeros_(model.weight)
    run(model, numbered(24), {}, checkpoints=(tmp_path / "all", 8), **settings)
    folder = alone(saved(tmp_path / "all")[0], tmp_path / "one")
    arguments = {"max_batches": 14, "resume": True}
    run(model, numbered(24), arguments, workers=workers, checkpoints=folder, **settings)

    slots = checkpoint.read(saved(folder)[-1]).state["training"]["workers"]
    buffers = [each.get("rule buffers", {}) for each in slots]
    unsent = sum(each["residual"]["model.weight"].item() for each in buffers if mode == "dl4j")
    wanted = 8 / 2 + 6 / workers if mode == "overlapped" else 14
    assert model.weight.item() + unsent == pytest.approx(wanted)


def test_regrouping_keeps_velocities_and_the_sum_of_residuals():
    states = [{"residual": torch.rand(3), "stripe_residual": torch.rand(3)} for _ in range(3)]
    regrouped = sync.OneBitAccumulator().regroup(states, 2)
    total = sum(each["residual"] + each["stripe_residual"] for each in states)
    torch.testing.assert_close(sum(each["residual"] for each in regrouped), total)
    velocity = {"velocity": torch.rand(3)}
    rule = sync.outer.rule_for(sync.BlockMomentum(), 2)
    assert_identical(rule.regroup([velocity] * 2, 3), [velocity] * 3)


def test_listeners_and_events_go_on_and_limits_count_all_fits(build, run, tmp_path):
    saving = CheckpointListener(tmp_path, every_epochs=1)
    with build(network(), listeners=(Counting(), saving)) as first:
        first.fit(loader(20))
        first.fit(loader(20))
    counting = Counting()
    arguments = {"epochs": 3, "resume": True}
    result = run(network(), loader(20), arguments, listeners=(counting, saving)).result
    assert counting.seen == [(0, 5, 20), (1, 5, 20), (2, 15, 60)]
    assert (result.batches, [each["epoch"] for each in result.history]) == (5, [0, 1, 2])


def test_totals_leave_out_fits_before_the_first_with_checkpoints(build, tmp_path, caplog):
    def script(epochs, lr):
        with build(network(), optimizer=lambda m: torch.optim.SGD(m.parameters(), lr)) as wrapper:
            wrapper.fit(loader(8), epochs=2)
            wrapper.set_listeners(CheckpointListener(tmp_path))
            return wrapper.fit(loader(20), epochs, resume=True).batches

    assert [script(1, 0.1), script(3, 0.1)] == [5, 10]
    assert not caplog.records
    assert script(3, 0.2) == 0
    assert "Nothing is left to train: the run has had 3 epoch(s)" in caplog.text
    assert "learning rate, 0.1, replaces your 0.2" in caplog.text


def test_a_sigterm_that_ends_a_loaders_process_too_still_saves(build, tmp_path):
    def signal_all(event):
        if event.batches == 3:
            (child,) = multiprocessing.active_children()
            for pid in (os.getpid(), child.pid):
                os.kill(pid, signal.SIGTERM)
            time.sleep(0.3)  # torch learns of that while this hook runs.

    batches = torch.utils.data.DataLoader(list(loader(400).dataset), 4, num_workers=1)
    wrapper = build(
        network(), checkpoints=tmp_path, listeners=listener(on_round_end=signal_all), workers=1
    )
    with pytest.raises(SystemExit, match="143"):
        wrapper.fit(batches)
    wrapper.close()
    assert build(network(), checkpoints=tmp_path, workers=1).fit(batches, resume=True).batches == 97


def test_a_sigterm_to_the_whole_job_saves_and_exits(run, tmp_path):
    def signal_all(event):
        if event.batches == 12:
            for pid in (*event.wrapper.worker_pids, os.getpid()):
                os.kill(pid, signal.SIGTERM)

    def interrupt(event):
        if event.batches == 30:
            signal.raise_signal(signal.SIGINT)

    unbroken = run(new_model(), data(), {}, **options("top-k"))
    settings = {"checkpoints": tmp_path, **options("top-k")}
    with pytest.raises(SystemExit, match="143"):
        run(new_model(), data(), {}, listeners=listener(on_round_end=signal_all), **settings)
    with pytest.raises(KeyboardInterrupt):
        run(
            new_model(1),
            data(),
            {"resume": True},
            listeners=listener(on_round_end=interrupt),
            **settings,
        )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

    resumed = run(new_model(2), data(), {"resume": True}, **settings)
    assert resumed.result.batches == 10
    assert_identical(outcome(resumed), outcome(unbroken))


@pytest.mark.timeout(1200)
def test_runs_that_are_killed_at_any_moment_end_as_unbroken_ones(run, tmp_path):
    """KILLS_PER_MODE=5 in the environment makes a longer test of it."""

    def start(victim, fatal_sync):
        command = [
            sys.executable,
            "-um",
            "tests.support.resumable",
            tmp_path,
            victim,
            str(fatal_sync),
        ]
        return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)

    draw, kills = random.Random(0), int(os.environ.get("KILLS_PER_MODE", "1"))
    while_saving = itertools.cycle([False, True])
    for mode in (each for each in resumable.KILLED_MODES for _ in range(kills)):
        is_saving = next(while_saving)
        with start(mode, draw.randint(6, 14) if is_saving else 0) as program:
            for _ in range(0 if is_saving else draw.randint(3, 3 + 12 // kills)):
                assert program.stdout.readline()
            if not is_saving:
                time.sleep(draw.random() / 50)
                program.kill()
            assert program.wait(100) == -signal.SIGKILL
        assert not (tmp_path / f"{mode}.pt").exists()
    with start("none", 0) as program:
        assert program.wait(100) == 0

    for mode in resumable.KILLED_MODES:
        unbroken = run(new_model(), data(), {"epochs": resumable.KILLED_EPOCHS}, **options(mode))
        assert_identical(torch.load(tmp_path / f"{mode}.pt"), outcome(unbroken))
        assert not list((tmp_path / mode).glob(".partial*"))
