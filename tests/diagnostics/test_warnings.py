"""What a plain loop would do, and a worker silently would not, gets a warning."""


import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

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


@pytest.mark.parametrize(
    ("kind", "in_epochs", "in_steps"),
    [
        (lr_scheduler.StepLR, 1, 15),
        (lr_scheduler.ExponentialLR, 0.5, 0.99),
        (lr_scheduler.MultiStepLR, [3, 6], [15, 30]),
        (lr_scheduler.CosineAnnealingLR, 5, 40),
    ],
)
def test_a_schedule_in_epochs_that_steps_by_batch_is_warned_of(
    build, caplog, kind, in_epochs, in_steps
):
    def warnings(argument, interval):
        caplog.clear()
        with build(network(), scheduler=(lambda o: kind(o, argument), interval)) as wrapper:
            wrapper.fit(loader(80), 2)
        return ["interval='epoch'" in each for each in caplog.messages]

    assert warnings(in_epochs, "step") == [True]
    assert warnings(in_epochs, "epoch") == warnings(in_steps, "step") == []


def test_a_failure_in_validation_says_so_and_names_eval_step(build):
    def step(model, batch, optimizer):
        return cross_entropy_step(model, (batch[0][:, 1:], batch[1]), optimizer)

    data = [(torch.ones(2, 6, dtype=torch.float64), torch.zeros(2, dtype=torch.int64))]
    with pytest.raises(WorkerError, match=r"^In validation: Worker 0 .*\n.*eval_step\(f\)"):
        build(network(), train_step=step).fit(data, validation=data)
