"""CNTK's 1-bit SGD."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from paralleltrain.sync.codecs import signs
from paralleltrain.sync.group import Group
from paralleltrain.sync.rule import GradientRule


@dataclass(frozen=True)
class OneBitAccumulator(GradientRule):
    """Sends the sign of every gradient, and two means for each row of a weight matrix.

    Each worker sums one stripe of the rows, and sends that on in the same form. What either
    rounding loses is added to the next step's.
    """

    buffers = ("residual", "stripe_residual")

    def combine(
        self,
        gradients: Sequence[torch.Tensor],
        states: Sequence[dict[str, torch.Tensor]],
        group: Group,
    ) -> None:
        stripes = _stripes([each.mul_(group.share) for each in gradients], group.workers)
        residuals = _stripes([state["residual"] for state in states], group.workers)
        messages = group.all_to_all(list(map(signs.encode, stripes, residuals)))
        own = stripes[group.rank]
        _sum_into(own, messages)
        second = _stripes([state["stripe_residual"] for state in states], group.workers)
        totals = group.all_gather(signs.encode(own, second[group.rank]))
        for stripe, message in zip(stripes, totals, strict=True):
            _sum_into(stripe, [message])

    def regroup(
        self, states: Sequence[dict[str, torch.Tensor]], workers: int
    ) -> list[dict[str, torch.Tensor]]:
        # The stripes move, and a worker reads only its own of the second residual.
        zeros = torch.zeros_like(states[0]["residual"])
        folded = [
            {"residual": each["residual"] + each["stripe_residual"], "stripe_residual": zeros}
            for each in states
        ]
        return super().regroup(folded, workers)


def _stripes(tensors: Sequence[torch.Tensor], workers: int) -> list[list[torch.Tensor]]:
    """For each worker, its rows of each tensor. A vector is one row."""
    stripes: list[list[torch.Tensor]] = [[] for _ in range(workers)]
    for tensor in tensors:
        if tensor.numel():
            rows = len(tensor) if tensor.dim() > 1 else 1
            width = tensor.numel() // rows
            # In the order of memory, so that any dense layout gives a view.
            matrix = tensor.as_strided((rows, width), (width, 1))
            for stripe, part in zip(stripes, matrix.tensor_split(workers), strict=True):
                if len(part):
                    stripe.append(part)
    return stripes


def _sum_into(matrices: Sequence[torch.Tensor], messages: Sequence[bytes]) -> None:
    for matrix in matrices:
        matrix.zero_()
    for message in messages:
        signs.add_decoded(message, matrices)
