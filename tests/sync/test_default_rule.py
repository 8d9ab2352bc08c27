"""The default rule of shared gradients."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import SymmetricTrainerContext, TrainingMode, sync
from paralleltrain.config.modes import with_default_frequency
from paralleltrain.config.settings import Settings
from tests.support import rule_oracles
from tests.support.helpers import adam, assert_close, listener, loader, momentum, network
from tests.support.rule_oracles import flat

SHARED = {"training_mode": TrainingMode.SHARED_GRADIENTS}


def unpadded(width=16):
    """Every tensor fills whole cache lines, so densities are those of the parameters alone."""
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 8)).double()


@pytest.mark.parametrize(
    ("workers", "frequency", "optimizer"), [(2, None, adam), (3, 2, momentum), (2, 10, momentum)]
)
def test_it_matches_its_oracle_and_a_short_fit_ends_with_all_that_was_held_back(
    build, workers, frequency, optimizer
):
    model, data = unpadded(), loader(4 * workers * (frequency or 8) * 4)
    expected = rule_oracles.DecayingTopK(model, optimizer, workers, frequency or 8).configure(0.3)
    expected.run(data)
    weights = []
    wrapper = build(
        model,
        optimizer=optimizer,
        gradients_accumulator=sync.DecayingTopKAccumulator(0.3),
        averaging_frequency=frequency,
        workers=workers,
        listeners=listener(on_round_end=lambda event: weights.append(flat(event.model))),
        **SHARED,
    )

    wrapper.fit(data)

    assert_close(weights, expected.rounds)
    residuals = expected.replicas() - expected.agreed
    for _ in range(200):  # The velocity runs out.
        expected.coast()
    error = (flat(model) - expected.agreed - residuals.mean(0)).abs().max()
    assert error <= residuals.abs().max() / 127


def test_a_long_epoch_sends_no_flush(build):
    model, steps = unpadded(4096).float(), 400
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    wrapper = build(model, optimizer=optimizer, transport="zmq", **SHARED)
    result = wrapper.fit(loader(2 * steps, 1, torch.float32))
    ring = steps * 2 * sum(each.nbytes for each in model.parameters())
    assert result.rounds == steps / 8
    assert ring / 2000 > result.bytes_sent > ring / 3000


def one_target(build, width, rounds):
    """The error that is left, where each worker reaches the optimum within a round."""
    torch.manual_seed(0)
    model, target = nn.Linear(1, width, bias=False), torch.randn(1, width)
    optimizer = torch.optim.SGD(model.parameters(), 0.3 * width)
    errors = []

    def note(event):
        errors.append((model.weight.T - target).norm().item() / target.norm().item())

    options = {
        "loss": nn.functional.mse_loss,
        "listeners": listener(on_round_end=note, on_fit_end=note),
    }
    wrapper = build(model, optimizer=optimizer, **options, **SHARED)
    wrapper.fit([(torch.ones(1, 1), target)] * 2 * 8 * rounds)
    return errors


def test_workers_that_all_make_the_same_correction_do_not_overshoot(build):
    errors = one_target(build, width=30, rounds=21)
    assert errors[-2] < 0.02
    assert max(errors) < 1.1


def test_a_long_fit_is_flushed_if_its_messages_have_fallen_far_behind(build):
    *_, before, after = one_target(build, width=10_000, rounds=21)
    assert after < 0.15 < 0.3 < before


def test_weights_that_no_worker_changes_keep_their_bits(build):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3))
    ids, before = torch.arange(64) % 5, model[0].weight.detach().clone()
    build(model, **SHARED).fit(DataLoader(TensorDataset(ids, ids % 3), 2), 2)
    assert torch.equal(model[0].weight[5:], before[5:])
    assert (model[0].weight[:5] != before[:5]).all()


@pytest.mark.parametrize(
    ("mode", "parts", "frequency"),
    [
        ("SHARED_GRADIENTS", {}, 8),
        ("CUSTOM", {"trainer_factory": SymmetricTrainerContext()}, 8),
        ("CUSTOM", {"gradients_accumulator": sync.DecayingTopKAccumulator(0.1)}, 8),
        ("SHARED_GRADIENTS", {"gradients_accumulator": sync.TopKAccumulator()}, 1),
        ("SHARED_GRADIENTS", {"threshold_algorithm": sync.AdaptiveThreshold()}, 1),
        ("AVERAGING", {}, 1),
    ],
)
def test_only_its_rounds_have_eight_steps_by_default(mode, parts, frequency):
    settings = with_default_frequency(Settings(training_mode=TrainingMode[mode]), parts)
    assert settings.averaging_frequency == frequency


def test_it_goes_on_from_a_run_that_top_k_has_stored(build, tmp_path):
    options = {"optimizer": adam, "checkpoints": tmp_path, **SHARED}
    first = build(model := network(), gradients_accumulator=sync.TopKAccumulator(), **options)
    before = first.fit(loader(400), max_batches=45).loss
    first.close()

    result = build(resumed := network(), **options).fit(loader(400), resume=True)

    assert (result.batches, result.rounds) == (55, 4)
    assert result.loss < before
    assert (flat(resumed) - flat(model)).norm() < (flat(network()) - flat(model)).norm()
