"""The Estimator's calls and hooks, on real workers."""

import csv
import gc
import itertools
import json
import logging
import math
import random
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from examples import estimator_cnn
from paralleltrain import (
    CheckpointError,
    DataError,
    DivergedError,
    ParallelTrainError,
    save_weights,
    sync,
)
from paralleltrain import estimator as est
from paralleltrain.checkpoint import checkpoint
from paralleltrain.checkpoint.models import read_weights
from paralleltrain.config import settings
from paralleltrain.driver import workers as driver
from paralleltrain.launch.pool import Pool
from paralleltrain.listeners.base import RoundHooks, hooks_named
from paralleltrain.metrics.accumulator import MetricAccumulator
from tests.support import helpers
from tests.support.defaults import PlainTwin, named_or_not

X = torch.randn(96, 4, generator=torch.Generator().manual_seed(1))
Y = (X[:, 0] > 0).long()
SESSION = est.SessionConfig(workers=2, intra_op_parallelism_threads=1)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.02)


def model_fn(mode, params):
    parts = {
        "model": network(),
        "loss": cross_entropy,
        "optimizer": adam,
        "predictions": lambda output: {"class": output.argmax(1), "logits": output},
        "eval_metric_ops": {"accuracy": "accuracy"},
        "tensors": {"hits": lambda output, labels: output.argmax(1) == labels},
    }
    return est.EstimatorSpec(mode, **parts | params)


def peeking_model_fn(features, labels, mode, params):
    return model_fn(mode, params)


def shuffled():
    return DataLoader(TensorDataset(X, Y), 8, shuffle=True)


def in_order():
    return DataLoader(TensorDataset(X, Y), 8)


def generated():
    yield from zip(X.split(8), Y.split(8), strict=True)


def drawn():
    for rows in torch.randperm(96).split(8):
        yield X[rows], Y[rows]


def own_generator():
    return DataLoader(TensorDataset(X, Y), 8, True, generator=torch.Generator().manual_seed(3))


class Passes:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


class Recorder(est.SessionRunHook):
    def __init__(self, stop_at=None):
        self.calls, self.results, self.stop_at = [], [], stop_at

    def begin(self):
        self.calls.append("begin")

    def after_create_session(self, session, coord):
        self.calls.append(f"session {coord.global_step}")
        self.session, self.pids = session, session.worker_pids
        self.first = {name: each.clone() for name, each in session.model.state_dict().items()}

    def before_run(self, run_context):
        self.calls.append("before")

    def after_run(self, run_context, run_values):
        self.calls.append(f"after {run_context.global_step}")
        self.results.append(run_values.results)
        if run_context.global_step == self.stop_at:
            run_context.request_stop()

    def end(self, session):
        self.calls.append("end")


@pytest.fixture
def make(lender, monkeypatch, tmp_path):
    """`make(**config)` gives an Estimator with borrowed workers, and closes the one before."""
    monkeypatch.setattr(driver, "Pool", lender)
    made = []

    def make(function=model_fn, params=None, warm_start_from=None, **changes):
        if made:
            made[-1].close()
        config = est.RunConfig(
            model_dir=tmp_path / f"run{len(made)}",
            tf_random_seed=5,
            chip="cpu",
            session_config=SESSION,
        )
        made.append(
            est.Estimator(function, None, config.replace(**changes), params, warm_start_from)
        )
        return made[-1]

    yield make
    if made:
        made[-1].close()


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "paralleltrain")
    return lambda text: [each for each in caplog.messages if text in each]


def same(weights, others):
    return weights.keys() == others.keys() and all(weights[n].equal(others[n]) for n in weights)


def trained(estimator):
    model = network().eval()
    model.load_state_dict(read_weights(estimator.model_dir))
    return model


def step_of(estimator):
    index = json.loads((Path(estimator.latest_checkpoint()) / "checkpoint.json").read_text())
    return index["state"]["record"]["total"]["batches"]


def numbers_kept(estimator):
    return sorted(int(each.name[-6:]) for each in Path(estimator.model_dir).glob("checkpoint-*"))


def scalars(folder, tag):
    return [(each.step, each.value) for each in EventAccumulator(str(folder)).Reload().Scalars(tag)]


@named_or_not
@pytest.mark.parametrize("loss", [cross_entropy, nn.CrossEntropyLoss()], ids=["function", "module"])
def test_by_default_it_trains_as_a_plain_loop(make, log, capsys, workers, loss):
    plain, data, hook = PlainTwin(), helpers.loader(48, 8), Recorder()
    session = est.SessionConfig(log_device_placement=True)
    placement = {} if workers else {"chip": None, "session_config": session}
    params = {"model": plain.model, "loss": loss, "optimizer": helpers.adam}
    estimator = make(params=params, **placement).train(lambda: data, [hook], steps=4)
    estimator.train(lambda: data, [hook], max_steps=12, epochs=None)
    losses = plain.assert_trained(read_weights(estimator.model_dir), data, 2)
    assert [each["loss"] for each in hook.results] == pytest.approx(losses)
    assert (len(hook.session.worker_pids), log("without workers")) == (workers or 0, [])
    assert ("begins in this process" in capsys.readouterr().err) is not bool(workers)
    output = plain.model.eval()(data.dataset.tensors[0])
    found = [each["logits"] for each in estimator.predict(lambda: data)]
    torch.testing.assert_close(torch.stack(found), output)
    wanted = cross_entropy(output, data.dataset.tensors[1]).item()
    assert estimator.evaluate(lambda: data)["loss"] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("input_fn", "config", "options"),
    [
        (in_order, {"iterations_per_loop": 1}, {"averaging_frequency": 1}),
        (shuffled, {"iterations_per_loop": 3}, {"averaging_frequency": 3}),
        (own_generator, {"enable_data_pre_proc": False}, {"prefetch_buffer": 0}),
        (drawn, {"precision_mode": "allow_mix_precision"}, {"precision": "bf16"}),
        (
            generated,
            {"hcom_parallel": True, "configure": lambda builder: builder.clip_grad_norm(0.1)},
            {
                "outer_optimizer": sync.OuterNesterov(lr=1, momentum=0, overlap=True),
                "clip_grad_norm": 0.1,
            },
        ),
    ],
)
def test_it_gives_the_wrappers_own_bits(make, synchronous, input_fn, config, options):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    with make(peeking_model_fn, {"scheduler": schedule}, **config) as estimator:
        assert estimator.train(input_fn, max_steps=20, epochs=None) is estimator
    torch.manual_seed(5)
    model, data = network(), input_fn()
    wrapper = synchronous(model, optimizer=adam, scheduler=schedule, seed=5, **options)
    wrapper.fit(data if isinstance(data, DataLoader) else Passes(input_fn), None, max_batches=20)
    assert same(read_weights(estimator.model_dir), model.state_dict())


def test_steps_add_up_and_leave_no_trace_and_max_steps_is_a_total(make):
    pieces = make().train(shuffled, steps=5).train(shuffled, steps=4)
    assert step_of(pieces) == 9
    assert step_of(pieces.train(shuffled, max_steps=100)) == 12  # The input is exhausted.
    assert step_of(pieces.train(shuffled, epochs=2, max_steps=30)) == 30
    kept, hook = numbers_kept(pieces), Recorder()
    pieces.train(shuffled, [hook], max_steps=30)
    assert (numbers_kept(pieces), hook.calls) == (kept, [])
    whole = make().train(shuffled, steps=30, epochs=None)
    assert same(read_weights(pieces.model_dir), read_weights(whole.model_dir))


def test_train_reads_its_checkpoint_once_and_gets_past_a_damaged_one(make, monkeypatch):
    def damage(change):
        file = Path(estimator.latest_checkpoint(), "model.safetensors")
        file.write_bytes(change(file.read_bytes()))

    def altered(data):
        return data[:-1] + bytes([data[-1] ^ 1])

    estimator, reads, read = make().train(shuffled, steps=2), [], checkpoint.read
    monkeypatch.setattr(checkpoint, "read", lambda folder: reads.append(folder) or read(folder))
    estimator.train(shuffled, steps=4)
    assert len(reads) == 1
    damage(lambda data: data[:-1])
    assert step_of(estimator.train(shuffled, steps=2)) == 4
    damage(altered)
    assert step_of(estimator.train(shuffled, max_steps=4)) == 4
    damage(altered)
    assert step_of(estimator.train(shuffled, steps=2)) == 6


def test_a_call_that_ended_on_a_generators_last_batch_does_not_starve_the_next(make):
    estimator, hook = make(enable_data_pre_proc=False).train(generated, steps=12), Recorder()
    assert step_of(estimator.train(generated, [hook], steps=2)) == 14
    assert hook.calls == ["begin", "session 12", "before", "after 13", "before", "after 14", "end"]


@pytest.mark.parametrize("is_on", [True, False])
def test_enable_data_pre_proc_reads_ahead(make, is_on):
    threads = set()

    def input_fn():
        for batch in generated():
            threads.add(threading.current_thread().name)
            yield batch

    make(enable_data_pre_proc=is_on).train(input_fn)
    assert ("paralleltrain-prefetch" in threads) is is_on


def test_functions_get_what_they_declare_and_a_stream_loses_no_batch(make):
    calls, stream = [], generated()

    def declaring(config, labels, features, mode, params, other=3):
        calls.append((mode, features, labels, params, config))
        return model_fn(mode, {})

    def input_fn(mode, params, config):
        assert (mode, params, config) == ("train", {"a": 1}, estimator.config)
        yield from stream

    estimator = make(declaring, {"a": 1})
    assert step_of(estimator.train(input_fn)) == 12
    estimator.evaluate(in_order)
    assert len(list(estimator.predict(generated))) == 96
    assert [each[0] for each in calls] == ["train", "eval", "infer"]
    assert all(each[1].equal(X[:8]) and each[3:] == ({"a": 1}, estimator.config) for each in calls)
    assert calls[0][2].equal(Y[:8])
    assert calls[2][2] is None


def test_the_seed_fixes_first_weights_and_spares_the_callers_generators(make):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    first, again, other = (
        make(peeking_model_fn, tf_random_seed=seed).evaluate(shuffled) for seed in (1, 1, 2**40 + 2)
    )
    assert states() == before
    assert first == again != other


def test_evaluate_scores_the_latest_or_a_named_checkpoint(make, log):
    estimator = make()
    assert estimator.evaluate(in_order)["global_step"] == 0
    assert log("is untrained")
    assert estimator.latest_checkpoint() is None
    early = estimator.train(shuffled, steps=2).latest_checkpoint()
    output = trained(estimator.train(shuffled))(X).detach()
    assert estimator.evaluate(in_order) == {
        "loss": pytest.approx(cross_entropy(output, Y).item()),
        "accuracy": pytest.approx((output.argmax(1) == Y).double().mean().item()),
        "global_step": 12,
    }
    part = estimator.evaluate(in_order, steps=3, name="part")["loss"]
    assert part == pytest.approx(cross_entropy(output[:24], Y[:24]).item())
    assert estimator.evaluate(in_order, checkpoint_path=early)["global_step"] == 2
    folder = Path(estimator.model_dir)
    assert scalars(folder / "eval_part", "round/loss") == [(12, pytest.approx(part))]
    assert [step for step, _ in scalars(folder / "eval", "round/accuracy")] == [0, 12, 2]
    with pytest.raises(CheckpointError, match="different model"):
        make(params={"model": nn.Linear(4, 2)}, model_dir=folder).evaluate(in_order)


def test_predict_gives_examples_or_batches_in_order(make):
    estimator = make().train(shuffled)
    output = trained(estimator)(X).detach()
    examples = list(estimator.predict(in_order))
    torch.testing.assert_close(torch.stack([each["logits"] for each in examples]), output)
    batches = list(estimator.predict(lambda: X.split(64), "class", yield_single_examples=False))
    assert [list(each) for each in batches] == [["class"], ["class"]]
    assert batches[1]["class"].equal(output[64:].argmax(1))
    endless = estimator.predict(lambda: itertools.cycle(X.split(2)))
    next(endless)
    estimator.evaluate(in_order)
    later = next(itertools.islice(endless, 2 * 96 - 1, None))
    torch.testing.assert_close(later["logits"], output[0])
    with pytest.raises(ValueError, match=r"predict_keys names \['nope'\]"):
        list(estimator.predict(in_order, ["nope"]))
    estimator = make(params={"predictions": lambda output: output.sum()})
    with pytest.raises(ValueError, match="need a row for each"):
        list(estimator.predict(in_order))
    with pytest.raises(ValueError, match="picks from a dict"):
        list(estimator.predict(in_order, "class"))


def test_features_may_be_a_dict_and_a_loss_may_have_weights(make):
    class Model(nn.Linear):
        def forward(self, features):
            return super().forward(features["x"])

    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.zeros(()))

        def forward(self, output, labels):
            return cross_entropy(output, labels) + self.offset

    def function(features, mode):
        model, loss = Model(features["x"].shape[1], 2), Loss()
        optimizer = torch.optim.SGD([*model.parameters(), loss.offset], lr=1)
        parts = {"model": model, "loss": loss, "optimizer": optimizer, "predictions": torch.abs}
        return model_fn(mode, parts)

    estimator, hook = make(function), Recorder()
    estimator.train(lambda: [({"x": x}, y) for x, y in generated()], [hook])
    assert 0 <= hook.results[0]["hits"] <= 1
    output = nn.functional.linear(X, **read_weights(estimator.model_dir))
    loss = estimator.evaluate(lambda: [({"x": X}, Y)])["loss"]
    assert loss == pytest.approx(cross_entropy(output, Y).item() - 12)
    found = torch.stack(list(estimator.predict(lambda: [{"x": X}])))
    torch.testing.assert_close(found, output.abs())


def test_hooks_follow_the_lifecycle_and_may_stop(make):
    own, given = Recorder(), Recorder(stop_at=8)
    estimator = make(params={"training_hooks": [own]}, iterations_per_loop=2)
    estimator.train(shuffled, [given])
    expected = ["begin", "session 0", "before", "after 4", "before", "after 8", "end"]
    assert own.calls == given.calls == expected
    assert given.results[0].keys() == {"global_step", "loss", "hits"}
    assert step_of(estimator) == 8
    scoring, predicting = Recorder(), Recorder()
    scores = estimator.evaluate(in_order, hooks=[scoring])
    list(estimator.predict(in_order, hooks=[predicting]))
    assert scoring.calls == predicting.calls == ["begin", "session 8", "before", "after 8", "end"]
    assert scoring.results == [scores | {"hits": pytest.approx(scores["accuracy"])}]
    assert same(scoring.first, read_weights(estimator.model_dir))


def test_stop_at_step_is_exact_within_a_round(make):
    estimator = make(iterations_per_loop=4)
    assert step_of(estimator.train(shuffled, [est.StopAtStepHook(last_step=3)], steps=9)) == 3
    assert step_of(estimator.train(shuffled, [est.StopAtStepHook(num_steps=2)])) == 5


def test_logging_and_counting(make, log):
    record = Recorder()
    hooks = [
        est.LoggingTensorHook({"right": "hits"}, every_n_iter=5),
        est.LoggingTensorHook(["loss"], at_end=True, formatter=lambda v: f"last {v['loss']}"),
        est.LoggingTensorHook({"rarely": "loss"}, every_n_secs=1000),
        est.LoggingTensorHook({"often": "loss"}, every_n_secs=1e-9),
        record,
    ]
    make(log_step_count_steps=6).train(shuffled, hooks)
    by_step = {each["global_step"]: each for each in record.results}
    assert log("right") == [f"Step {n}: right = {by_step[n]['hits']:.6g}" for n in (1, 5, 10)]
    assert log("last ") == [f"last {by_step[12]['loss']}"]
    assert (len(log("rarely")), len(log("often")), len(log(": loss ="))) == (1, 12, 3)
    speeds = [each.split() for each in log("global_step/sec")]
    assert [each[1] for each in speeds] == ["6:", "12:"]
    assert all(1 < float(each[-1]) < 1e6 for each in speeds)
    make(log_step_count_steps=None).train(shuffled)
    assert (len(log(": loss =")), len(log("global_step/sec"))) == (3, 2)


def test_the_default_hooks_hold_up_no_worker(make):
    class Look(est.SessionRunHook):
        needs_weights = False

        def after_create_session(self, session, coord):
            self.listeners = session.listeners

    make().train(shuffled, [look := Look()], steps=2)
    assert hooks_named("on_epoch_end", look.listeners) == []
    assert RoundHooks(look.listeners, MetricAccumulator()).pause_after == math.inf


def test_nan_raises_or_stops_and_infinity_does_neither(make, log):
    def plus(value):
        return {"loss": lambda output, labels: cross_entropy(output, labels) + value}

    lenient = [est.NanTensorHook(fail_on_nan_loss=False)]
    assert step_of(make(params=plus(math.inf)).train(shuffled)) == 12
    assert step_of(make(params=plus(math.nan)).train(shuffled, [*lenient, Recorder()])) == 1
    assert log("NaN at step 1. Stopping")
    with pytest.raises(DivergedError, match=r"NaN at step 1\."):
        make(params=plus(math.nan)).train(shuffled)
    estimator = make().train(lambda: [(X * math.nan, Y)], lenient)
    assert "is not finite" in log("Stopping without a new checkpoint")[0]
    assert estimator.latest_checkpoint() is None


def test_checkpoints_and_summaries_follow_the_config(make):
    def kept(**config):
        # With a hook that holds the workers, a checkpoint that is always due follows each round.
        return numbers_kept(make(**config).train(shuffled, [Recorder()]))

    assert kept(save_checkpoints_steps=2) == [2, 3, 4, 5, 6]
    assert kept(save_checkpoints_steps=2, keep_checkpoint_max=0) == [1, 2, 3, 4, 5, 6]
    assert kept(save_checkpoints_steps=2, keep_checkpoint_max=None) == [1, 2, 3, 4, 5, 6]
    assert kept(save_checkpoints_secs=None) == [1]
    timed = {"save_checkpoints_secs": 1e-6, "keep_checkpoint_every_n_hours": 3.5e-6 / 3600}
    assert kept(keep_checkpoint_max=1, **timed) == [4, 8, 12]
    folder = make(save_summary_steps=4).train(shuffled).model_dir
    assert [step for step, _ in scalars(folder, "round/hits")] == [4, 8, 12]
    assert not list(Path(make(save_summary_steps=0).train(shuffled).model_dir).glob("events*"))


def test_it_works_without_tensorboard_and_says_so_once(make, monkeypatch, log):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    estimator = make().train(shuffled, steps=2)
    assert estimator.evaluate(in_order)["global_step"] == 2
    assert len(log("No summaries are written")) == 1
    assert not list(Path(estimator.model_dir).rglob("events*"))


def test_a_warm_start_selects_renames_and_yields_to_a_checkpoint(make, tmp_path):
    old = {name: each + 1 for name, each in network().state_dict().items()}
    torch.save(old | {"head": old["3.weight"] + 1}, file := tmp_path / "old.pt")

    def first(settings):
        make(warm_start_from=settings).train(shuffled, [hook := Recorder()], steps=1)
        return hook.first

    def taken(settings):
        return {name for name, each in first(settings).items() if each.equal(old[name])}

    assert taken(file) == dict(network().named_parameters()).keys()
    assert taken(est.WarmStartSettings(file, r"0\.")) == {"0.weight", "0.bias"}
    assert taken(est.WarmStartSettings(file, ["1.running_m", "3.b"])) == {
        "1.running_mean",
        "3.bias",
    }
    renaming = est.WarmStartSettings(file, "3", {"3.weight": "head"})
    assert first(renaming)["3.weight"].equal(old["3.weight"] + 1)
    estimator = make(warm_start_from=file).train(shuffled, steps=2)
    saved = read_weights(estimator.model_dir)
    file.unlink()
    estimator.train(shuffled, [hook := Recorder()], steps=1)
    assert same(hook.first, saved)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (["nope"], ValueError, "matches the beginning of none"),
        (["0", {"3.bias": "bias"}], ValueError, "not among those to warm-start"),
        ([], CheckpointError, "has no '0.weight'"),
        (["0.w", {"0.weight": "weight"}], CheckpointError, r"shape \(8, 4\)"),
    ],
)
def test_a_warm_start_that_does_not_fit_is_refused(make, tmp_path, arguments, error, message):
    save_weights(nn.Linear(2, 2), file := tmp_path / "old.safetensors")
    with pytest.raises(error, match=message):
        make(warm_start_from=est.WarmStartSettings(file, *arguments)).train(shuffled)


def test_a_job_file_gives_workers_and_a_warm_start(make, tmp_path, capsys):
    old = make().train(shuffled, steps=2).model_dir
    job = {"rank_size": "2", "device_info": {"Index": 0}, "local_checkpoint_dir": Path(old).name}
    (file := tmp_path / "job.json").write_text(json.dumps(job))
    session = est.SessionConfig(intra_op_parallelism_threads=1, log_device_placement=True)
    make(job_start_file=file, session_config=session).evaluate(in_order, hooks=[hook := Recorder()])
    assert len(hook.pids) == 2
    assert hook.first["0.weight"].equal(read_weights(old)["0.weight"])
    assert "Worker 1 is on cpu, with 1 thread(s)." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("delay", "throttle", "steps"), [(0, 0, [4, 8, 10]), (0, 600, [4, 10]), (120, 0, [10])]
)
def test_train_and_evaluate(make, delay, throttle, steps):
    def function(mode):
        doubled = {"loss": lambda output, labels: 2 * cross_entropy(output, labels)}
        return model_fn(mode, doubled if mode == est.ModeKeys.EVAL else {})

    def export(model, scores):
        seen.append(scores["global_step"])
        assert scores["loss"] == pytest.approx(2 * cross_entropy(model.eval()(X), Y).item())
        return model.state_dict()

    seen, estimator = [], make(function, save_checkpoints_steps=4)
    wishes = est.EvalSpec(
        in_order, exporters=[export], start_delay_secs=delay, throttle_secs=throttle
    )
    scores, [weights] = est.train_and_evaluate(estimator, est.TrainSpec(shuffled, 10), wishes)
    assert seen == steps
    assert scores["global_step"] == 10
    assert same(weights, read_weights(make().train(shuffled, steps=10).model_dir))


def test_profiling_writes_what_its_options_ask_for(make, tmp_path):
    options = {"output": str(tmp_path / "p"), "training_trace": "on", "aicpu": "off"}
    make(profiling_config=est.ProfilingConfig(True, json.dumps(options))).train(shuffled)
    assert {each.name for each in (tmp_path / "p").iterdir()} == {"summary.txt", "trace.json"}
    assert (tmp_path / "p" / "summary.txt").read_text().startswith("11 batches")
    estimator = make(profiling_config=est.ProfilingConfig(True, {"task_trace": "on"}))
    table = Path(estimator.train(shuffled, steps=4).model_dir, "profile", "operators.csv")
    rows = {row["name"]: row for row in csv.DictReader(table.read_text().splitlines())}
    assert rows["aten::addmm"]["calls"] == "12"  # Two layers on two workers, in three steps.
    estimator = make(profiling_config=est.ProfilingConfig(False)).train(shuffled, steps=4)
    assert not Path(estimator.model_dir, "profile").exists()


def test_workers_stay_warm_and_end_with_a_forgotten_estimator(make, monkeypatch):
    config = make().config
    monkeypatch.setattr(driver, "Pool", Pool)
    estimator, hooks = est.Estimator(model_fn, config=config), [Recorder(), Recorder()]
    training = est.TrainSpec(shuffled, 2, hooks[:1])
    est.train_and_evaluate(estimator, training, est.EvalSpec(in_order, hooks=hooks[1:]))
    gc.collect()
    pids = hooks[0].pids
    assert hooks[1].pids == pids
    assert all(map(psutil.pid_exists, pids))
    del estimator, hooks, training
    gc.collect()
    assert not any(map(psutil.pid_exists, pids))


def test_mistakes_in_a_call_are_named(make):
    class Fetching(est.SessionRunHook):
        def before_run(self, run_context):
            return ["loss"]

    class Nesting(est.SessionRunHook):
        def after_create_session(self, session, coord):
            estimator.evaluate(in_order)

    estimator = make(peeking_model_fn)
    for error, message, call in [
        (ValueError, "not both", lambda: estimator.train(shuffled, steps=1, max_steps=1)),
        (ValueError, "steps must be at least 1", lambda: estimator.train(shuffled, steps=0)),
        (ValueError, "max_steps must be", lambda: estimator.train(shuffled, max_steps=-1)),
        (TypeError, "takes a function", lambda: estimator.train(shuffled())),
        (TypeError, "as in TensorFlow 1", lambda: estimator.train(lambda: (X, Y))),
        (TypeError, "Wrap it", lambda: estimator.train(lambda: TensorDataset(X, Y))),
        (DataError, "no batches", lambda: estimator.train(lambda: [])),
        (DataError, r"\(features, labels\)", lambda: estimator.train(lambda: [X])),
        (TypeError, "takes a list", lambda: estimator.train(shuffled, Recorder())),
        (TypeError, "no fetches", lambda: estimator.train(shuffled, [Fetching()])),
        (ParallelTrainError, "another call", lambda: estimator.train(shuffled, [Nesting()])),
        (ValueError, "no slash", lambda: estimator.evaluate(in_order, name="../a")),
        (ValueError, "no effect", lambda: estimator.evaluate(in_order, 1, [est.StepCounterHook()])),
        (
            ValueError,
            "names 'nope'",
            lambda: estimator.evaluate(in_order, 1, [est.LoggingTensorHook(["nope"], 1)]),
        ),
        (TypeError, "must return an EstimatorSpec", lambda: make(network).train(shuffled)),
        (ValueError, "is for 'eval'", lambda: make(lambda: model_fn("eval", {})).train(shuffled)),
        (
            ValueError,
            "in its model_dir",
            lambda: make(configure=lambda b: b.checkpoints("other")).train(shuffled),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_example_trains_and_goes_on(lender, monkeypatch, tmp_path, capsys, log):
    images = TensorDataset(torch.randn(128, 1, 8, 8), torch.arange(128) % 10)
    monkeypatch.setattr(estimator_cnn.demo, "load_data", lambda *_, **__: ("Noise", images, images))
    monkeypatch.setattr(driver, "Pool", lender)
    monkeypatch.setattr(settings, "usable_cores", lambda: 2)
    for steps in ("2", "3"):
        estimator_cnn.main(["--out", str(tmp_path), "--steps", steps])
        assert f"Test accuracy after {steps} steps" in capsys.readouterr().out
    assert log("after 2 batches")
    assert len(log("training accuracy")) == 2


def trained_ids(tmp_path, *calls):
    """Each call is an input_fn and its steps. The labels are the samples' numbers."""

    def model_fn(features, mode):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        return est.EstimatorSpec(mode, model=model, loss=loss, optimizer=optimizer)

    def loss(output, labels):
        seen.extend(labels.tolist())
        return output.sum()

    seen = []
    with est.Estimator(model_fn, tmp_path, est.RunConfig(save_summary_steps=0)) as estimator:
        for input_fn, steps in calls:
            estimator.train(input_fn, steps=steps)
    return seen


def pairs(ids):
    return [(torch.zeros(1), number) for number in ids]


def test_another_input_fn_starts_at_its_beginning(tmp_path):
    first, other = (lambda ids=ids: DataLoader(pairs(ids), 2) for ids in (range(8), range(10, 18)))
    assert trained_ids(tmp_path, (first, 2), (other, None)) == [*range(4), *range(10, 18)]


class Feed:
    def __init__(self):
        self.rows = iter(pairs(range(8)))

    def __len__(self):
        return 8

    def __getitem__(self, _):
        return next(self.rows)


class Unsized(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rows = iter(pairs(range(8)))

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize("kind", [Feed, Unsized])
def test_the_first_batch_is_not_taken_from_a_stream(tmp_path, kind):
    assert trained_ids(tmp_path, (lambda: DataLoader(kind(), 2), None)) == list(range(8))
