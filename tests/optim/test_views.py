"""Optimizers with train() and eval(): what is scored and saved is what eval() gives."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from paralleltrain import TrainingMode
from paralleltrain import earlystopping as es
from tests.support.helpers import (
    assert_close,
    assert_identical,
    loader,
    network,
    samples,
    weights_of,
)
from tests.support.oracle import plain_loop


class ScheduleFree(torch.optim.Optimizer):
    """It trains at a point between a fast iterate and that one's running mean."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.3, "k": 0, "train_mode": False})

    @torch.no_grad()
    def _switch(self, mode, fraction):
        (group,) = self.param_groups
        for weight in group["params"] if group["train_mode"] != mode else ():
            if self.state[weight]:
                weight.lerp_(self.state[weight]["z"], fraction)
        group["train_mode"] = mode

    def train(self):
        self._switch(True, 0.1)

    def eval(self):
        self._switch(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        assert group["train_mode"]
        group["k"] += 1
        for weight in group["params"]:
            fast = self.state[weight].setdefault("z", weight.clone())
            mean = (weight - 0.1 * fast) / 0.9
            fast -= group["lr"] * weight.grad
            weight.copy_(mean.lerp(fast, 1 / group["k"]).lerp(fast, 0.1))


def schedule_free(model):
    return ScheduleFree(model)


def plain_epochs(model, data, epochs):
    """The weights after each, in evaluation mode, and their loss."""
    model = copy.deepcopy(model)
    optimizer, (inputs, labels) = ScheduleFree(model), samples(9)
    for _ in range(epochs):
        optimizer.train()
        plain_loop(model, optimizer, data)
        optimizer.eval()
        yield weights_of(model), cross_entropy(model(inputs), labels).item()


#: With a round of one step for each worker, all of these equal steps on batches of twice the size.
MODES = {
    "synchronous": {"averaging_frequency": None},
    "averaging": {},
    "joint steps": {"training_mode": TrainingMode.SYNCHRONOUS, "full_batch": False},
}


@pytest.mark.parametrize("mode", MODES)
def test_validation_and_the_result_are_those_of_eval(build, mode):
    model = network()
    weights, losses = zip(*plain_epochs(model, loader(32, 8), 3), strict=True)
    wrapper = build(model, optimizer=schedule_free, **MODES[mode])
    history = wrapper.fit(
        loader(32, 8 if mode == "synchronous" else 4), 3, validation=loader(9)
    ).history
    assert [each["val_loss"] for each in history] == pytest.approx(losses)
    assert_close(model.state_dict(), weights[-1])

    predicted = model(samples(9)[0])
    wrapper.optimizer.train()
    before = weights_of(model)
    assert_close(wrapper.predict(loader(9)), predicted)
    assert_identical(model.state_dict(), before)


def test_shared_gradients_score_the_weights_that_they_leave(build):
    model = network()
    inputs, labels = samples(32)
    before = cross_entropy(model(inputs), labels).item()
    options = {"optimizer": schedule_free, "training_mode": TrainingMode.SHARED_GRADIENTS}
    last = build(model, **options).fit(loader(32), 3, validation=loader(32)).history[-1]
    assert before > last["val_loss"] == pytest.approx(cross_entropy(model(inputs), labels).item())
    with pytest.raises(ValueError, match=r"average_updaters\(False\)"):
        build(model, average_updaters=False, **options)


def test_a_checkpoint_has_the_weights_of_eval_and_resumes_to_the_bit(here, tmp_path):
    model, data = network(), loader(32, 8)
    (first, _), _ = plain_epochs(model, data, 2)
    unbroken, resumed = copy.deepcopy(model), copy.deepcopy(model)
    here(unbroken, optimizer=schedule_free).fit(data, 2)
    here(model, optimizer=schedule_free, checkpoints=tmp_path).fit(data)
    assert_close(load_file(max(tmp_path.glob("*/model.safetensors"))), first)
    here(resumed, optimizer=schedule_free, checkpoints=tmp_path).fit(data, 2, resume=True)
    assert_identical(resumed.state_dict(), unbroken.state_dict())


def test_early_stopping_keeps_the_weights_that_it_has_scored(here):
    model, data = network(), loader(32, 8)
    weights, losses = zip(*plain_epochs(model, data, 3), strict=True)
    config = (
        es.EarlyStoppingConfiguration.Builder()
        .score_calculator(es.DataSetLoss(loader(9)))
        .epoch_termination_conditions(es.MaxEpochs(3))
        .build()
    )
    result = es.EarlyStoppingParallelTrainer(
        config, here(model, optimizer=schedule_free), data
    ).fit()
    assert list(result.score_vs_epoch.values()) == pytest.approx(losses)
    assert_close(result.best_model.state_dict(), weights[result.best_model_epoch])
