"""The optimizers, losses and scores that go by a name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from paralleltrain import earlystopping as es
from paralleltrain import optim
from paralleltrain.metrics import roc, scores

OPTIMIZERS: dict[str, type[torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adadelta": torch.optim.Adadelta,
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
    "ftrl": optim.FTRL,
    "lazy_adam": optim.LazyAdam,
}

LOSSES: dict[str, Callable[..., torch.Tensor]] = {
    "cross_entropy": functional.cross_entropy,
    "nll": functional.nll_loss,
    "mse": functional.mse_loss,
    "l1": functional.l1_loss,
    "huber": functional.huber_loss,
    "bce": functional.binary_cross_entropy,
    "bce_with_logits": functional.binary_cross_entropy_with_logits,
}

#: Each takes the validation data.
SCORES: dict[str, Callable[[Any], es.ScoreCalculator]] = {
    "loss": es.DataSetLoss,
    **{name: partial(es.ClassificationScore, metric=name) for name in scores.CLASSIFICATION},
    **{name: partial(es.ROCScore, metric=name) for name in roc.METRICS},
    **{name: partial(es.RegressionScore, metric=name) for name in scores.REGRESSION},
}
