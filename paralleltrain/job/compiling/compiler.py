"""Running a job's regions compiled during its training steps, and at no other time."""

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn

from paralleltrain.compat import inductor
from paralleltrain.compat.compiled import plain_call, remove_marks
from paralleltrain.errors import ParallelTrainError
from paralleltrain.job.compiling.by_value import CodeByValue
from paralleltrain.job.compiling.regions import Survey, calls_replaced, kind_of, uncompiled_modules
from paralleltrain.job.compiling.shapes import GraphChoice, shapes_of, tensors_in

logger = logging.getLogger("paralleltrain")

# Beside one for each region, for modes and flags. Past that, a new case runs eagerly.
_SPARE_GRAPHS = 8
_NO_REGIONS = (
    "compile(True) has found nothing to compile, so the model runs as it is. It compiles modules "
    "that the step calls, which return no loss and hold no compiled layer, recurrent layer, sparse "
    "embedding or, where workers share a batch, batch norm. Group the other layers in a module."
)


@functools.lru_cache(256)
def _compiled_call(kind: Hashable, shapes: Hashable) -> Callable[..., Any]:
    """The process keeps these, so that a new replica finds the graphs of the one before."""
    return inductor.new_compiled_call()


class Compiler:
    """The first step runs eagerly, and shows what can be compiled."""

    def __init__(self) -> None:
        self._surveyed: list[nn.Module] = []
        self._calls: dict[nn.Module, Callable[..., Any]] = {}
        self._tensors: list[torch.Tensor] = []
        self._choices: list[GraphChoice] = []
        self._code = CodeByValue([])

    def __reduce__(self) -> Any:
        return type(self), ()  # Each process compiles for itself.

    @contextlib.contextmanager
    def step(self, roots: list[nn.Module], is_split: bool) -> Iterator[None]:
        if (modules := uncompiled_modules(roots)) != self._surveyed:
            survey = Survey(roots, is_split)
            with survey.watching(shapes_of):
                yield
            if survey.calls:
                self._plan(survey)
                self._surveyed = modules
        elif not self._calls:
            yield
        else:
            with self._compiling():
                yield

    def _plan(self, survey: Survey) -> None:
        regions, self._calls = survey.regions(), {}
        if not regions:
            logger.warning(_NO_REGIONS)
        choices: dict[Hashable, GraphChoice] = {}
        for region in regions:
            kind, first = kind_of(region), survey.calls[region]
            choice = choices.setdefault((kind, first), GraphChoice(first))
            call_for = functools.cache(lambda graph, kind=kind: _compiled_call(kind, graph.key))
            self._calls[region] = functools.partial(_call, region, choice, call_for)
        self._choices, self._code = list(choices.values()), CodeByValue(regions)
        modules = nn.ModuleList(regions)
        self._tensors = [*modules.parameters(), *modules.buffers()]

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        try:
            with (
                inductor.configured(len(self._calls) + _SPARE_GRAPHS),
                self._code.as_if_imported(),
                calls_replaced(self._calls),
            ):
                yield
        except Exception as error:
            if not inductor.is_compilers_error(error):
                raise
            raise ParallelTrainError(
                f"compile(True) has failed, so leave it off for this model or machine: {error}"
            ) from error
        finally:
            for choice in self._choices:
                choice.end_step()
            for tensor in self._tensors:
                if vars(tensor):
                    remove_marks(tensor)


def _call(
    region: nn.Module,
    choice: GraphChoice,
    call_for: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (
        torch.compiler.is_compiling()
        or (graph := choice.graph_for(shapes_of(args, kwargs))) is None
    ):
        return plain_call(region, *args, **kwargs)
    tensors = tensors_in(args, kwargs) if graph.dynamic else []
    for number, axis in graph.dynamic:
        inductor.mark_dynamic(tensors[number], axis)
    try:
        return call_for(graph)(region, *args, **kwargs)
    finally:
        for tensor in tensors:
            remove_marks(tensor)
