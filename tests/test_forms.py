"""Unusual batches, data sources and layers, each against the same training written plainly."""

import collections
import copy
import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrizations
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, TensorDataset

from paralleltrain import DataError
from paralleltrain.batches import map_leaves, split_batch, to_device
from paralleltrain.data import FrameBalancedSampler
from paralleltrain.engine import lazy
from paralleltrain.engine.job import Job
from tests.helpers import (
    adam,
    assert_close,
    assert_identical,
    loader,
    network,
    samples,
    weights_of,
)
from tests.oracle import Simulation, cross_entropy_step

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


def test_a_table_of_single_samples_gets_advice(build, caplog):
    build(network(), train_step=lambda *_: 0.0).fit(table())
    assert "DataLoader(dataset.with_format('torch'), batch_size=" in caplog.text


def with_hooks():
    model = network()
    model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    model[1].register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    model[2].register_full_backward_hook(lambda module, into, out: (into[0] / 2,))
    model[2].bias.register_hook(lambda gradient: -gradient)
    return model


def parametrized():
    model = network()
    parametrizations.weight_norm(model[0])
    parametrizations.spectral_norm(model[2])
    return model


def old_style_norms():
    model = network()
    nn.utils.weight_norm(model[0])
    nn.utils.spectral_norm(model[2])
    return model


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("make", [with_hooks, parametrized, old_style_norms])
def test_hooks_and_parametrizations_run_on_the_workers(build, make):
    def seeded():
        torch.manual_seed(0)
        return make()

    model, expected = seeded(), seeded()
    optimizer = adam(expected)
    wrapper = build(model, optimizer=adam, workers=1)
    for _ in range(2):
        wrapper.fit(PLAIN)
        for batch in PLAIN:
            cross_entropy_step(expected, batch, optimizer)
        assert_close(model(INPUTS), expected(INPUTS))
    assert_close(model.state_dict(), expected.state_dict())


def doubling(graph, _):
    """A compiler whose work shows."""
    return lambda *inputs: [2 * each for each in graph(*inputs)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, inputs):
        return self.layers(inputs)


@pytest.mark.parametrize("way", ["wrapped", "in place", "forward"])
def test_a_compiled_model_is_compiled_on_the_workers(build, way):
    model = plain = Net()
    doubled = copy.deepcopy(model)
    doubled.register_forward_hook(lambda module, inputs, output: 2 * output)
    expected = Simulation(doubled, adam, workers=2).run(PLAIN[:4]).model
    if way == "wrapped":
        model = torch.compile(model, backend=doubling)
    elif way == "in place":
        model.compile(backend=doubling)
    else:
        model.forward = torch.compile(model.forward, backend=doubling)
    wrapper = build(model, optimizer=adam)
    wrapper.fit(PLAIN[:2])
    wrapper.fit(PLAIN[2:4])
    assert_close(plain.state_dict(), expected.state_dict())
    assert_close(wrapper.predict(PLAIN[:1]), expected(PLAIN[0][0]).detach())


def lazy_network():
    layers = [nn.Linear(5, 6), nn.BatchNorm1d(6), nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Tanh()]
    return nn.Sequential(*layers, nn.LazyLinear(3)).double()


@pytest.mark.parametrize("step", [None, cross_entropy_step])
@pytest.mark.parametrize("source", [lambda: loader(22), lambda: iter(PLAIN)])
def test_lazy_layers_take_their_shapes_from_the_first_batch(build, source, step):
    def run(learning_rate):
        torch.manual_seed(0)
        model = lazy_network()
        optimizer = torch.optim.SGD(model.parameters(), learning_rate)
        generator = torch.get_rng_state()
        with build(model, optimizer=optimizer, train_step=step) as wrapper:
            assert wrapper.fit(source()).samples == 22
        assert torch.equal(torch.get_rng_state(), generator)
        return model

    start, model = run(0), run(0.1)
    assert type(model[2]) is nn.Linear
    for layer in (start[1], start[3]):
        layer.reset_running_stats()
    expected = Simulation(start, lambda m: torch.optim.SGD(m.parameters(), 0.1), 2).run(PLAIN)
    assert_close(model.state_dict(), expected.model.state_dict())


def test_a_lazy_model_can_be_scored_first_and_resumed(build, tmp_path):
    def run(folder, batches):
        torch.manual_seed(0)
        model = lazy_network().eval()
        with build(model, optimizer=adam, checkpoints=tmp_path / folder) as wrapper:
            wrapper.fit(loader(24, shuffle=True), max_batches=batches, resume=True)
        assert not model.training
        return weights_of(model)

    run("broken", 2)
    assert_identical(run("broken", 6), run("whole", 6))
    model = lazy_network()
    assert_close(build(model).predict(loader(22)), model.eval()(INPUTS).detach())


def test_shaping_leaves_no_other_trace_and_names_a_layer_that_it_missed():
    model = nn.ModuleDict({"used": lazy_network(), "idle": nn.LazyLinear(2)})
    optimizer, before = adam(model), weights_of(model.used[:2])
    job = Job(model, train_step=lambda model, *others: cross_entropy_step(model.used, *others))
    with pytest.raises(DataError, match=r"idle\.weight .* did not reach"):
        lazy.shape_layers(job, optimizer, PLAIN[0], None)
    assert_identical(weights_of(model.used[:2]), before)
    assert model.used[3].num_batches_tracked == 0
    assert not optimizer.state
    assert "step" not in vars(optimizer)
    assert all(each.grad is None for each in model.used.parameters())


@given(st.lists(st.integers(0, 99), min_size=4, max_size=90), st.integers(1, 4), st.data())
def test_the_balanced_sampler_deals_each_sequence_once(lengths, size, data):
    least, shuffle = data.draw(st.integers(1, size)), data.draw(st.booleans())
    sampler = FrameBalancedSampler(lengths, size, minimum_batch_size=least, shuffle=shuffle)
    batches, (whole, rest) = list(sampler), divmod(len(lengths), size)
    assert list(map(len, batches)) == [size] * whole + [rest] * (rest >= least)
    assert len(sampler) == len(batches)
    dealt = [index for batch in batches for index in batch]
    assert len(set(dealt) & set(range(len(lengths)))) == len(dealt)


def test_the_balanced_sampler_evens_out_neighbours_and_varies_by_epoch():
    lengths = (torch.randn(1024) * 0.6 + 4).exp().long()

    def imbalance(batches):
        frames = [int(lengths[batch].sum()) for batch in batches]
        return sum(map(max, frames[::2], frames[1::2])) / (sum(frames) / 2) - 1

    sampler = FrameBalancedSampler(lengths, 8)
    assert imbalance(sampler) < 0.02 < 0.1 < imbalance(torch.randperm(1024).split(8))
    first, second = ({frozenset(batch) for batch in sampler} for _ in range(2))
    assert not first & second
    twins = (FrameBalancedSampler(lengths, 8, generator=torch.Generator()) for _ in range(2))
    assert all(itertools.starmap(list.__eq__, zip(*twins, strict=True)))


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3, -1], {}, "lengths must be at least 0"),
        ([3, 4], {"minimum_batch_size": 5}, "at most 4"),
        ([3, 4], {"minimum_batch_size": 3}, "make no batch"),
    ],
)
def test_the_balanced_sampler_refuses_what_gives_no_batches(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        FrameBalancedSampler(lengths, 4, **options)
