"""The mode is synchronous unless a mode, or a setting that only averaging has, is named."""

import pytest
import torch
from torch import nn

from paralleltrain import ParallelWrapper, TrainingMode, sync
from paralleltrain.config.wrapper_config import AVERAGING_SETTINGS
from paralleltrain.embeddings import HostDeviceMix
from tests.support.helpers import assert_close, loader, network

SYNCHRONOUS, AVERAGING = TrainingMode.SYNCHRONOUS, TrainingMode.AVERAGING
OF_AVERAGING = {
    "averaging_frequency": 2,
    "average_updaters": False,
    "load_balancing": True,
    "lr_scaling": "sqrt",
    "outer_optimizer": sync.BlockMomentum(),
    "row_averaging": "touched",
    "warm_start": 3,
    "table_placement": HostDeviceMix(),
}


def chosen(**options):
    builder = ParallelWrapper.Builder(network()).from_env()
    for name, value in options.items():
        getattr(builder, name)(value)
    settings = builder.config.chosen()
    return settings.training_mode, settings.full_batch


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (SYNCHRONOUS, True)),
        ({"workers": 2, "accumulate": 2, "transport": "zmq"}, (SYNCHRONOUS, True)),
        ({"report_score_after_averaging": True, "table_placement": None}, (SYNCHRONOUS, True)),
        ({"full_batch": False}, (SYNCHRONOUS, False)),
        ({"training_mode": SYNCHRONOUS}, (SYNCHRONOUS, True)),
        ({"training_mode": AVERAGING}, (AVERAGING, False)),
        ({"training_mode": TrainingMode.SHARED_GRADIENTS}, (TrainingMode.SHARED_GRADIENTS, False)),
        ({"averaging_frequency": 1}, (AVERAGING, False)),
        ({"averaging_frequency": 1, "full_batch": True}, (AVERAGING, True)),
        *(({name: value}, (AVERAGING, False)) for name, value in OF_AVERAGING.items()),
    ],
    ids=lambda value: ", ".join(value) if isinstance(value, dict) else value[0].name,
)
def test_the_builders_settings_choose(options, expected):
    assert chosen(**options) == expected


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({"WORKERS": "2"}, {}, (SYNCHRONOUS, True)),
        ({"AVERAGING_FREQUENCY": ""}, {}, (SYNCHRONOUS, True)),
        ({"FULL_BATCH": "no"}, {}, (SYNCHRONOUS, False)),
        ({"TRAINING_MODE": "Synchronous"}, {}, (SYNCHRONOUS, True)),
        ({"TRAINING_MODE": "averaging"}, {}, (AVERAGING, False)),
        ({"AVERAGING_FREQUENCY": "1"}, {}, (AVERAGING, False)),
        ({"LR_SCALING": "linear"}, {}, (AVERAGING, False)),
        ({"TRAINING_MODE": "averaging"}, {"training_mode": SYNCHRONOUS}, (SYNCHRONOUS, True)),
        ({"FULL_BATCH": "no"}, {"full_batch": True}, (SYNCHRONOUS, True)),
    ],
)
def test_the_environment_chooses_too(monkeypatch, variables, options, expected):
    for name, text in variables.items():
        monkeypatch.setenv(f"PARALLELTRAIN_{name}", text)
    assert chosen(**options) == expected


def test_workers_from_the_environment_give_a_plain_loops_result(synchronous, monkeypatch):
    monkeypatch.setenv("PARALLELTRAIN_WORKERS", "2")
    model, wanted = network(), network()
    wanted.load_state_dict(model.state_dict())
    wrapper = synchronous(model, workers=None, devices=None, threads_per_worker=None, from_env=())
    assert len(wrapper.worker_pids) == 2
    assert wrapper.fit(loader(32, 8)).fallback is None
    optimizer = torch.optim.SGD(wanted.parameters(), lr=0.1)
    for inputs, labels in loader(32, 8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(wanted(inputs), labels).backward()
        optimizer.step()
    assert_close(model.state_dict(), wanted.state_dict())


@pytest.mark.parametrize("name", sorted({*AVERAGING_SETTINGS, *OF_AVERAGING}))
def test_a_named_synchronous_mode_refuses_the_settings_of_averaging(build, name):
    with pytest.raises(ValueError, match=rf"{name}.*SYNCHRONOUS.*TrainingMode\.AVERAGING"):
        build(network(), fresh=True, training_mode=SYNCHRONOUS, **{name: OF_AVERAGING[name]})


@pytest.mark.parametrize(
    ("variable", "options"),
    [
        (("TRAINING_MODE", "synchronous"), {"averaging_frequency": 2}),
        (("AVERAGING_FREQUENCY", "2"), {"training_mode": SYNCHRONOUS}),
    ],
)
def test_it_does_so_if_either_comes_from_the_environment(build, monkeypatch, variable, options):
    monkeypatch.setenv(f"PARALLELTRAIN_{variable[0]}", variable[1])
    with pytest.raises(ValueError, match="averaging_frequency has no effect under SYNCHRONOUS"):
        build(network(), fresh=True, from_env=(), **options)


@pytest.mark.parametrize(
    "part",
    [
        {"gradients_accumulator": sync.OneBitAccumulator()},
        {"threshold_algorithm": sync.FixedThreshold(0.1)},
        {"trainer_factory": sync.SymmetricTrainerContext()},
    ],
    ids=lambda part: next(iter(part)),
)
def test_the_default_mode_refuses_the_parts_of_shared_gradients(synchronous, part):
    with pytest.raises(ValueError, match=r"no effect under SYNCHRONOUS.*SHARED_GRADIENTS"):
        synchronous(network(), fresh=True, **part)
