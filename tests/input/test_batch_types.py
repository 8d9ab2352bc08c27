"""Unusual batches and data sources, each against the same training written plainly."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset

from paralleltrain import DataError
from paralleltrain.input.batches import map_leaves, split_batch, to_device
from tests.support.helpers import adam, assert_close, assert_identical, loader, network, samples
from tests.support.oracle import Simulation

INPUTS, LABELS = samples(22)
PLAIN = list(loader(22))


class Halves(nn.Module):
    """`inner`, for inputs that come in two parts. Given labels, it returns its own loss."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, left, right, labels=None):
        scores = self.inner(torch.cat([left, right], 1))
        return scores if labels is None else {"loss": cross_entropy(scores, labels), "out": scores}


class Whole(Halves):
    def forward(self, batch):
        return super().forward(batch.left, batch.right)


@dataclasses.dataclass
class Pair:
    image: torch.Tensor
    target: torch.Tensor


@dataclasses.dataclass(frozen=True)
class LabelsFirst:
    labels: torch.Tensor
    image: torch.Tensor


@dataclasses.dataclass
class Fields:
    right: torch.Tensor
    labels: torch.Tensor
    left: torch.Tensor


class Named(NamedTuple):
    right: torch.Tensor
    labels: torch.Tensor
    left: torch.Tensor


class NamedPair(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


def in_parts(kind):
    return lambda x, y: kind(right=x[:, 2:], labels=y, left=x[:, :2])


def awkward_arrays(x, y):
    return x.flip(0).numpy()[::-1], y.numpy().astype(">i8")


@pytest.mark.parametrize(
    ("form", "wrap", "loss"),
    [
        (Pair, nn.Sequential, cross_entropy),
        (NamedPair, nn.Sequential, cross_entropy),
        (lambda x, y: LabelsFirst(y, x), nn.Sequential, cross_entropy),
        (awkward_arrays, nn.Sequential, cross_entropy),
        (lambda x, y: ((x[:, :2].numpy(), x[:, 2:]), y), Halves, cross_entropy),
        (in_parts(Fields), Halves, cross_entropy),
        (in_parts(Named), Halves, cross_entropy),
        (in_parts(Fields), Halves, None),
        (in_parts(Named), Halves, None),
        (in_parts(Fields), Whole, cross_entropy),
    ],
)
def test_a_batch_form_trains_scores_and_predicts(build, form, wrap, loss):
    inner, batches = network(), [form(*batch) for batch in PLAIN]
    expected = Simulation(inner, adam, workers=2).run(PLAIN).model
    wrapper = build(wrap(inner), optimizer=adam, loss=loss)
    assert wrapper.fit(batches).samples == 22
    assert_close(inner.state_dict(), expected.state_dict())
    outputs = expected(INPUTS).detach()
    assert wrapper.evaluate(batches)["loss"] == pytest.approx(cross_entropy(outputs, LABELS).item())
    predicted = wrapper.predict(batches)
    assert_close(predicted if loss else predicted["out"], outputs)


def test_moving_a_batch_keeps_its_form_and_leaves_the_original_alone():
    @dataclasses.dataclass(frozen=True)
    class Scaled:
        image: torch.Tensor

        def __post_init__(self):
            object.__setattr__(self, "image", self.image / 2)

    assert map_leaves(torch.neg, Scaled(torch.tensor(8.0))).image == -4
    packed = nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    batch = collections.UserDict(frames=packed, pair=Pair(INPUTS, LABELS))
    moved = to_device(batch, torch.device("meta"))
    assert [each.is_meta for each in moved["frames"]] == [True, False, True, True]
    assert moved["pair"].target.is_meta
    assert batch["frames"] is packed


@dataclasses.dataclass
class Derived:
    scores: torch.Tensor
    doubled: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        self.doubled = 2 * self.scores


def test_what_a_dataclass_derives_is_cut_and_joined_with_its_fields(build):
    assert split_batch(Derived(INPUTS), 5)[1].doubled.shape == (17, 5)
    predicted = build(network(), predict_step=lambda _, batch: Derived(batch[0])).predict(PLAIN)
    assert_identical(predicted.doubled, 2 * INPUTS)


def test_cutting_a_batch_leaves_the_callers_class_alone(build):
    @dataclasses.dataclass
    class Local:
        image: torch.Tensor
        target: torch.Tensor

    method = Local.__init__
    assert build(network()).fit([Local(INPUTS, LABELS)], max_samples=5).samples == 5
    assert Local.__init__ is method


class Stream(IterableDataset):
    def __iter__(self):
        return zip(INPUTS, LABELS, strict=True)


class Rows(TensorDataset):
    """Not a plain TensorDataset, so its loader keeps its processes."""


def table():
    import datasets

    columns = {"input": INPUTS.numpy(), "labels": LABELS.numpy()}
    return datasets.Dataset.from_dict(columns)


def as_double(row):
    return {
        "input": torch.from_numpy(np.array(row["input"])),
        "labels": torch.tensor(row["labels"]),
    }


@pytest.mark.parametrize(
    "source",
    [
        lambda: DataLoader(Stream(), 4),
        lambda: DataLoader(Rows(INPUTS, LABELS), 4, num_workers=2),
        lambda: DataLoader(Rows(INPUTS, LABELS), 4, sampler=range(22)),
        lambda: DataLoader(Rows(INPUTS, LABELS), batch_sampler=BatchSampler(range(22), 4, False)),
        lambda: DataLoader(Rows(INPUTS, LABELS), None, sampler=BatchSampler(range(22), 4, False)),
        lambda: DataLoader(table().with_transform(as_double), 4),
        lambda: DataLoader(table().to_iterable_dataset().map(as_double), 4),
        lambda: table().with_format("numpy", dtype=None).iter(4),
        lambda: table().batch(4).with_format("numpy", dtype=None),
    ],
)
def test_a_source_gives_the_plain_loaders_batches(build, source):
    model = network()
    expected = Simulation(model, adam, workers=2).run(PLAIN).model
    assert build(model, optimizer=adam).fit(source()).samples == 22
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    "rows",
    [table, lambda: table().with_format("torch"), lambda: table().to_iterable_dataset().map(dict)],
)
def test_a_table_of_single_samples_is_refused(build, rows):
    wrapper = build(network(), train_step=lambda *_: 1 / 0)
    for call in (wrapper.fit, wrapper.predict, lambda data: wrapper.fit(PLAIN, validation=data)):
        with pytest.raises(DataError, match=r"DataLoader\(dataset.with_format"):
            call(rows())
