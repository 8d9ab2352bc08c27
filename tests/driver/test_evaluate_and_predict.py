"""`evaluate` and `predict`, and the forms that a batch may take."""

import copy
import dataclasses
from collections import namedtuple

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_sequence

from paralleltrain import DataError, StepResult
from paralleltrain.metrics.functions import measure
from tests.support.helpers import assert_close, assert_identical, loader, network, samples
from tests.support.oracle import Simulation

Pair = namedtuple("Pair", "scores labels")


@dataclasses.dataclass
class Output:
    loss: torch.Tensor | None
    logits: torch.Tensor


@pytest.mark.parametrize("as_list", [False, True])
def test_evaluate_and_predict_count_every_sample_once(build, group, as_list):
    model = network(nn.BatchNorm1d(8), nn.Dropout())
    before = copy.deepcopy(model.state_dict())
    inputs, targets = samples(101)
    outputs = copy.deepcopy(model).eval()(inputs).detach()
    data = list(loader(101, 8)) if as_list else loader(101, 8)
    wrapper = build(model, **group)

    assert wrapper.evaluate(data, metrics=["accuracy"]) == {
        "loss": pytest.approx(functional.cross_entropy(outputs, targets).item(), abs=1e-12),
        "accuracy": (outputs.argmax(1) == targets).sum().item() / 101,
        "samples": 101,
    }
    assert_close(wrapper.predict(data), outputs)
    assert_identical(model.state_dict(), before)
    assert model.training


def test_functions_and_torchmetrics(build):
    def confidence(output, target):
        return output.softmax(1).amax(1)

    model, (inputs, targets) = network(), samples(101)
    outputs = model(inputs).detach()
    auc = torchmetrics.AUROC("multiclass", num_classes=3)
    auc.update(-outputs, targets)
    wrapper = build(model, workers=3)

    scores = wrapper.evaluate(loader(101, 8), [confidence, auc])
    named = wrapper.evaluate(loader(101, 8), {"top": confidence, "right": "accuracy"})

    expected = torchmetrics.functional.auroc(outputs, targets, "multiclass", num_classes=3)
    assert scores["MulticlassAUROC"] == pytest.approx(expected.item())
    assert auc.update_count == 1
    assert (
        scores["confidence"] == named["top"] == pytest.approx(confidence(outputs, 0).mean().item())
    )
    assert set(named) == {"loss", "samples", "top", "right"}


@pytest.mark.parametrize(
    ("loss", "outputs", "targets", "metric", "expected"),
    [
        (nn.BCEWithLogitsLoss(), [[0.2], [-1.0]], [[1.0], [1.0]], "accuracy", 0.5),
        (functional.binary_cross_entropy, [[0.2], [0.7]], [[0.0], [1.0]], "accuracy", 1.0),
        (nn.CrossEntropyLoss(), [[1.0, 0], [1, 0], [1, 0]], [0, 1, -100], "accuracy", 0.5),
        (nn.CrossEntropyLoss(), [[1.0, 0], [1, 0]], [[0.9, 0.1], [0.2, 0.8]], "accuracy", 0.5),
        (functional.mse_loss, [[1.0], [2.0]], [[2.0], [5.0]], "mae", 2.0),
        (functional.mse_loss, [[1.0], [2.0]], [[2.0], [5.0]], "mse", 5.0),
    ],
)
def test_named_metrics(build, loss, outputs, targets, metric, expected):
    model = nn.Identity()
    model.unused = nn.Parameter(torch.zeros(1))
    batch = torch.tensor(outputs), torch.tensor(targets)
    assert build(model, loss=loss).evaluate([batch], metric)[metric] == expected


def test_accuracy_never_guesses_the_axis_of_the_classes():
    targets = torch.randint(4, (5, 4))
    last = functional.one_hot(targets, 4).float()
    assert measure("accuracy", last.transpose(1, 2), targets, functional.cross_entropy) == (20, 20)
    assert measure("accuracy", Output(None, last), targets, None) == (20, 20)
    assert measure("accuracy", last[:, :3], targets[:, :3], lambda o, t: 0) == (15, 15)
    with pytest.raises(DataError, match="second axis or on its last"):
        measure("accuracy", last, targets, lambda o, t: 0)


@pytest.mark.parametrize("batch_size", [4, 5])
def test_outputs_are_joined_along_the_axis_of_their_samples(build, batch_size):
    model, inputs = nn.GRU(3, 6, num_layers=2, batch_first=True), torch.randn(10, 7, 3)
    torch.testing.assert_close(build(model).predict(inputs.split(batch_size)), model(inputs))


def test_own_steps(build):
    def eval_step(model, batch):
        assert not torch.is_grad_enabled()
        assert not model.training
        return StepResult(batch["n"].double().mean(), batch["n"].sum(), {"size": len(batch["n"])})

    def predict_step(model, batch):
        numbers = batch["n"]
        return {"pair": Pair(numbers, -numbers), "text": [f"#{n}" for n in numbers], "none": None}

    data = [{"n": torch.tensor([1, 1])}, {"n": torch.tensor([6])}]
    wrapper = build(network(), eval_step=eval_step, predict_step=predict_step)

    assert wrapper.evaluate(data, ["size"]) == {"loss": 38 / 8, "size": 10 / 8, "samples": 3}
    predicted = wrapper.predict(data)
    assert predicted["pair"].labels.tolist() == [-1, -1, -6]
    assert (predicted["text"], predicted["none"]) == (["#1", "#1", "#6"], None)


def test_ragged_outputs_come_as_one_tensor_per_sample(build):
    batches = [torch.randn(2, 3, 5).double(), torch.randn(1, 4, 5).double()]
    model = network()
    assert_close(build(model).predict(batches), [row for batch in batches for row in model(batch)])


class Keywords(nn.Module):
    def __init__(self, own_loss):
        super().__init__()
        self.body, self.own_loss = network(), own_loss

    def forward(self, left, right=None, labels=None):
        logits = self.body(left if right is None else torch.cat([left, right], 1))
        if not self.own_loss:
            assert labels is None
            return logits
        return Output(None if labels is None else functional.cross_entropy(logits, labels), logits)


FORMS = {
    "several inputs": lambda x, y: ((x[:, :2], x[:, 2:]), y),
    "mapping": lambda x, y: {"left": x[:, :2], "right": x[:, 2:], "labels": y},
    "own loss": lambda x, y: {"left": x, "labels": y},
    "numpy": lambda x, y: (x.numpy(), y.numpy()),
    "named tuple": Pair,
}


@pytest.mark.parametrize("form", FORMS)
def test_batch_forms(build, form):
    own_loss = form == "own loss"
    model, (inputs, targets) = Keywords(own_loss), samples(18)
    expected = Simulation(model.body, lambda m: torch.optim.SGD(m.parameters(), 0.1), 2)
    outputs = expected.run(loader(18)).model(inputs)
    batches = [FORMS[form](*batch) for batch in loader(18)]
    wrapper = build(model, **({"loss": None} if own_loss else {}))

    assert wrapper.fit(batches).samples == 18
    scores, predicted = wrapper.evaluate(batches, ["accuracy"]), wrapper.predict(batches)

    assert_close(predicted.logits if own_loss else predicted, outputs)
    assert scores["loss"] == pytest.approx(functional.cross_entropy(outputs, targets).item())
    assert scores["accuracy"] == (outputs.argmax(1) == targets).sum().item() / 18


def test_a_packed_sequence_is_one_input(build):
    class Reader(nn.GRU):
        def forward(self, packed):
            return super().forward(packed)[1][0]

    packed = pack_sequence([torch.randn(length, 5) for length in (2, 4, 3)], enforce_sorted=False)
    model = Reader(5, 3)
    wrapper = build(model)
    assert wrapper.fit([(packed, torch.tensor([0, 1, 2]))]).samples == 3
    torch.testing.assert_close(wrapper.predict([packed]), model(packed))


@pytest.mark.parametrize(
    ("metrics", "error", "message"),
    [
        (["acuracy"], ValueError, "Did you mean 'accuracy'"),
        ([3], TypeError, "A metric is"),
        ([lambda o, t: 0, lambda o, t: 1], ValueError, "Two metrics"),
        ({"samples": "accuracy"}, ValueError, "cannot be named"),
        (None, TypeError, "list or a dict"),
    ],
)
def test_wrong_metrics_are_refused(build, metrics, error, message):
    with pytest.raises(error, match=message):
        build(network()).evaluate(loader(4), metrics)


def test_a_metric_that_does_not_fit_the_output_says_so(build):
    with pytest.raises(DataError, match=r"differ in size.*Pass a function"):
        build(network(), workers=1).evaluate(loader(4), ["mae"])
