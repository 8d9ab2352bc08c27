"""The profiler. A sleep gives a phase a least length, which no load on the machine can spoil."""

import itertools
import json
import re
import time

import pytest
import torch
from torch import nn

from paralleltrain import ParallelTrainError, TrainingMode, WorkerError, sync
from paralleltrain.diagnostics.timing import Phase, Timings
from paralleltrain.profiler import Profile, Profiler, profile
from tests.support import oracle
from tests.support.defaults import PlainTwin, named_or_not, options_for
from tests.support.helpers import adam, assert_identical, listener, loader, network

NAP = 0.01


class Napping(nn.Module):
    def forward(self, inputs):
        time.sleep(NAP)
        inputs.register_hook(lambda _: time.sleep(2 * NAP))
        return inputs


class NappingSGD(torch.optim.SGD):
    def step(self):
        time.sleep(3 * NAP)


class NappingRule(sync.SyncRule):
    def exchange(self, round):
        time.sleep(4 * NAP)
        round.group.all_reduce(round.local.mul_(round.group.share))
        round.agreed.copy_(round.local)


@pytest.mark.parametrize("train_step", [None, oracle.cross_entropy_step], ids=["built-in", "own"])
def test_each_phase_gets_its_own_time(build, tmp_path, train_step):
    def slow_collate(rows):
        time.sleep(5 * NAP)
        return torch.utils.data.default_collate(rows)

    wrapper = build(
        network(Napping()),
        optimizer=lambda model: NappingSGD(model.parameters()),
        train_step=train_step,
        training_mode=TrainingMode.CUSTOM,
        gradients_accumulator=NappingRule(),
        listeners=listener(on_round_end=lambda _: time.sleep(6 * NAP)),
        batch_weight=lambda batch: 10 * len(batch[0]),
    )
    options = {"first_batches_to_skip": 2, "operators": False, "unit": "frames"}
    found = profile(wrapper, loader(99, collate_fn=slow_collate), max_batch_num=6, **options)

    least = {"forward": 2, "backward": 4, "optimizer": 6, "encoding": 8, "data": 10, "caller": 6}
    assert list(found.phases) == [0, 1]
    for phases in found.phases.values():
        assert all(phases[name] >= naps * NAP for name, naps in least.items()), phases
        assert min(phases["exchange"], phases["waiting"]) > 0
    assert (found.batches, found.operators) == (4, [])
    assert found.rate == pytest.approx(160 / found.seconds)
    assert "frames/s" in str(found)
    assert len(wrapper.listeners) == 1

    found.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["args"]["name"] for each in events if each["ph"] == "M"] == [
        "worker 0",
        "worker 1",
    ]
    for slot, phases in found.phases.items():
        spans = [each for each in events if each["ph"] == "X" and each["tid"] == slot]
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1 for a, b in itertools.pairwise(spans))
        assert sum(each["dur"] for each in spans) / 1e6 == pytest.approx(sum(phases.values()))
        assert sum(each["name"] == "backward" for each in spans) == 2


def test_the_operator_table_covers_just_the_window_and_changes_no_bit(build):
    def train(*listeners):
        torch.manual_seed(0)
        with build(network(), optimizer=adam, listeners=listeners) as wrapper:
            wrapper.fit(loader(20), epochs=3, validation=loader(8))
        return wrapper.model.state_dict()

    profiler = Profiler(first_batches_to_skip=3, max_batch_num=12, sorted_key="calls")
    assert_identical(train(profiler), train())
    found = profiler.result
    calls = {each.name: each.calls for each in found.operators}
    assert (found.batches, calls["aten::tanh"], calls["aten::addmm"]) == (9, 9, 18)
    assert list(calls.values()) == sorted(calls.values(), reverse=True)
    assert all(each.min <= each.ave <= each.max <= each.total for each in found.operators)
    assert found.operators[0].name in str(found)


def test_a_profile_is_no_part_of_a_checkpointed_run(build, tmp_path, caplog):
    wrapper = build(network(), checkpoints=tmp_path, averaging_frequency=11)
    profile(wrapper, loader(20), max_batch_num=25, operators=False)
    assert not list(tmp_path.iterdir())
    assert "has 22 batches, and the profiler skips only 20" in caplog.text
    assert wrapper.fit(loader(20), epochs=2, resume=True).batches == 10


@named_or_not
def test_by_default_it_times_a_plain_loop_and_not_the_trials(synchronous, workers):
    plain, data = PlainTwin(), loader(40, 8)
    profiler = Profiler(first_batches_to_skip=1, max_batch_num=9)
    slow = listener(False, on_round_end=lambda _: time.sleep(NAP))
    options = {"optimizer": adam, "listeners": (profiler, slow), **options_for(workers)}
    assert synchronous(plain.model, **options).fit(data, 2, validation=data).fallback is None
    plain.assert_trained(plain.model.state_dict(), data, 2)
    found, processes = profiler.result, workers or 1
    calls = {each.name: each.calls for each in found.operators}
    assert (found.batches, len(found.phases), calls["aten::tanh"]) == (8, processes, 8 * processes)
    assert found.rate == pytest.approx(64 / found.seconds)
    assert ("\nyour process " in str(found)) is not bool(workers)
    assert "averaging_frequency" not in found.bottleneck
    assert workers or found.phases[0]["caller"] >= 8 * NAP


def test_it_says_why_a_job_has_no_workers_and_stops_recording_if_that_fails(synchronous):
    def step(model, batch, optimizer):
        seen.append(1 / (6 - len(seen)))
        return oracle.cross_entropy_step(model, batch, optimizer)

    seen = []
    wrapper = synchronous(network(), train_step=step)
    found = profile(wrapper, loader(40, 8), max_batch_num=4, first_batches_to_skip=0)
    assert (found.batches, len(seen)) == (4, 4)
    assert "in your own process, without workers. The step changes" in found.bottleneck
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        profile(wrapper, loader(40, 8), first_batches_to_skip=0)
    assert not torch.autograd._profiler_enabled()


def timings(in_process=False, **seconds):
    phases = [seconds.get(phase.name.lower(), 0.0) for phase in Phase]
    return {0: [Timings(1, 1.0, phases, [], in_process)]}


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        ({"forward": 5, "backward": 4, "exchange": 1}, "forward and backward, at 90%.* workers"),
        ({"forward": 7, "data": 3}, "waiting for data, at 30%.* prefetch_buffer"),
        ({"forward": 1, "exchange": 2, "waiting": 1}, "exchange, at 50%.* averaging_frequency"),
        ({"backward": 1, "caller": 3}, "listeners.* needs_weights"),
    ],
)
def test_the_bottleneck_is_named_with_its_setting(seconds, words):
    assert re.search(words, Profile(timings(**seconds), [], None, "samples").bottleneck)


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        ({"forward": 1, "exchange": 2}, "exchange, at 67%.* Raise the batch size"),
        ({"forward": 1, "waiting": 1}, "other workers, at 50%.* fewer workers"),
        ({"forward": 1, "in_process": True}, r"100% of the time.* workers\(n\)"),
        ({"data": 1, "in_process": True}, "num_workers"),
    ],
)
def test_the_synchronous_mode_has_its_own_advice(seconds, words):
    found = Profile(timings(**seconds), [], None, "samples", is_synchronous=True).bottleneck
    assert re.search(words, found)
    assert not re.search("averaging_frequency|prefetch_buffer", found)


@pytest.mark.parametrize(
    ("key", "order"),
    [
        (None, "abc"),
        ("total", "cba"),
        ("calls", "bca"),
        ("min", "acb"),
        ("max", "cab"),
        ("ave", "acb"),
    ],
)
def test_sorted_key(key, order):
    table = {"a": [1, 5, 5, 5], "b": [6, 6, 1, 1], "c": [2, 8, 2, 6]}
    found = Profile(timings(forward=1), [table], key, "samples")
    assert "".join(each.name for each in found.operators) == order


def test_wrong_use(build):
    for options, message in [
        ({"first_batches_to_skip": 5, "max_batch_num": 5}, "leaves none to time"),
        ({"max_batch_num": None}, "operators=False"),
        ({"sorted_key": "average"}, "'ave'"),
    ]:
        with pytest.raises(ValueError, match=message):
            Profiler(**options)
    with pytest.raises(ParallelTrainError, match="No batch was timed"):
        profile(build(network()), iter(loader(8)), operators=False)
