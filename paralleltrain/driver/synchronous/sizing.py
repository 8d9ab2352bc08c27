"""Choosing workers and threads from counts, not from a clock, so that a seed fixes the bits."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from paralleltrain.compat import operators
from paralleltrain.compat.compiled import eagerly
from paralleltrain.config.job_checks import check_memory
from paralleltrain.config.placement import Placement
from paralleltrain.config.sharing import can_share_weights
from paralleltrain.driver.synchronous.loading import ParallelLoading
from paralleltrain.errors import NotEnoughMemoryError
from paralleltrain.input.batches import leaves_of
from paralleltrain.kernels import matmul
from paralleltrain.serialization.tensors import is_dense
from paralleltrain.state.train_state import TrainState
from paralleltrain.worker.inputs import StepInputs

# Nominal seconds on one core: for an operator's call, a multiplication or addition, an element that
# an operator writes, a weight that workers exchange, and all else in a step on workers.
_CALL, _ARITHMETIC, _ELEMENT, _WEIGHT, _ROUND = 6e-6, 3e-11, 5e-10, 3e-9, 1e-3
# With n threads, an operator is taken to run n to this power times as fast.
_THREAD_EXPONENT = 0.87
# What loading takes, from a data set that is more than tensors: a sample, and each of its numbers.
_SAMPLE, _LOADED_ELEMENT = 2e-5, 3e-8
_START_SECONDS = 4.0
# Under compile(True), workers compile again, for their parts' shapes.
_COMPILE_SECONDS = 20.0
_LEAST_ROWS = 4
_LEAST_GAIN = 1.1


class StepCost(NamedTuple):
    calls: float
    arithmetic: float
    elements: float
    samples: float
    #: Nominal seconds for a data set that loads samples one by one.
    loading: float
    #: The batches that had been trained once it was counted.
    batches: float
    #: How many processes can load for the driver.
    loaders: float = 1
    #: Whether each worker would load only its own part.
    splits_loading: float = True
    #: Whether our kernels for matrix products gain more on the large ones than they cost on all.
    has_large_products: float = True

    def seconds(self, workers: int, threads: int, weights: float) -> float:
        """For the driver alone if `workers` is 0."""
        work = self.arithmetic * _ARITHMETIC + self.elements * _ELEMENT
        loaders = (workers if self.splits_loading else 1) if workers else self.loaders
        own = work / threads**_THREAD_EXPONENT
        exchange = _ROUND * math.log2(2 * workers) / 2 + weights * _WEIGHT if workers else 0
        return self.calls * _CALL + own / max(workers, 1) + self.loading / loaders + exchange


class Sizing:
    """Training stays in the driver until it has lost as much time as starting workers takes."""

    def __init__(self, state: TrainState, placement: Placement) -> None:
        """`placement` has a worker for each core."""
        self._state, self._widest = state, placement
        self._is_started = self.has_handed_over = False

    def counting(self) -> Callable[[StepInputs, ParallelLoading | None], Any] | None:
        """What to run the next step in, if that is the one to be counted."""
        return self._counting if self._state.step_cost is None else None

    def placement_to_start(self) -> Placement | None:
        placement, start, _ = self._choice()
        self._is_started = self._state.counters.all_batches >= start
        return placement if self._is_started else None

    def batches_until_change(self) -> float:
        """Until a step has been counted, until workers start, or until they take over."""
        if self._state.step_cost is None:
            return 1
        _, start, handover = self._choice()
        return (handover if self._is_started else start) - self._state.counters.all_batches

    def _choice(self) -> tuple[Placement | None, float, float]:
        """The best placement, and after how many batches it starts and takes over."""
        if self._state.step_cost is None:
            return None, math.inf, math.inf
        cost, cores = StepCost(*self._state.step_cost), self._widest.workers
        alone = cost.seconds(0, cores, 0)
        counts = range(2, min(cores, int(cost.samples) // _LEAST_ROWS) + 1)
        # Segments may be single steps, beside which a look at the weights takes long.
        if all(alone < cost.seconds(n, cores // n, 0) * _LEAST_GAIN for n in counts):
            return None, math.inf, math.inf
        job, optimizers = self._state.job, self._state.optimizers
        weights = sum(each.numel() for each in job.parameters() if each.requires_grad)
        # Replicas also copy their gradients twice, and each takes the whole optimizer step.
        weights *= 1 if can_share_weights(job, optimizers, self._widest) else 4
        for seconds, workers in sorted((cost.seconds(n, cores // n, weights), n) for n in counts):
            placement = replace(self._widest, devices=("cpu",) * workers, threads=cores // workers)
            if alone < seconds * _LEAST_GAIN:
                break
            with contextlib.suppress(NotEnoughMemoryError):
                if not self._is_started:
                    check_memory(job, self._state.optimizer, placement)
                start = cost.batches + _START_SECONDS / alone // 2
                start += _COMPILE_SECONDS // alone if job.compiler else 0
                return placement, start, start + math.ceil(_START_SECONDS / alone)
        return None, math.inf, math.inf

    @contextlib.contextmanager
    def _counting(self, inputs: StepInputs, loading: ParallelLoading | None) -> Iterator[None]:
        with eagerly(), _Counter() as counter:
            yield
        batches = self._state.counters.all_batches + inputs.batches
        counts = counter.calls, counter.arithmetic, counter.elements, inputs.samples
        cost = StepCost(*counts, 0, batches, has_large_products=counter.gain_on_products >= 0)
        if loading is not None:
            leaves = leaves_of([each.batch for each in inputs.parts])
            elements = sum(each.numel() for each in leaves if is_dense(each))
            cost = cost._replace(
                loading=inputs.samples * _SAMPLE + elements * _LOADED_ELEMENT,
                loaders=loading.processes,
                splits_loading=loading.fetcher.stacks_samples,
            )
        self._state.step_cost = list(cost)


def has_large_products(state: TrainState) -> bool:
    """They are taken to be, until a step has been counted."""
    return state.step_cost is None or bool(StepCost(*state.step_cost).has_large_products)


class _Counter(operators.OperatorMode):
    """Counts the forward pass. The backward pass is taken for twice as much."""

    calls = arithmetic = elements = gain_on_products = 0

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        output = result[0] if isinstance(result, tuple | list) and result else result
        if torch.is_grad_enabled() and isinstance(output, torch.Tensor) and not output.is_nested:
            self.calls += 3
            self.elements += 0 if operator.is_view else 3 * output.numel()
            arithmetic = _arithmetic(name := operators.name_of(operator), args, output)
            self.arithmetic += 3 * arithmetic
            if name in matmul.KERNELS:
                self.gain_on_products += matmul.net_gain(arithmetic // 2, output.dtype)
        return result


def _arithmetic(name: str, args: tuple[Any, ...], output: torch.Tensor) -> int:
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return 2 * output.numel() * args[-1].shape[-2]
    if name == "convolution":
        return 2 * output.numel() * math.prod(args[1].shape[1:])
    if name == "mkldnn_rnn_layer":
        return 2 * math.prod(output.shape[:2]) * (args[1].numel() + args[2].numel())
    return 4 * output.numel() * args[1].shape[-2] if "scaled_dot_product" in name else 0
