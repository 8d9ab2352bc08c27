"""Tables in host memory and on parameter servers, with and without a cache."""

import copy
import functools
import gc
import io
import itertools
import json
import os
import random
import shutil
import signal

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paralleltrain import (
    DataError,
    DivergedError,
    ParallelTrainError,
    ParallelWrapper,
    WorkerError,
    embeddings,
)
from paralleltrain import earlystopping as es
from paralleltrain.checkpoint import pieces
from paralleltrain.embeddings import HostDeviceMix, ParameterServer
from paralleltrain.embeddings.access import Spec
from paralleltrain.system import resources
from paralleltrain.tuning import search
from paralleltrain.worker.embeddings.cache import _Slots
from tests.support import recommender as rec
from tests.support.faults import die, is_first_time
from tests.support.helpers import assert_close, assert_identical, listener, weights_of
from tests.support.oracle import plain_loop
from tests.support.tables import MODES, trained

PLACEMENTS = {
    "host": HostDeviceMix(),
    "servers": ParameterServer(servers=2),
    "host cached": HostDeviceMix(vocab_cache_size=14),
    "servers cached": ParameterServer(vocab_cache_size=14),
}
both = pytest.mark.parametrize("place", ["host", "servers"])


@pytest.fixture
def placed(build):
    def placed(model, place, **options):
        return build(model, **rec.options(table_placement=PLACEMENTS.get(place, place), **options))

    return placed


@pytest.mark.sampled("workers", [1, 3], [2])
@pytest.mark.parametrize(("workers", "transport"), [(1, "shm"), (2, "zmq"), (3, "shm")])
def test_every_placement_steps_on_the_joined_gradient(placed, workers, transport):
    model, batches = rec.Recommender(), rec.clicks(14)
    expected, results = rec.with_placed_tables(model, batches, workers, 2), []
    for place in PLACEMENTS:
        options = {"workers": workers, "transport": transport, "averaging_frequency": 2}
        with placed(copy.deepcopy(model), place, **options) as wrapper:
            rate = wrapper.fit(batches).cache_hit_rate
            assert 0 < rate < 1 if "cached" in place else rate is None
            results.append(trained(wrapper))
        assert_identical(results[-1], results[0])
    assert_close(results[0], expected)
    assert_identical(results[0]["idle.weight"], model.idle.weight)
    assert_identical(results[0]["deep.weight"][rec.UNTOUCHED :], model.deep.weight[rec.UNTOUCHED :])


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.parametrize("own_step", [False, True])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_one_worker_is_a_plain_loop_with_its_schedule_and_clipping(placed, kind, own_step):
    model, batches = rec.Recommender(), rec.clicks(6)
    twin, make = copy.deepcopy(model), lambda model: kind(model.parameters(), lr=0.5)
    schedule = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.8)
    scheduler = schedule(optimizer := make(twin))
    for ids, labels in batches:
        optimizer.zero_grad()
        rec.loss(twin(ids), labels).backward()
        gradients = [each.grad for each in twin.parameters() if each.grad is not None]
        norm = nn.utils.get_total_norm([each.to_dense() for each in gradients])
        for each in gradients:
            each.mul_(min(0.3 / (norm.item() + 1e-6), 1))
        optimizer.step()
        scheduler.step()
    options = {"optimizer": make, "scheduler": schedule, "clip_grad_norm": 0.3, "workers": 1}
    placed(model, "host", **options, train_step=rec.step if own_step else None).fit(batches)
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("mode", MODES)
def test_tables_step_alike_in_every_training_mode(placed, mode):
    model, batches = rec.Recommender(), rec.clicks(8)
    model.head.requires_grad_(False)
    expected = rec.with_placed_tables(model, batches, 2, 1)
    wrapper = placed(model, "host cached", **{**MODES[mode], "averaging_frequency": 1})
    wrapper.fit(batches)
    assert_close(trained(wrapper), expected)


@pytest.mark.parametrize(
    "options", [{"precision": "fp16"}, {"precision": "bf16"}, {"accumulate": 2}]
)
def test_precision_and_accumulation_match_replicas(placed, options):
    model, batches = rec.Recommender(dtype=torch.float32), rec.clicks(6, dtype=torch.float32)
    twin = copy.deepcopy(model)
    placed(twin, None, workers=1, **options).fit(batches)
    placed(model, "host", workers=1, **options).fit(batches)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("place", PLACEMENTS)
def test_the_callers_changes_are_picked_up(placed, place):
    def change(event):
        event.model.deep.weight.data.mul_(0.5)

    model, batches = rec.Recommender(), rec.clicks(4)
    twin = copy.deepcopy(model)
    for each, where in ((model, place), (twin, None)):
        wrapper = placed(each, where, workers=1, listeners=listener(on_epoch_end=change))
        wrapper.fit(batches, epochs=2)
        each.wide.weight.data = each.wide.weight.data + 1
        wrapper.optimizer["deep"].state.clear()
        assert_close(wrapper.predict(batches), each(torch.cat([ids for ids, _ in batches])))
        wrapper.fit(batches)
        each.deep.requires_grad_(False)
        wrapper.close()
        wrapper.fit(batches)
    assert_close(model.state_dict(), twin.state_dict())


@both
def test_the_model_stays_an_ordinary_one(placed, place):
    model, batches = rec.Recommender(), rec.clicks(4)
    with placed(model, place, fresh=True) as wrapper:
        wrapper.fit(batches)
        assert not any(each.net_connections() for each in map(psutil.Process, wrapper.server_pids))
        views, copies = model.state_dict(), weights_of(model)
    assert wrapper.server_pids == []
    assert_identical(views, copies)
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    assert_identical(torch.load(file), copies)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    rec.step(model, batches[0], wrapper.optimizer)
    assert not torch.equal(model.deep.weight, copies["deep.weight"])


def test_a_compiled_model_looks_its_rows_up(placed):
    model, batches = rec.Recommender(), rec.clicks(4)
    expected = rec.with_placed_tables(model, batches, 2)
    model.compile(backend="eager")
    wrapper = placed(model, "host")
    wrapper.fit(batches)
    assert_close(trained(wrapper), expected)
    assert wrapper.evaluate(batches)["samples"] == 15


@pytest.mark.parametrize("own_step", [False, True])
def test_an_optimizers_hooks_see_a_tables_gradient(placed, own_step):
    def shrink(optimizer, *_):
        optimizer.param_groups[0]["params"][1].grad.mul_(0.1)

    def make(model):
        (optimizer,) = rec.sgd(model).values()
        optimizer.register_step_pre_hook(shrink)
        return optimizer

    model, batches = rec.Recommender(), rec.clicks(3)
    twin = copy.deepcopy(model)
    plain_loop(twin, make(twin), batches, step=rec.step)
    step = rec.step if own_step else None
    placed(model, "host", optimizer=make, workers=1, train_step=step).fit(batches)
    assert_close(model.state_dict(), twin.state_dict())


def test_tune_keeps_a_round_to_one_step():
    builder = ParallelWrapper.Builder(rec.Recommender()).training_mode("averaging")
    assert len(search._frequencies(builder._config)) > 1
    assert list(search._frequencies(builder.table_placement(HostDeviceMix())._config)) == [1]


def test_bags_take_offsets_weights_and_narrow_ids(placed):
    def make(model):
        return torch.optim.SGD(model.parameters(), lr=0.5)

    model = nn.EmbeddingBag(9, 2, mode="sum", sparse=True, padding_idx=-1).double()
    twin, ids = copy.deepcopy(model), torch.tensor([4, 8, 4, 1, 2], dtype=torch.int32)
    inputs = ids, torch.tensor([0, 3, 3], dtype=torch.int32), torch.rand(5).double()
    twin(*inputs).square().mean().backward()
    make(twin).step()
    wrapper = placed(model, "host", optimizer=make, loss=nn.functional.mse_loss)
    assert wrapper.fit([(inputs, torch.zeros(3, 2).double())]).samples == 3
    assert_close(model.weight, twin.weight)


@both
def test_early_stopping_by_auc_gives_back_the_best_tables(placed, place):
    model, batches = rec.Recommender(), rec.clicks(8)
    config = es.EarlyStoppingConfiguration.Builder().score_calculator(es.ROCScore(batches))
    config.epoch_termination_conditions(es.MaxEpochs(3))
    wrapper = placed(model, place)
    result = es.EarlyStoppingParallelTrainer(config.build(), wrapper, batches).fit()
    scores = placed(result.best_model, place).evaluate(batches, ["auc"])
    assert scores["auc"] == result.best_model_score > 0.8


@pytest.mark.parametrize("place", ["host", "servers"])
def test_a_table_from_a_factory_is_in_no_private_memory(placed, tmp_path, place):
    def file_of(tensor):
        for line in open("/proc/self/maps"):  # noqa: SIM115
            start, stop = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < stop:
                return line

    torch.manual_seed(1)
    expected = rec.with_placed_tables(rec.Recommender(40_000), rec.clicks(4), 2)
    torch.manual_seed(1)
    model = embeddings.from_factory(lambda: rec.Recommender(40_000), tmp_path)
    wrapper = placed(model, place)
    wrapper.fit(rec.clicks(4))
    assert_close(trained(wrapper), expected)
    weight = model.deep.weight
    for tensor in (weight, wrapper.optimizer["deep"].state[weight]["exp_avg"]):
        assert ("memfd:" if place == "host" else str(tmp_path)) in file_of(tensor)
    assert not list(tmp_path.iterdir())


@given(st.lists(st.lists(st.integers(0, 29), max_size=8, unique=True), max_size=20))
def test_a_cache_holds_each_row_in_one_slot_and_keeps_the_latest(lookups):
    cache = _Slots(Spec("table", 30, 1, torch.float32, None), 8, torch.device("cpu"))
    for ids in (torch.tensor(each, dtype=torch.int64) for each in lookups):
        cache.use(slots := cache.find(ids))
        absent = ids[slots == 0]
        cache.put(cache.admit(absent.numpy()), [absent.float()[:, None]])
        assert cache.find(ids).all()
        slots = cache.find(torch.arange(30))
        assert cache.take(slots[slots > 0], 1)[0].flatten().tolist() == slots.nonzero()[0].tolist()


def test_the_hit_rate_counts_distinct_ids_and_later_large_batches_pass_by(placed):
    def batch(*ids):
        return torch.tensor(ids), torch.zeros(len(ids), dtype=torch.int64)

    options = {"optimizer": rec.sgd, "loss": nn.functional.cross_entropy, "workers": 1}
    wrapper = placed(nn.Embedding(9, 2, sparse=True), HostDeviceMix(vocab_cache_size=2), **options)
    result = wrapper.fit([batch(1, 1, 2), batch(2, 3), batch(1, 3), batch(3, 4, 5)])
    assert result.cache_hit_rate == result.history[0]["cache_hit_rate"] == 2 / 9


# Checkpoints


@pytest.mark.parametrize(
    ("first", "then"), [("servers", ParameterServer(servers=3)), ("host cached", "servers")]
)
def test_a_run_cut_inside_a_round_resumes_in_other_shards(
    placed, tmp_path, monkeypatch, first, then
):
    monkeypatch.setattr(pieces, "_PIECE_BYTES", 500)
    model, batches = rec.Recommender(), rec.clicks(14)
    twin = copy.deepcopy(model)
    unbroken = placed(model, "host", averaging_frequency=2)
    unbroken.fit(batches)
    options = {"averaging_frequency": 2, "checkpoints": (tmp_path, 4)}
    placed(twin, first, **options).fit(batches, max_batches=7)
    folder = max(tmp_path.glob("checkpoint-*"))
    tables = json.loads((folder / "checkpoint.json").read_text())["tables"]
    assert [len(t["values"]["files"]) for t in tables if t["names"] == ["deep.weight"]] == [4] * 3
    resumed = placed(rec.Recommender(), then, **options)
    resumed.fit(batches, resume=True)
    assert_identical(trained(resumed), trained(unbroken))


@pytest.mark.parametrize(("first", "then"), [(None, "host"), ("host", None)])
def test_checkpoints_pass_between_replicated_and_placed_tables(placed, tmp_path, first, then):
    options, batches = {"checkpoints": tmp_path, "average_updaters": False}, rec.clicks(8)
    wrapper = placed(rec.Recommender(), first, **options)
    wrapper.fit(batches, max_batches=3)
    seen = []
    watch = listener(on_fit_start=lambda event: seen.append(trained(event.wrapper)))
    resumed = placed(rec.Recommender(), then, **options, listeners=watch)
    assert resumed.fit(batches, resume=True).batches == 5
    assert_identical(seen[0], trained(wrapper))


def test_a_damaged_piece_or_another_size_is_noticed(placed, tmp_path, caplog):
    batches = rec.clicks(4)
    placed(rec.Recommender(), "host", checkpoints=(tmp_path, 2)).fit(batches)
    with pytest.raises(ParallelTrainError, match=r"deep\.weight was float64 of shape \(60, 4\)"):
        placed(rec.Recommender(61), "host", checkpoints=tmp_path).fit(batches, resume=True)
    max(tmp_path.glob("*/table-1-*")).write_bytes(b"")
    assert (
        placed(rec.Recommender(), "host", checkpoints=tmp_path).fit(batches, resume=True).batches
        == 2
    )
    assert "table-1-00000.safetensors is truncated or altered" in caplog.text


# Failures


class FailsLate:
    """A step whose worker fails once, when the tables have stepped and the round has not ended."""

    def __init__(self, marker, kills):
        self.marker, self.kills = marker, kills

    def __call__(self, model, batch, optimizer):
        from paralleltrain.worker.rounds import Rounds

        def fail(*_):
            if self.kills:
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("late")

        if len(batch[1]) == 3 and not self.marker.exists():
            self.marker.touch()
            Rounds._exchange = fail
        return rec.step(model, batch, optimizer)


@both
def test_a_round_that_fails_after_the_tables_step_is_undone(placed, tmp_path, place):
    model, batches = rec.Recommender(), rec.clicks(6)
    expected = rec.with_placed_tables(model, batches[:4], 2)
    wrapper = placed(model, place, fresh=True, train_step=FailsLate(tmp_path / "done", False))
    with pytest.raises(WorkerError, match="late"):
        wrapper.fit(batches)
    assert_close(trained(wrapper), expected)


@pytest.mark.parametrize("place", ["host cached", "servers"])
def test_a_workers_death_counts_each_gradient_once(placed, tmp_path, place):
    model, batches = rec.Recommender(), rec.clicks(4)
    expected = rec.with_placed_tables(model, batches, 1)
    step = FailsLate(tmp_path / "done", True)
    wrapper = placed(model, place, fresh=True, workers=1, train_step=step)
    assert wrapper.fit(batches).worker_failures == 1
    assert_close(trained(wrapper), expected)


@both
@pytest.mark.parametrize("kills", [False, True])
def test_a_resumed_round_that_is_lost_keeps_its_first_gradients(placed, tmp_path, place, kills):
    def step(model, batch, optimizer):
        if is_first_time(tmp_path / "failed"):
            die() if kills else 1 / 0
        return rec.step(model, batch, optimizer)

    # Two workers have rows in common, but only a lone one's death leaves the bits alone.
    options, batches = {"averaging_frequency": 2, "workers": 1 if kills else 2}, rec.clicks(7)
    cut = placed(rec.Recommender(), "host", **options, checkpoints=tmp_path / "run")
    cut.fit(batches, max_batches=3)
    options["checkpoints"] = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    resumed = placed(rec.Recommender(), place, **options, train_step=step)
    if kills:
        assert resumed.fit(batches, resume=True).worker_failures == 1
        cut.fit(batches)
    else:
        with pytest.raises(WorkerError, match="ZeroDivisionError"):
            resumed.fit(batches, resume=True)
    assert_close(trained(resumed), trained(cut))


@both
def test_a_table_changed_as_a_resumed_fit_starts_keeps_the_change(placed, tmp_path, place):
    options, batches = {"averaging_frequency": 2, "checkpoints": tmp_path}, rec.clicks(3)
    placed(rec.Recommender(), "host", **options).fit(batches, max_batches=2)
    model = rec.Recommender()
    fill = listener(on_fit_start=lambda *_: model.deep.weight.data.fill_(50))
    placed(model, place, **options, listeners=fill).fit(batches, resume=True)
    assert model.deep.weight.min() > 40


def test_a_worker_that_skips_a_joint_step_adds_nothing_to_a_table(placed):
    def skipping(has_gradient):
        def step(model, batch, optimizer):
            if len(batch[1]) == 4:  # The other worker has the short batch.
                return rec.step(model, batch, optimizer)
            if has_gradient:  # As after an overflow in fp16.
                rec.loss(model(batch[0]), batch[1]).backward()
            return 0.0

        return step

    model, results = rec.Recommender(), []
    for has_gradient in (False, True):
        options = {"train_step": skipping(has_gradient), "warm_start": 4}
        with placed(copy.deepcopy(model), "host", **options) as wrapper:
            wrapper.fit(rec.clicks(2))
            results.append(trained(wrapper))
    assert_identical(*results)


@both
def test_deaths_at_any_moment_leave_each_round_applied_once(placed, place):
    faults = int(os.environ.get("CHAOS_FAULTS", 2))
    model = nn.Embedding(400_000, 2, sparse=True, _weight=torch.zeros(400_000, 2).double())
    chance, killed = random.Random(0), set()

    def kill(event):
        pids = event.wrapper.worker_pids
        if len(killed) == faults and chance.random() < 0.02:
            event.wrapper.stop_fit()
        elif (
            len(killed) < faults
            and chance.random() < 0.1
            and (pid := chance.choice(pids)) not in killed
        ):
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)

    options = {
        "optimizer": lambda model: torch.optim.SGD(model.parameters(), lr=1),
        "loss": lambda output, _: -output[:, 0].mean(),
        "listeners": listener(False, on_round_end=kill),
        "max_worker_failures": faults,
    }
    batches = ((ids, ids) for _ in itertools.count() for ids in torch.arange(400_000).split(2000))
    result = placed(model, place, fresh=True, **options).fit(batches, epochs=None)
    assert result.worker_failures >= faults - 1
    # Each round's gradient sums to 1.
    assert model.weight.sum().item() == pytest.approx(result.rounds, abs=1e-6)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_server_ends_the_run_which_resumes(placed, tmp_path, fate):
    model, batches = rec.Recommender(), rec.clicks(12)
    expected = rec.with_placed_tables(model, batches, 2)
    paused = rec.with_placed_tables(model, batches[:4], 2)

    def step(model, batch, optimizer):
        if torch.equal(batch[0], batches[6][0]) and (note := tmp_path / "pid").exists():
            os.kill(int(note.read_text()), fate)
            note.unlink()
        return rec.step(model, batch, optimizer)

    options = {"fresh": True, "train_step": step, "checkpoints": (tmp_path / "saved", 4)}
    wrapper = placed(model, "servers", **options, timeout=1 if fate == signal.SIGSTOP else 60)
    pid = wrapper.server_pids[1]
    (tmp_path / "pid").write_text(str(pid))
    with pytest.raises(ParallelTrainError, match=rf"server 1 \(pid {pid}\) was .*resume=True"):
        wrapper.fit(batches)
    assert wrapper.server_pids == wrapper.worker_pids == []
    assert_close(trained(wrapper), paused)
    if fate == signal.SIGKILL:
        assert wrapper.fit(batches, resume=True).batches == 8
        assert_close(trained(wrapper), expected)


def test_a_server_lost_between_calls_is_replaced(placed):
    model, batches = rec.Recommender(), rec.clicks(8)
    expected = rec.with_placed_tables(model, batches, 2)
    wrapper = placed(model, "servers")
    wrapper.fit(batches[:4])
    os.kill(wrapper.server_pids[0], signal.SIGKILL)
    wrapper.fit(batches[4:])
    assert_close(trained(wrapper), expected)


def test_a_forgotten_wrapper_takes_its_servers_along():
    builder = ParallelWrapper.Builder(rec.Recommender()).optimizer(rec.optimizers).workers(1)
    (pid,) = builder.table_placement(ParameterServer()).build().server_pids
    gc.collect()
    assert not psutil.pid_exists(pid)


@both
@pytest.mark.parametrize(("scale", "rate"), [(torch.inf, 0.1), (1e200, 1e200)])
def test_a_table_never_stops_being_finite(placed, place, scale, rate):
    model = nn.Embedding(5, 3, sparse=True).double()
    before = weights_of(model)
    wrapper = placed(
        model,
        place,
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=rate),
        loss=lambda output, target: output.sum() * scale,
    )
    with pytest.raises(DivergedError, match=r"weight .* finite"):
        wrapper.fit([(torch.tensor([1, 2]), torch.zeros(2))])
    assert_identical(model.state_dict(), before)


# Bad input


@pytest.mark.parametrize(("call", "bad"), [("fit", 60), ("predict", -1)])
def test_an_id_out_of_range_is_named(placed, call, bad):
    with pytest.raises(DataError, match=rf"wide\.weight has ids from 0 to 59.* asked for {bad}\."):
        getattr(placed(rec.Recommender(), "host"), call)(
            [(torch.tensor([[1, bad]]), torch.ones(1))]
        )


def test_a_cache_too_small_for_a_batch_is_refused_before_any_training(placed):
    model = rec.Recommender()
    before = weights_of(model)
    with pytest.raises(DataError, match=r"vocab_cache_size is 3, .* \d+ different rows .* wide"):
        placed(model, HostDeviceMix(vocab_cache_size=3)).fit(rec.clicks(4))
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("use", [lambda w: w.norm(), lambda w: w.data, lambda w: torch.cat([w, w])])
def test_using_a_whole_table_on_a_worker_is_explained(placed, use):
    wrapper = placed(rec.Recommender(), "host", train_step=lambda m, *_: use(m.deep.weight))
    with pytest.raises(DataError, match=r"deep\.weight is placed .* sparse=False"):
        wrapper.fit(rec.clicks(1))


@pytest.mark.parametrize("place", ["host", "servers", None])
def test_a_table_that_will_not_fit_is_refused_with_its_size(placed, monkeypatch, place):
    monkeypatch.setattr(resources, "available_memory", lambda: 5e6)
    with pytest.raises(MemoryError, match=r"deep\.weight \(100,000 x 4\).* needs .* 5\.0 MB"):
        placed(rec.Recommender(100_000), place)


def _tied():
    model = rec.Recommender()
    model.head.weight = model.deep.weight
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: nn.Embedding(3, 2), {}, "no table to place"),
        (lambda: nn.Embedding(3, 2, sparse=True).half(), {}, "float32"),
        (lambda: nn.Embedding(3, 2, sparse=True, max_norm=1), {}, "max_norm"),
        (_tied, {}, r"also head\.weight"),
        (rec.Recommender, {"optimizer": lambda m: torch.optim.Adam(m.parameters())}, "SparseAdam"),
        (
            rec.Recommender,
            {"optimizer": lambda m: torch.optim.SGD(m.parameters(), momentum=0.9)},
            "momentum=0",
        ),
        (
            rec.Recommender,
            {"optimizer": {"a": lambda m: rec.sgd(m)["all"], "b": lambda m: rec.sgd(m)["all"]}},
            "2 optimizers",
        ),
        (rec.Recommender, {"row_averaging": "touched"}, "Leave one"),
        (rec.Recommender, {"table_placement": ParameterServer(hosts="remote")}, "listen"),
        (rec.Recommender, {"table_placement": HostDeviceMix}, "not the class"),
    ],
)
def test_what_cannot_be_placed_is_refused_in_build(build, make, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(make(), **{"table_placement": HostDeviceMix(), **options})


@pytest.mark.parametrize("options", [{"servers": 0}, {"vocab_cache_size": 1.5}, {"hosts": "far"}])
def test_wrong_placements_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ParameterServer(**options)
