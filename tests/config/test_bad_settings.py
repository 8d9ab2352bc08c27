"""A wrong setting gets an error that names its cause and the fix, by `build` at the latest."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from paralleltrain import ParallelWrapper, WorkspaceMode
from paralleltrain.config.environment import settings_from
from paralleltrain.listeners import ScoreIterationListener
from tests.support.helpers import adam, listener, loader, network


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
        ({"timeout": 0}, ValueError, "above 0"),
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

    fixes = ["mean on_epoch_end", "'max'", "shuffle=False", "drop_last"]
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


def test_explicit_calls_outrank_the_environment(synchronous, monkeypatch, caplog):
    monkeypatch.setenv("PARALLELTRAIN_WORKERS", "3")
    monkeypatch.setenv("PARALLELTRAIN_AVERAGING_FREQUENCY", "2")
    monkeypatch.setenv("PARALLELTRAIN_TIMOUT", "5")
    for options, rounds in (({"from_env": ()}, 2), ({}, 8)):
        with synchronous(network(), workers=2, **options) as wrapper:
            assert len(wrapper.worker_pids) == 2
            assert wrapper.fit(loader(32)).rounds == rounds
    assert "Did you mean PARALLELTRAIN_TIMEOUT" in caplog.text


def test_the_wrapper_comes_only_from_the_builder():
    with pytest.raises(TypeError, match=r"ParallelWrapper\.Builder"):
        ParallelWrapper(network())
