"""Whole jobs on the fast paths, with their real thresholds, in the driver and on workers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from paralleltrain.compat.dispatcher import Overrides
from paralleltrain.kernels import channels_last, matmul
from tests.kernels.test_channels_last import is_channels_last
from tests.support import oracle
from tests.support.checkpoints import alone, saved
from tests.synchronous.cases import IN_THE_DRIVER, assert_same

PLACES = pytest.mark.parametrize("where", [IN_THE_DRIVER, {"workers": 2}], ids=["here", "workers"])


@pytest.fixture(autouse=True)
def _nothing_compiled(monkeypatch):
    monkeypatch.setattr(channels_last, "has_compiled_code", lambda: False)  # Other tests' code.


class Network(nn.Module):
    """It counts the steps that were in channels-last order, and can insist on it to evaluate."""

    def __init__(self, rate=0.0):
        super().__init__()
        self.first, self.norm = nn.Conv2d(4, 16, 5, padding=2, bias=False), nn.BatchNorm2d(16)
        self.second, self.last = nn.Conv2d(16, 4, 3, 2, 1), nn.Linear(4 * 24 * 24, 3)
        self.rate, self.insists = rate, False
        self.register_buffer("moved", torch.tensor(0))

    def forward(self, x):
        x = self.norm(self.first(x))
        if self.training:
            self.moved += is_channels_last(x)
        elif self.insists:
            assert is_channels_last(x)
        x = self.second(functional.dropout(x.tanh(), self.rate, self.training))
        return self.last(x.view(len(x), -1))


def batches(count=3):
    torch.manual_seed(1)
    return [(torch.randn(16, 4, 48, 48), torch.randint(3, (16,))) for _ in range(count)]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def plain_loop(model, data):
    model = copy.deepcopy(model)
    oracle.plain_loop(model, sgd(model), data)
    return model


@PLACES
def test_a_job_with_batch_norm_stays_in_that_order_and_gives_a_plain_loops_result(
    synchronous, where
):
    model, data = Network(), batches()
    wanted = plain_loop(model, data).eval()
    model.insists = True
    wrapper = synchronous(model, optimizer=sgd, **where, fresh=True)
    assert wrapper.fit(data).fallback is None
    assert len(wrapper.worker_pids) == (where["workers"] or 0)
    wanted.moved += 3 if where["workers"] else 2  # In the driver, the first step is counted.
    assert_same(model, wanted, 1e-5)
    assert all(each.is_contiguous() for each in model.parameters())
    with torch.no_grad():
        outputs = torch.cat([wanted(input) for input, _ in data])
    torch.testing.assert_close(wrapper.predict(data), outputs, rtol=0, atol=1e-4)
    loss = functional.cross_entropy(outputs, torch.cat([target for _, target in data]))
    assert wrapper.evaluate(data)["loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_predicted_images_are_in_the_usual_order(here, calls):
    model, data = nn.Conv2d(4, 16, 5), batches(1)
    found = here(model).predict(data)
    assert calls["layout"]
    assert found.is_contiguous()
    torch.testing.assert_close(found, model(data[0][0]))


def test_channels_last_false_turns_it_off(here, calls):
    here(model := Network(), channels_last=False).fit(batches())
    assert (model.moved, calls["layout"]) == (0, 0)


def test_averaging_keeps_torchs_bits(build, one_thread):
    model, data = Network(), batches(2)
    wanted = plain_loop(model, data)
    build(model, optimizer=sgd, workers=1).fit(data)
    assert_same(model, wanted, 0)


@PLACES
def test_a_resumed_run_keeps_its_bits(synchronous, tmp_path, where):
    def run(folder, **arguments):
        torch.manual_seed(0)
        model, marks = Network(rate=0.1), (folder, 1, None, None)
        # Fresh, as workers that have compiled code for another test keep the usual order.
        options = {"checkpoints": marks, "seed": 0, "fresh": True, **where}
        with synchronous(model, optimizer=sgd, **options) as wrapper:
            wrapper.fit(batches(), **arguments)
        return model

    unbroken = run(tmp_path / "first")
    assert unbroken.moved >= 2
    folder = alone(saved(tmp_path / "first")[0], tmp_path / "second")
    assert_same(run(folder, resume=True), unbroken, 0)


def adversarial_step(model, batch, optimizers):
    real, (generator, critic) = batch[0], model
    fake = generator(real.flip(3))
    for optimizer, loss in zip(
        optimizers.values(),
        (
            lambda: critic(fake.detach()).square().mean() - critic(real).tanh().mean(),
            lambda: (critic(fake) - 1).square().mean(),
        ),
        strict=True,
    ):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
    return value


def test_a_step_with_two_backward_passes(here, calls):
    generator = nn.Sequential(nn.ConvTranspose2d(4, 16, 3, padding=1), nn.Conv2d(16, 4, 1))
    model, data = nn.ModuleList([generator, Network()]), batches(2)
    wanted = copy.deepcopy(model)
    own, theirs = ({"critic": sgd(x[1]), "generator": sgd(x[0])} for x in (model, wanted))
    for batch in data:
        adversarial_step(wanted, batch, theirs)
    here(model, loss=None, train_step=adversarial_step, optimizer=own).fit(data)
    assert calls["layout"]
    assert calls["batch norm"]
    wanted[1].moved += 3
    assert_same(model, wanted, 1e-4)


@pytest.mark.parametrize(("small_layers", "later_products"), [(0, True), (4, False)])
def test_products_are_left_to_torch_where_most_are_small(
    here, calls, monkeypatch, small_layers, later_products
):
    if not Overrides.are_possible:
        pytest.skip("before torch 2.9, no kernel is replaced")
    monkeypatch.setattr(matmul, "is_faster_than_mkl", lambda: True)
    model = nn.Sequential(nn.Linear(1024, 64), *(nn.Linear(64, 64) for _ in range(small_layers)))
    data = [(torch.randn(128, 1024), torch.randint(3, (128,)))] * 3
    wanted = plain_loop(model, data)
    wrapper = here(model, optimizer=sgd)
    wrapper.fit(data[:1])
    assert calls.pop("matmul")
    wrapper.fit(data[1:])
    assert bool(calls["matmul"]) == later_products
    assert_same(model, wanted, 1e-5)
