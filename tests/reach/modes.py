"""Options for workers whose result is a plain loop's, by the two routes that a step can take."""

import copy

import pytest
import torch

from tests.support.helpers import assert_close
from tests.support.oracle import plain_loop

SPLIT = {"averaging_frequency": None, "workers": 2}
WHOLE = {"averaging_frequency": 1, "workers": 1}
both_modes = pytest.mark.parametrize("mode", [SPLIT, WHOLE], ids=["synchronous", "averaging"])


def step_with(loss):
    def step(model, batch, optimizer):
        optimizer.zero_grad()
        value = loss(model(batch[0]), batch[1])
        value.backward()
        optimizer.step()
        return value

    return step


def assert_fit_is_plain(wrapper, loss, batches):
    """One more epoch with the wrapper's SGD, on its workers."""
    wanted = copy.deepcopy(wrapper.model)
    plain_loop(wanted, torch.optim.SGD(wanted.parameters(), lr=0.1), batches, step=step_with(loss))
    assert wrapper.fit(batches).fallback is None
    assert_close(wrapper.model.state_dict(), wanted.state_dict())
