"""`training_session`, against plain loops and the wrapper itself."""

import copy
import itertools
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from examples import training_session as example
from paralleltrain import CheckpointError, DataError, ParallelTrainError, data, load_weights
from paralleltrain import session as C
from paralleltrain.checkpoint import checkpoint
from paralleltrain.config import settings
from paralleltrain.driver import workers as driver
from paralleltrain.listeners import CheckpointListener, Listener
from paralleltrain.listeners.base import RoundHooks
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.session import DataUnit
from paralleltrain.session.sources import minibatches
from tests.support.defaults import PlainTwin, named_or_not, with_workers
from tests.support.helpers import (
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    network,
    samples,
)
from tests.support.oracle import plain_loop

STREAMS = {"x": "features", "labels": "classes"}
X, Y = samples(30)


@pytest.fixture(autouse=True)
def warm(lender, monkeypatch):
    monkeypatch.setattr(driver, "Pool", lender)


def error(output, labels):
    return output.argmax(1) != labels


def source(max_sweeps=None, randomize=False):
    return C.MinibatchSource({"features": X, "classes": Y}, max_sweeps, randomize)


def two_workers(builder):
    builder.devices(["cpu"]).workers(2).threads_per_worker(1).seed(3)


def trainer_of(model, learner=None, writers=(), criterion=(cross_entropy, error)):
    learner = learner or torch.optim.SGD(model.parameters(), lr=0.1)
    return C.Trainer(model, criterion, learner, writers, two_workers)


def train(trainer=None, mb_source=None, mb_size=8, **options):
    trainer, mb_source = trainer or trainer_of(network()), mb_source or source(2)
    return C.training_session(trainer, mb_source, mb_size, STREAMS, **options).train()


def sizes_seen():
    """A writer, and the minibatch sizes that it has heard of."""
    totals = [0]
    writer = listener(False, on_round_end=lambda event: totals.append(event.samples))
    return writer, lambda: [b - a for a, b in itertools.pairwise(totals)]


@named_or_not
def test_by_default_it_trains_as_a_plain_loop(workers):
    plain = PlainTwin()
    learner = C.Learner(adam(plain.model), lr=[0.01], momentum=[0.9])
    trainer = C.Trainer(plain.model, (cross_entropy, error), learner, (), with_workers(workers))
    result = train(trainer, cv_config=C.CrossValidationConfig(source(), 16)).fit
    plain.assert_trained(plain.model.state_dict(), loader(30, 8), 2)
    assert (result.fallback, result.bytes_sent > 0) == (None, bool(workers))


@pytest.mark.parametrize("mode", ["synchronous", "averaging"])
def test_a_session_gives_the_wrappers_bits(build, mode):
    def configure(builder):
        two_workers(builder.training_mode(mode))

    model = network(nn.Dropout(0.2))
    twin = copy.deepcopy(model)
    wrapper = build(twin, optimizer=adam, training_mode=mode, full_batch=True, seed=3)
    wrapper.fit(loader(30, 8, shuffle=True), 2)
    trainer = C.Trainer(model, (cross_entropy, error), adam(model), configure=configure)
    result = train(trainer, source(2, randomize=True))
    assert_identical(model.state_dict(), twin.state_dict())
    assert [each["samples"] for each in result.fit.history] == [30, 30]


@pytest.mark.parametrize("form", ["mapping", "chunks", "arrays", "folder", "generator"])
def test_every_source_is_cut_into_global_minibatches(tmp_path, form):
    chunks = [{"features": x, "classes": y, "other": 1} for x, y in loader(30, 7)]
    if form == "folder":
        data.save_minibatches(chunks, tmp_path)
    given = {
        "mapping": source(1),
        "chunks": chunks,
        "arrays": C.MinibatchSource({"features": X.numpy(), "classes": Y.numpy()}, 1, False),
        "folder": form == "folder" and C.MinibatchSource(tmp_path, 1, randomize=False),
        "generator": (each for each in chunks),
    }[form]
    model = network()
    twin = copy.deepcopy(model)
    plain_loop(twin, torch.optim.SGD(twin.parameters(), lr=0.1), loader(30, 9))
    train(trainer_of(model), given, 9)
    assert_close(model.state_dict(), twin.state_dict())


def test_a_folders_files_are_shuffled_for_each_sweep(tmp_path):
    data.save_minibatches([(torch.tensor([n]), torch.tensor([n])) for n in range(12)], tmp_path)
    batches, _ = minibatches(
        C.MinibatchSource(tmp_path), {"x": 0, "labels": 1}, lambda *_: 12, True
    )
    first, second = (next(iter(batches))[0].tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second


def test_several_inputs_go_to_the_model_by_name():
    class Difference(nn.Linear):
        def forward(self, plus, minus):
            return super().forward(plus - minus)

    model = Difference(5, 3).double()
    twin = copy.deepcopy(model)
    cross_entropy(twin(X, X.flip(0)), Y).backward()
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    streams = {"minus": "b", "labels": "y", "plus": "a"}
    C.training_session(trainer_of(model), {"a": X, "b": X.flip(0), "y": Y}, 30, streams).train()
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (C.minibatch_size_schedule([10, 20]), [10, 10, 10, 20, 10, 5]),
        (C.minibatch_size_schedule([(2, 8), (1, 25)], epoch_size=20), [8, 8, 8, 6, 8, 8, 14, 5]),
    ],
)
def test_sizes_follow_their_schedule_and_max_samples_trims_the_last(schedule, expected, in_memory):
    writer, seen = sizes_seen()
    chunks = C.MinibatchSource([{"features": X, "classes": Y}])
    trainer = trainer_of(network(), writers=writer)
    train(trainer, source() if in_memory else chunks, schedule, max_samples=65)
    assert seen() == expected
    assert trainer.total_number_of_samples_seen == 65
    assert train(trainer, source(), max_samples=70).fit.samples == 5


# Schedules


def test_the_last_value_of_a_schedule_persists():
    schedule = C.learning_parameter_schedule([(12, 0.1), (15, 0.01), (1, 0.001)], epoch_size=100)
    rates = [schedule.at(each, 0) for each in (0, 1199, 1200, 2699, 2700, 10**9)]
    assert rates == [0.1, 0.1, 0.01, 0.01, 0.001, 0.001]
    assert [C.learning_parameter_schedule([3, 2]).at(0, sweep) for sweep in range(3)] == [3, 2, 2]


@given(st.integers(1, 500), st.integers(1, 64))
def test_values_follow_the_minibatchs_size(size, reference):
    def at(schedule):
        return pytest.approx(schedule.at(0, 0, size))

    assert at(C.learning_parameter_schedule(0.1)) == 0.1
    assert at(C.learning_parameter_schedule(0.1, reference)) == 0.1 * size / reference
    assert at(C.momentum_schedule(0.9)) == 0.9
    assert at(C.momentum_schedule(0.9, minibatch_size=reference)) == 0.9 ** (size / reference)
    assert at(C.momentum_as_time_constant_schedule(reference)) == math.exp(-size / reference)
    assert at(C.momentum_as_time_constant_schedule(0)) == 0


@pytest.mark.parametrize("unit_gain", [True, False])
def test_momentum_sgd_follows_its_schedules(unit_gain):
    model = network()
    twin = copy.deepcopy(model)
    velocities = [torch.zeros_like(each) for each in twin.parameters()]
    for rate in (0.02, 0.01):
        for x, y in loader(30, 8):
            momentum = math.exp(-len(y) / 40)
            gradients = torch.autograd.grad(cross_entropy(twin(x), y), list(twin.parameters()))
            for weight, velocity, each in zip(
                twin.parameters(), velocities, gradients, strict=True
            ):
                velocity.mul_(momentum).add_(each * (1 - momentum * unit_gain))
                weight.data.sub_(rate * len(y) * velocity)
    rates = C.learning_parameter_schedule([0.02, 0.01], minibatch_size=1)
    momenta = C.momentum_as_time_constant_schedule(40)
    learner = C.momentum_sgd(model.parameters(), rates, momenta, unit_gain)
    assert train(trainer_of(model, learner)).fit.fallback is None
    assert_close(model.state_dict(), twin.state_dict())


def test_each_learner_has_its_own_schedules():
    model = network()
    first, last = adam(model[0]), adam(model[-1])
    before = model[0].weight.clone()
    train(trainer_of(model, [C.Learner(first, lr=0), C.Learner(last, momentum=[0.5, 0.25])]))
    assert_identical(model[0].weight, before)
    assert last.param_groups[0]["betas"] == (0.25, 0.999)


# Actions


@pytest.mark.parametrize(
    ("frequency", "expected"),
    [
        (None, [60]),
        (0, []),
        (20, [24, 46, 60]),
        ((25, DataUnit.sample), [30, 54, 60]),
        ((3, DataUnit.minibatch), [24, 46, 60]),
        ((1, DataUnit.sweep), [30, 60]),
    ],
    ids=str,
)
def test_actions_fire_as_their_count_passes_a_multiple_and_at_the_end(frequency, expected):
    summaries, validations, totals = [], [], []
    writer = listener(
        False,
        on_round_end=lambda event: totals.append(event.samples),
        on_epoch_end=lambda event: summaries.append((event.epoch, event.samples)),
    )

    def callback(*arguments):
        validations.append((arguments, totals[-1]))

    config = C.CrossValidationConfig(frequency=frequency, callback=callback)
    train(trainer_of(network(), writers=[writer]), progress_frequency=frequency, cv_config=config)
    assert summaries == list(enumerate(expected))
    assert validations == [((index, 0, 0, 0), total) for index, total in enumerate(expected)]


def test_a_callbacks_false_stops_training_and_the_test_still_runs():
    model, calls = network(), []

    def callback(index, average_error, num_samples, num_minibatches):
        assert average_error == pytest.approx(error(model(X[:20]), Y[:20]).double().mean().item())
        calls.append((index, num_samples, num_minibatches))
        return index < 1

    validation = C.CrossValidationConfig(source(), 16, 7, callback, max_samples=20)
    test = C.TestConfig((X, Y), 9, {"x": 0, "labels": 1})
    result = train(trainer_of(model), source(), cv_config=validation, test_config=test)
    assert calls == [(0, 20, 3), (1, 20, 3)]
    assert (result.fit.samples, len(result.cross_validation_errors)) == (38, 2)
    assert result.test_error == pytest.approx(error(model(X), Y).double().mean().item())


def test_scoring_takes_minibatches_of_32_and_a_worker_may_lack_samples():
    model, calls = network(), []
    twin, (x, y) = copy.deepcopy(model), samples(65)
    plain_loop(twin, torch.optim.SGD(twin.parameters(), lr=0.1), loader(30, 29))
    config = C.CrossValidationConfig(
        {"features": x, "classes": y}, callback=lambda *a: calls.append(a)
    )
    train(trainer_of(model), source(1), 29, cv_config=config)
    assert_close(model.state_dict(), twin.state_dict())
    assert [each[2:] for each in calls] == [(65, 3)]


def test_without_a_metric_the_error_is_the_loss():
    model = network()
    result = train(trainer_of(model, criterion=cross_entropy), test_config=C.TestConfig(source()))
    assert result.test_error == pytest.approx(cross_entropy(model(X), Y).item())


def test_a_loss_with_buffers_keeps_them_beside_a_metric():
    loss, model = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]).double()), network()
    trainer = trainer_of(model, criterion=(loss, error))
    assert list(trainer._criterion.state_dict()) == ["loss.weight"]
    assert 0 <= train(trainer).fit.history[0]["metric"] <= 1


@pytest.mark.parametrize("in_memory", [True, False])
def test_an_interrupted_session_goes_on_to_the_same_bits(tmp_path, in_memory):
    def run(folder, fails_at=None):
        def callback(index, *_):
            if index == fails_at:
                raise ZeroDivisionError

        torch.manual_seed(0)
        model = network(nn.Dropout(0.1))
        rates = C.learning_parameter_schedule([0.3, 0.2, 0.1], 8)
        result = train(
            trainer_of(model, C.momentum_sgd(model.parameters(), rates, 0.9)),
            source(randomize=True)
            if in_memory
            else C.MinibatchSource([{"features": X, "classes": Y}]),
            C.minibatch_size_schedule([4, 6, 9], epoch_size=35),
            max_samples=100,
            checkpoint_config=C.CheckpointConfig(tmp_path / folder, 22),
            cv_config=C.CrossValidationConfig(source(), 25, callback=callback),
        )
        return model.state_dict(), result

    weights, unbroken = run("unbroken")
    with pytest.raises(ZeroDivisionError):
        run("broken", fails_at=1)
    resumed_weights, resumed = run("broken")
    assert resumed.fit.samples == 100 - 44
    assert_identical(resumed_weights, weights)
    assert resumed.cross_validation_errors == unbroken.cross_validation_errors
    assert run("broken")[1].cross_validation_errors == unbroken.cross_validation_errors


@pytest.mark.parametrize("in_memory", [True, False])
def test_every_sample_counts_once_when_resumed_with_other_sizes(tmp_path, caplog, in_memory):
    def marked(output, labels):
        # A bit for each sample, so that the sweep's total tells which were trained.
        return (2.0 ** labels.double()).mean().item()

    model, (writer, seen) = nn.Linear(5, 30).double(), sizes_seen()
    streams = {"features": X, "classes": torch.arange(30)}
    trainer = trainer_of(model, writers=writer, criterion=(cross_entropy, marked))
    for size, limit in [(C.minibatch_size_schedule([4, 6], 4), 13), (5, 21), (7, 37)]:
        result = train(
            trainer,
            C.MinibatchSource(streams if in_memory else [streams]),
            size,
            max_samples=limit,
            checkpoint_config=C.CheckpointConfig(tmp_path),
        )
    (sweep,) = result.fit.history
    assert (sweep["samples"], round(sweep["metric"] * 30)) == (30, 2**30 - 1)
    assert seen() == [4, 6, 3, 3, 5, 7, 2, 7]
    assert not caplog.messages


def test_a_stream_that_has_moved_on_takes_the_new_size_after_its_buffer(tmp_path):
    writer, seen = sizes_seen()
    stream = iter([{"features": x, "classes": y} for x, y in loader(400, 10)])
    for size, limit in [(2, 8), (5, 40)]:
        options = {"max_samples": limit, "checkpoint_config": C.CheckpointConfig(tmp_path)}
        train(trainer_of(network(), writers=writer), C.MinibatchSource(stream), size, **options)
    sizes = seen()  # How many had been read ahead depends on the timing.
    assert (sizes[:5], sizes[-3:-1], sum(sizes)) == ([2] * 5, [5, 5], 40)


def test_a_stream_keeps_the_rows_beyond_its_last_minibatch(tmp_path):
    def marked(output, labels):
        return (2.0 ** labels.double()).mean().item()

    trainer = trainer_of(nn.Linear(5, 30).double(), criterion=(cross_entropy, marked))
    stream = iter([{"features": X[ids], "classes": ids} for ids in torch.arange(30).split(10)])
    for limit in (4, 13, 24, 99):
        options = {"max_samples": limit, "checkpoint_config": C.CheckpointConfig(tmp_path)}
        result = train(trainer, C.MinibatchSource(stream, 1), 3, **options)
    (sweep,) = result.fit.history
    assert (sweep["samples"], round(sweep["metric"] * 30)) == (30, 2**30 - 1)


def test_a_summary_after_a_resume_is_of_its_whole_period(tmp_path, capsys):
    def summaries(folder, *limits):
        for limit in limits:
            capsys.readouterr()
            torch.manual_seed(0)
            trainer = trainer_of(network(), writers=C.ProgressPrinter())
            config = C.CheckpointConfig(tmp_path / folder)
            train(
                trainer, None, 5, progress_frequency=20, max_samples=limit, checkpoint_config=config
            )
        return [line.partition(" in ")[0] for line in capsys.readouterr().out.splitlines()]

    (resumed,) = summaries("resumed", 30, 40)
    assert resumed == summaries("unbroken", 40)[1]
    assert resumed.endswith(", 20 samples")
    train(mb_size=5, max_samples=30, checkpoint_config=C.CheckpointConfig(tmp_path / "silent"))
    assert summaries("silent", 40)[0].endswith(", 10 samples")


class Summaries(Listener):
    needs_weights = False
    count = 0

    def on_epoch_end(self, event):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Rounds(Summaries):
    on_round_end, on_epoch_end = Summaries.on_epoch_end, Listener.on_epoch_end


def test_writers_get_their_own_states_back(tmp_path):
    def run(writers, limit):
        options = {"progress_frequency": 15, "checkpoint_config": C.CheckpointConfig(tmp_path)}
        train(trainer_of(network(), writers=writers), None, 5, max_samples=limit, **options)
        return [*checkpoint.newest_outline(tmp_path)["listeners"]][:2]

    assert run([Summaries(), Rounds()], 15) == ["Summaries", "Rounds"]
    writers = [Summaries(), Rounds()]
    run(writers[::-1], 30)
    assert [each.count for each in writers] == [2, 6]


def test_a_writer_may_take_checkpoints_and_workers_wait_only_for_summaries(tmp_path):
    starts = []
    writer = listener(on_fit_start=starts.append, on_epoch_end=lambda event: None)
    model = network()
    train(trainer_of(model, writers=[writer, CheckpointListener(tmp_path)]), progress_frequency=20)
    assert_identical(load_weights(network(), tmp_path).state_dict(), model.state_dict())
    hooks = RoundHooks(starts[0].wrapper.listeners, MetricAccumulator())
    assert (hooks.pause_after, hooks.pause_after_samples) == (math.inf, 20)


def test_a_resumed_session_reads_its_checkpoint_once(tmp_path, monkeypatch):
    train(max_samples=8, checkpoint_config=C.CheckpointConfig(tmp_path))
    reads, read = [], checkpoint.read
    monkeypatch.setattr(checkpoint, "read", lambda folder: reads.append(folder) or read(folder))
    assert train(max_samples=16, checkpoint_config=C.CheckpointConfig(tmp_path)).fit.samples == 8
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [60]),
        ({"frequency": 20}, [60]),
        ({"frequency": 20, "preserve_all": True}, [24, 46, 60]),
        ({"frequency": (1, DataUnit.sweep), "preserve_all": True}, [30, 60]),
        ({"frequency": (5, DataUnit.minibatch), "preserve_all": True}, [38, 60]),
    ],
    ids=str,
)
def test_checkpoints_come_at_their_frequency(tmp_path, options, expected):
    model = network()
    train(trainer_of(model), checkpoint_config=C.CheckpointConfig(tmp_path, **options))
    indices = [json.loads(each.read_text()) for each in sorted(tmp_path.glob("*/checkpoint.json"))]
    assert [each["state"]["record"]["total"]["samples"] for each in indices] == expected
    assert_identical(load_weights(network(), tmp_path).state_dict(), model.state_dict())
    with pytest.raises(CheckpointError, match="restore=False"):
        train(checkpoint_config=C.CheckpointConfig(tmp_path, restore=False))


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_trainers_next_session_goes_on_in_its_schedules(tmp_path, is_checkpointed):
    def phase(trainer, name, max_samples):
        config = C.CheckpointConfig(tmp_path / name) if is_checkpointed else None
        return train(trainer, source(), max_samples=max_samples, checkpoint_config=config).fit

    model = network()
    trainer = trainer_of(model, C.Learner(adam(model), lr=[0.1, 0.0]))
    phase(trainer, "first", 30)
    before = copy.deepcopy(model.state_dict())
    assert phase(trainer, "second", 50).samples == 20
    assert_identical(model.state_dict(), before)
    if is_checkpointed:
        restarted = trainer_of(model, C.Learner(adam(model), lr=[0.1, 0.0]))
        assert phase(restarted, "second", 70).samples == 20
        assert restarted.total_number_of_samples_seen == 70
        assert_identical(model.state_dict(), before)


@pytest.mark.parametrize(("frequency", "goes_on", "samples"), [(16, False, 16), (None, True, 60)])
def test_a_finished_or_stopped_run_stays_so(tmp_path, frequency, goes_on, samples):
    calls = []
    options = {
        "checkpoint_config": C.CheckpointConfig(tmp_path),
        "cv_config": C.CrossValidationConfig(
            source(), frequency, 8, lambda *a: calls.append(a) or goes_on
        ),
    }
    first, again = train(**options), train(**options)
    assert (first.fit.samples, again.fit.samples, len(calls)) == (samples, 0, 1)
    assert again.cross_validation_errors == first.cross_validation_errors


def test_a_scheduler_from_configure_serves_a_plain_optimizer_only():
    def configure(builder):
        two_workers(builder.scheduler(lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.5)))

    model = network()
    train(C.Trainer(model, cross_entropy, optimizer := adam(model), configure=configure))
    assert optimizer.param_groups[0]["lr"] == 0.01 / 2**8
    with pytest.raises(ValueError, match="schedules of its own"):
        train(C.Trainer(model, cross_entropy, C.Learner(adam(model), 0.1), configure=configure))


def test_an_iterator_that_runs_dry_is_reported(caplog):
    train(mb_source=C.MinibatchSource(iter([{"features": X, "classes": Y}])), max_samples=99)
    assert "ended after 30 samples" in caplog.text


def test_writers_get_summaries_validation_and_the_test(tmp_path, capsys):
    model, losses = network(), []
    rounds = listener(False, on_round_end=lambda event: losses.append(event.loss))
    writers = [C.ProgressPrinter(4, tag="T"), C.TensorBoardProgressWriter(2, tmp_path), rounds]
    configs = {
        "cv_config": C.CrossValidationConfig(source()),
        "test_config": C.TestConfig(source()),
    }
    assert C.log_number_of_parameters(model) == 75
    result = train(trainer_of(model, writers=writers), progress_frequency=16, **configs)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Training 75 parameters in 4 parameter tensors."
    assert lines[1].startswith(f"[T] Epoch 1: loss {sum(losses[:2]) / 2:.6g}, metric ")
    assert lines[2].startswith("[T] Batches 1 to 4: loss")
    assert lines[-2].startswith("[T] Cross-validation: loss")
    assert lines[-1].endswith(f"metric {result.test_error:.6g}, 30 samples after 8 batches")
    events = EventAccumulator(str(tmp_path)).Reload()
    assert [each.step for each in events.Scalars("round/metric")] == [2, 4, 6, 8]
    assert [each.step for each in events.Scalars("epoch/loss")] == [2, 5, 7, 8]
    assert events.Scalars("test/metric")[0].value == pytest.approx(result.test_error)


@pytest.mark.parametrize("sync_gpu", [True, False])
def test_the_profiler_times_the_sessions_between_its_start_and_stop(tmp_path, sync_gpu):
    C.start_profiler(tmp_path / "none")
    assert C.stop_profiler() is None
    C.start_profiler(tmp_path, sync_gpu)
    train(mb_size=2)
    assert C.stop_profiler().batches == 10
    assert "backward" in (tmp_path / "summary.txt").read_text()
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    with pytest.raises(ParallelTrainError, match="start_profiler first"):
        C.stop_profiler()


def test_the_example_trains_and_goes_on(monkeypatch, tmp_path, capsys):
    images = TensorDataset(torch.randn(24, 1, 8, 8), torch.arange(24) % 10)
    monkeypatch.setattr(example.demo, "load_data", lambda *_, **__: ("Noise", images, images))
    monkeypatch.setattr(settings, "usable_cores", lambda: 2)
    for sweeps in (1, 2):
        example.main(["--out", str(tmp_path), "--sweeps", str(sweeps)])
        lines = capsys.readouterr().out.splitlines()
        assert [each.partition(":")[0] for each in lines[2:]] == [
            f"Epoch {sweeps}",
            "Cross-validation",
            "Test",
        ]
        assert lines[-1].endswith(f"24 samples after {sweeps} batches")
    load_weights(example.make_model(), tmp_path / "model.safetensors")


def test_mistakes_are_named():
    for call, message in [
        (lambda: train(max_samples=0), "max_samples must be at least 1"),
        (lambda: train(mb_size=0), "minibatch size must be at least 1"),
        (lambda: train(mb_size=C.momentum_schedule(0.9)), "takes a minibatch_size_schedule"),
        (lambda: train(progress_frequency=(1, "epoch")), "'sweep'"),
        (lambda: train(cv_config=source()), "CrossValidationConfig"),
        (lambda: train(mb_source={"features": X}), r"no stream 'classes': it has \['features'\]"),
        (lambda: train(mb_source={"features": X, "classes": Y[1:]}), "equally many"),
        (lambda: train(mb_source=[{"features": "a", "classes": Y}]), "Make it a tensor"),
        (lambda: C.training_session(trainer_of(network()), source(), 1, {"x": "a"}), "'labels'"),
        (lambda: C.MinibatchSource(X), "named streams"),
        (lambda: C.MinibatchSource([], randomize=True), "Shuffle it yourself"),
        (lambda: C.CrossValidationConfig(), "a callback or both"),
        (lambda: C.CrossValidationConfig(iter([]), 5), "read many times"),
        (lambda: C.learning_parameter_schedule([]), "a list of"),
        (lambda: C.momentum_schedule(1.5), "below 1"),
        (lambda: C.Learner(adam(network()), momentum=0.9, unit_gain=True), "unit_gain is for SGD"),
        (lambda: C.Trainer(network(), cross_entropy, []), "A learner is"),
    ]:
        with pytest.raises((TypeError, ValueError, DataError), match=message):
            call()
