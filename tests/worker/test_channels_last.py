"""Training in the channels-last memory format."""

import pytest
import torch
from torch import nn

from paralleltrain import WorkerError
from tests.support.helpers import assert_close, network, optimizer_state
from tests.support.oracle import Simulation, cross_entropy_step


def test_channels_last_converts_weights_and_their_state_and_trains_alike(build):
    def make(model):
        return torch.optim.Adam(model.parameters(), 0.01, fused=True)

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(36, 3)).double()
    batches = [(torch.randn(4, 3, 5, 5).double(), torch.randint(3, (4,))) for _ in range(6)]
    expected, optimizer = Simulation(model, make, 1), make(model)
    cross_entropy_step(model, batches[0], optimizer)
    build(model, workers=1, optimizer=optimizer, channels_last=True).fit(batches[1:])

    expected.run(batches)
    for tensor in (model[0].weight, optimizer.state[model[0].weight]["exp_avg"]):
        assert tensor.stride() == (27, 1, 9, 3)
    assert_close(model.state_dict(), expected.model.state_dict())
    assert_close(optimizer_state(optimizer), optimizer_state(expected.optimizer))


def test_a_view_that_channels_last_breaks_is_explained(build, caplog):
    def loss(output, target):
        return output.view(len(output), -1).mean()

    wrapper = build(nn.Conv2d(3, 4, 3), fresh=True, loss=loss, workers=1, channels_last=True)
    with pytest.raises(WorkerError):
        wrapper.fit([(torch.randn(2, 3, 5, 5), torch.zeros(2))])
    assert "channels_last has converted your model" in caplog.text


def test_channels_last_needs_weights_to_convert(build):
    with pytest.raises(ValueError, match="no 4-D weights"):
        build(network(), channels_last=True)
