"""Answering requests of one kind, in one forward pass where that is known to be right."""

from collections.abc import Sequence

from paralleltrain.inference.forms import own_copy
from paralleltrain.inference.replicas import Replica
from paralleltrain.inference.requests import Request, join
from paralleltrain.inference.splitting import Layout, NotSplittableError
from paralleltrain.inference.trials import Coverage


def answer_all(replica: Replica, requests: Sequence[Request]) -> None:
    """Give each request its result or its error."""
    if len(requests) == 1 or replica.trials.refuses(requests[0].kind):
        for request in requests:
            _answer_alone(replica, request)
    elif (layout := replica.trials.layout_for(requests)) is None:
        _answer_on_trial(replica, requests)
    elif not _answer_joined(replica, requests, layout):
        # Halving finds a bad request in few passes, and also mends a batch too large for memory.
        middle = len(requests) // 2
        answer_all(replica, requests[:middle])
        answer_all(replica, requests[middle:])


def _answer_alone(replica: Replica, request: Request) -> None:
    try:
        request.result = replica.answer(request)
    except BaseException as error:
        request.error = error


def _answer_joined(replica: Replica, requests: Sequence[Request], layout: Layout) -> bool:
    first, rows = requests[0], [request.rows for request in requests]
    try:
        results = layout.split(replica.forward(*join(requests)), rows, first.device)
    except NotSplittableError as reason:
        replica.trials.refuse(first.kind, str(reason))
        return False
    except BaseException:  # Whoever caused it meets it again, alone.
        return False
    for request, result in zip(requests, results, strict=True):
        request.result = result
    return True


def _answer_on_trial(replica: Replica, requests: Sequence[Request]) -> None:
    """Answer each alone, and see whether joining them would have given the same."""
    first, joined, failure = requests[0], None, None
    try:
        # These come first, as a model may change its inputs in place.
        coverage = Coverage.of(requests)
        joined = own_copy(replica.forward(*join(requests)), first.device)
    except BaseException as error:
        failure = f"it raises {error!r} when they are joined"
    for request in requests:
        _answer_alone(replica, request)
    if any(request.error is not None for request in requests):
        return  # A bad request says nothing about the model.
    if failure is None:
        alone = [request.result for request in requests]
        try:
            return replica.trials.judge(requests, coverage, joined, alone)
        except NotSplittableError as reason:
            failure = str(reason)
        except Exception as error:
            failure = f"comparing its outputs raises {error!r}"
    replica.trials.refuse(first.kind, failure)
