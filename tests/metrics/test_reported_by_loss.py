"""Metrics that the loss function reports."""

import copy

import pytest
from torch.nn.functional import cross_entropy

from paralleltrain import StepResult
from tests.support.helpers import assert_identical, loader, network, samples


def test_a_loss_may_report_metrics(build):
    def loss(output, target):
        return StepResult(
            cross_entropy(output, target), metrics={"zeros": (target == 0).double().mean()}
        )

    model = network()
    twin, zeros = copy.deepcopy(model), (samples(22)[1] == 0).double().mean().item()
    build(twin).fit(loader(22))
    (epoch,) = build(model, loss=loss).fit(loader(22), validation=loader(22, 5)).history
    assert [epoch["zeros"], epoch["val_zeros"]] == pytest.approx([zeros, zeros])
    assert_identical(model.state_dict(), twin.state_dict())
