"""A replica outlives a call, and takes only what the user has changed."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

from paralleltrain import StepResult, TrainingMode, sync
from paralleltrain.driver import replicas
from tests.support.helpers import adam, assert_close, assert_identical, listener, loader, network
from tests.support.oracle import cross_entropy_step, plain_loop


@pytest.fixture
def sent(monkeypatch):
    """Each TrainingSpec and ReplicaUpdate that the driver makes."""
    made = []
    for kind in (replicas.TrainingSpec, replicas.ReplicaUpdate):

        def make(kind=kind, **fields):
            made.append(kind(**fields))
            return made[-1]

        monkeypatch.setattr(replicas, kind.__name__, make)
    return made


def kinds(sent):
    return [type(each).__name__ for each in sent]


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network(nn.BatchNorm1d(8), nn.Linear(8, 8).requires_grad_(False))
        self.temperature = 1.0
        self.offset = torch.zeros(3, dtype=torch.float64)
        self.table = np.linspace(0.5, 1.5, 3)

    def forward(self, inputs):
        return self.body(inputs) / self.temperature * torch.tensor(self.table) + self.offset


def swap_frozen_rows(model, _):
    model.body[2].weight.data.copy_(model.body[2].weight.data.flip(0))


def reload_optimizer(_, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


#: What needs only an update, and what needs the replicas built anew.
VALUES = {
    "nothing": lambda model, optimizer: None,
    "weight": lambda model, _: model.body[0].weight.data.mul_(0.9),
    "buffer": lambda model, _: model.body[1].reset_running_stats(),
    "attribute": lambda model, _: setattr(model, "temperature", model.temperature + 0.5),
    "rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.003),
    "moment": lambda model, o: o.state[model.body[0].weight].get("exp_avg", torch.ones(1)).zero_(),
    "no state": lambda _, optimizer: optimizer.state.clear(),
    "state loaded": reload_optimizer,
    "layer's mode": lambda model, _: model.body[1].train(not model.body[1].training),
}
STRUCTURE = {
    "frozen": swap_frozen_rows,
    "plain tensor": lambda model, _: model.offset.data.add_(torch.arange(3)),
    "array": lambda model, _: np.copyto(model.table, np.roll(model.table, 1)),
    "requires_grad": lambda m, _: m.body[0].bias.requires_grad_(not m.body[0].bias.requires_grad),
    "hook": lambda model, _: model.body[3].register_forward_hook(lambda _, __, out: out * 0.5),
}
EDITS = VALUES | STRUCTURE


@pytest.mark.parametrize("name", EDITS)
def test_what_the_user_changes_between_fits_is_trained_on(build, sent, name):
    model, data = Tempered(), loader(12)
    expected = copy.deepcopy(model)
    wrapper, optimizer = build(model, optimizer=adam, workers=1), adam(expected)
    for _ in range(2):
        wrapper.fit(data)
        plain_loop(expected, optimizer, data)
        EDITS[name](model, wrapper.optimizer)
        EDITS[name](expected, optimizer)
    assert_close(model.state_dict(), expected.state_dict())
    assert kinds(sent) == ["TrainingSpec", "ReplicaUpdate" if name in VALUES else "TrainingSpec"]


MODES = {
    "averaging": {"averaging_frequency": 2},
    "own optimizers": {"average_updaters": False, "lr_scaling": "linear"},
    "outer": {"outer_optimizer": sync.OuterNesterov(), "averaging_frequency": 2},
    "top-k": {"training_mode": TrainingMode.SHARED_GRADIENTS},
    "one bit": {
        "training_mode": TrainingMode.SHARED_GRADIENTS,
        "gradients_accumulator": sync.OneBitAccumulator(),
        "train_step": cross_entropy_step,
        "clip_grad_norm": 1.0,
    },
}


@pytest.mark.sampled("mode", ["averaging"], ["own optimizers", "outer", "top-k", "one bit"])
@pytest.mark.parametrize("mode", MODES)
def test_updated_replicas_give_the_bits_of_new_ones(build, mode):
    names = random.Random(mode).sample([*VALUES, *VALUES, *STRUCTURE], 12)
    first, results = Tempered(), []
    for workspace_mode in ("single", "none"):
        model = copy.deepcopy(first)
        options = {"optimizer": adam, "seed": 1, "workspace_mode": workspace_mode, **MODES[mode]}
        with build(model, **options) as wrapper:
            for name in names:
                wrapper.fit(loader(20))
                EDITS[name](model, wrapper.optimizer)
        results.append(model.state_dict())
    assert_identical(*results)


def test_only_what_has_changed_is_sent_and_addresses_stay(build, sent):
    def step(model, batch, optimizer):
        places = {"model": id(model), "weight": model[0].weight.data_ptr()}
        return StepResult(cross_entropy_step(model, batch, optimizer), metrics=places)

    model, data = network(), loader(4)
    wrapper = build(model, optimizer=adam, train_step=step, workers=1)
    wrapper.fit(data)
    before = wrapper.fit(data).history[0]
    wrapper.evaluate(data)
    nn.init.zeros_(model[0].weight)
    after = wrapper.fit(data).history[0]
    assert (after["model"], after["weight"]) == (before["model"], before["weight"])
    assert [list(each.tensors) for each in sent[1:]] == [[], [("parameter", 1, "weight")]]
    assert all(each.optimizer_state is None for each in sent[1:])


def test_a_listeners_change_is_an_update_too(build, sent):
    model, data = network(), loader(8)
    expected = copy.deepcopy(model)
    shrink = listener(on_epoch_end=lambda event: event.model[0].weight.data.mul_(0.5))
    build(model, workers=1, listeners=shrink).fit(data, 2)
    for _ in range(2):
        plain_loop(expected, torch.optim.SGD(expected.parameters(), lr=0.1), data)
        expected[0].weight.data.mul_(0.5)
    assert_close(model.state_dict(), expected.state_dict())
    assert kinds(sent) == ["TrainingSpec", "ReplicaUpdate"]


def test_replicated_tables_follow_an_update(build, sent):
    model = nn.Sequential(nn.Embedding(50, 3, sparse=True)).double()
    expected = copy.deepcopy(model)
    data = [(torch.tensor([row, row + 1]), torch.tensor([0, 1])) for row in range(4)]
    wrapper, optimizer = build(model, workers=1), torch.optim.SGD(expected.parameters(), lr=0.1)
    for _ in range(3):
        wrapper.fit(data)
        plain_loop(expected, optimizer, data)
        assert_close(model.state_dict(), expected.state_dict())
        for each in (model, expected):
            each[0].weight.data.add_(1)
    assert kinds(sent) == ["TrainingSpec", "ReplicaUpdate", "ReplicaUpdate"]
