"""Between machines, gradients travel during the backward pass, and the result is the same."""

import contextlib
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import zmq
from torch import nn
from torch.utils.checkpoint import checkpoint
from zmq.utils import garbage

from paralleltrain.diagnostics.timing import PhaseTimer
from paralleltrain.state.layout import Entry
from paralleltrain.state.model_state import PARAMETER
from paralleltrain.transport import keys
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.tcp import TcpCollective
from paralleltrain.transport.tiered import TieredCollective
from paralleltrain.transport.zeromq import ZeroMQCollective
from paralleltrain.worker.exchange import Exchange, Tag
from paralleltrain.worker.strategies import overlapped_mean
from paralleltrain.worker.strategies.gradient_mean import versions_of
from paralleltrain.worker.strategies.overlapped_mean import OverlappingAverager
from tests.support.faults import Armed, die, is_first_time
from tests.synchronous.cases import Case, assert_same, network
from tests.synchronous.test_on_devices import JOBS, assert_trained, plain_loop

HOSTS, LAYERS, WIDTH = 3, 6, 2000


class Rank:
    """The only worker of a host. Its layers each multiply by a vector."""

    def __init__(self, collective, handles):
        self.collective, self.exchange = collective, Exchange(collective)
        self.weights = [nn.Parameter(torch.ones(WIDTH).double()) for _ in range(LAYERS)]
        named = {(PARAMETER, str(number)): each for number, each in enumerate(self.weights)}
        entries = [Entry.of(*each) for each in named.items()]
        given = {"status": mock.Mock(), "timer": PhaseTimer(torch.device("cpu"))}
        arguments = named, entries, None, collective, self.exchange, None
        self.average = OverlappingAverager(*arguments, **given)
        self.average.add_hooks(handles)

    def backward(self, loss):
        for each in self.weights:
            each.grad = None
        before = versions_of(self.weights)
        with self.average.collecting():
            self.average.overlap()
            loss.backward()
        self.average(before)
        return [each.grad for each in self.weights]


@pytest.fixture
def on_every_rank(short_folder, monkeypatch):
    monkeypatch.setattr(overlapped_mean, "_LEAST_BYTES", 1)
    secret, context, deadline = keys.new_secret(), zmq.Context(), time.monotonic() + 60

    def on_wait():
        assert time.monotonic() < deadline

    def join(rank):
        between[rank].connect(rank, [Address("127.0.0.1", each.port) for each in between])
        local = ZeroMQCollective(0, context, [f"ipc://{short_folder}/{rank}"], on_wait)
        return TieredCollective(local, between[rank], [1] * HOSTS, rank)

    between = [TcpCollective(secret, "127.0.0.1", on_wait) for _ in range(HOSTS)]
    with ThreadPoolExecutor(HOSTS) as threads, contextlib.ExitStack() as handles:
        ranks = [Rank(each, handles) for each in threads.map(join, range(HOSTS))]
        yield lambda function: list(threads.map(function, ranks))
    for each in ranks:
        each.collective.close()
    context.destroy()
    garbage.gc.stop()


def test_later_layers_travel_once_while_the_first_is_still_at_work(on_every_rank):
    # A reduce-scatter and an all-gather each send all but the host's own share.
    layer_bytes = 2 * WIDTH * 8 * (HOSTS - 1) / HOSTS

    def train(rank):
        def linger(_):
            deadline = time.monotonic() + 30
            while rank.collective.bytes_sent < (LAYERS - 1.5) * layer_bytes:
                assert time.monotonic() < deadline
                time.sleep(0.001)

        hidden = rank.weights[0] * rank.collective.rank
        hidden.register_hook(linger)
        for each in rank.weights[1:]:
            hidden = hidden * each
        return rank.backward(hidden.sum()), rank.collective.bytes_sent

    for gradients, sent in on_every_rank(train):
        torch.testing.assert_close(gradients, [torch.ones(WIDTH).double()] * LAYERS)
        assert sent == pytest.approx(LAYERS * layer_bytes, rel=0.05)


def erratic_loss(weights, seed, rank, exchange=None):
    """Each worker has its own layers, order and pauses. All make equally many exchanges."""
    dice, hidden = random.Random(f"{seed} {rank}"), torch.linspace(0, 1, WIDTH).double()
    hidden = hidden.requires_grad_() + rank
    steps = [*dice.choices(weights[:-1], k=dice.randint(1, 8)), *["exchange"] * (seed % 3)]
    dice.shuffle(steps)
    for step in steps:
        if isinstance(step, str):
            hidden = hidden.clone()
            if exchange:
                hidden.register_hook(lambda _: exchange.gather(Tag.BATCH_NORM_BACKWARD) and None)
        elif dice.random() < 0.3:  # Such a weight gets its gradient in several parts.
            hidden = checkpoint(lambda x, w=step: (x * w).sin(), hidden, use_reentrant=True)
        else:
            hidden = (hidden * step).sin()
        if dice.random() < 0.5:
            hidden.register_hook(lambda _: time.sleep(0.003))
    return hidden.sum()


def test_any_passes_give_every_worker_the_mean(on_every_rank):
    for seed in range(18):
        weights = [nn.Parameter(torch.ones(WIDTH).double()) for _ in range(LAYERS)]
        for rank in range(HOSTS):
            (erratic_loss(weights, seed, rank) / HOSTS).backward()

        def train(rank, seed=seed):
            loss = erratic_loss(rank.weights, seed, rank.collective.rank, rank.exchange)
            return rank.backward(loss)

        first, *others = on_every_rank(train)
        torch.testing.assert_close(first, [each.grad for each in weights], rtol=0, atol=1e-14)
        torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("accumulated", (1, 2)), pytest.param("train_step", (2, 1, 1), marks=pytest.mark.slow)],
)
def test_hosts_give_a_plain_loops_result(cluster, name, sizes):
    model, options, batches = JOBS[name].made(6)
    wrapper = cluster.build(model, *sizes, **options, averaging_frequency=None)
    for part in (batches[:4], batches[4:]):
        assert wrapper.fit(part).fallback is None
    assert_trained(wrapper, plain_loop(name))


def arming(marker, driver):
    """Runs on a worker as it unpickles the job. The first to make its ninth offer dies in it."""
    usual, calls = OverlappingAverager._offer, iter(range(1 << 30))

    def dying(*given):
        if next(calls) >= 8 and is_first_time(marker):
            die()
        return usual(*given)

    if os.getpid() != driver and not marker.exists():
        OverlappingAverager._offer = dying
    return Armed()


def test_a_death_while_gradients_travel_loses_nothing(cluster, tmp_path):
    case = Case(lambda: network(nn.Linear(8, 20000), nn.Tanh(), nn.Linear(20000, 8)))
    model, options, batches = case.made(16)
    options |= {"loss": Armed(arming, tmp_path / "died", os.getpid()), "averaging_frequency": None}
    result = cluster.build(model, 1, 1, **options).fit(batches)
    assert (result.worker_failures, result.fallback) == (1, None)
    assert_same(model, case.plain_loop(16)[0])
