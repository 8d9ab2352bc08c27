"""Accumulation, clipping, mixed precision, and every optimizer, against plain loops."""

import copy
import inspect
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import OneCycleLR

from paralleltrain import TrainingMode, sync
from tests.support.helpers import (
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    momentum,
    network,
    optimizer_state,
    samples,
    weights_of,
)
from tests.support.oracle import Simulation, cross_entropy_step, plain_loop

FLOAT = torch.float32


def joined(batches, count):
    groups = (batches[start : start + count] for start in range(0, len(batches), count))
    return [[torch.cat(parts) for parts in zip(*group, strict=True)] for group in groups]


def clipping_step(model, batch, optimizer):
    optimizer.zero_grad()
    cross_entropy(model(batch[0]), batch[1]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def own_step(model, batch, optimizer):
    optimizer.zero_grad()
    loss = cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss


def test_accumulated_batches_are_one_step_on_the_joined_batch(build):
    @settings(max_examples=20)
    @given(
        sizes=st.lists(st.integers(1, 6), min_size=1, max_size=17),
        count=st.integers(1, 5),
        workers=st.integers(1, 3),
        frequency=st.integers(1, 2),
        prefetch=st.sampled_from([None, 0, 1]),
    )
    def check(sizes, count, workers, frequency, prefetch):
        batches = list(zip(*(each.split(sizes) for each in samples(sum(sizes))), strict=True))
        model = network()
        expected = Simulation(model, adam, workers, frequency).run(joined(batches, count))
        options = {"averaging_frequency": frequency, "prefetch_buffer": prefetch}
        with build(model, optimizer=adam, workers=workers, accumulate=count, **options) as wrapper:
            result = wrapper.fit(batches)
        assert (result.batches, result.samples) == (len(sizes), sum(sizes))
        assert result.rounds == len(expected.rounds) - 1
        assert_close(model.state_dict(), expected.model.state_dict())

    check()


def test_accumulation_weighs_by_tokens_and_skips_batches_without_any(build):
    batches = [[inputs, labels.clone()] for inputs, labels in loader(24, 6)]
    for (_, labels), masked in zip(batches, (5, 6, 0, 2), strict=True):
        labels[:masked] = -100
    model, expected = (each := network()), copy.deepcopy(each)
    losses = plain_loop(expected, momentum(expected), joined(batches, 4))
    weight = {"batch_weight": lambda batch: (batch[1] != -100).sum()}
    result = build(model, optimizer=momentum, accumulate=4, **weight).fit(batches)
    assert_close(model.state_dict(), expected.state_dict())
    assert result.loss == pytest.approx(losses[0])


def one_cycle(optimizer):
    return OneCycleLR(optimizer, 0.1, total_steps=8)


def test_a_schedule_counts_accumulated_steps_also_around_a_pause(build):
    model, data = network(), loader(40)
    expected = copy.deepcopy(model)
    optimizer = momentum(expected)
    plain_loop(expected, optimizer, joined(list(data), 3), 2, one_cycle(optimizer))
    seen = []
    watch = listener(on_round_end=lambda event: seen.append(event.batches))
    options = {"optimizer": momentum, "scheduler": one_cycle, "listeners": watch}
    build(model, workers=1, accumulate=3, **options).fit(data, 2)
    assert seen == [3, 6, 9, 10, 13, 16, 19, 20]
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("limit", [{"max_batches": 4}, {"max_samples": 16}])
def test_a_limit_cuts_a_step_in_two_that_share_one_rate(build, limit):
    model, data = network(), loader(40)
    expected, batches = copy.deepcopy(model), list(data)
    optimizer = momentum(expected)
    schedule = one_cycle(optimizer)
    for start, stop in itertools.pairwise([0, 3, 4, 6, 9, 10]):
        step = joined(batches[start:stop], 3)
        plain_loop(expected, optimizer, step, scheduler=None if stop == 4 else schedule)
    wrapper = build(model, workers=1, optimizer=momentum, scheduler=one_cycle, accumulate=3)
    assert wrapper.fit(data, **limit).samples == 16
    assert wrapper.fit(data).samples == 24
    assert wrapper.scheduler.last_epoch == 4
    assert_close(model.state_dict(), expected.state_dict())


def test_a_warm_start_ends_with_a_whole_step(build):
    model, data = network(), loader(48)
    expected = copy.deepcopy(model)
    plain_loop(expected, adam(expected), joined(list(data), 6))
    build(model, optimizer=adam, accumulate=3, warm_start=11).fit(data)
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("mode", ["averaging", "shared_gradients"])
def test_a_stopped_run_resumes_exactly_with_its_loss_scale(build, tmp_path, mode):
    def run(folder, stop_at=None):
        torch.manual_seed(0)
        model = network(nn.BatchNorm1d(8), nn.Dropout(0.2), dtype=FLOAT)
        options = {"precision": "fp16", "accumulate": 2, "averaging_frequency": 2, "seed": 1}
        options |= {"checkpoints": tmp_path / folder, "training_mode": mode, "optimizer": adam}
        options["loss"] = lambda output, target: 30 * cross_entropy(output, target)
        with build(model, **options) as wrapper:
            data = loader(96, dtype=FLOAT, shuffle=True)
            wrapper.fit(data, 2, max_batches=stop_at, resume=True)
        return model.state_dict()

    run("broken", stop_at=14)
    assert_identical(run("broken"), run("whole"))


@pytest.mark.parametrize("step", [None, own_step])
@pytest.mark.parametrize("workers", [1, 2])
def test_gradients_are_clipped_before_each_update(build, step, workers):
    model, data = network(), loader(40)
    expected = Simulation(model, momentum, workers).run(data, step=clipping_step)
    build(model, optimizer=momentum, workers=workers, train_step=step, clip_grad_norm=0.1).fit(data)
    assert_close(model.state_dict(), expected.model.state_dict())


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("step", [None, cross_entropy_step])
def test_clipping_has_a_plain_loops_bits_in_any_order_of_groups(build, step):
    def backwards(model):
        return torch.optim.SGD([{"params": [each]} for each in model.parameters()][::-1], 0.1)

    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(8)))
    expected, data = copy.deepcopy(model), [(torch.randn(4, 5), torch.arange(4)) for _ in range(30)]
    plain_loop(expected, backwards(expected), data, step=clipping_step)
    build(model, optimizer=backwards, workers=1, train_step=step, clip_grad_norm=0.1).fit(data)
    assert_identical(model.state_dict(), expected.state_dict())


def test_several_optimizers_and_sparse_gradients_are_clipped_by_one_norm(build):
    def make(sparse):
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(6, 4, sparse=sparse), nn.Linear(4, 3)).double()

    data = [(torch.tensor([1, 1, 4]), torch.tensor([0, 0, 2]))] * 3
    model, expected = make(sparse=True), make(sparse=False)
    plain_loop(expected, torch.optim.SGD(expected.parameters(), 0.1), data, step=clipping_step)
    optimizers = {n: torch.optim.SGD(each.parameters(), 0.1) for n, each in model.named_children()}
    build(model, optimizer=optimizers, workers=1, clip_grad_norm=0.1).fit(data)
    assert_close(model.state_dict(), expected.state_dict())


def mixed_step(dtype):
    scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)

    def step(model, batch, optimizer):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = 20 * cross_entropy(model(batch[0]), batch[1])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        scaler.step(optimizer)
        scaler.update()

    return step, scaler


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_is_that_of_a_plain_loop(build, name, dtype):
    model, data = network(nn.BatchNorm1d(8), dtype=FLOAT), loader(64, dtype=FLOAT)
    expected, (step, scaler) = copy.deepcopy(model), mixed_step(dtype)
    plain_loop(expected, momentum(expected), data, epochs=2, step=step)
    assert name == "bf16" or 1 < scaler.get_scale() < 2**16

    options = {"loss": lambda output, target: 20 * cross_entropy(output, target)}
    options |= {"optimizer": momentum, "precision": name, "clip_grad_norm": 5.0}
    wrapper = build(model, workers=1, **options)
    wrapper.fit(data)
    wrapper.fit(data)
    assert_identical(model.state_dict(), expected.state_dict())
    with torch.autocast("cpu", dtype), torch.no_grad():
        outputs = torch.cat([expected.eval()(inputs) for inputs, _ in data])
    assert_identical(wrapper.predict(data), outputs.float())


@pytest.mark.usefixtures("one_thread")
def test_a_train_step_computes_in_bf16_with_the_weights_of_its_last_update(build):
    def twice(model, batch, optimizer):
        own_step(model, batch, optimizer)
        return own_step(model, batch, optimizer)

    def plain(model, batch, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = cross_entropy(model(batch[0]), batch[1])
            loss.backward()
            optimizer.step()

    model, data = network(dtype=FLOAT), loader(16, dtype=FLOAT)
    expected = copy.deepcopy(model)
    plain_loop(expected, momentum(expected), data, step=plain)
    build(model, workers=1, optimizer=momentum, train_step=twice, precision=torch.bfloat16).fit(
        data
    )
    assert_identical(model.state_dict(), expected.state_dict())


SHARED = {"training_mode": TrainingMode.SHARED_GRADIENTS}


@pytest.mark.parametrize(
    "mode",
    [{}, SHARED, SHARED | {"gradients_accumulator": sync.OneBitAccumulator()}, {"warm_start": 9}],
    ids=["averaging", "shared", "one bit", "warm start"],
)
def test_one_workers_overflow_skips_its_step_but_not_the_exchange(build, mode):
    def gentle(output, target):
        return cross_entropy(output, target) / 64

    model = network(nn.BatchNorm1d(8), dtype=FLOAT)
    start, (good, other) = weights_of(model), loader(8, dtype=FLOAT)
    huge = (other[0] * 1e7, other[1])
    options = {"precision": "fp16", "loss": gentle, "optimizer": adam, **mode}
    alone = copy.deepcopy(model)
    with build(alone, **options) as wrapper:
        wrapper.fit([good])
    wrapper = build(model, **options)
    assert wrapper.fit([good, huge]).rounds == 1
    assert not torch.equal(model[0].weight, start["0.weight"])
    assert_identical(model.state_dict(), alone.state_dict())
    wrapper.fit([huge, huge, good, other])
    assert all(each.isfinite().all() for each in model.state_dict().values())


OPTIMIZERS = [
    name
    for name, kind in inspect.getmembers(torch.optim, inspect.isclass)
    if issubclass(kind, torch.optim.Optimizer) and name not in ("Optimizer", "LBFGS")
]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_of_torch(build, name):
    def make(model):
        return getattr(torch.optim, name)(model.parameters(), lr=0.02)

    # Muon takes only matrices, and SparseAdam only sparse gradients.
    start = nn.Sequential(nn.Embedding(5, 4, sparse=name == "SparseAdam")).double()
    if name != "SparseAdam":
        start.append(nn.Linear(4, 3, bias=False).double())
    data = [(ids, ids % 3) for ids in torch.randint(5, (9, 4))]

    alone, expected = copy.deepcopy(start), copy.deepcopy(start)
    optimizer = make(expected)
    plain_loop(expected, optimizer, data, epochs=2)
    wrapper = build(alone, optimizer=make, workers=1)
    wrapper.fit(data)
    wrapper.fit(data)
    assert_close(alone.state_dict(), expected.state_dict())
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(optimizer))

    simulation = Simulation(start, make, workers=2, frequency=2).run(data)
    build(start, optimizer=make, averaging_frequency=2).fit(data)
    torch.testing.assert_close(start.state_dict(), simulation.model.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16", "train_step": own_step}, "GradScaler"),
        ({"precision": "half"}, "'bf16', 'fp16'"),
        ({"accumulate": 0}, "at least 1"),
        ({"clip_grad_norm": 0}, "above 0"),
        ({"clip_grad_norm": float("nan")}, "finite"),
    ],
)
def test_what_cannot_take_effect_is_refused(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(network(), **options)


def test_half_weights_are_refused_under_loss_scaling(build):
    with pytest.raises(ValueError, match="Keep trained weights in float32"):
        build(network(dtype=torch.float16), precision="fp16")
