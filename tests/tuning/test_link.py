"""`tune` with workers on other hosts."""

import math

import pytest
import torch
from torch import nn

from paralleltrain import ParallelTrainError, ParallelWrapper, TrainingMode, tune
from paralleltrain.tuning import link
from paralleltrain.tuning.trials import Trial
from tests.support.helpers import adam, assert_identical, loader, network, weights_of


def builder_for(model, cluster, folder, min_workers=2):
    builder = ParallelWrapper.Builder(model).optimizer(adam).loss(nn.functional.cross_entropy)
    builder.workers(1).devices(["cpu"]).threads_per_worker(1).progress(False)
    return builder.listen(str(cluster.address), folder / "key", min_workers)


def test_it_tries_every_mode_on_hosts_that_stay_for_the_real_run(cluster, tmp_path, capsys):
    before = weights_of(model := network())
    host, builder = cluster.add(), builder_for(model, cluster, tmp_path)

    tune(builder, loader(400), seconds=0.1)

    printed, chosen = capsys.readouterr().out, builder.config.chosen()
    assert printed.count("To a loss of") == 3
    assert f".training_mode({chosen.training_mode})" in printed
    assert_identical(weights_of(model), before)
    with builder.build() as wrapper:
        assert wrapper.fit(loader(400)).bytes_sent > 0
    assert host.outcome() is None


class Scripted:
    """Trials in which the loss falls by 0.01 with each batch, at the given speeds, for a second."""

    is_following = is_adversarial = False

    def __init__(self, *speeds):
        self._speeds = dict(zip(link._CANDIDATES.values(), speeds, strict=True))
        self.lengths = []

    def run(self, settings, seconds, notice):
        self.lengths.append((settings["averaging_frequency"], seconds))
        if isinstance(speed := self._speeds[tuple(settings.values())], Exception):
            raise speed
        curve = [(batches, 10 - batches / 100) for batches in range(1, speed + 1)]
        return Trial(settings, speed, speed, curve[-1][1] if speed else math.inf, curve)


@pytest.mark.parametrize(
    ("speeds", "mode", "frequency"),
    [
        ((100, 140, 140, 140), TrainingMode.SYNCHRONOUS, 1),
        ((100, 200, 250, 290), TrainingMode.AVERAGING, 8),
        ((10, 30, 100, 120), TrainingMode.AVERAGING, 32),
        ((10, 30, 100, 200), TrainingMode.SHARED_GRADIENTS, 8),
        ((0, 0, 100, ValueError("no")), TrainingMode.AVERAGING, 32),
    ],
)
def test_a_mode_that_sends_less_must_be_clearly_sooner(speeds, mode, frequency):
    chosen = link.best_mode(Scripted(*speeds), 4)
    assert (chosen["training_mode"], chosen["averaging_frequency"]) == (mode, frequency)


def test_synchronous_steps_get_as_long_as_the_longest_rounds_took():
    link.best_mode(trials := Scripted(10, 10, 10, 10), 0.4)
    assert trials.lengths == [(32, 0.1), (8, 1), (8, 1), (1, 1)]


def test_nothing_is_chosen_if_all_diverge():
    with pytest.raises(ParallelTrainError, match="diverged in every trial"):
        link.best_mode(Scripted(0, 0, 0, 0), 4)


def test_mistakes_are_named(cluster, tmp_path):
    data = [(torch.zeros(1, 5), torch.zeros(1))]
    with pytest.raises(ValueError, match="min_workers that you expect"):
        tune(builder_for(network(), cluster, tmp_path, 1), data)
    with pytest.raises(ValueError, match="lr_scaling has settled that"):
        tune(builder_for(network(), cluster, tmp_path).lr_scaling("sqrt"), data)
