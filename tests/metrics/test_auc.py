"""The exact "auc" and "auprc" of `evaluate`, against scikit-learn."""

import math

import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import ReduceLROnPlateau

from paralleltrain import DataError, StepResult
from paralleltrain import earlystopping as es
from tests.support.helpers import loader, network, samples

SIZES = [7, 1, 12, 2, 30, 9]


class Scaled(nn.Module):
    """Its inputs are its logits."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, logits):
        return logits * self.scale


def either_loss(output, target):
    if output.shape[1:] == (2,):
        return functional.cross_entropy(output, target)
    return functional.binary_cross_entropy_with_logits(output.flatten(), target.float())


def scored():
    """Scores with many ties, and labels of which the first and third batch have one class."""
    labels = torch.randint(2, (sum(SIZES),))
    labels[:7], labels[8:20] = 0, 1
    return (torch.randn(len(labels)) + labels).round(), labels


def batches(*columns):
    return list(zip(*(each.split(SIZES) for each in columns), strict=True))


@pytest.mark.sampled("workers", [1, 2], [3])
@pytest.mark.parametrize("workers", [1, 2, 3])
def test_areas_are_those_of_the_whole_data(build, workers):
    wrapper, (scores, labels) = build(Scaled(), workers=workers, loss=either_loss), scored()
    auc, auprc = roc_auc_score(labels, scores), average_precision_score(labels, scores)
    offsets = torch.randint(-5, 5, scores.shape).float()
    for logits in (scores, scores[:, None], torch.stack([offsets, offsets + scores], 1)):
        data = batches(logits, labels)
        found = wrapper.evaluate(data, ["auc", "auprc"])
        assert found.keys() == {"loss", "samples", "auc", "auprc"}
        assert (found["auc"], found["auprc"]) == pytest.approx((auc, auprc), abs=1e-12)
        assert wrapper.evaluate(data, {"area": "auc"})["area"] == found["auc"]
        assert es.ROCScore(data).calculate_score(wrapper) == found["auc"]


def test_large_logits_do_not_tie(build):
    data = [(torch.tensor([20.0, 30.0, 40.0]), torch.tensor([0, 1, 1]))]
    assert build(Scaled(), loss=either_loss).evaluate(data, "auc")["auc"] == 1


def test_several_classes_beside_other_metrics(build):
    wrapper, (inputs, labels) = build(network()), samples(41)
    outputs = wrapper.model(inputs).detach()
    found = wrapper.evaluate(loader(41), ["accuracy", "auc"])
    wanted = roc_auc_score(labels, outputs.softmax(1), multi_class="ovr")
    assert found["auc"] == pytest.approx(wanted)
    assert found["accuracy"] == pytest.approx((outputs.argmax(1) == labels).double().mean())


def test_what_has_no_area(build):
    wrapper, (scores, labels) = build(Scaled(), loss=lambda output, _: output.mean()), scored()
    with pytest.raises(DataError, match="at least two classes"):
        wrapper.evaluate(batches(scores, labels * 0), ["auc"])
    scores[3] = math.nan
    assert math.isnan(wrapper.evaluate(batches(scores, labels), ["auc"])["auc"])
    with pytest.raises(ValueError, match="Did you mean 'auc'"):
        wrapper.evaluate(batches(scores, labels), ["AUC"])
    with pytest.raises(DataError, match=r"shapes do not fit.*TorchMetrics"):
        wrapper.evaluate([(torch.rand(4), torch.ones(3))], ["auc"])


def plateau(optimizer):
    return ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)


def test_a_plateau_scheduler_monitors_it(build):
    wrapper = build(Scaled(), loss=either_loss, scheduler=(plateau, "epoch", "val_auc"))
    scores, labels = scored()
    data = batches(scores, labels)
    history = wrapper.fit(data, 3, validation=data).history
    # Training only scales the scores, so the loss moves and the area does not.
    assert [each["val_auc"] for each in history] == pytest.approx(
        [roc_auc_score(labels, scores)] * 3
    )
    assert wrapper.scheduler.best == history[0]["val_auc"]
    assert wrapper.optimizer.param_groups[0]["lr"] == 0.1 / 4


def own_auc(model, batch):
    """Reports a stand-in for it, except where the batch has one class."""
    has_both = len(batch[1].unique()) == 2
    return StepResult(1.0, metrics={"auc": 0.25} if has_both else None)


def test_an_eval_steps_own_auc_comes_first(build):
    options = {"scheduler": (plateau, "epoch", "val_auc"), "eval_step": own_auc}
    wrapper, (scores, labels) = build(Scaled(), loss=either_loss, **options), scored()
    data, exact = batches(scores, labels), pytest.approx(roc_auc_score(labels, scores))
    found = wrapper.evaluate(data, {"auc": "auc", "exact": "auc"})
    assert (found["auc"], found["exact"]) == (0.25, exact)
    assert es.ROCScore(data).calculate_score(wrapper) == exact

    only_for_the_step = batches(scores, labels, labels)
    assert wrapper.evaluate(only_for_the_step, ["auc"])["auc"] == 0.25
    assert wrapper.fit(data, validation=only_for_the_step).history[0]["val_auc"] == 0.25
    with pytest.raises(DataError, match=r"'auprc' is not among eval_step's.*A batch must be"):
        wrapper.evaluate(only_for_the_step, ["auprc"])
