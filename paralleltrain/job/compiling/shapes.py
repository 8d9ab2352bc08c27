"""Which shapes of a region's inputs are worth a graph. It goes by counts, so a run repeats."""

import collections
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from paralleltrain.input.batches import leaves_of

#: The shape of each tensor among a call's inputs.
Shapes = tuple[tuple[int, ...], ...]
#: Each is the number of a tensor, and one of its axes.
Axes = frozenset[tuple[int, int]]

# Other shapes get their graph after so many steps, once they are in this share of all steps.
_LEAST_STEPS, _LEAST_SHARE = 8, 0.2


class Graph(NamedTuple):
    """It takes these shapes, with any size from 2 on the dynamic axes."""

    shapes: Shapes
    dynamic: Axes = frozenset()

    @property
    def key(self) -> Hashable:
        return tuple(
            tuple(None if (number, axis) in self.dynamic else n for axis, n in enumerate(shape))
            for number, shape in enumerate(self.shapes)
        )

    def takes(self, shapes: Shapes) -> bool:
        axes = _differing(self.shapes, shapes)
        if axes is None or not axes <= self.dynamic:
            return False
        return all(shapes[number][axis] > 1 for number, axis in self.dynamic)


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    leaves = leaves_of([*args, *kwargs.values()])
    return [each for each in leaves if isinstance(each, torch.Tensor) and not each.is_nested]


def shapes_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Shapes:
    return tuple([tuple(each.shape) for each in tensors_in(args, kwargs)])


class GraphChoice:
    """One graph for shapes that two steps in a row have had, and one for all others.

    It changes only between steps, as activation checkpointing must compute alike both times.
    """

    def __init__(self, first: Shapes) -> None:
        self._static: Graph | None = None
        self._dynamic: Graph | None = None
        self._first = self._last = first
        self._steps = 1
        #: The shapes that this step has had no graph for, in order.
        self._missed: dict[Shapes, None] = {}
        self._varied: collections.Counter[Axes] = collections.Counter()
        self._is_decided = False

    def graph_for(self, shapes: Shapes) -> Graph | None:
        """None to run eagerly."""
        if not self._is_decided:  # At a step's first call.
            self._is_decided, self._steps = True, self._steps + 1
            if self._static is None and self._dynamic is None and shapes == self._last:
                self._static = Graph(shapes)
            self._last = shapes
        if self._static is not None and shapes == self._static.shapes:
            return self._static
        if self._dynamic is not None and self._dynamic.takes(shapes):
            return self._dynamic
        self._missed[shapes] = None
        return None

    def end_step(self) -> None:
        missed, self._missed, self._is_decided = self._missed, {}, False
        if self._dynamic is not None:
            return
        usual = self._static.shapes if self._static else self._first
        for axes in filter(None, dict.fromkeys(_differing(usual, each) for each in missed)):
            self._varied[axes] += 1
        if missed and self._varied.total() >= max(_LEAST_STEPS, _LEAST_SHARE * self._steps):
            self._dynamic = Graph(usual, frozenset().union(*self._varied))


def _differing(first: Shapes, second: Shapes) -> Axes | None:
    """None if they differ in more than sizes."""
    if list(map(len, first)) != list(map(len, second)):
        return None
    pairs = enumerate(zip(first, second, strict=True))
    return frozenset(
        (n, axis) for n, (a, b) in pairs for axis in range(len(a)) if a[axis] != b[axis]
    )
