"""Compiled jobs are split too, and stay compiled."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.synchronous.cases import Case, assert_same, step_with

needs_columns = pytest.mark.skipif(sys.version_info < (3, 11), reason="Such sums fall back.")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)

    def forward(self, inputs):
        return self.last(self.norm(self.first(inputs)).tanh())


def masked_mean(model, inputs, labels):
    """Both parts of a batch often have the same count, which must still be added up."""
    losses, mask = functional.cross_entropy(model(inputs), labels, reduction="none"), labels > 0
    return (losses * mask).sum() / mask.sum()


def doubled_if_compiled(model, inputs, labels):
    return functional.cross_entropy(model(inputs) * (1 + torch.compiler.is_compiling()), labels)


def doubled(model, inputs, labels):
    return functional.cross_entropy(model(inputs) * 2, labels)


def test_a_compiled_model_normalizes_by_the_whole_batch(synchronous):
    case = Case(Net, sizes=(12,))
    model, options, batches = case.made(12)
    model.compile(backend="aot_eager")
    assert synchronous(model, **options).fit(batches).fallback is None
    assert_same(model, case.plain_loop(12)[0])


@needs_columns
@pytest.mark.parametrize(("given", "wanted"), [(masked_mean,) * 2, (doubled_if_compiled, doubled)])
def test_a_compiled_loss_spans_the_whole_batch(synchronous, given, wanted):
    step = step_with(torch.compile(given, backend="eager"))
    model, options, batches = Case(train_step=step, sizes=(12,)).made(12)
    assert synchronous(model, **options).fit(batches).fallback is None
    assert_same(model, Case(train_step=step_with(wanted), sizes=(12,)).plain_loop(12)[0])


@needs_columns
def test_a_whole_step_may_be_compiled(synchronous):
    step = step_with(masked_mean)
    compiled = torch.compile(step, backend="eager")
    model, options, batches = Case(Net, train_step=compiled, sizes=(12,)).made(12)
    assert synchronous(model, **options).fit(batches).fallback is None
    assert_same(model, Case(Net, train_step=step, sizes=(12,)).plain_loop(12)[0])


def test_a_graph_that_may_not_be_broken_falls_back(synchronous):
    case = Case(Net, sizes=(12,))
    model, options, batches = case.made(4)
    model.compile(backend="eager", fullgraph=True)
    wrapper = synchronous(model, **options, fresh=True)  # Others may have graphs of this code.
    assert "without fullgraph=True" in wrapper.fit(batches).fallback
    assert_same(model, case.plain_loop(4)[0])
