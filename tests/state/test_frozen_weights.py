"""Frozen weights exist once, however many workers there are."""

import os

import pytest
import torch
from torch import nn

from benchmarks import adapters


def test_frozen_weights_exist_once_for_all_workers_and_calls(build):
    def memory(width):
        model = nn.Sequential(nn.Linear(2000, width), nn.Linear(width, 4), nn.Linear(4, 2))
        model[:2].requires_grad_(False)
        data = [(torch.randn(2, 2000), torch.tensor([0, 1]))] * 4
        with build(model) as wrapper:
            wrapper.evaluate(data)
            sent = wrapper.fit(data, epochs=2, validation=data).bytes_sent
            caller, *workers = map(adapters.pss, (os.getpid(), *wrapper.worker_pids))
        return caller.shared_file + sum(map(sum, workers)), sent

    memory(10)  # Whatever a first fit imports.
    (small, few), (large, many) = memory(10), memory(10_000)
    assert (large - small) / (2000 * 10_000 * 4) == pytest.approx(1, abs=0.2)
    assert few == many


def test_frozen_weights_that_change_in_mid_fit_are_shared_afresh(build):
    def step(model, batch, optimizer):
        return model.weight[0, 0]

    def score_another(event):
        model.weight += 1
        seen.append(event.wrapper.predict([torch.eye(1, 200)])[0, 0].item())
        model.weight -= 1

    model, seen = nn.Linear(200, 200), []
    nn.init.ones_(model.weight.requires_grad_(False))
    nn.init.zeros_(model.bias)
    watch = type("Watch", (), {"on_epoch_end": staticmethod(score_another)})()
    assert build(model, train_step=step, listeners=watch).fit([0, 1], epochs=2).loss == 1
    assert seen == [2, 2]
