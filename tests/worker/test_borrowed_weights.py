"""A validation uses the replica's weights, and leaves the replica as it was."""

import copy

import pytest
from torch import nn
from torch.nn import functional

from paralleltrain import StepResult
from tests.support.helpers import adam, assert_close, loader
from tests.support.oracle import cross_entropy_step, plain_loop


class Wide(nn.Sequential):
    def __init__(self, writes=False):
        super().__init__(nn.Linear(5, 4096), nn.BatchNorm1d(4096), nn.Tanh(), nn.Linear(4096, 3))
        self.double()
        self.writes = writes

    def forward(self, inputs):
        if self.writes and not self.training:
            self[0].weight.data.clamp_(-0.1, 0.1)
        return super().forward(inputs)


def step(model, batch, optimizer):
    place = {"place": model[0].weight.data_ptr()}
    return StepResult(cross_entropy_step(model, batch, optimizer), metrics=place)


def scoring(model, batch):
    place = {"place": model[0].weight.data_ptr()}
    return StepResult(functional.cross_entropy(model(batch[0]), batch[1]), metrics=place)


@pytest.mark.parametrize("writes", [False, True])
def test_validation_borrows_the_weights_and_what_it_writes_is_not_trained_on(build, writes):
    model, data = Wide(writes), loader(8)
    expected = copy.deepcopy(model)
    wrapper = build(model, optimizer=adam, train_step=step, eval_step=scoring, workers=1)
    last = wrapper.fit(data, 3, validation=data).history[-1]
    optimizer = adam(expected)
    for _ in range(3):
        plain_loop(expected, optimizer, data)
    assert_close(model.state_dict(), expected.state_dict())
    inputs, labels = data.dataset.tensors
    loss = functional.cross_entropy(expected.eval()(inputs), labels).item()
    assert last["val_loss"] == pytest.approx(loss)
    assert writes or last["val_place"] == last["place"]
