"""With the other features of a fit, the synchronous mode still gives a plain loop's weights."""

import copy
import dataclasses
import itertools
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import ParallelWrapper, WorkspaceMode
from tests.support.helpers import listener
from tests.synchronous.cases import (
    CASES,
    Case,
    assert_same,
    clipping_step,
    momentum,
    network,
    some_ignored,
)
from tests.synchronous.places import CASE, PLACES

STEPS = 12


@pytest.fixture(params=PLACES)
def start(request, synchronous):
    """`start(case, ...)` gives a wrapper, its model and the batches."""

    def start(case=CASE, **settings):
        model, options, batches = case.made(STEPS)
        return synchronous(model, **options | PLACES[request.param] | settings), model, batches

    return start


def trained_on(batches, model=None, optimizer=CASE.optimizer):
    model = CASE.made(0)[0] if model is None else model
    optimizer = optimizer(model)
    for inputs, labels in batches:
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return model


def test_validation_scores_each_epochs_weights_and_leaves_them_alone(start):
    wrapper, model, batches = start()
    result = wrapper.fit(batches[:6], 3, validation=batches[6:])
    inputs, labels = map(torch.cat, zip(*batches[6:], strict=True))
    for epoch, figures in enumerate(result.history, 1):
        wanted = trained_on(batches[:6] * epoch).eval()
        loss = functional.cross_entropy(wanted(inputs), labels).item()
        assert figures["val_loss"] == pytest.approx(loss, rel=1e-9)
    assert (result.fallback, len(result.history)) == (None, 3)
    assert_same(model, wanted)


@pytest.mark.parametrize("is_loader", [False, True], ids=["list", "loader"])
def test_max_samples_cuts_a_batch_and_the_next_fit_begins_with_its_rest(start, is_loader):
    wrapper, model, batches = start()
    rows = TensorDataset(*(torch.cat(each)[:60] for each in zip(*batches, strict=True)))
    data = DataLoader(rows, 12) if is_loader else list(DataLoader(rows, 12))
    first, second = wrapper.fit(data, max_samples=29), wrapper.fit(data)
    assert (first.samples, second.samples, second.fallback) == (29, 31, None)
    edges = [0, 12, 24, 29, 36, 48, 60]
    assert_same(model, trained_on(rows[a:b] for a, b in itertools.pairwise(edges)))


@pytest.mark.parametrize("needs_weights", [True, False])
def test_stop_fit_ends_at_a_whole_step_and_loses_no_batch(start, needs_weights):
    wrapper, model, batches = start()
    data = batches * 5
    stop = listener(needs_weights, on_round_end=lambda e: e.batches >= 5 and wrapper.stop_fit())
    wrapper.set_listeners(stop)
    stopped = wrapper.fit(data, epochs=None).batches
    assert stopped == 5 if needs_weights else stopped >= 5
    assert_same(model, trained_on((data * (stopped // len(data) + 1))[:stopped]))
    wrapper.set_listeners()
    assert wrapper.fit(data).fallback is None
    assert_same(model, trained_on(data * (stopped // len(data) + 1)))


def test_ctrl_c_leaves_a_whole_step_to_go_on_from(start):
    def press(event):
        if event.batches == 5:
            signal.raise_signal(signal.SIGINT)

    wrapper, model, batches = start(listeners=listener(False, on_round_end=press))
    data = batches * 5
    with pytest.raises(KeyboardInterrupt):
        wrapper.fit(data)
    steps = int(model[2].num_batches_tracked)
    assert steps >= 5
    assert_same(model, trained_on(data[:steps]))
    wrapper.set_listeners()
    result = wrapper.fit(data)
    assert (result.batches, result.fallback) == (len(data) - steps, None)
    assert_same(model, trained_on(data))


@pytest.mark.parametrize("accumulate", [1, 3])
def test_batch_weight_weighs_the_batches_of_a_step(start, accumulate):
    case = Case(batch=some_ignored, accumulate=accumulate)
    wrapper, model, batches = start(case, batch_weight=lambda batch: (batch[1] >= 0).sum())
    assert wrapper.fit(batches).fallback is None
    groups = (batches[at : at + accumulate] for at in range(0, len(batches), accumulate))
    joined = [map(torch.cat, zip(*group, strict=True)) for group in groups]
    assert_same(model, trained_on(joined, case.made(0)[0], momentum))


@pytest.mark.parametrize("train_step", [None, clipping_step], ids=["loss", "train_step"])
def test_rows_that_weigh_nothing_still_count_in_batch_norm(start, train_step):
    case = dataclasses.replace(CASE, batch=some_ignored, train_step=train_step)
    wrapper, model, batches = start(case, batch_weight=lambda batch: (batch[1] >= 0).sum())
    assert wrapper.fit(batches).fallback is None
    assert_same(model, case.plain_loop(STEPS)[0])


class LazyOnes(nn.LazyLinear):
    """Its first weights owe nothing to a generator."""

    cls_to_become = None

    def reset_parameters(self):
        if not self.has_uninitialized_params() and self.in_features:
            self.weight.data.view(-1).copy_(torch.arange(self.weight.numel()).sin())
            self.bias.data.fill_(1)


def test_lazy_layers(start):
    case = Case(lambda: network(nn.LazyBatchNorm1d(), LazyOnes(8)))
    wrapper, model, batches = start(case)
    assert wrapper.fit(batches).fallback is None
    assert_same(model, case.plain_loop(STEPS)[0])


def test_channels_last(start):
    case = CASES["batch norm of images"]
    wrapper, model, batches = start(case, channels_last=True)
    assert wrapper.fit(batches).fallback is None
    wanted, _, optimizer, _ = case.plain_loop(STEPS)
    assert_same(model, wanted)
    assert_same(wrapper.optimizer, optimizer)
    wrapper.close()
    assert model[3].weight.is_contiguous(memory_format=torch.channels_last)


def test_buffers_that_are_given_back_between_calls(start):
    wrapper, model, batches = start(workspace_mode=WorkspaceMode.NONE)
    for part in (batches[:5], batches[5:]):
        assert wrapper.fit(part).fallback is None
        wrapper.evaluate(part)
    assert_same(model, trained_on(batches))


@pytest.mark.parametrize("is_same_model", [True, False], ids=["same model", "another model"])
def test_a_successor_on_the_same_workers(start, is_same_model):
    first, model, batches = start()
    first.fit(batches)
    wanted, pids = trained_on(batches), first.worker_pids
    own = model if is_same_model else copy.deepcopy(model)
    builder = ParallelWrapper.Builder(own).optimizer(momentum).loss(functional.cross_entropy)
    if pids:
        builder.workers(len(pids)).devices(first.settings.devices).threads_per_worker(1)
        builder.transport(first.settings.transport)
    with builder.progress(False).build(reuse=first) as second:
        assert (second.fit(batches).fallback, second.worker_pids) == (None, pids)
        assert_same(own, trained_on(batches, copy.deepcopy(wanted), momentum))
    assert_same(model, own if is_same_model else wanted)
