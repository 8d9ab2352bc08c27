"""Models with hooks, compiled models and lazy layers train as they do in a plain loop."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from paralleltrain import DataError
from paralleltrain.driver import lazy
from paralleltrain.job.job import Job
from tests.support.helpers import (
    adam,
    assert_close,
    assert_identical,
    loader,
    network,
    samples,
    weights_of,
)
from tests.support.oracle import Simulation, cross_entropy_step

INPUTS, LABELS = samples(22)
PLAIN = list(loader(22))


def with_hooks():
    model = network()
    model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    model[1].register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    model[2].register_full_backward_hook(lambda module, into, out: (into[0] / 2,))
    model[2].bias.register_hook(lambda gradient: -gradient)
    return model


def parametrized():
    model = network()
    parametrizations.weight_norm(model[0])
    parametrizations.spectral_norm(model[2])
    return model


def old_style_norms():
    model = network()
    nn.utils.weight_norm(model[0])
    nn.utils.spectral_norm(model[2])
    return model


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("make", [with_hooks, parametrized, old_style_norms])
def test_hooks_and_parametrizations_run_on_the_workers(build, make):
    def seeded():
        torch.manual_seed(0)
        return make()

    model, expected = seeded(), seeded()
    optimizer = adam(expected)
    wrapper = build(model, optimizer=adam, workers=1)
    for _ in range(2):
        wrapper.fit(PLAIN)
        for batch in PLAIN:
            cross_entropy_step(expected, batch, optimizer)
        assert_close(model(INPUTS), expected(INPUTS))
    assert_close(model.state_dict(), expected.state_dict())


def doubling(graph, _):
    """A compiler whose work shows."""
    return lambda *inputs: [2 * each for each in graph(*inputs)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, inputs):
        return self.layers(inputs)


@pytest.mark.parametrize("way", ["wrapped", "in place", "forward"])
def test_a_compiled_model_is_compiled_on_the_workers(build, way):
    model = plain = Net()
    doubled = copy.deepcopy(model)
    doubled.register_forward_hook(lambda module, inputs, output: 2 * output)
    expected = Simulation(doubled, adam, workers=2).run(PLAIN[:4]).model
    if way == "wrapped":
        model = torch.compile(model, backend=doubling)
    elif way == "in place":
        model.compile(backend=doubling)
    else:
        model.forward = torch.compile(model.forward, backend=doubling)
    wrapper = build(model, optimizer=adam)
    wrapper.fit(PLAIN[:2])
    wrapper.fit(PLAIN[2:4])
    assert_close(plain.state_dict(), expected.state_dict())
    assert_close(wrapper.predict(PLAIN[:1]), expected(PLAIN[0][0]).detach())


def lazy_network():
    layers = [nn.Linear(5, 6), nn.BatchNorm1d(6), nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Tanh()]
    return nn.Sequential(*layers, nn.LazyLinear(3)).double()


@pytest.mark.parametrize("step", [None, cross_entropy_step])
@pytest.mark.parametrize("source", [lambda: loader(22), lambda: iter(PLAIN)])
def test_lazy_layers_take_their_shapes_from_the_first_batch(build, source, step):
    def run(learning_rate):
        torch.manual_seed(0)
        model = lazy_network()
        optimizer = torch.optim.SGD(model.parameters(), learning_rate)
        generator = torch.get_rng_state()
        with build(model, optimizer=optimizer, train_step=step) as wrapper:
            assert wrapper.fit(source()).samples == 22
        assert torch.equal(torch.get_rng_state(), generator)
        return model

    start, model = run(0), run(0.1)
    assert type(model[2]) is nn.Linear
    for layer in (start[1], start[3]):
        layer.reset_running_stats()
    expected = Simulation(start, lambda m: torch.optim.SGD(m.parameters(), 0.1), 2).run(PLAIN)
    assert_close(model.state_dict(), expected.model.state_dict())


def test_a_lazy_model_can_be_scored_first_and_resumed(build, tmp_path):
    def run(folder, batches):
        torch.manual_seed(0)
        model = lazy_network().eval()
        with build(model, optimizer=adam, checkpoints=tmp_path / folder) as wrapper:
            wrapper.fit(loader(24, shuffle=True), max_batches=batches, resume=True)
        assert not model.training
        return weights_of(model)

    run("broken", 2)
    assert_identical(run("broken", 6), run("whole", 6))
    model = lazy_network()
    assert_close(build(model).predict(loader(22)), model.eval()(INPUTS).detach())


def test_shaping_leaves_no_other_trace_and_names_a_layer_that_it_missed():
    model = nn.ModuleDict({"used": lazy_network(), "idle": nn.LazyLinear(2)})
    optimizer, before = adam(model), weights_of(model.used[:2])
    job = Job(model, train_step=lambda model, *others: cross_entropy_step(model.used, *others))
    with pytest.raises(DataError, match=r"idle\.weight .* did not reach"):
        lazy.shape_layers(job, optimizer, PLAIN[0], None)
    assert_identical(weights_of(model.used[:2]), before)
    assert model.used[3].num_batches_tracked == 0
    assert not optimizer.state
    assert "step" not in vars(optimizer)
    assert all(each.grad is None for each in model.used.parameters())
