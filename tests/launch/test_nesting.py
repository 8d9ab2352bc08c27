"""A worker builds no wrapper, as that one's workers would build more, without end."""

import importlib
import sys

import pytest

from paralleltrain import ParallelWrapper, WorkerError
from tests.support.helpers import adam, loader, network

# Its wrapper is never fitted, so that the test ends even if nothing refuses it.
MODULE = """
import torch
from paralleltrain import ParallelWrapper

class Model(torch.nn.Linear):
    pass

model = Model(5, 3).double()
ParallelWrapper.Builder(model).optimizer(torch.optim.SGD(model.parameters())).build().close()
"""
FIX = "unguarded calls build() when it is imported"


@pytest.fixture
def model(tmp_path, monkeypatch):
    (tmp_path / "unguarded.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("unguarded").model
    del sys.modules["unguarded"]


def test_a_module_that_builds_when_it_is_imported_is_named(build, model):
    with pytest.raises(WorkerError, match='if __name__ == "__main__"') as raised:
        build(model, fresh=True).fit(loader(8))
    assert FIX in raised.value.args[0]


def test_in_the_synchronous_mode_it_trains_in_the_driver(synchronous, model):
    result = synchronous(model).fit(loader(8))
    assert result.samples == 8
    assert FIX in result.fallback


def test_a_step_cannot_build_either(build):
    def step(model, batch, optimizer):
        ParallelWrapper.Builder(model).optimizer(adam).build()

    with pytest.raises(WorkerError, match="called inside a worker"):
        build(network(), fresh=True, train_step=step).fit(loader(8))
