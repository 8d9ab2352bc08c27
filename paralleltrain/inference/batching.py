"""Answering requests of one kind in one forward pass, once a trial has shown that to be right."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from paralleltrain.inference.forms import own_copy
from paralleltrain.inference.requests import Request, join
from paralleltrain.inference.splitting import Layout, NotSplittableError, find_layout

logger = logging.getLogger("paralleltrain")
_MOST_KINDS = 4096

#: Runs a replica on inputs and named inputs.
Forward = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Coverage(NamedTuple):
    """What a batch is able to show. A trial counts only for batches that show little more."""

    requests: int
    #: `squeeze()` gives a request of one sample another shape.
    has_single: bool
    #: Among equal samples, a model that mixes them goes unnoticed.
    is_varied: bool

    def covers(self, requests: Sequence[Request]) -> bool:
        return (
            len(requests) <= 2 * self.requests
            and (self.has_single or not _has_single(requests))
            and (self.is_varied or not _is_varied(requests))
        )


class Batcher:
    """Knows which kinds one model can join. It has no lock: at worst, a race repeats a trial."""

    def __init__(self) -> None:
        self._passed: dict[Hashable, tuple[Layout, Coverage]] = {}
        self._refused: set[Hashable] = set()
        self._has_warned = False

    def refuses(self, kind: Hashable) -> bool:
        return kind is None or kind in self._refused

    def answer(self, forward: Forward, requests: Sequence[Request]) -> None:
        """Give each request its result or its error."""
        kind = requests[0].kind
        if len(requests) == 1 or self.refuses(kind):
            _answer_each(forward, requests)
        elif not (passed := self._passed.get(kind)) or not passed[1].covers(requests):
            self._run_trial(forward, requests)
        elif not self._answer_joined(forward, requests, passed[0]):
            # Halving finds a bad request in few passes, and mends a batch too large for memory.
            middle = len(requests) // 2
            self.answer(forward, requests[:middle])
            self.answer(forward, requests[middle:])

    def _answer_joined(self, forward: Forward, requests: Sequence[Request], layout: Layout) -> bool:
        try:
            results = layout.split(forward(*join(requests)), requests)
        except NotSplittableError as reason:
            self._refuse(requests[0].kind, str(reason))
            return False
        except BaseException:  # Whoever caused it meets it again, alone.
            return False
        for request, result in zip(requests, results, strict=True):
            request.result = result
        return True

    def _run_trial(self, forward: Forward, requests: Sequence[Request]) -> None:
        """Answer each alone, and see whether joining them would have given the same."""
        first, failure = requests[0], None
        try:
            # These come first, as a model may change its inputs in place.
            coverage = Coverage(len(requests), _has_single(requests), _is_varied(requests))
            joined = own_copy(forward(*join(requests)), first.device)
        except BaseException as error:
            failure = f"it raises {error!r} when they are joined"
        _answer_each(forward, requests)
        if any(request.error is not None for request in requests):
            return  # A bad request says nothing about the model.
        if failure is not None:
            return self._refuse(first.kind, failure)
        try:
            layout = find_layout(joined, requests)
        except NotSplittableError as reason:
            return self._refuse(first.kind, str(reason))
        except Exception as error:
            return self._refuse(first.kind, f"comparing its outputs raises {error!r}")
        if earlier := self._passed.get(first.kind):
            coverage = Coverage._make(map(max, coverage, earlier[1]))
        if len(self._passed) >= _MOST_KINDS:
            self._passed.clear()
        self._passed[first.kind] = layout, coverage

    def _refuse(self, kind: Hashable, reason: str) -> None:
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


def _answer_each(forward: Forward, requests: Sequence[Request]) -> None:
    for request in requests:
        try:
            request.result = own_copy(forward(request.inputs, request.named), request.device)
        except BaseException as error:
            request.error = error


def _has_single(requests: Sequence[Request]) -> bool:
    return any(request.rows == 1 for request in requests)


def _is_varied(requests: Sequence[Request]) -> bool:
    return not all(
        torch.equal(first[:1].expand_as(tensor), tensor)
        for request in requests
        for first, tensor in zip(requests[0].tensors, request.tensors, strict=True)
    )
