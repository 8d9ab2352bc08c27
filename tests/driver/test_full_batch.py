"""The user's batch as the global one."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import DataError
from paralleltrain.embeddings import HostDeviceMix
from paralleltrain.input.splitting import Splitter, bounds_of
from tests.support import recommender as rec
from tests.support.helpers import (
    Journal,
    assert_close,
    assert_identical,
    loader,
    network,
    numbered,
    samples,
)
from tests.support.oracle import plain_loop


class Chain(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(width, dtype=torch.float64))

    def forward(self, rows, first, second):
        return rows @ first @ second * self.scale


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def one_step(model, inputs, target):
    mse_loss(model(*inputs), target).backward()
    sgd(model).step()
    return model


def test_eight_workers_take_one_processes_step(build):
    inputs = tuple(torch.randn(shape).double() / 4 for shape in [(128, 32), (32, 64), (64, 2048)])
    model, target = Chain(2048), torch.randn(128, 2048).double()
    expected = one_step(copy.deepcopy(model), inputs, target)
    wrapper = build(model, fresh=True, workers=8, loss=mse_loss, full_batch=True)
    result = wrapper.fit([(inputs, target)])
    assert (result.batches, result.samples, result.rounds) == (1, 128, 1)
    assert_close(model.scale, expected.scale)
    assert_close(wrapper.predict([(inputs, target)]), model(*inputs))


@pytest.mark.parametrize("form", [list, lambda data: data], ids=["batches", "tickets"])
def test_uneven_and_tiny_batches_give_the_plain_loop_with_its_schedule(build, group, form):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

    model, data = network(), form(loader(22, 7))
    twin = copy.deepcopy(model)
    plain_loop(twin, optimizer := sgd(twin), data, 2, schedule(optimizer))
    wrapper = build(model, **group, full_batch=True, scheduler=schedule)
    result = wrapper.fit(data, epochs=2)
    assert (result.batches, result.samples, result.rounds) == (8, 44, 8)
    assert_close(model.state_dict(), twin.state_dict())
    inputs, labels = samples(22)
    assert_close(wrapper.predict(data), twin(inputs))
    scores = wrapper.evaluate(data, ["accuracy"])
    assert scores["samples"] == 22
    assert scores["loss"] == pytest.approx(nn.functional.cross_entropy(twin(inputs), labels).item())


def test_accumulated_batches_are_each_split(build):
    model = network()
    twin = copy.deepcopy(model)
    plain_loop(twin, sgd(twin), loader(21, 10))
    build(model, workers=3, full_batch=True, accumulate=2).fit(loader(21, 5))
    assert_close(model.state_dict(), twin.state_dict())


def test_the_user_says_which_inputs_are_split(build):
    class Turned(Chain):
        def forward(self, first, rows, second):
            return super().forward(rows, first, second)

    inputs = tuple(torch.randn(shape).double() for shape in [(3, 6), (6, 3), (6, 2)])
    model, target = Turned(2), torch.randn(6, 2).double()
    first, rows, second = inputs
    expected = one_step(copy.deepcopy(model), (first, rows[:5], second), target[:5])
    wrapper = build(model, loss=mse_loss, full_batch=(True, ((False, True, False), None)))
    assert wrapper.fit([(inputs, target)], max_samples=5).samples == 5
    assert_close(model.scale, expected.scale)


def test_a_collate_function_sees_the_whole_batch(build, tmp_path):
    def collate(items):
        return {
            "ids": torch.tensor([i for (i,) in items]),
            "names": [f"n{i}" for (i,) in items],
            "size": len(items),
        }

    journal = Journal(
        tmp_path, lambda _, batch, __: [batch["ids"].tolist(), batch["names"], batch["size"]]
    )
    build(network(), train_step=journal, full_batch=True).fit(numbered(3, 3, collate_fn=collate))
    assert sorted(note for _, note in journal.take()) == [
        [[0, 1], ["n0", "n1"], 3],
        [[2], ["n2"], 3],
    ]


def test_workers_draw_independently(build, tmp_path):
    journal = Journal(tmp_path, lambda *_: torch.rand(()).item())
    build(network(), train_step=journal, full_batch=True).fit(numbered(8, 4))
    assert len({note for _, note in journal.take()}) == 4


def test_a_run_cut_inside_a_round_resumes_to_the_same_bits(build, tmp_path):
    model, data = network(nn.Dropout(0.3)), loader(40, 5, shuffle=True)
    twin, options = copy.deepcopy(model), {"full_batch": True, "averaging_frequency": 3, "seed": 1}
    build(model, **options).fit(data)
    build(twin, **options, checkpoints=tmp_path).fit(data, max_batches=4)
    third = network(nn.Dropout(0.3))
    build(third, **options, checkpoints=tmp_path).fit(data, resume=True)
    assert_identical(third.state_dict(), model.state_dict())


def test_placed_tables_take_the_plain_loops_steps(build):
    model, batches = rec.Recommender(), rec.clicks(5, 8)
    model.head.requires_grad_(False)
    twin = copy.deepcopy(model)
    plain_loop(twin, rec.optimizers(twin), batches, step=rec.step)
    data = DataLoader(TensorDataset(*map(torch.cat, zip(*batches, strict=True))), 8)
    build(model, **rec.options(full_batch=True, table_placement=HostDeviceMix())).fit(data)
    assert_close(model.state_dict(), twin.state_dict())


@given(st.integers(0, 40), st.integers(1, 9), st.integers(1, 2))
def test_parts_cover_a_batch_once_and_evenly(count, parts, least):
    cut = [list(range(count))[bounds_of(count, part, parts, least)] for part in range(parts)]
    assert [each for part in cut for each in part] == list(range(count))
    sizes = [len(part) for part in cut if part] or [0]
    assert min(least, count) <= min(sizes) >= max(sizes) - 1
    assert len(sizes) == max(min(parts, count // least), 1)


def test_batch_normalisation_never_gets_a_lone_sample_from_a_split(build):
    model = network(nn.BatchNorm1d(8))
    twin = copy.deepcopy(model)
    plain_loop(twin, sgd(twin), loader(3))
    build(model, full_batch=True).fit(loader(3))
    assert_close(model.state_dict(), twin.state_dict())


def test_a_marked_list_is_split_by_its_items():
    images = [torch.zeros(3, size) for size in (1, 2, 3)]
    batch = {"images": images, "graph": torch.eye(3), "labels": torch.arange(3)}
    splitter = Splitter({"images": True, "graph": False})
    part = splitter.cut(batch, splitter.count(batch), slice(1, 3))
    assert_identical(
        part, {"images": images[1:], "graph": torch.eye(3), "labels": torch.tensor([1, 2])}
    )


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ((True, True, True), "Shape it like the batch"),
        (((True, True), None), r"batch\[0\]\[1\], a Tensor of shape \(2,\).* 4 samples"),
        (False, "nothing to split"),
    ],
)
def test_marks_that_do_not_fit_are_explained(build, split, message):
    with pytest.raises(DataError, match=message):
        build(network(), full_batch=(True, split)).fit([((torch.ones(4), torch.ones(2)), 1)])


@pytest.mark.parametrize(
    "options",
    [
        {"full_batch": (True, "x")},
        {"full_batch": (False, True)},
        {"full_batch": True, "load_balancing": True},
    ],
)
def test_wrong_settings_are_refused(build, options):
    with pytest.raises((TypeError, ValueError), match="full_batch"):
        build(network(), **options)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((torch.arange(5), torch.tensor([0, 3])), "flat ids with offsets"),
        (torch.eye(2).to_sparse(), "a sparse or nested tensor"),
    ],
)
def test_what_cannot_be_split_is_named(inputs, message):
    batch, splitter = (inputs, torch.ones(2)), Splitter()
    with pytest.raises(DataError, match=message):
        splitter.cut(batch, splitter.count(batch), slice(1))
