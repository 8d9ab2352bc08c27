"""Split among any number of workers, a job ends with a plain loop's weights."""

import dataclasses

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from tests.synchronous.cases import (
    CASES,
    IN_THE_DRIVER,
    OPTIMIZERS,
    STEPS,
    Case,
    assert_same,
    network,
)

LAYERS = {
    "linear": lambda: nn.Linear(8, 8),
    "frozen": lambda: nn.Linear(8, 8).requires_grad_(False),
    "batch norm": lambda: nn.BatchNorm1d(8),
    "layer norm": lambda: nn.LayerNorm(8),
    "prelu": nn.PReLU,
}
LOSSES = list(CASES)[: list(CASES).index("large outputs")]


def check(synchronous, case, steps=STEPS, **settings):
    model, options, batches = case.made(steps)
    wrapper = synchronous(model, **options, **settings)
    result = wrapper.fit(batches)
    wanted, loss, optimizer, losses = case.plain_loop(steps)
    assert result.fallback is None
    assert_same(model, wanted)
    assert_same(options["loss"], loss)
    assert_same(wrapper.optimizer, optimizer)
    sizes = [case.sizes[number % len(case.sizes)] for number in range(len(batches))]
    assert (result.batches, result.samples) == (len(batches), sum(sizes))
    counts = [float(case.count(each)) for each in batches]
    mean = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert result.loss == pytest.approx(mean, rel=1e-9)
    return wrapper, result


@pytest.mark.sampled("workers", [1, None, None], [2, 3, 5])  # One worker, for a third of them.
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_it_gives_a_plain_loops_result(synchronous, name, workers):
    wrapper, result = check(synchronous, CASES[name], workers=workers)
    assert len(wrapper.worker_pids) == workers
    assert (result.bytes_sent > 0) == (workers > 1)


@pytest.mark.sampled("workers", [2, 3, 5])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_every_optimizer_of_torch_does(synchronous, name, workers):
    check(synchronous, Case(optimizer=OPTIMIZERS[name]), workers=workers)


@pytest.mark.parametrize("name", CASES)
def test_the_driver_alone_does(synchronous, name):
    wrapper, _ = check(synchronous, CASES[name], **IN_THE_DRIVER)
    assert wrapper.worker_pids == []


@pytest.mark.sampled("transport", ["zmq", "torch"])
@pytest.mark.parametrize("name", ["batch norm", "sparse adam", "step with two optimizers"])
@pytest.mark.parametrize("transport", ["zmq", "torch"])
def test_every_transport_does(synchronous, name, transport):
    check(synchronous, CASES[name], workers=3, transport=transport)


class Rows(Dataset):
    def __init__(self, *tensors):
        self.tensors = tensors

    def __len__(self):
        return len(self.tensors[0])

    def __getitem__(self, index):
        return tuple(each[index] for each in self.tensors)


@pytest.mark.parametrize("kind", [TensorDataset, Rows])
@pytest.mark.parametrize("collate", [None, lambda rows: default_collate(rows)])
@pytest.mark.parametrize("where", [{"workers": 3}, IN_THE_DRIVER], ids=["workers", "driver"])
def test_a_data_loader_does(synchronous, kind, collate, where):
    case = dataclasses.replace(CASES["batch norm"], sizes=(*[16] * 9, 2))
    model, options, batches = case.made(10)
    data = kind(*map(torch.cat, zip(*batches, strict=True)))
    result = synchronous(model, **options, **where).fit(DataLoader(data, 16, collate_fn=collate))
    assert (result.fallback, result.samples) == (None, 146)
    assert_same(model, case.plain_loop(10)[0])


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    layers=st.lists(st.sampled_from(list(LAYERS)), max_size=3),
    loss=st.sampled_from(LOSSES),
    optimizer=st.sampled_from(["SGD, Nesterov", "AdamW", "Adagrad", "Adam, amsgrad", "ASGD"]),
    sizes=st.lists(st.integers(3, 20), min_size=1, max_size=3),
    accumulate=st.sampled_from([None, 2]),
    clipping=st.sampled_from([None, 0.5]),
    workers=st.sampled_from([2, 3, 5]),
)
def test_any_job_does(synchronous, layers, loss, optimizer, sizes, accumulate, clipping, workers):
    # Right before batch norm a bias has no gradient but for rounding, which Adam would magnify.
    case = dataclasses.replace(
        CASES[loss],
        model=lambda: network(*(nn.Sequential(nn.Softsign(), LAYERS[each]()) for each in layers)),
        optimizer=OPTIMIZERS[optimizer],
        sizes=tuple(sizes),
        accumulate=accumulate,
        clip_grad_norm=None if loss == "loss with parameters" else clipping,
    )
    check(synchronous, case, steps=10, workers=workers)[0].close()
