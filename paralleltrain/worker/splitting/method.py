"""The ways of splitting a step, of which the trial picks one that gives a plain loop's result."""

import enum
import json
from dataclasses import dataclass, field
from typing import Any


class Sums(enum.Enum):
    """Which calls of `sum()` give the whole batch's. `x.sum() / len(x)` needs the part's own."""

    ALL = enum.auto()
    DIFFERENTIABLE = enum.auto()
    NONE = enum.auto()


@dataclass
class Shapes:
    """What a pass over a whole batch has met, for a pass over a part to compare with."""

    #: By the place in the code, the sizes of what was summed there.
    sizes: dict[str, list[float]] = field(default_factory=dict)
    #: Of each leaf of the model's output and the target; None for one that is no tensor.
    outputs: list[Any] = field(default_factory=list)
    #: The loss came straight from one of torch's own loss functions.
    is_loss_standard: bool = False


@dataclass
class Method:
    #: The loss is given the whole batch's outputs. Otherwise each worker gives it its own, and
    #: means and sums are taken over all workers.
    gathers: bool = False
    sums: Sums = Sums.ALL
    #: While the trial tries this method, what it learns the rest from.
    reference: Shapes | None = None
    #: For each gathered leaf, the axis of the samples, if it has one.
    axes: list[int | None] = field(default_factory=list)

    @property
    def name(self) -> str:
        return "GATHERS" if self.gathers else self.sums.name


@dataclass
class Coverage:
    """What all trials so far have seen, of which one batch may show only some."""

    #: The calls of torch's functions, and the places where a sum was not zero or had several terms.
    code: set[str] = field(default_factory=set)
    #: The names of the methods that were not exact.
    refuted: list[str] = field(default_factory=list)
    #: By method and place, whether what is summed there is split; None if that varies.
    is_split: dict[str, bool | None] = field(default_factory=dict)
    #: By the place of a multiplication, the largest single number that it has had as a factor.
    factors: dict[str, float] = field(default_factory=dict)
    #: The seeds of the steps that have gone beyond all that, and so need a trial of their own.
    due: list[int] = field(default_factory=list)

    def encode(self) -> str:
        return json.dumps([sorted(self.code), self.refuted, self.is_split, self.factors, self.due])

    def restore(self, encoded: str) -> None:
        code, self.refuted, self.is_split, self.factors, self.due = json.loads(encoded)
        self.code = set(code)
