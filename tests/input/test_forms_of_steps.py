"""Batches and outputs beyond (inputs, target), and batches that are skipped."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from paralleltrain import DataError, TrainingMode
from tests.support.helpers import assert_close, loader, momentum, network, samples
from tests.support.oracle import Simulation, cross_entropy_step, plain_loop


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network()


class TwoInputs(Base):
    def forward(self, left, right):
        return self.body(torch.cat([left, right], 1))


class LossLast(Base):
    def forward(self, inputs, targets=None):
        logits = self.body(inputs)
        return logits, None if targets is None else cross_entropy(logits, targets)


class LossOrLogits(Base):
    def forward(self, inputs, mask=None, labels=None):
        return self.body(inputs) if labels is None else cross_entropy(self.body(inputs), labels)


class NeedsTarget(Base):
    def forward(self, left, right, answer):
        logits = self.body(torch.cat([left, right], 1))
        return logits, cross_entropy(logits, answer)


@pytest.mark.parametrize(
    ("kind", "form"),
    [
        (TwoInputs, lambda x, y: [x[:, :2], x[:, 2:], y]),
        (LossLast, lambda x, y: [x, y]),
        (LossOrLogits, lambda x, y: (x, y)),
        (NeedsTarget, lambda x, y: (x[:, :2], x[:, 2:], y)),
    ],
)
def test_each_form_trains_scores_and_predicts(synchronous, kind, form):
    model, (inputs, labels) = kind(), samples(24)
    expected = copy.deepcopy(model.body)
    plain_loop(expected, momentum(expected), loader(24, 8))
    data = [form(*batch) for batch in loader(24, 8)]
    wrapper = synchronous(
        model, optimizer=momentum, loss=cross_entropy if kind is TwoInputs else None
    )

    assert wrapper.fit(data).fallback is None
    assert_close(model.body.state_dict(), expected.state_dict())
    logits, predicted = expected(inputs), wrapper.predict(data)
    assert_close(predicted[0] if isinstance(predicted, tuple) else predicted, logits)
    assert wrapper.evaluate(data, ["accuracy"]) == pytest.approx(
        {
            "loss": cross_entropy(logits, labels).item(),
            "accuracy": (logits.argmax(1) == labels).double().mean().item(),
            "samples": 24,
        }
    )


def test_a_part_that_the_model_does_not_take_is_named(here):
    with pytest.raises(DataError, match="inputs that the model takes"):
        here(network()).fit([(x, y, y) for x, y in loader(8)])


def skipping(model, batch, optimizer):
    return None if (batch[1] < 0).all() else cross_entropy_step(model, batch, optimizer)


def test_a_skipped_batch_is_a_continue(synchronous):
    def schedule(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    model, kept = network(), list(loader(32, 8))
    expected = copy.deepcopy(model)
    optimizer = momentum(expected)
    losses = plain_loop(expected, optimizer, kept, scheduler=schedule(optimizer))
    for step, skipped in ((skipping, (kept[0][0], kept[0][1] - 9)), (None, None)):
        own = copy.deepcopy(model)
        wrapper = synchronous(own, optimizer=momentum, scheduler=schedule, train_step=step)
        result = wrapper.fit([*kept[:2], skipped, *kept[2:]])
        assert_close(own.state_dict(), expected.state_dict())
        assert result.loss == pytest.approx(sum(losses) / 4)


@pytest.mark.parametrize("step", [skipping, None])
@pytest.mark.parametrize("is_joint", [False, True])
def test_a_worker_that_skips_its_batch_has_no_weight(build, is_joint, step):
    model, (first, *others) = network(), loader(12)
    expected = Simulation(model, momentum, 2).run([first]).run(others).model
    joint = {"training_mode": TrainingMode.SYNCHRONOUS, "full_batch": False} if is_joint else {}
    wrapper = build(model, optimizer=momentum, train_step=step, **joint)
    wrapper.fit([first, step and (first[0], first[1] - 9), *others])
    assert_close(model.state_dict(), expected.state_dict())


def test_a_step_that_trains_and_returns_nothing_has_its_weight(build):
    model, data = network(), loader(14)
    expected = Simulation(model, momentum, 2).run(data).model
    build(model, optimizer=momentum, train_step=lambda *a: cross_entropy_step(*a) and None).fit(
        data
    )
    assert_close(model.state_dict(), expected.state_dict())


def test_skipped_batches_are_left_out_of_scores_and_predictions(synchronous):
    def score(model, batch):
        return batch and cross_entropy(model(batch[0]), batch[1])

    model, (inputs, labels), data = network(), samples(12), [None, *loader(12), None]
    for step in (score, None):
        wrapper = synchronous(model, eval_step=step)
        scores = wrapper.evaluate(data, ["accuracy", "auc"])
        assert scores["loss"] == pytest.approx(cross_entropy(model(inputs), labels).item())
        assert scores["samples"] == 12
    assert_close(wrapper.predict(data), model(inputs))


def test_a_metric_beside_an_eval_step_says_where_to_compute_it(here):
    with pytest.raises(DataError, match=r"Compute it in your eval_step, and return StepResult"):
        here(network(), eval_step=lambda *_: 1.0).evaluate([torch.ones(4)], ["accuracy"])
