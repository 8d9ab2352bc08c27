"""What a checkpoint costs as a run goes on, and runs that change their optimizer's groups."""

import array
import errno
import functools
import os
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler

from paralleltrain import CheckpointError, load_weights
from paralleltrain import earlystopping as es
from paralleltrain.checkpoint import checkpoint, histories
from paralleltrain.listeners import CheckpointListener
from paralleltrain.serialization import tree
from tests.support.checkpoints import Counting, alone, saved
from tests.support.helpers import assert_close, assert_identical, listener, loader, network
from tests.support.oracle import cross_entropy_step
from tests.synchronous.cases import IN_THE_DRIVER


@pytest.fixture
def here(synchronous):
    return functools.partial(synchronous, **IN_THE_DRIVER)


def bytes_in(folder):
    stats = (each.stat() for each in folder.rglob("*") if each.is_file())
    return sum({each.st_ino: each.st_size for each in stats}.values())


def with_backbone():
    """One large frozen tensor, and small ones that are large together."""
    small = [nn.Linear(100, 100) for _ in range(4)]
    body = nn.Sequential(nn.Linear(5, 400), nn.Linear(400, 100), *small).requires_grad_(False)
    return nn.Sequential(body, nn.Linear(100, 3)).double()


class Perceptual(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Embedding(20_000, 3).double().requires_grad_(False)

    def forward(self, output, target):
        return nn.functional.mse_loss(output, self.features(target))


def test_frozen_weights_are_stored_once_and_each_checkpoint_is_whole(here, tmp_path):
    model, loss, run = with_backbone(), Perceptual(), tmp_path / "run"
    config = es.EarlyStoppingConfiguration.Builder().score_calculator(es.DataSetLoss(loader(8)))
    config = config.epoch_termination_conditions(es.MaxEpochs(3)).build()
    wrapper = here(model, loss=loss, checkpoints=(run, 1, None, None))
    best = es.EarlyStoppingParallelTrainer(config, wrapper, loader(8)).fit().best_model
    wrapper.fit(loader(8))
    frozen = sum(each.nbytes for each in (*model[0].parameters(), *loss.parameters()))
    assert len(saved(run)) == 8
    assert frozen < bytes_in(run) < 1.2 * frozen

    moved = alone(saved(run)[5], tmp_path / "moved")
    newest = saved(run)[-1]
    parts = map(safetensors.torch.load_file, newest.glob("model*.safetensors"))
    assert_identical({n: t for each in parts for n, t in each.items()}, dict(model.state_dict()))
    shutil.rmtree(run)
    resumed = here(with_backbone(), loss=(other := Perceptual()), checkpoints=moved)
    result = es.EarlyStoppingParallelTrainer(config, resumed, loader(8)).fit(resume=True)
    assert_identical(result.best_model.state_dict(), best.state_dict())
    assert_identical(other.state_dict(), loss.state_dict())


def test_a_teacher_outside_the_model_is_stored_once_at_most(here, tmp_path):
    def step(model, batch, optimizer):
        return cross_entropy_step(model, (batch[0], teacher(batch[0]).argmax(1)), optimizer)

    teacher = with_backbone()
    here(network(), train_step=step, checkpoints=(tmp_path, 1)).fit(loader(16))
    assert len(saved(tmp_path)) == 4
    assert bytes_in(tmp_path) < 1.2 * sum(each.nbytes for each in teacher.parameters())


@pytest.mark.parametrize("trouble", ["changed", "damaged", "no links"])
def test_only_what_is_identical_and_intact_is_linked(here, tmp_path, monkeypatch, trouble):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    wrapper = here(model := with_backbone(), checkpoints=tmp_path)
    wrapper.fit(loader(4))
    if trouble == "changed":  # No sum of the values would show this.
        model[0][1].weight.data[:2] = model[0][1].weight.data[:2].flip(0)
    elif trouble == "damaged":
        for path in saved(tmp_path)[0].glob("model-frozen-*"):
            path.write_bytes(path.read_bytes()[:-8] + bytes(8))
    else:
        monkeypatch.setattr(os, "link", refuse)
    wrapper.fit(loader(4))
    loaded = load_weights(with_backbone(), saved(tmp_path)[1])
    assert_identical(loaded.state_dict(), model.state_dict())
    links = sorted(each.stat().st_nlink for each in saved(tmp_path)[1].glob("model-frozen-*"))
    assert links == [1, 2 if trouble == "changed" else 1]


def test_a_checkpoint_encodes_little_of_a_long_history(here, tmp_path, monkeypatch):
    def counting_flatten(value, *rest):
        encoded[-1] += 1
        return flatten(value, *rest)

    def rewrite(event):
        encoded.append(0)
        if event.epoch == 60:
            counting.seen[1] = "rewritten"

    encoded, flatten, counting = array.array("q", [0]), tree.flatten, Counting()
    monkeypatch.setattr(tree, "flatten", counting_flatten)
    monkeypatch.setattr(histories, "SHORTEST_CHUNK", 4)
    saving = CheckpointListener(tmp_path, every_epochs=1, keep=2)
    wrapper = here(network(), listeners=(saving, counting, listener(on_epoch_end=rewrite)))
    history = wrapper.fit(loader(4), epochs=63).history
    assert sum(encoded[44:60]) < 1.3 * sum(encoded[4:20])
    early, late = ((each / "checkpoint.json").stat().st_size for each in saved(tmp_path))
    assert late < early + 400
    assert checkpoint.newest_outline(tmp_path)["record"]["history"] == history

    again = Counting()
    result = here(network(), listeners=(saving, again)).fit(loader(4), epochs=64, resume=True)
    assert (result.history[:63], again.seen[:63]) == (history, counting.seen)
    next(saved(tmp_path)[-1].glob("history-*")).write_text("[]")
    with pytest.raises(CheckpointError, match=r"history-.* altered"):
        checkpoint.read(saved(tmp_path)[-1])


def thaw(model, optimizer, scheduler, function=None):
    model[0].requires_grad_(True)
    weight, bias = model[0].named_parameters("0")
    optimizer.add_param_group({"params": [weight], "lr": 0.05, "initial_lr": 0.05})
    optimizer.param_groups[0]["params"].append(bias[1])
    optimizer.param_groups[0]["param_names"].append(bias[0])
    scheduler.base_lrs.append(0.05)
    scheduler.lr_lambdas.append(function or scheduler.lr_lambdas[0])


def half_frozen():
    torch.manual_seed(1)
    model = network()
    model[0].requires_grad_(False)
    optimizer = torch.optim.SGD(model[2].named_parameters("2"), lr=0.1, momentum=0.9)
    return model, optimizer, lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)


def thawing_run(build, folder, function=None, **limits):
    def at_epoch_end(event):
        if event.epoch == 0:
            thaw(*objects, function)

    model, optimizer, scheduler = objects = half_frozen()
    options = {"optimizer": optimizer, "scheduler": (scheduler, "step"), "checkpoints": folder}
    with build(model, listeners=listener(on_epoch_end=at_epoch_end), **options) as wrapper:
        wrapper.fit(loader(16), epochs=3, resume=True, **limits)
    return objects


@pytest.mark.parametrize("where", [IN_THE_DRIVER, {"workers": 2}], ids=["driver", "workers"])
def test_a_run_that_has_added_a_group_resumes(synchronous, tmp_path, caplog, where):
    model, optimizer, scheduler = objects = half_frozen()
    for epoch in range(3):
        for batch in loader(16):
            cross_entropy_step(model, batch, optimizer)
            scheduler.step()
        if epoch == 0:
            thaw(*objects)
    for limit in (6, 9, None):
        found = thawing_run(functools.partial(synchronous, **where), tmp_path, max_batches=limit)
    assert_close(found[0].state_dict(), model.state_dict())
    assert found[1].state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    assert not caplog.records


def test_groups_that_the_run_never_had_and_new_functions_are_refused(here, tmp_path):
    def in_groups(*layers):
        return lambda model: torch.optim.SGD([{"params": model[n].parameters()} for n in layers])

    here(network(), optimizer=in_groups(0, 2), checkpoints=tmp_path / "a").fit(loader(4))
    fewer = here(network(), optimizer=in_groups(0), checkpoints=tmp_path / "a")
    with pytest.raises(CheckpointError, match=r"held \[2, 2\] parameters, and now hold \[2\]"):
        fewer.fit(loader(4), resume=True)
    thawing_run(here, tmp_path / "b", lambda _: 1.0, max_batches=6)
    with pytest.raises(CheckpointError, match="add that group and its function before fit"):
        thawing_run(here, tmp_path / "b")


class Delayed(lr_scheduler.LRScheduler):
    """Like the warm-up wrappers that scripts copy, whose `state_dict` holds the inner scheduler."""

    def __init__(self, optimizer):
        self.after = lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
        self.after.outer = self
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            self.after.step()


def test_a_scheduler_within_a_scheduler_goes_on(here, tmp_path):
    for limit in (5, None):
        wrapper = here(network(), scheduler=(lambda o: Delayed(o), "step"), checkpoints=tmp_path)
        wrapper.fit(loader(32), max_batches=limit, resume=True)
    assert wrapper.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.8**6)
