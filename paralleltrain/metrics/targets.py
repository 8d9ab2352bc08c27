"""Lining a model's output up with its target. `fix` is the advice that an error ends with."""

from typing import Any

import torch
from torch import nn

from paralleltrain.checks import describe
from paralleltrain.errors import DataError

#: The label that cross_entropy skips by default.
IGNORED_LABEL = -100

_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")

Pair = tuple[torch.Tensor, torch.Tensor]


def unfit(output: Any, target: Any, cause: str, fix: str) -> DataError:
    return DataError(
        f"The metric cannot compare the output, {describe(output)}, with the target, "
        f"{describe(target)}: {cause}. {fix}"
    )


def check_tensors(output: Any, target: Any, fix: str) -> Pair:
    if not isinstance(output, torch.Tensor) or not isinstance(target, torch.Tensor):
        raise unfit(output, target, "it compares two tensors", fix)
    return output, target


def is_causal(model: nn.Module) -> bool:
    """Whether it has a Transformers decoder, whose loss shifts the labels."""
    return any(type(each).__name__.endswith(_CAUSAL_ENDINGS) for each in model.modules())


def were_shifted(target: torch.Tensor, given: list[torch.Tensor]) -> bool:
    """Whether a loss was `given` each position's next label, perhaps with a last, ignored one."""
    following = target[..., 1:]
    padded = nn.functional.pad(following, (0, 1), value=IGNORED_LABEL)
    forms = following.flatten(), padded.flatten()
    return any(torch.equal(each.flatten(), form) for each in given for form in forms)


def next_tokens(output: torch.Tensor, target: torch.Tensor) -> Pair:
    """Each position's scores, and the label that follows it. A soft prompt comes before both."""
    return output[:, -target.shape[1] : -1].contiguous(), target[:, 1:].contiguous()


def columns_of(output: torch.Tensor, target: torch.Tensor, fix: str) -> Pair:
    """For regression: a row for each prediction, and a column for each of its values."""
    if output.numel() != target.numel():
        raise unfit(output, target, "they differ in size", fix)
    columns = output.shape[-1] if output.dim() > 1 else 1
    return output.reshape(-1, columns), target.reshape(-1, columns)


def class_axis(output: torch.Tensor, target: torch.Tensor, fix: str, tie: int | None = None) -> int:
    """The second or the last, whichever the labels lack. `tie` decides if both would do."""
    shape = output.shape
    candidates = {1, len(shape) - 1} if len(shape) > 1 else set()
    axes = [axis for axis in candidates if shape[:axis] + shape[axis + 1 :] == target.shape]
    if len(axes) == 1:
        return axes[0]
    if not axes:
        raise unfit(output, target, "their shapes do not fit", fix)
    if tie is None:
        raise unfit(output, target, "the classes could lie on its second axis or on its last", fix)
    return tie


def rows_of(output: torch.Tensor, target: torch.Tensor, fix: str) -> Pair:
    """A row of scores, and a label, for each prediction. One score in a row means two classes."""
    if output.numel() == target.numel():
        if output.dim() == 2 and output.shape[1] > 1:
            if not ((target.double().sum(1) - 1).abs() <= 0.01).all():
                raise unfit(output, target, "its rows do not sum to 1, as one-hot labels do", fix)
            return output, target.argmax(1)
        labels = target.reshape(-1)
        counted = labels != IGNORED_LABEL
        return output.reshape(-1, 1)[counted], (labels[counted] > 0.5).long()
    scores = output.movedim(class_axis(output, target, fix), -1).flatten(0, -2)
    counted = target.reshape(-1) != IGNORED_LABEL
    labels = target.reshape(-1)[counted].long()
    if len(labels) and not 0 <= labels.min() <= labels.max() < scores.shape[1]:
        raise unfit(output, target, f"a label is not from 0 to {scores.shape[1] - 1}", fix)
    return scores[counted], labels
