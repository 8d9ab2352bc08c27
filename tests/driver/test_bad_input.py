"""A model or data that cannot be trained gets a clear error, and the model is left untouched."""

import copy
import errno
import os
import pickle
import threading

import pytest
import torch
from torch import nn

from paralleltrain import DataError, ParallelTrainError
from paralleltrain.diagnostics.timing import PhaseTimer
from paralleltrain.job import steps
from paralleltrain.job.job import Job
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.protocol.messages import Step
from paralleltrain.system import resources
from paralleltrain.worker.inputs import StepInputs
from paralleltrain.worker.step import BuiltInStep, UsersStep
from paralleltrain.worker.strategies.averaging import Averaging
from tests.support.helpers import adam, assert_identical, loader, network, samples

INPUTS, TARGETS = samples(4)
LOSS = nn.functional.cross_entropy


def test_what_cannot_be_pickled_is_named(build):
    model, lock = network(), threading.Lock()
    with pytest.raises(TypeError, match=r"^loss's variable lock cannot be pickled"):
        build(model, loss=lambda output, target: lock, fresh=True)
    wrapper = build(model, workers=1)
    model[2].guard = lock
    for attempt in (lambda: build(model, fresh=True), lambda: wrapper.fit(loader(8))):
        with pytest.raises(TypeError, match=r"^model\.2\.guard cannot be pickled.*__getstate__"):
            attempt()


def test_a_state_too_big_for_memory_is_refused_before_any_is_taken(build):
    model = nn.Module()
    model.huge = nn.Parameter(torch.zeros(1).expand(10**13))
    with pytest.raises(ParallelTrainError, match=r"needs [\d,.]+ GB of memory.*fewer workers"):
        build(model, fresh=True)


def test_a_shortage_of_shared_memory_names_the_size_and_is_no_bus_error(build, monkeypatch):
    def capped(fd, offset, size, reserve=os.posix_fallocate):
        if offset + size > 64_000_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        reserve(fd, offset, size)

    model = nn.Linear(5, 1_000_000).double()
    before = copy.deepcopy(model.state_dict())
    wrapper = build(model, workers=1)
    monkeypatch.setattr(os, "posix_fallocate", capped)
    with pytest.raises(MemoryError, match=r"reserve 48\.0 MB of shared memory.*fewer workers"):
        wrapper.fit(loader(2))
    assert_identical(model.state_dict(), before)


def test_a_data_set_too_big_to_share_is_streamed(build, monkeypatch):
    wrapper = build(network())
    monkeypatch.setattr(resources, "available_memory", lambda: 1_000_000)
    assert wrapper.fit(loader(50_000, 10_000)).samples == 50_000


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (loader(4).dataset, {}, TypeError, r"DataLoader\(dataset"),
        (samples(4)[0], {}, TypeError, "list of batches"),
        (lambda: [], {}, TypeError, "Call the function"),
        (INPUTS, {"epochs": TARGETS}, TypeError, "not inputs and then targets"),
        (None, {}, TypeError, "iterable of batches"),
        (loader(4), {"epochs": 0}, ValueError, "epochs must be at least 1"),
        (loader(4), {"max_batches": 1.5}, TypeError, "max_batches"),
        (loader(4), {"max_samples": -1}, ValueError, "max_samples"),
        (loader(4), {"validation": iter([]), "max_batches": 1}, DataError, "In validation.*empty"),
        (loader(4), {"validation": []}, DataError, "validation data is empty"),
        (loader(4), {"validation": (b for b in ()), "epochs": 2}, DataError, "only once"),
    ],
)
def test_wrong_arguments_to_fit(build, data, options, error, message):
    with pytest.raises(error, match=message):
        build(network()).fit(data, **options)


def test_a_batch_of_the_wrong_form_leaves_the_model_untouched(build):
    model = network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(DataError, match=r"must be \(inputs, target\).*tuple of 3.*train_step"):
        build(model, workers=1).fit([(*samples(4), 0)])
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize(
    ("functions", "batch", "message"),
    [
        ({"loss": LOSS}, INPUTS, r"Tensor of shape \(4, 5\)"),
        ({"loss": LOSS}, {"input": INPUTS, "y": TARGETS}, "no 'labels' entry"),
        ({}, (INPUTS, TARGETS), "No loss is set"),
        ({}, {"input": INPUTS}, "Name the batch's target 'labels'"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, (INPUTS, TARGETS), "one number"),
        ({"train_step": lambda *_: "done"}, INPUTS, "train_step's result must be one number"),
        ({"batch_weight": lambda _: -1}, INPUTS, "not negative"),
    ],
)
def test_what_a_step_says_about_wrong_forms(functions, batch, message):
    model = network()
    job, timer = Job(model, **functions), PhaseTimer(torch.device("cpu"))
    kind = UsersStep if job.train_step else BuiltInStep
    step = kind(job, adam(model), Averaging(), torch.device("cpu"), timer)
    inputs = StepInputs(Step(0, 0, [pickle.dumps(batch)], None, False, None))
    inputs.load(None, torch.device("cpu"), None)
    with pytest.raises((TypeError, ValueError), match=message):
        step(inputs, MetricAccumulator())


def test_a_model_without_forward_needs_its_own_steps():
    job = Job(nn.ModuleDict({"part": network()}), LOSS)
    with pytest.raises(DataError, match=r"ModuleDict, has no forward.*predict_step"):
        steps.predict_on(job, INPUTS)
