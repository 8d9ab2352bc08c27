"""`summary`: a model's layers, and how many of their parameters train."""

from typing import NamedTuple

from torch import nn

from paralleltrain import checks
from paralleltrain.diagnostics import tables


class ParameterCounts(NamedTuple):
    total: int
    trainable: int
    frozen: int


def summary(model: nn.Module) -> ParameterCounts:
    """Print each layer with its own parameters, and return the totals. Tied ones count once."""
    checks.model(model)
    rows = [["Layer", "Type", "Shapes", "Trainable", "Frozen"]]
    seen: set[int] = set()
    trainable = frozen = 0
    for path, module in model.named_modules():
        own = list(module.parameters(recurse=False))
        if not own and next(module.children(), None) is not None:
            continue
        shapes, counts = [], {True: 0, False: 0}
        for parameter in own:
            if nn.parameter.is_lazy(parameter):
                shapes.append("lazy")
            elif id(parameter) in seen:
                shapes.append("tied")
            else:
                seen.add(id(parameter))
                shapes.append("x".join(map(str, parameter.shape)) or "scalar")
                counts[parameter.requires_grad] += parameter.numel()
        trainable, frozen = trainable + counts[True], frozen + counts[False]
        names = [path or "(model)", type(module).__name__, ", ".join(shapes)]
        rows.append([*names, f"{counts[True]:,}", f"{counts[False]:,}"])
    total = trainable + frozen
    print(tables.text(rows, left_columns=3))
    print(f"{total:,} parameters: {trainable:,} trainable, {frozen:,} frozen")
    return ParameterCounts(total, trainable, frozen)
