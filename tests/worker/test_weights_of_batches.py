"""Batches count for what their loss is a mean over, so that together they act as one."""

import copy
import functools
import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from paralleltrain import DataError, StepResult, TrainingMode
from paralleltrain.listeners import ProgressPrinter
from tests.support.helpers import assert_close, assert_identical, momentum, network

CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 7.0], dtype=torch.float64)


def tokens(sizes=(6, 8, 5, 7), empty=None):
    """Batches of four tokens a sample, with more and more of them ignored."""
    generator, batches = torch.Generator().manual_seed(1), []
    for number, size in enumerate(sizes):
        inputs = torch.randn(size, 4, 5, generator=generator, dtype=torch.float64)
        labels = inputs[..., :3].argmax(-1)
        labels[torch.rand(size, 4, generator=generator) < number / 4] = -100
        labels[:, 0] = 1
        batches.append((inputs, labels.fill_(-100) if number == empty else labels))
    return batches


def joined(batches):
    return tuple(map(torch.cat, zip(*batches, strict=True)))


def by_token(output, labels, **options):
    return F.cross_entropy(output.flatten(0, 1), labels.flatten(), **options)


def masked(output, labels):
    mask = labels != -100
    return (output.square().sum(-1) * mask).sum() / mask.sum()


MEANS = {
    "ignored": by_token,
    "class weights": lambda o, y: F.cross_entropy(o.transpose(1, 2), y, CLASS_WEIGHTS),
    "smoothed": lambda o, y: 0.5 * by_token(o, y, label_smoothing=0.1),
    "two heads": lambda o, y: by_token(o, y) + 0.4 * by_token(-o, y),
    "a mended term": lambda o, y: masked(o, y) + by_token(o, y * 0 - 100).nan_to_num(),
    "mask": masked,
    "mask by means": lambda o, y: (o[..., 0] * (y >= 0)).mean() / (y >= 0).double().mean(),
    "selection": lambda o, y: o[y != -100].abs().mean(),
    "selected squares": lambda o, y: F.mse_loss(o[y >= 0], torch.ones_like(o[y >= 0])),
    "sum by a number": lambda o, y: by_token(o, y, reduction="sum") / int((y >= 0).sum()),
}
SUMS = {
    "torch's sum": lambda o, y: by_token(o, y, reduction="sum"),
    "sums": lambda o, y: by_token(o, y, reduction="none").sum() - 0.5 * torch.sum(o.exp()),
}
#: No joined batch has these, so they count by their samples.
OTHERS = {
    "root": lambda o, y: masked(o, y).sqrt(),
    "sum of means": lambda o, y: o.square().mean(0).sum(),
    "stack of means": lambda o, y: torch.stack([o[:, n].mean() for n in range(4)]).sum(),
    "each sample's": lambda o, y: sum(map(F.cross_entropy, o, y)) / len(o),
    "hardest": lambda o, y: o[:, 0, 0].topk(3).values.mean(),
    "covariance": lambda o, y: (o[:, 0].T @ o[:, 0]).square().mean(),
}


def stepped(model, loss, groups):
    """A copy after one step on each group of batches, joined, and the losses before those."""
    model, losses = copy.deepcopy(model), []
    optimizer = momentum(model)
    for inputs, labels in map(joined, groups):
        optimizer.zero_grad()
        losses.append(loss(model(inputs), labels))
        losses[-1].backward()
        optimizer.step()
    return model, [each.item() for each in losses]


@pytest.fixture
def here(here):
    return functools.partial(here, optimizer=momentum)


@pytest.mark.parametrize("name", [*MEANS, *SUMS])
def test_accumulated_batches_take_the_joined_batchs_step(here, name):
    model, data, loss = network(), tokens(), (MEANS | SUMS)[name]
    expected, (first, _) = stepped(model, loss, [data, data])
    wrapper = here(model, loss=loss, accumulate=4)
    scored = wrapper.evaluate(data)["loss"]
    history = wrapper.fit(data, 2).history

    assert_close(model.state_dict(), expected.state_dict())
    if name in MEANS:
        assert [scored, history[0]["loss"]] == pytest.approx([first] * 2, rel=1e-9)


@pytest.mark.parametrize("name", OTHERS)
def test_other_losses_count_by_their_samples(here, name):
    model, data, loss = network(), tokens(), OTHERS[name]
    expected = copy.deepcopy(model)
    mean = sum(loss(expected(x), y) * len(x) / 26 for x, y in data)
    mean.backward()
    momentum(expected).step()
    wrapper = here(model, loss=loss, accumulate=4)

    assert [wrapper.evaluate(data)["loss"], wrapper.fit(data).loss] == pytest.approx(
        [mean.item()] * 2
    )
    assert_close(model.state_dict(), expected.state_dict())


def test_a_penalty_on_the_weights_does_not_decide(here):
    model, data = network(), tokens()

    def penalised(model):
        return lambda o, y: model[0].weight.square().mean() + masked(o, y)

    expected = copy.deepcopy(model)
    inputs, labels = joined(data)
    (mean := penalised(expected)(expected(inputs), labels)).backward()
    momentum(expected).step()
    wrapper = here(model, loss=penalised(model), accumulate=4)
    assert [wrapper.evaluate(data)["loss"], wrapper.fit(data).loss] == pytest.approx(
        [mean.item()] * 2
    )
    assert_close(model.state_dict(), expected.state_dict())


def test_plain_means_keep_the_bits_of_counting_samples(here):
    data, models = tokens(), [network(dtype=torch.float32)] * 2
    data, models[1] = [(x.float(), x[..., :3].float()) for x, _ in data], copy.deepcopy(models[0])
    for model, weight in zip(models, (None, lambda batch: len(batch[0])), strict=True):
        here(model, loss=F.mse_loss, accumulate=3, batch_weight=weight).fit(data, 2)
    assert_identical(models[0].state_dict(), models[1].state_dict())


class OwnLoss(nn.Module):
    def __init__(self, loss=by_token):
        super().__init__()
        self.body, self.loss = network(), loss

    def forward(self, inputs, targets=None):
        logits = self.body(inputs)
        return logits, None if targets is None else self.loss(logits, targets)


def own_step(model, batch, optimizer):
    optimizer.zero_grad()
    loss = by_token(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize(
    ("loss", "is_own", "transport"),
    [
        (by_token, False, "shm"),
        (SUMS["sums"], False, "shm"),
        (by_token, True, "zmq"),
        (masked, True, "shm"),
        (SUMS["torch's sum"], True, "shm"),
    ],
)
def test_split_batches_accumulate_to_the_joined_one(synchronous, loss, is_own, transport):
    model, data = OwnLoss(loss), tokens((6, 8, 5, 7, 6, 6), empty=2)
    expected, _ = stepped(model.body, loss, [data[:3], data[3:]])
    wrapper = synchronous(
        model if is_own else model.body,
        loss=None if is_own else loss,
        optimizer=momentum,
        accumulate=3,
        transport=transport,
    )
    result = wrapper.fit(data)
    assert result.fallback is None
    assert math.isfinite(result.loss)
    assert_close(model.body.state_dict(), expected.state_dict())


@pytest.mark.parametrize("step", [None, own_step])
@pytest.mark.parametrize("mode", ["averaging", "joint steps"])
def test_workers_whole_batches_make_the_joined_batchs_step(build, mode, step):
    model, data = network(), tokens(empty=3)
    expected, losses = stepped(model, by_token, [data[:2], data[2:]])
    options = {"training_mode": TrainingMode.SYNCHRONOUS, "full_batch": False}
    options = {} if mode == "averaging" else options
    wrapper = build(model, loss=by_token, train_step=step, optimizer=momentum, **options)
    result = wrapper.fit(data)

    counts = [(joined(each)[1] != -100).sum().item() for each in (data[:2], data[2:])]
    mean = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
    assert result.loss == pytest.approx(mean)
    assert_close(model.state_dict(), expected.state_dict())
    inputs, labels = joined(data)
    assert wrapper.evaluate(data)["loss"] == pytest.approx(by_token(model(inputs), labels).item())


def test_a_split_train_step_reports_the_mean_over_tokens(synchronous):
    model, data = network(), tokens(empty=2)
    expected, losses = stepped(model, by_token, [[each] for each in data])
    result = synchronous(model, train_step=own_step, optimizer=momentum).fit(data)
    counts = [(labels != -100).sum().item() for _, labels in data]
    total = sum(loss * count for loss, count in zip(losses, counts, strict=True) if count)
    assert (result.loss, result.fallback) == (pytest.approx(total / sum(counts)), None)
    assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize(("loss", "is_stepped"), [(by_token, True), (masked, False)])
def test_a_batch_with_nothing_to_count_is_left_out(here, loss, is_stepped):
    model, data = network(), tokens(empty=1)
    # A plain loop steps on the zeros that cross_entropy gives, and would be ruined by 0 / 0.
    trained = data if is_stepped else [data[0], *data[2:]]
    expected, _ = stepped(model, loss, [[each] for each in trained])
    assert math.isfinite(here(model, loss=loss).fit(data).loss)
    assert_close(model.state_dict(), expected.state_dict())


def test_printed_means_are_over_the_tokens(here, capsys):
    model, data = network(), tokens(empty=2)
    inputs, labels = joined(data)
    still = torch.optim.SGD(model.parameters(), lr=0.0)
    here(model, loss=by_token, optimizer=still, listeners=ProgressPrinter(4)).fit(data)
    printed = re.findall(r"loss ([\w.]+)", capsys.readouterr().out)
    expected = [by_token(model(inputs), labels).item()] * 2
    assert list(map(float, printed)) == pytest.approx(expected, rel=1e-3)


def test_steps_and_metrics_of_evaluation_are_weighed_by_their_own_means(here):
    def right(output, labels):
        return (output.argmax(-1) == labels)[labels != -100].double().mean().item()

    def score(model, batch):
        loss = by_token(model(batch[0]), batch[1])
        return StepResult(loss.item(), metrics={"first": batch[0][:, 0, 0].mean()})

    model, data = network(), tokens(empty=2)
    inputs, labels = joined(data)
    assert here(model, eval_step=score).evaluate(data, [right]) == pytest.approx(
        {
            "loss": by_token(model(inputs), labels).item(),
            "first": inputs[:, 0, 0].mean().item(),
            "right": right(model(inputs), labels),
            "samples": 26,
        }
    )


def test_a_loss_that_cannot_be_looked_into_counts_its_labels(here):
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context, output, labels):
            with torch.enable_grad():
                loss = by_token(leaf := output.detach().requires_grad_(), labels)
            (context.gradient,) = torch.autograd.grad(loss, leaf)
            return loss.detach()

        @staticmethod
        def backward(context, gradient):
            return gradient * context.gradient, None

    model, data = OwnLoss(Fused.apply), tokens()
    expected, _ = stepped(model.body, by_token, [data])
    here(model, loss=None, accumulate=4).fit(data)
    assert_close(model.body.state_dict(), expected.state_dict())


def contrastive(output, _):
    return F.cross_entropy(output[:, 0] @ output[:, 1].T, torch.arange(len(output)))


@pytest.mark.parametrize(
    ("loss", "is_own", "cause"),
    [
        (SUMS["torch's sum"], False, "reduction"),
        (contrastive, False, "compares samples"),
        (contrastive, True, "compares samples"),
        (by_token, False, None),
    ],
)
def test_averaging_refuses_to_split_what_it_cannot_join(build, loss, is_own, cause):
    model, data = OwnLoss(loss), tokens()[3:]
    expected = copy.deepcopy(model.body) if cause else stepped(model.body, loss, [data])[0]
    given = {"model": model, "loss": None} if is_own else {"model": model.body, "loss": loss}
    wrapper = build(**given, optimizer=momentum, full_batch=True)
    if cause:
        with pytest.raises(DataError, match=f"{cause}.*default training mode"):
            wrapper.fit(data)
    else:
        wrapper.fit(data)
    assert_close(model.body.state_dict(), expected.state_dict())
