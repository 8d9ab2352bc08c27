"""The three places where synchronous steps run, and a job that suits them all."""

import torch
from torch import nn

from tests.synchronous.cases import IN_THE_DRIVER, Case, network

PLACES = {
    "shared weights": {"workers": 3},
    "replicas": {"workers": 2, "transport": "zmq"},
    "driver": IN_THE_DRIVER,
}
CASE = Case(
    lambda: network(nn.Softsign(), nn.BatchNorm1d(8)),
    optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
)
