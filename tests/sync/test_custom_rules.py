"""Rules and trainer contexts of the user's own, written against public names only."""

import copy
import math
import threading

import pytest
import torch
from torch import nn

from paralleltrain import ParallelTrainError, TrainerContext, TrainingMode, WorkerError, sync
from tests.support.helpers import adam, assert_close, listener, loader, network, optimizer_state
from tests.support.oracle import Simulation, plain_loop
from tests.support.rule_oracles import flat, joined

CUSTOM = {"training_mode": TrainingMode.CUSTOM}


def rule(exchange, **members):
    return type("Mine", (sync.SyncRule,), {"exchange": exchange, **members})()


def context(create):
    return type("Mine", (TrainerContext,), {"create": create})()


def mean(self, round):
    round.group.all_reduce(round.local.mul_(round.group.share))
    round.agreed.copy_(round.local)


def test_averaging_can_be_written_as_a_rule(build, group):
    model, data = network(), loader(50)
    expected = Simulation(model, adam, group["workers"], 2).run(data)
    options = {"optimizer": adam, "averaging_frequency": 2, "average_updaters": True}
    wrapper = build(model, gradients_accumulator=rule(mean), **options, **CUSTOM, **group)
    wrapper.fit(data)
    assert_close(model.state_dict(), expected.model.state_dict())
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(expected.optimizer))


def test_ddp_can_be_written_as_a_rule(build):
    class Exact(sync.GradientRule):
        def combine(self, gradients, states, group):
            for gradient in gradients:
                gradient.copy_(sum(group.all_gather(gradient * group.share)))

    model, data = network(), loader(50)
    expected = copy.deepcopy(model)
    plain_loop(expected, adam(expected), joined(data, 3))
    build(model, optimizer=adam, workers=3, gradients_accumulator=Exact(), **CUSTOM).fit(data)
    assert_close(model.state_dict(), expected.state_dict())


def test_each_worker_runs_the_rule_made_for_it_and_keeps_its_state(build, transport):
    def exchange(self, round):
        round.state["sum"] += self.amount
        round.state["rounds"] = round.state.get("rounds", 0) + 1
        round.threshold = round.state["rounds"]
        parts = round.group.all_to_all([round.state["sum"]] * round.group.workers)
        round.local.copy_(round.agreed.copy_(sum(parts)))

    def create(self, rank, workers, accumulator):
        calls.append((rank, workers, accumulator))
        return rule(exchange, amount=10**rank, buffers=("sum",))

    calls, seen, given, model = [], [], sync.OneBitAccumulator(), network()
    wrapper = build(
        model,
        trainer_factory=context(create),
        gradients_accumulator=given,
        listeners=listener(False, on_round_end=lambda e: seen.append((e.threshold, e.density))),
        workers=3,
        transport=transport,
        **CUSTOM,
    )
    wrapper.fit(loader(24))
    wrapper.close()
    wrapper.fit(loader(4))

    assert calls == [(rank, 3, given) for rank in range(3)]
    assert flat(model).unique().tolist() == [333]
    assert seen == [(1, None), (2, None), (3, None)]


@pytest.mark.parametrize(
    ("exchange", "message"),
    [
        (lambda _, round: round.agreed.copy_(round.local), "agreed differs between workers"),
        (lambda _, round: round.agreed.fill_(math.nan), "made weights that are not finite"),
        (lambda _, round: setattr(round, "agreed", round.local), "Change it in place"),
        (lambda _, round: round.state.update(big=torch.ones(20_000)), "64 KiB.*`buffers`"),
        (
            lambda _, round: (
                sync.TopKAccumulator().exchange(round)
                if round.group.rank
                else round.group.all_gather(bytes(30))
            ),
            "Worker 1 .* A message of form 0 has 0 of 0 elements",
        ),
        (lambda _, round: round.group.rank and round.group.all_gather(1), "different calls"),
    ],
    ids=["disagrees", "nan", "rebinds", "hoards", "garbage", "lopsided"],
)
def test_a_faulty_rule_is_named(build, exchange, message):
    model = network()
    with pytest.raises(WorkerError, match=message):
        build(model, gradients_accumulator=rule(exchange), **CUSTOM).fit(loader(16))
    assert flat(model).isfinite().all()


@pytest.mark.parametrize(
    ("create", "options", "message"),
    [
        (lambda *_: rule(mean), {"training_mode": "shared_gradients"}, r"TrainingMode\.CUSTOM"),
        (lambda *_: None, CUSTOM, r"Mine\.create must return a sync\.SyncRule, not None"),
        (lambda *_: rule(mean, buffers="sum"), CUSTOM, "tuple of names"),
        (lambda _, rank, *__: [rule(mean), sync.OneBitAccumulator()][rank], CUSTOM, "only some"),
        (lambda _, rank, *__: rule(mean, buffers=("a",)[:rank]), CUSTOM, "different buffers"),
        (lambda *_: rule(mean, lock=threading.Lock()), CUSTOM, "sync rule cannot be pickled"),
    ],
)
def test_a_faulty_context_fails_in_build(build, create, options, message):
    with pytest.raises((TypeError, ValueError, ParallelTrainError), match=message):
        build(nn.Linear(1, 1), trainer_factory=context(create), **options)


def test_a_rule_that_never_agrees_on_anything_gets_a_warning(build, caplog):
    with build(
        network(), workers=1, gradients_accumulator=rule(lambda *_: None), **CUSTOM
    ) as wrapper:
        wrapper.fit(loader(8), epochs=2)
    assert caplog.text.count("Mine has not changed round.agreed") == 1
