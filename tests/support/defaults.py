"""For showing that a front end, under default settings, trains as a plain loop does."""

import copy

import pytest
from torch import nn

from tests.support.helpers import adam, assert_close, network
from tests.support.oracle import plain_loop

named_or_not = pytest.mark.parametrize("workers", [2, None], ids=["2 workers", "none named"])


def with_workers(workers):
    """A `configure` that names so many workers, or nothing."""

    def configure(builder):
        if workers:
            builder.workers(workers).devices(["cpu"]).threads_per_worker(1)
        return builder.progress(False)

    return configure


def options_for(workers):
    """Options of the `synchronous` fixture for the same."""
    return {} if workers else dict.fromkeys(("workers", "devices", "threads_per_worker"))


class PlainTwin:
    """A `model` with batch norm, which averaging would get wrong, and its start for a loop."""

    def __init__(self):
        self.model = network(nn.BatchNorm1d(8))
        self._start = copy.deepcopy(self.model)

    def assert_trained(self, weights, batches, epochs=1):
        """Under Adam. Returns the plain loop's losses."""
        twin = copy.deepcopy(self._start)
        losses = plain_loop(twin, adam(twin), batches, epochs)
        assert_close(dict(weights), dict(twin.state_dict()))
        return losses
