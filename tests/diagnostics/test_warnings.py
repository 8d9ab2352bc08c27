"""What a plain loop would do, and a worker silently would not, gets a warning."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from paralleltrain import StepResult, WorkerError
from tests.support.helpers import loader, network
from tests.support.oracle import cross_entropy_step


@pytest.mark.parametrize("wrap", [lambda loss: loss, StepResult], ids=["tensor", "StepResult"])
def test_a_step_that_only_returns_its_loss_is_warned_of(build, caplog, wrap):
    wrapper = build(network(), train_step=lambda m, b, _: wrap(cross_entropy(m(b[0]), b[1])))
    wrapper.fit(loader(16), 2)
    (message,) = caplog.messages
    assert "without calling backward" in message


def test_a_step_that_takes_its_gradients_by_hand_gets_no_warning(build, caplog):
    def step(model, batch, _):
        loss, weights = cross_entropy(model(batch[0]), batch[1]), list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.data.sub_(gradient, alpha=0.1)
        return loss

    build(network(), train_step=step).fit(loader(16))
    assert caplog.messages == []


def test_a_failure_in_validation_says_so_and_names_eval_step(build):
    def step(model, batch, optimizer):
        return cross_entropy_step(model, (batch[0][:, 1:], batch[1]), optimizer)

    data = [(torch.ones(2, 6, dtype=torch.float64), torch.zeros(2, dtype=torch.int64))]
    with pytest.raises(WorkerError, match=r"^In validation: Worker 0 .*\n.*eval_step\(f\)"):
        build(network(), train_step=step).fit(data, validation=data)
