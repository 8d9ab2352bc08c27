"""What the Builder and the wrapper offer to code that is built on them."""

import dataclasses

import pytest
import torch
from torch import nn

from paralleltrain import ParallelWrapper


def builder_for(model):
    builder = ParallelWrapper.Builder(model).loss(nn.functional.mse_loss).progress(False)
    builder.optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    return builder.devices(["cpu"]).workers(2).threads_per_worker(1)


def test_a_config_stays_as_it_was_when_it_was_read():
    builder = builder_for(nn.Linear(2, 1))
    config = builder.config
    other = ParallelWrapper.Builder.from_config(config).workers(4)
    builder.workers(3)
    assert [each.chosen().workers for each in (config, builder.config, other.config)] == [2, 3, 4]
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.optimizer = None


def test_a_suggestion_is_checked_and_gives_way_to_the_settings_own_method():
    builder = builder_for(nn.Linear(2, 1)).suggest(averaging_frequency=3, lr_scaling="sqrt")
    config = builder.lr_scaling("linear").config
    assert (config.chosen().averaging_frequency, config.tuned) == (3, {"averaging_frequency"})
    with pytest.raises(ValueError, match="at least 1"):
        builder.suggest(workers=0)
    with pytest.raises(ValueError, match="not 'worker'"):
        builder.suggest(worker=2)


def test_a_wrapper_takes_over_the_workers_of_another_and_runs_its_own_model():
    batches = [torch.randn(3, 2), torch.randn(5, 2)]
    with builder_for(nn.Linear(2, 1)).build() as first:
        first.predict(batches)
        pids, model = first.worker_pids, nn.Linear(2, 4)
        with builder_for(model).build(reuse=first) as second:
            outputs = second.run_on_rank_zero("predict", lambda: second.predict_batches(batches))
            torch.testing.assert_close(outputs, [model(each).detach() for each in batches])
            assert second.worker_pids == pids
            assert (second.rank, second.is_distributed) == (0, False)
            assert (second.settings.accumulate, second.placement.devices) == (1, ("cpu", "cpu"))
    with pytest.raises(TypeError, match="reuse takes a ParallelWrapper"):
        builder_for(model).build(reuse=True)
