"""The Builder's `metrics` are those of a plain loop's own outputs."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from paralleltrain import ParallelWrapper, StepResult, WorkerError
from paralleltrain.listeners.framework import Framework
from tests.support.helpers import adam, assert_close, listener, loader, network, samples
from tests.support.oracle import Simulation, cross_entropy_step
from tests.synchronous.cases import IN_THE_DRIVER, Counting, some_ignored

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def widest_margin(output, target):
    """No mean over samples, so it needs the whole batch."""
    return output.max() - output.min()


def is_first_class(output, target):
    return output.argmax(1) == 0


METRICS = ["accuracy", widest_margin, is_first_class]


def noting(figures, model, batch, optimizer):
    output, target = model(batch[0]), batch[1]
    optimizer.zero_grad()
    cross_entropy(output, target).backward()
    optimizer.step()
    hits, rows = (output.argmax(1) == target)[target != -100], len(target)
    figures.append(
        {
            "accuracy": (hits.double().mean().item(), len(hits)),
            "widest_margin": (widest_margin(output, target).item(), rows),
            "is_first_class": (is_first_class(output, target).double().mean().item(), rows),
        }
    )


def means_of(figures):
    def mean(pairs):
        return sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)

    return {name: mean([each[name] for each in figures]) for name in figures[0]}


def assert_has(found, wanted):
    assert {name: found[name] for name in wanted} == pytest.approx(wanted)


@pytest.mark.parametrize("where", [{"workers": 3}, IN_THE_DRIVER, slow({"workers": 5})], ids=str)
def test_rounds_and_epochs_have_them_with_no_other_forward_pass(synchronous, where):
    model, rounds, figures = Counting().double(), [], []
    batches, wanted = [some_ignored(size) for size in (13, 9, 4, 13, 7)], copy.deepcopy(model)
    watch = listener(False, on_round_end=rounds.append)
    result = synchronous(model, optimizer=adam, metrics=METRICS, listeners=watch, **where).fit(
        batches
    )
    optimizer = adam(wanted)
    for batch in batches:
        noting(figures, wanted, batch, optimizer)
    assert (result.fallback, model.calls) == (None, 5)
    assert_close(model.state_dict(), wanted.state_dict())
    assert_has(result.history[0], means_of(figures))
    for event, own in zip(rounds, figures, strict=True):
        assert_has(event.metrics, means_of([own]))


def test_with_averaging(build):
    model, data, figures = network(), loader(45), []
    Simulation(model, adam, 2, 2).run(data, step=functools.partial(noting, figures))
    result = build(model, optimizer=adam, metrics=METRICS, averaging_frequency=2).fit(data)
    assert_has(result.history[0], means_of(figures))


def test_validation_has_them_too_and_a_scheduler_may_monitor_them(here):
    schedule = functools.partial(torch.optim.lr_scheduler.ReduceLROnPlateau, mode="max")
    wrapper = here(
        model := network(), metrics={"right": "accuracy"}, scheduler=(schedule, None, "right")
    )
    assert wrapper.fit(loader(16)).history[0]["right"] == wrapper.scheduler.best
    (epoch,), (inputs, labels) = wrapper.fit(loader(16), validation=loader(9)).history, samples(9)
    assert epoch["val_right"] == pytest.approx((model(inputs).argmax(1) == labels).double().mean())


class TinyForCausalLM(nn.Embedding):
    def forward(self, tokens, labels=None):
        logits = super().forward(tokens)
        return {"logits": logits} | ({} if labels is None else {"loss": shifted(logits, labels)})


def shifted(output, labels):
    logits = output["logits"] if isinstance(output, dict) else output
    return cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("loss", [None, shifted], ids=["its own loss", "a loss that shifts"])
def test_a_language_model_is_scored_on_the_next_token(synchronous, loss):
    model = TinyForCausalLM(7, 7, _weight=torch.eye(7, dtype=torch.float64).roll(1, 1) * 9)
    tokens = (torch.arange(6)[:, None] + torch.arange(5)) % 7
    wrapper = synchronous(model, loss=loss, metrics="accuracy")
    result = wrapper.fit([{"tokens": tokens, "labels": tokens}] * 3)
    assert (result.fallback, result.history[0]["accuracy"]) == (None, 1)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"metrics": "auc"}, "every batch's outputs"),
        ({"metrics": "acuracy"}, "Did you mean"),
        ({"metrics": "accuracy", "train_step": cross_entropy_step}, "StepResult"),
    ],
)
def test_what_training_cannot_measure_is_refused(here, options, text):
    with pytest.raises(ValueError, match=text):
        here(network(), **options)


def test_another_frameworks_step_is_refused():
    config = ParallelWrapper.Builder(network()).optimizer(adam).metrics("accuracy").config
    with pytest.raises(ValueError, match="another framework"):
        ParallelWrapper.Builder.from_config(replace(config, framework=Framework())).build()


def test_a_name_cannot_be_the_losss_too(here):
    def loss(output, target):
        return StepResult(cross_entropy(output, target), metrics={"accuracy": 0})

    with pytest.raises(WorkerError, match="reports 'accuracy' too"):
        here(network(), loss=loss, metrics="accuracy").fit(loader(4))
