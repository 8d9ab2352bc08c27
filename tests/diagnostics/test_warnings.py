"""What a plain loop would do, and a worker silently would not, gets a warning."""

import importlib
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.optim.swa_utils import AveragedModel

from paralleltrain import StepResult, WorkerError
from tests.support.helpers import listener, loader, network
from tests.support.oracle import cross_entropy_step


@pytest.mark.parametrize("through_data", [False, True])
def test_a_change_to_a_network_outside_the_model_is_warned_of_once(build, caplog, through_data):
    def step(model, batch, optimizer):
        if through_data:
            average.module[0].weight.data.mul_(0.9)
        else:
            average.update_parameters(model)
        return cross_entropy_step(model, batch, optimizer)

    model = network()
    average = AveragedModel(model)
    wrapper = build(model, train_step=step)
    for _ in range(2):
        wrapper.fit(loader(16), 2)
    (message,) = caplog.messages
    assert "an instance of AveragedModel that is no part of the model" in message


def test_a_teacher_and_a_wrapper_of_the_model_get_no_warning(build, caplog):
    def step(model, batch, optimizer):
        teacher.float()(batch[0].float())
        return cross_entropy_step(wrapped, batch, optimizer)

    model, teacher = network(nn.BatchNorm1d(8)), network(nn.BatchNorm1d(8)).eval()
    wrapped = nn.Sequential(model)
    build(model, train_step=step).fit(loader(16), 2)
    assert caplog.messages == []


@pytest.mark.parametrize("reader", ["loss_by_module", "loss_by_global", "Loss"])
def test_a_value_set_on_an_imported_module_is_warned_of(
    build, caplog, tmp_path, monkeypatch, reader
):
    name = f"settings_for_{reader.lower()}"
    (tmp_path / f"{name}.py").write_text(
        f"import torch, {name}\nbeta, unread = 1.0, 1\n"
        f"def loss_by_module(output, _): return {name}.beta * output.sum()\n"
        "def loss_by_global(output, _): return beta * output.sum()\n"
        "class Loss(torch.nn.Module):\n"
        "    def forward(self, output, _): return beta * output.sum()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module(name)
    monkeypatch.setitem(sys.modules, name, sys.modules.pop(name))  # So that it is removed again.
    wrapper = build(network(), loss=module.Loss() if reader == "Loss" else getattr(module, reader))
    module.unread = 2
    wrapper.fit(loader(8))
    assert caplog.messages == []
    for module.beta in (2.0, 3.0):
        wrapper.fit(loader(8))
    (message,) = caplog.messages
    assert message.startswith(f"{name}.beta has another value on the workers")


def test_a_global_of_the_script_that_a_listener_anneals_reaches_the_workers(build, caplog):
    script = {"__name__": "__main__", "beta": 8.0}
    exec("def loss(output, _): return beta + 0 * output.sum()", script)
    halving = listener(on_epoch_end=lambda _: script.update(beta=script["beta"] / 2))
    result = build(network(), loss=script["loss"], listeners=halving).fit(loader(8), 3)
    assert [each["loss"] for each in result.history] == [8, 4, 2]
    assert caplog.messages == []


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
