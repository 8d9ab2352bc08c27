"""How a loss has reduced its batch to one number, and how that carries through arithmetic."""

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from paralleltrain.metrics.late import Late, later, read_later

LOSSES = frozenset(
    getattr(functional, name)
    for name in dir(functional)
    if name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"
)
CLASS_LOSSES = (functional.cross_entropy, functional.nll_loss)
_ONE_VALUE_A_ROW = (
    functional.cosine_embedding_loss,
    functional.multi_margin_loss,
    functional.multilabel_margin_loss,
    functional.multilabel_soft_margin_loss,
    functional.triplet_margin_loss,
    functional.triplet_margin_with_distance_loss,
)


class Source(enum.IntEnum):
    """What has made a term. Of a loss's terms, those with the highest source speak for it."""

    SUM = enum.auto()
    #: Such as a root, or a ratio of two sums. The batch counts by its samples.
    OTHER = enum.auto()
    MEAN = enum.auto()
    LOSS = enum.auto()
    CLASS_LOSS = enum.auto()


class Reduction(NamedTuple):
    source: Source
    #: What a mean has divided by. None for a sum, and for what is neither.
    denominator: float | None = None
    is_sum: bool = False
    #: How many means were added up.
    terms: int = 1
    #: It has divided by zero in a way that also ruins the gradients.
    has_no_gradient: bool = False
    #: It is that of all workers' parts, and not of this worker's alone.
    is_joined: bool = False
    #: It went through `nan_to_num`, so with nothing to count it leaves the other terms as they are.
    is_mended: bool = False


OTHER = Reduction(Source.OTHER)
SUMMED = Reduction(Source.SUM, is_sum=True)


#: A `Reduction`, which is `Late` if it depends on a number on a device.
Term = Reduction | Late


class LateMean(Late):
    """That of a mean whose denominator, `count`, lies on a device, and is about `size` at most."""

    def __init__(self, source: Source, count: torch.Tensor, size: int, is_joined: bool) -> None:
        super().__init__(Reduction, source, read_later(count), False, 1, False, is_joined)
        self.count, self.size, self.is_joined = count.detach(), size, is_joined


def mean_over(source: Source, count: float | torch.Tensor, size: int) -> Term:
    if not isinstance(count, torch.Tensor):
        return Reduction(source, count)
    return Reduction(source, count.item()) if count.is_cpu else LateMean(source, count, size, False)


def count_in(reduction: Reduction | None, weight: float) -> float:
    """What a batch of that weight counts for, if this is its loss's."""
    return weight if reduction is None or reduction.denominator is None else reduction.denominator


def mended(term: Term) -> Term:
    return later(lambda own: own._replace(is_mended=True), term)


def added(terms: Sequence[Term]) -> Term | None:
    if len(terms) < 2:
        return terms[0] if terms else None
    return later(_added, *terms)


def _added(*given: Reduction) -> Reduction:
    terms: Sequence[Reduction] = given
    terms = [each for each in terms if not (each.is_mended and each.denominator == 0)] or terms
    if empty := [each for each in terms if each.denominator == 0]:  # One NaN makes the sum NaN.
        return max(empty, key=lambda each: each.source)
    source = max(each.source for each in terms)
    main = [each for each in terms if each.source == source]
    if not (means := [each for each in main if each.denominator is not None]):
        return main[0]
    count = sum(each.denominator or 0 for each in means)
    return means[0]._replace(denominator=count, terms=sum(each.terms for each in means))


def divided(term: Term, divisor: Any, samples: int) -> Term:
    is_on_host = not isinstance(divisor, torch.Tensor) or divisor.is_cpu
    divisor = float(divisor) if is_on_host else read_later(divisor.reshape(()))
    if isinstance(divisor, Late):
        divisor.has_divisor = True
    return later(_divided, term, divisor, samples)


def _divided(term: Reduction, divisor: float, samples: int) -> Reduction:
    if not math.isfinite(divisor) or (term.denominator is None and not term.is_sum):
        return term
    if term.is_sum:
        source = max(term.source, Source.MEAN)
        return Reduction(source, abs(divisor), False, 1, not divisor, term.is_joined)
    if 1 < term.terms == divisor == samples:  # The mean of each sample's own mean.
        return Reduction(term.source, samples, is_joined=term.is_joined)
    if term.source is Source.MEAN and term.denominator:  # As in `(x * mask).mean() / mask.mean()`.
        return term._replace(
            denominator=term.denominator * abs(divisor), has_no_gradient=not divisor
        )
    return term


def reduced(shape: Sequence[int], is_mean: bool, samples: int) -> Reduction:
    """The mean or the sum of all of a tensor."""
    if len(shape) == 2 and shape[0] == shape[1] != samples:  # A covariance, say.
        return OTHER
    return Reduction(Source.MEAN, math.prod(shape)) if is_mean else SUMMED


def reduction_named(options: dict[str, Any]) -> str:
    """By the arguments of one of torch's losses."""
    average, reduce = options.get("size_average"), options.get("reduce")
    if average is None and reduce is None:
        return options.get("reduction", "none")
    return "none" if reduce is False else "sum" if average is False else "mean"


def of_loss(function: Any, input: torch.Tensor, *others: Any, **options: Any) -> Term:
    """A call of one of torch's losses that reduces, as a TorchFunctionMode is given it."""
    source, count, size = counted_by(function, input, *others, **options)
    is_sum = reduction_named(options) == "sum"
    return Reduction(source, is_sum=True) if is_sum else mean_over(source, count, size)


def counted_by(
    function: Any, input: torch.Tensor, *others: Any, **options: Any
) -> tuple[Source, Any, int]:
    """For such a call: what its mean divides by, as a number or a tensor, and its labels."""
    has_classes = function in CLASS_LOSSES and not others[0].is_floating_point()
    weight, count = options.get("weight"), float(input.numel())
    if has_classes:
        labels = others[0]
        counted = labels != options["ignore_index"]
        if weight is not None and labels.is_cpu:
            counted = weight[labels[counted].long()].double()
        elif weight is not None:  # A selection's size would have to come from the device.
            counted = (weight[labels.long() * counted] * counted).double()
        return Source.CLASS_LOSS, counted.sum(), labels.numel()
    if function in CLASS_LOSSES:
        count /= input.shape[min(input.ndim - 1, 1)] or 1
    elif function is functional.ctc_loss:
        count = input.shape[1] if input.ndim == 3 else 1
    elif function in _ONE_VALUE_A_ROW or reduction_named(options) == "batchmean":
        count = len(input) if input.ndim > 1 else 1
    elif weight is not None and function in (functional.mse_loss, functional.l1_loss):
        return Source.LOSS, weight.sum(), input.numel()
    return Source.LOSS, count, input.numel()
