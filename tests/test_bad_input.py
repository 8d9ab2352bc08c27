"""Each mistake gets an error that names its cause and the fix, with the model untouched."""

import copy
import errno
import os
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import BatchSampler, DistributedSampler

from paralleltrain import DataError, ParallelTrainError, ParallelWrapper, WorkspaceMode
from paralleltrain.engine import resources, steps
from paralleltrain.engine.inputs import StepInputs
from paralleltrain.engine.job import Job
from paralleltrain.engine.messages import Step
from paralleltrain.engine.tally import Tally
from paralleltrain.engine.timing import PhaseTimer
from paralleltrain.engine.update import BuiltInStep, UsersStep
from paralleltrain.environment import settings_from
from paralleltrain.listeners import ScoreIterationListener
from tests.helpers import adam, assert_identical, listener, loader, network, samples

INPUTS, TARGETS = samples(4)
LOSS = nn.functional.cross_entropy


def plateau(optimizer):
    return ReduceLROnPlateau(optimizer)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"workers": 0}, ValueError, "workers must be at least 1, not 0"),
        ({"workers": 10**6}, ValueError, "at most 256"),
        ({"workers": 2.0}, TypeError, "whole number"),
        ({"workers": True}, TypeError, "whole number"),
        ({"threads_per_worker": 0}, ValueError, "threads_per_worker"),
        ({"prefetch_buffer": -1}, ValueError, "prefetch_buffer"),
        ({"averaging_frequency": 0}, ValueError, "averaging_frequency"),
        ({"average_updaters": "no"}, TypeError, "True or False"),
        ({"lr_scaling": "cubic"}, ValueError, "'none', 'sqrt', 'linear'"),
        ({"transport": "mpi"}, ValueError, "'auto', 'shm', 'zmq'"),
        ({"workspace_mode": 1}, TypeError, "workspace_mode"),
        ({"timeout": 0}, ValueError, "positive"),
        ({"timeout": float("nan")}, ValueError, "finite"),
        ({"seed": -1}, ValueError, "seed"),
        ({"devices": "cpu"}, TypeError, "takes a list"),
        ({"devices": []}, ValueError, "1 to 256"),
        ({"devices": ["gpu"]}, ValueError, "'gpu' is not one"),
        ({"devices": ["cuda:99"]}, ValueError, "names cuda:99"),
        ({"devices": ["cpu"] * 3}, ValueError, "devices unused"),
        ({"loss": nn.CrossEntropyLoss}, TypeError, r"CrossEntropyLoss\(\)"),
        ({"loss": "mse"}, TypeError, "takes a function"),
        ({"train_step": lambda model, batch: 0}, TypeError, r"as f\(model, batch, optimizer\)"),
        ({"listeners": print}, TypeError, "not a listener"),
        ({"listeners": ScoreIterationListener}, TypeError, "must be an instance"),
        ({"optimizer": None}, ValueError, "No optimizer"),
        ({"optimizer": torch.optim.Adam}, TypeError, "not the class Adam"),
        ({"optimizer": {}}, TypeError, "optimizer takes"),
        ({"optimizer": lambda model: None}, TypeError, "got NoneType"),
        ({"optimizer": lambda _: adam(network())}, ValueError, "4 of the 4 .* do not belong"),
        ({"optimizer": lambda m: torch.optim.LBFGS(m.parameters())}, ValueError, "LBFGS keeps"),
        ({"scheduler": lambda _: StepLR(adam(network()), 1)}, ValueError, "another optimizer"),
        ({"scheduler": (lambda o: StepLR(o, 1), "batch")}, ValueError, "'step', 'epoch'"),
        ({"scheduler": (lambda o: StepLR(o, 1), "step", "loss")}, ValueError, "monitor is only"),
        ({"scheduler": (plateau, "epoch", "val_acc")}, ValueError, "Nothing measures 'val_acc'"),
    ],
)
def test_a_wrong_setting_fails_by_build(build, options, error, message):
    with pytest.raises(error, match=message):
        build(network(), fresh=True, **options)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nn.Linear, TypeError, "not the class Linear"),
        (lambda: nn.Linear(2, 2, device="meta"), ValueError, "meta device"),
    ],
)
def test_a_model_that_cannot_be_trained(build, make, error, message):
    with pytest.raises(error, match=message):
        build(make(), fresh=True)


def test_what_cannot_be_pickled_is_named(build):
    model, lock = network(), threading.Lock()
    with pytest.raises(TypeError, match=r"^loss cannot be pickled.*lock"):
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
        ({"train_step": lambda *_: None}, INPUTS, "train_step's result.* is None"),
        ({"batch_weight": lambda _: -1}, INPUTS, "not negative"),
    ],
)
def test_what_a_step_says_about_wrong_forms(functions, batch, message):
    model = network()
    job, timer = Job(model, **functions), PhaseTimer(torch.device("cpu"))
    kind = UsersStep if job.train_step else BuiltInStep
    step = kind(job, adam(model), torch.device("cpu"), timer, lambda weight: None)
    inputs = StepInputs(Step(0, 0, [pickle.dumps(batch)], None, False, None))
    inputs.load(None, torch.device("cpu"), None)
    with pytest.raises((TypeError, ValueError), match=message):
        step(inputs, Tally())


def test_a_model_without_forward_needs_its_own_steps():
    job = Job(nn.ModuleDict({"part": network()}), LOSS)
    with pytest.raises(DataError, match=r"ModuleDict, has no forward.*predict_step"):
        steps.predict_on(job, INPUTS)


def test_likely_mistakes_get_a_warning(build, caplog):
    model = network()
    optimizer = adam(model)
    scheduler = plateau(optimizer)
    wrapper = build(
        model,
        optimizer=optimizer,
        scheduler=(scheduler, "epoch", "val_accuracy"),
        train_step=lambda *_: scheduler.last_epoch,
        listeners=listener(on_epoch_ended=print),
    )
    wrapper.predict(loader(9, shuffle=True, drop_last=True))
    halves = DistributedSampler(range(8), 2, 0)
    wrapper.evaluate(loader(8, sampler=halves))
    wrapper.evaluate(loader(8, 1, batch_sampler=BatchSampler(halves, 2, False)))

    fixes = ["mean on_epoch_end", "scheduler()", "'max'", "shuffle=False", "drop_last", "only 1/2"]
    fixes.append(fixes[-1])
    assert all(fix in message for fix, message in zip(fixes, caplog.messages, strict=True))


def test_settings_from_the_environment_as_people_write_them():
    variables = {
        "PARALLELTRAIN_WORKERS": " 3\r",
        "PARALLELTRAIN_DEVICES": '"CPU, cpu"',
        "PARALLELTRAIN_AVERAGE_UPDATERS": "Off",
        "PARALLELTRAIN_WORKSPACE_MODE": "NONE",
        "PARALLELTRAIN_LR_SCALING": "'Sqrt'",
        "PARALLELTRAIN_TIMEOUT": "2.5",
        "PARALLELTRAIN_SEED": "",
    }
    assert settings_from(variables, outranked=()) == {
        "workers": 3,
        "devices": ("cpu", "cpu"),
        "average_updaters": False,
        "workspace_mode": WorkspaceMode.NONE,
        "lr_scaling": "sqrt",
        "timeout": 2.5,
    }


@pytest.mark.parametrize(
    ("name", "text"), [("WORKERS", "two"), ("WORKERS", "0"), ("PROGRESS", "2"), ("TIMEOUT", "1,5")]
)
def test_a_wrong_variable_is_named(name, text):
    with pytest.raises(ValueError, match=f"PARALLELTRAIN_{name}"):
        settings_from({f"PARALLELTRAIN_{name}": text}, outranked=())


def test_explicit_calls_outrank_the_environment(build, monkeypatch, caplog):
    monkeypatch.setenv("PARALLELTRAIN_WORKERS", "3")
    monkeypatch.setenv("PARALLELTRAIN_AVERAGING_FREQUENCY", "2")
    monkeypatch.setenv("PARALLELTRAIN_TIMOUT", "5")
    for options, rounds in (({"from_env": ()}, 2), ({}, 4)):
        with build(network(), workers=2, **options) as wrapper:
            assert len(wrapper.worker_pids) == 2
            assert wrapper.fit(loader(32)).rounds == rounds
    assert "Did you mean PARALLELTRAIN_TIMEOUT" in caplog.text


def test_the_wrapper_comes_only_from_the_builder():
    with pytest.raises(TypeError, match=r"ParallelWrapper\.Builder"):
        ParallelWrapper(network())
