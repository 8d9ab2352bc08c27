"""What is known about joining each kind of request, from running some both joined and alone."""

import logging
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from paralleltrain.inference.requests import Request
from paralleltrain.inference.splitting import Layout, NotSplittableError, agree, find_layout

logger = logging.getLogger("paralleltrain")
_MOST_KINDS = 4096


class Coverage(NamedTuple):
    """What a batch is able to show. A trial vouches only for batches that show little more."""

    requests: int
    #: `squeeze()` gives a request of one sample another shape.
    has_single: bool
    #: Among equal samples, a model that mixes them goes unnoticed.
    is_varied: bool

    @classmethod
    def of(cls, requests: Sequence[Request]) -> "Coverage":
        return cls(len(requests), _has_single(requests), _is_varied(requests))

    def covers(self, requests: Sequence[Request]) -> bool:
        return (
            len(requests) <= 2 * self.requests
            and (self.has_single or not _has_single(requests))
            and (self.is_varied or not _is_varied(requests))
        )


class Trials:
    """Workers share this without a lock: at worst, a race repeats a trial."""

    def __init__(self) -> None:
        self._passed: dict[Hashable, tuple[Layout, Coverage]] = {}
        self._refused: set[Hashable] = set()
        self._has_warned = False

    def refuses(self, kind: Hashable) -> bool:
        return kind is None or kind in self._refused

    def layout_for(self, requests: Sequence[Request]) -> Layout | None:
        """None if these requests need a trial."""
        passed = self._passed.get(requests[0].kind)
        return passed[0] if passed and passed[1].covers(requests) else None

    def judge(
        self, requests: Sequence[Request], coverage: Coverage, joined: Any, alone: Sequence[Any]
    ) -> None:
        """Record that this kind may be joined, or raise NotSplittableError."""
        first, rows = requests[0], [request.rows for request in requests]
        layout = find_layout(joined, sum(rows), alone[0], first.rows)
        if not all(map(agree, alone, layout.split(joined, rows, first.device))):
            raise NotSplittableError("it answers them differently together than alone")
        if earlier := self._passed.get(first.kind):
            coverage = Coverage._make(map(max, coverage, earlier[1]))
        if len(self._passed) >= _MOST_KINDS:
            self._passed.clear()
        self._passed[first.kind] = layout, coverage

    def refuse(self, kind: Hashable, reason: str) -> None:
        if len(self._refused) >= _MOST_KINDS:
            self._refused.clear()
        self._refused.add(kind)
        self._passed.pop(kind, None)
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "ParallelInference runs some requests to this model one at a time, because %s. To "
                "have them joined, give inputs a first dimension of samples, and return only "
                "tensors in which each sample has its own row (from a Transformers decoder, with "
                "use_cache=False). Otherwise, use InferenceMode.SEQUENTIAL.",
                reason,
            )


def _has_single(requests: Sequence[Request]) -> bool:
    return any(request.rows == 1 for request in requests)


def _is_varied(requests: Sequence[Request]) -> bool:
    return not all(
        torch.equal(first[:1].expand_as(tensor), tensor)
        for request in requests
        for first, tensor in zip(requests[0].tensors, request.tensors, strict=True)
    )
