"""The quick look for changes between steps finds each one, and none where there is none."""

import random

import numpy as np
import pytest
import torch
from torch.nn import functional

from paralleltrain.job.job import Job
from paralleltrain.state.reachable.detector import ChangeDetector
from tests.loops.test_step import CHANGES, reset, scaled  # noqa: F401
from tests.support.helpers import adam
from tests.support.oracle import cross_entropy_step
from tests.synchronous.cases import classes

pytestmark = pytest.mark.usefixtures("reset")
#: Steps carry rates, and the driver compares or shares the values of the others.
ONLY_VALUES = {"rate", "clamp", "through data", "buffer", "moments"}


def watched(model):
    cross_entropy_step(model, classes(8), optimizer := adam(model))
    moments = [each for state in optimizer.state.values() for each in state.values()]
    compared = set(map(id, [*model.parameters(), *model.buffers(), *moments]))
    return optimizer, ChangeDetector(Job(model, functional.cross_entropy), [optimizer], compared)


def test_it_finds_each_change_but_to_values():
    for name, change in CHANGES.items():
        optimizer, detector = watched(model := scaled().double())
        model.eval()(classes(8)[0])
        cross_entropy_step(model.train(), classes(8), optimizer)
        assert not detector.has_changed(with_patches=True)
        change(model, optimizer, 1.25)
        assert detector.has_changed(with_patches=True) == (name not in ONLY_VALUES), name


def test_it_finds_a_patch_of_torch(monkeypatch):
    _, detector = watched(scaled().double())
    assert detector.is_complete
    monkeypatch.setattr(functional, "softsign", lambda inputs: inputs)
    assert detector.has_changed(with_patches=True)


@pytest.mark.parametrize("held", [np.ones(2), random.Random(0), torch.Generator(), iter([1])])
def test_it_does_not_vouch_for_what_it_cannot_look_into(held):
    model = scaled().double()
    model[1].held = {"deep": [held]}
    assert watched(model)[1].has_changed(with_patches=True)
