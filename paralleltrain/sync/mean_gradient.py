"""The mean of whole batches' gradients, as in DDP: for warm starts and `full_batch(False)`."""

from collections.abc import Sequence

import torch

from paralleltrain.sync.group import Group
from paralleltrain.sync.rule import GradientRule


class MeanGradient(GradientRule):
    def combine(
        self,
        gradients: Sequence[torch.Tensor],
        states: Sequence[dict[str, torch.Tensor]],
        group: Group,
    ) -> None:
        flat = torch.cat([each.reshape(-1) for each in gradients]).mul_(group.share)
        group.all_reduce(flat)
        parts = flat.split([each.numel() for each in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view(gradient.shape))
