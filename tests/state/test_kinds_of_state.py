"""Each kind of state gets its treatment, and what nobody changed stays as it is."""

import copy

import pytest
import torch
from torch import nn

from tests.support.helpers import (
    Journal,
    adam,
    assert_close,
    assert_identical,
    loader,
    momentum,
    network,
    numbered,
    optimizer_state,
)
from tests.support.oracle import Simulation, cross_entropy_step, plain_loop


def bits(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8).clone()


def test_what_no_worker_changed_stays_bit_identical(build, group):
    model = network()
    model.unused = nn.Parameter(torch.randn(300, dtype=torch.float64))
    model.frozen = nn.Parameter(torch.randn(300), requires_grad=False)
    special = torch.tensor([0.1, -0.0, float("inf"), -float("inf"), float("nan"), 1e-42])
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64):
        model.register_buffer(str(dtype).replace(".", "_"), special.to(dtype))
    model.register_buffer("large_number", torch.tensor([2**62 + 1]))
    model.register_buffer("mask", torch.rand(7) > 0.5, persistent=False)
    model.register_buffer("expanded", torch.randn(3).expand(4, 3))
    model.register_buffer("empty", torch.empty(0, 3))
    model.adjacency = nn.Buffer(torch.eye(3).to_sparse())
    constants = [model.unused, model.frozen, *(b for b in model.buffers() if not b.is_sparse)]
    before = [bits(each) for each in constants]

    wrapper = build(model, optimizer=lambda m: torch.optim.AdamW(m.parameters()), **group)
    wrapper.fit(loader(47, 7), epochs=2)

    assert_identical([bits(each) for each in constants], before)
    assert model.unused not in wrapper.optimizer.state


def test_what_is_frozen_is_never_sent(build, group):
    small = network()
    large = copy.deepcopy(small)
    large.table = nn.Parameter(torch.randn(500_000), requires_grad=False)
    large.register_buffer("positions", torch.randn(500_000))
    sent = []
    for model in (small, large):
        with build(model, **group) as wrapper:
            sent.append(wrapper.fit(loader(40), epochs=2).bytes_sent)
    assert sent[0] == sent[1]


@pytest.mark.parametrize("through_data", [False, True])
def test_a_frozen_parameter_that_the_step_moves_is_averaged(build, group, through_data):
    def step(model, batch, optimizer):
        loss = cross_entropy_step(model, batch, optimizer)
        with torch.no_grad():
            (model.average.data if through_data else model.average).lerp_(model[0].weight, 0.3)
        return loss

    model, data = network(), loader(50)
    model.average = nn.Parameter(model[0].weight.detach().clone(), requires_grad=False)
    expected = Simulation(model, adam, group["workers"]).run(data, step=step)

    build(model, optimizer=adam, train_step=step, **group).fit(data)

    assert_close(model.state_dict(), expected.model.state_dict())


def test_a_late_hidden_write_to_a_frozen_parameter_is_found_when_the_epoch_ends(build):
    def step(model, batch, optimizer):
        if batch[0] >= 4:
            model.late.data.fill_(float(batch[0]))
        return 0.0

    model = network()
    model.late = nn.Parameter(torch.zeros(3), requires_grad=False)
    result = build(model, train_step=step).fit(numbered(6))

    assert model.late.tolist() == [4.5] * 3
    assert result.rounds == 3


def test_a_hidden_write_that_only_flips_signs_is_found(build):
    def step(model, batch, optimizer):
        model.signs.data.neg_()
        return 0.0

    model = network()
    model.signs = nn.Parameter(torch.tensor([1.0, 2.0]), requires_grad=False)
    build(model, train_step=step).fit(numbered(2))

    assert model.signs.tolist() == [-1, -2]


class Branches(nn.Module):
    """Which head a batch reaches depends on its size, so optimizer state appears unevenly."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(5, 3) for _ in range(4))

    def forward(self, inputs):
        return self.heads[len(inputs) % 4](inputs)


@pytest.mark.parametrize("average_updaters", [True, False])
def test_optimizer_state_that_appears_late_and_on_some_workers(build, group, average_updaters):
    model = Branches().double()
    batches = [next(iter(loader(size, size))) for size in (4, 5, 4, 4, 8, 4, 6, 5, 6, 4, 5)]
    expected = Simulation(model, adam, group["workers"], 1, average_updaters)
    expected.run(batches).run(batches)

    wrapper = build(model, optimizer=adam, average_updaters=average_updaters, **group)
    wrapper.fit(batches)
    wrapper.fit(batches)

    assert_close(model.state_dict(), expected.model.state_dict())
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(expected.optimizer))


def test_integer_tensors_are_taken_whole_from_a_worker_that_changed_them(build, transport):
    def step(model, batch, optimizer):
        number = int(batch[0])
        model.order.copy_(torch.arange(4).roll(number))
        model.flag |= number == 2
        return 0.0

    model = network()
    model.order, model.flag = nn.Buffer(torch.arange(4)), nn.Buffer(torch.tensor(False))
    build(model, train_step=step, workers=3, transport=transport).fit(numbered(3))

    assert (model.order.tolist(), model.flag.item()) == ([3, 0, 1, 2], True)


class Restless(nn.Linear):
    """Re-points a parameter, reassigns one buffer, and creates and regrows another."""

    def __init__(self):
        super().__init__(5, 3, dtype=torch.float64)
        self.register_buffer("mean", torch.zeros(5, dtype=torch.float64))
        self.register_buffer("cache", None, persistent=False)

    def forward(self, inputs):
        self.weight.data = self.weight.data * 0.99
        self.mean = 0.9 * self.mean + 0.1 * inputs.mean(0)
        if self.cache is None or len(self.cache) < len(inputs):
            self.cache = torch.arange(len(inputs), dtype=torch.float64)
        return super().forward(inputs - self.mean) + self.cache[: len(inputs), None]


def test_modules_may_repoint_reassign_and_resize_their_state(build, group):
    model = Restless()
    batches = [next(iter(loader(size, size))) for size in (2, 3, 2, 2, 2, 7, 3, 2, 4)]
    expected = Simulation(model, momentum, group["workers"]).run(batches)

    build(model, optimizer=momentum, **group).fit(batches)

    assert_close(model.state_dict(), expected.model.state_dict())
    assert model.cache.tolist() == list(range(7))


def test_a_cache_that_workers_grow_differently_keeps_the_largest(build):
    model = Restless()
    build(model).fit([next(iter(loader(size, size))) for size in (3, 6)])
    assert model.cache.tolist() == list(range(6))


def test_tied_and_overlapping_parameters_stay_so(build):
    def make():
        torch.manual_seed(0)
        model = network(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
        model[2].weight = model[1].weight
        model[3].weight.data = model[1].weight.data.t()
        return model

    model, expected, data = make(), make(), loader(24)
    plain_loop(expected, momentum(expected), data)

    build(model, optimizer=momentum, workers=1).fit(data)

    assert_close(model.state_dict(), expected.state_dict())
    assert model[2].weight is model[1].weight


def test_memory_format_is_kept(build, group):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()).double()
    model.to(memory_format=torch.channels_last)
    batches = [(torch.randn(4, 3, 3, 3).double(), torch.randint(4, (4,))) for _ in range(7)]
    expected = Simulation(model, momentum, group["workers"]).run(batches)

    build(model, optimizer=momentum, **group).fit(batches)

    assert_close(model.state_dict(), expected.model.state_dict())
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_workers_keep_strides_that_only_hint_at_the_format(build, tmp_path):
    def strides(model, batch, _):
        return [list(model.weight.stride()), list(batch[0].stride())]

    model = nn.Conv2d(1, 4, 3).to(memory_format=torch.channels_last)
    batch = [torch.randn(2, 1, 5, 5).to(memory_format=torch.channels_last)]
    journal = Journal(tmp_path, strides)
    build(model, train_step=journal).fit([batch] * 4)
    assert [note for _, note in journal.take()] == [[[9, 1, 3, 1], [25, 1, 5, 1]]] * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bit_weights_are_averaged_in_float32(build, transport, dtype):
    def step(model, batch, optimizer):
        model.weight.data.fill_(60_000 if batch[0] else 59_000)
        return 0.0

    model = nn.Linear(50, 3, dtype=dtype)
    build(model, train_step=step, workers=3, transport=transport).fit(numbered(3))

    mean = torch.tensor([59_000, 60_000, 60_000], dtype=dtype).double().mean().to(dtype)
    assert_identical(model.weight, mean.expand(3, 50))


@pytest.mark.parametrize(
    "name", ["Adadelta", "Adagrad", "AdamW", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]
)
def test_torchs_optimizers(build, name):
    def make(model):
        return getattr(torch.optim, name)(model.parameters())

    model, data = network(), loader(42)
    expected = Simulation(model, make, workers=2, frequency=2).run(data)

    wrapper = build(model, optimizer=make, averaging_frequency=2)
    wrapper.fit(data)

    torch.testing.assert_close(model.state_dict(), expected.model.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("workers", [1, 2])
def test_sparse_gradients_and_state_in_plain_numbers(build, workers):
    def make(model):
        return torch.optim.SparseAdam(model.parameters(), lr=0.1)

    model = nn.Embedding(20, 3, sparse=True).double()
    batches = [(torch.randint(10, (4,)), torch.randint(3, (4,))) for _ in range(5)]
    untouched = model.weight[10:].clone()
    expected = Simulation(model, make, workers).run(batches)

    wrapper = build(model, optimizer=make, workers=workers)
    wrapper.fit(batches)

    assert_close(model.weight, expected.model.weight)
    assert_identical(model.weight[10:], untouched)
    step = wrapper.optimizer.state[model.weight]["step"]
    assert (type(step), step) == (int, -(-5 // workers))


def test_a_loss_with_parameters_is_trained_too(build):
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones((), dtype=torch.float64))

        def forward(self, output, target):
            return nn.functional.cross_entropy(output * self.temperature, target)

    model, loss = network(), Tempered()
    optimizer = torch.optim.SGD([*model.parameters(), loss.temperature], lr=0.1)
    inputs, targets = next(iter(loader(8, 8)))
    (gradient,) = torch.autograd.grad(loss(model(inputs), targets), loss.temperature)

    build(model, optimizer=optimizer, loss=loss).fit(loader(8))

    assert_close(loss.temperature, 1 - 0.1 * gradient)
