"""Batches whose samples are not their indices or their first rows."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, default_collate

from paralleltrain import StepResult
from paralleltrain.input.batches import count_samples
from tests.support.helpers import Journal, assert_close, network, numbered, samples
from tests.support.oracle import cross_entropy_step, plain_loop
from tests.synchronous.cases import IN_THE_DRIVER

COLLATES = {
    "triples": lambda rows: [torch.tensor([3 * n + k for (n,) in rows for k in range(3)])],
    "drops": lambda rows: [torch.tensor([n for (n,) in rows if n % 4 != 1])],
    "adds later": lambda rows: [torch.tensor([n for (n,) in rows for _ in range(1 + (n > 9))])],
}


@pytest.mark.parametrize("where", ["driver", "worker"])
@pytest.mark.parametrize("kind", COLLATES)
def test_max_samples_counts_what_is_collated(build, synchronous, tmp_path, where, kind):
    journal, data = Journal(tmp_path), numbered(400, 4, collate_fn=COLLATES[kind])
    make, options = (synchronous, IN_THE_DRIVER) if where == "driver" else (build, {"workers": 1})
    for limit in (7, 8, 250, 283):
        with make(
            network(), train_step=journal, checkpoints=tmp_path / "run", **options
        ) as wrapper:
            wrapper.fit(data, max_samples=limit, resume=True)
    wanted = [number for (ids,) in data for number in ids.tolist()]
    assert [number for _, ids in journal.take() for number in ids] == wanted[:283]


def readable(rows):
    kept = [each for each in rows if each is not None]
    return default_collate(kept) if kept else None


def skipping(model, batch, optimizer):
    return StepResult(0.0, 0) if batch is None else cross_entropy_step(model, batch, optimizer)


@pytest.mark.parametrize("step", [None, skipping])
@pytest.mark.parametrize("where", ["driver", "workers", "averaging"])
def test_a_batch_of_which_nothing_is_left_counts_for_nothing(build, synchronous, where, step):
    rows = [None if 16 <= n < 25 else row for n, row in enumerate(zip(*samples(40), strict=True))]
    data, model = DataLoader(rows, 8, collate_fn=readable), network()
    wanted, kept = copy.deepcopy(model), [each for each in data if each]
    plain_loop(wanted, torch.optim.SGD(wanted.parameters(), lr=0.1), kept)
    options = {"driver": IN_THE_DRIVER, "workers": {}, "averaging": {"workers": 1}}[where]
    wrapper = (build if where == "averaging" else synchronous)(model, train_step=step, **options)
    result = wrapper.fit(data)
    assert result.samples == 31
    assert_close(model.state_dict(), wanted.state_dict())
    inputs, labels = map(torch.cat, zip(*kept, strict=True))
    assert wrapper.evaluate(data)["loss"] == pytest.approx(
        cross_entropy(model(inputs), labels).item()
    )
    assert_close(wrapper.predict(data), model(inputs).detach())


NODES, TARGETS = torch.zeros(9, 4), torch.zeros(3, 1)
OWNERS, EDGES = torch.tensor([0, 0, 1, 1, 1, 1, 2, 2, 2]), torch.zeros(2, 20, dtype=torch.int64)


@pytest.mark.parametrize(
    ("batch", "count"),
    [
        ({"labels": TARGETS, "nodes": NODES, "owner": OWNERS}, 3),
        ({"edges": EDGES, "y": TARGETS, "nodes": NODES, "owner": OWNERS}, 3),
        (((NODES, EDGES, OWNERS), TARGETS), 3),
        (((NODES, torch.tensor([2, 4, 3])), TARGETS), 3),
        (((NODES, torch.tensor([0, 2, 6, 9])), TARGETS), 3),
        (((NODES, EDGES, OWNERS), torch.zeros(9)), 9),
        ((NODES, torch.zeros(5, 6)), 9),
    ],
)
def test_joined_graphs_count_as_their_targets_do(batch, count):
    assert count_samples(batch) == count


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(("layers", "length", "rows"), [(2, 3, 2), (1, 3, 1), (3, 3, 3), (1, 5, 2)])
def test_predictions_are_joined_along_the_samples(synchronous, batch_first, layers, length, rows):
    model, axis = nn.LSTM(4, 5, layers, batch_first=batch_first).double(), int(not batch_first)
    inputs = torch.randn(6, length, 4, dtype=torch.float64).movedim(0, axis)
    wrapper = synchronous(model, **{} if layers == 2 else IN_THE_DRIVER)
    with torch.no_grad():
        assert_close(wrapper.predict(list(inputs.split(rows, axis))), model(inputs))


def test_looking_for_that_axis_does_not_show_in_a_hooks_list(synchronous):
    model, seen = nn.Linear(4, 2), []
    model.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    predicted = synchronous(model, **IN_THE_DRIVER).predict(list(torch.randn(6, 4).split(2)))
    assert (predicted.shape, seen) == ((6, 2), [2, 2, 2])


class Projecting(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = network()

    def forward(self, inputs, matrix):
        return self.inner(inputs) + matrix.sum(0)


def test_a_matrix_as_long_as_the_last_batch_is_not_split(synchronous):
    matrix, (inputs, labels) = torch.randn(6, 3, dtype=torch.float64), samples(22)
    batches = [((x, matrix), y) for x, y in zip(inputs.split(8), labels.split(8), strict=True)]
    model = Projecting()
    optimizer = torch.optim.SGD((wanted := copy.deepcopy(model)).parameters(), lr=0.1)
    for given, target in batches:
        optimizer.zero_grad(), cross_entropy(wanted(*given), target).backward(), optimizer.step()
    assert synchronous(model).fit(batches).fallback is None
    assert_close(model.state_dict(), wanted.state_dict())
