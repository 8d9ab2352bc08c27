"""The user's own objects are trained, stay ordinary, and can be changed between fits."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from paralleltrain import WorkspaceMode
from tests.support.helpers import (
    Journal,
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    network,
    numbered,
    optimizer_state,
)
from tests.support.oracle import Simulation, plain_loop


def test_the_same_objects_hold_the_result_and_train_on_by_themselves(build, group):
    model, data = network(), loader(24)
    weight, address = model[0].weight, model[0].weight.data_ptr()
    optimizer = adam(model)
    expected = Simulation(model, adam, group["workers"]).run(data)

    with build(model, optimizer=optimizer, **group) as wrapper:
        wrapper.fit(data)
        assert wrapper.optimizer is optimizer

    assert model[0].weight is weight
    assert weight.data_ptr() == address
    for tensor in (weight, *optimizer.state[weight].values()):
        assert not tensor.is_shared()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        assert tensor.untyped_storage().resizable()
    saved = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], saved)
    assert_identical(torch.load(io.BytesIO(saved.getvalue()))[0], model.state_dict())
    assert_identical(pickle.loads(pickle.dumps(model)).state_dict(), model.state_dict())
    plain_loop(model, optimizer, data)
    plain_loop(expected.model, expected.optimizer, data)
    assert_close(model.state_dict(), expected.model.state_dict())


@pytest.mark.parametrize("mode", list(WorkspaceMode))
@pytest.mark.parametrize("average_updaters", [True, False])
def test_two_fits_equal_one_of_two_epochs(build, group, average_updaters, mode):
    original, results = network(nn.Dropout()), []
    for fits in ([2], [1, 1]):
        model, data = copy.deepcopy(original), loader(30, shuffle=True)
        options = {"average_updaters": average_updaters, "workspace_mode": mode, **group}
        with build(model, optimizer=adam, seed=1, **options) as wrapper:
            for epochs in fits:
                wrapper.fit(data, epochs)
                wrapper.evaluate(data)
        results.append([model.state_dict(), optimizer_state(wrapper.optimizer)])
    assert_identical(*results)


def edit(model, optimizer):
    model[0].weight.data.mul_(0.5)
    model[0].bias.requires_grad_(False)
    model[1] = nn.Softsign()
    optimizer.param_groups[0]["lr"] = 0.05
    optimizer.state[model[2].weight]["exp_avg"].zero_()


@pytest.mark.parametrize("moment", ["between fits", "on_epoch_end", "on_round_end"])
def test_changes_are_picked_up(build, group, moment):
    model, data = network(), loader(8 * group["workers"])
    expected = Simulation(model, adam, group["workers"], frequency=2).run(data)
    for pair in zip(expected.models, expected.optimizers, strict=True):
        edit(*pair)
    expected.run(data)

    wrapper = build(model, optimizer=adam, averaging_frequency=2, **group)
    if moment == "between fits":
        wrapper.fit(data)
        edit(model, wrapper.optimizer)
        wrapper.fit(data)
    else:
        hook = {moment: lambda event: event.epoch or edit(model, wrapper.optimizer)}
        wrapper.set_listeners(listener(**hook))
        wrapper.fit(data, epochs=2)

    assert_close(model.state_dict(), expected.model.state_dict())


def test_a_listener_may_write_through_data(build):
    model, data = network(), loader(16)
    expected = Simulation(model, adam, workers=2).run(list(data)[:2])
    for each in expected.models:
        each[0].weight.data.zero_()
    expected.run(list(data)[2:])

    hook = listener(on_round_end=lambda event: event.rounds == 1 and model[0].weight.data.zero_())
    build(model, optimizer=adam, listeners=hook).fit(data)

    assert_close(model.state_dict(), expected.model.state_dict())


def test_changing_the_callers_optimizer_state_replaces_every_workers_own(build):
    model, data = network(), loader(24)
    expected = Simulation(model, adam, workers=2, average_updaters=False).run(data)
    for optimizer in expected.optimizers:
        optimizer.state.clear()
    expected.run(data)

    wrapper = build(model, optimizer=adam, average_updaters=False)
    wrapper.fit(data)
    wrapper.optimizer.state.clear()
    wrapper.fit(data)

    assert_close(model.state_dict(), expected.model.state_dict())


def test_a_new_layer_and_parameter_group_are_trained(build):
    model, data = network(), loader(16)
    wrapper = build(model, optimizer=adam)
    wrapper.fit(data)
    model.append(nn.Linear(3, 3).double())
    wrapper.optimizer.add_param_group({"params": model[-1].parameters()})
    before = model[-1].weight.clone()

    wrapper.fit(data)

    assert not torch.equal(model[-1].weight, before)
    assert wrapper.optimizer.state[model[-1].weight]["step"] == 2
    assert wrapper.optimizer.state[model[0].weight]["step"] == 4


def test_changes_to_the_data_set_are_picked_up(build, tmp_path):
    journal, data = Journal(tmp_path), numbered(20_000, 10_000)
    ids = data.dataset.tensors[0].numpy()
    wrapper = build(network(), train_step=journal)
    wrapper.fit(data)
    wrapper.fit(data)
    assert journal.take_ids()[-3:] == [19_998, 19_999, 19_999]

    ids[-1] = 50_000
    wrapper.set_listeners(listener(on_epoch_end=lambda _: ids.put(-1, 60_000)))
    wrapper.fit(data, epochs=2)
    assert journal.take_ids()[-2:] == [50_000, 60_000]


@pytest.mark.parametrize(("whole", "expected"), [(False, [True, True]), (True, [True, False])])
def test_training_mode_is_set_on_workers_only(build, tmp_path, whole, expected):
    model = network(nn.Dropout()).train(whole)
    model[1].eval()
    journal = Journal(tmp_path, lambda model, *_: [model.training, model[1].training])

    build(model, train_step=journal).fit(numbered(1))

    assert journal.take()[0][1] == expected
    assert (model.training, model[1].training) == (whole, False)


class Counting(nn.Linear):
    calls = 0
    seen = 0

    def forward(self, inputs):
        self.calls += 1
        self.seen = [len(inputs)]
        return super().forward(inputs) * min(self.calls / 10, 1)

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


def test_plain_attributes_and_rates_set_by_a_step_come_back(build):
    def decaying(model, batch, optimizer):
        optimizer.param_groups[0]["lr"] *= 0.5
        return model(batch[0]).sum()

    model = Counting(5, 3).double()
    wrapper = build(model, train_step=decaying, lr_scaling="linear")
    wrapper.fit(loader(16))
    wrapper.fit(loader(3))

    assert (model.calls, model.seen) == (3, [3])
    assert wrapper.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 / 8)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(build, mode):
    model, data = network(), loader(16)
    wrapper = build(model, optimizer=adam)
    with mode():
        wrapper.fit(data)
    assert len(plain_loop(model, wrapper.optimizer, data)) == 4


def test_hooks_parametrizations_and_optimizer_attributes_reach_the_workers(build):
    class Halving(torch.optim.SGD):
        def __init__(self, parameters):
            super().__init__(parameters, lr=0.1, momentum=0.9)
            self.factor = 0.5

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad *= self.factor
            super().step()

    def make():
        torch.manual_seed(0)
        model = network()
        nn.utils.parametrizations.weight_norm(model[0])
        model[2].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        model[1].register_forward_hook(lambda module, inputs, output: 2 * output)
        return model, Halving(model.parameters())

    (model, optimizer), (expected, expected_optimizer), data = make(), make(), loader(16)
    plain_loop(expected, expected_optimizer, data)

    build(model, optimizer=optimizer, workers=1).fit(data)

    assert_close(model.state_dict(), expected.state_dict())
