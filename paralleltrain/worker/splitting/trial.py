"""The trial: a step on a whole batch and on an uneven split of it, both undone, must agree."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from paralleltrain.compat.compiled import eagerly
from paralleltrain.compat.modules import own_parameters
from paralleltrain.errors import NotSplitError
from paralleltrain.input.batches import leaves_of, map_leaves, to_device
from paralleltrain.input.indices import Fetcher
from paralleltrain.input.positions import batch_checksum
from paralleltrain.input.seeds import seed_generators
from paralleltrain.job.job import Job
from paralleltrain.serialization import tree
from paralleltrain.state.model_state import ATTRIBUTE, SCALER, Key, ModelState
from paralleltrain.transport.tiered import on_this_host
from paralleltrain.worker.exchange import OutOfStepError, Tag
from paralleltrain.worker.inputs import Part, StepInputs
from paralleltrain.worker.output import refusing_writes, silenced
from paralleltrain.worker.side_effects import SideEffects
from paralleltrain.worker.splitting.comparison import (
    Effects,
    GradientSketches,
    Tolerance,
    difference,
    mean_gradients,
    sketch,
)
from paralleltrain.worker.splitting.late_rounds import direct_group
from paralleltrain.worker.splitting.method import Coverage, Method, Shapes, Sums
from paralleltrain.worker.splitting.precise import PreciseRehearsal
from paralleltrain.worker.splitting.rehearsal import Rehearsal, gradients_on_host
from paralleltrain.worker.splitting.steps import SplitStep
from paralleltrain.worker.strategies.replicated import Replicated

# The fewest rows that make two unequal parts of more than one row each.
_LEAST_ROWS = 5
# From so many elements for each sample, gathering the outputs costs more than a loss's own mean.
_LARGE_OUTPUT = 4096
# In a step's output, such as a count of samples. Others may differ in their last digit.
_WHOLE_NUMBER = re.compile(r"(?<![\w.:-])\d+(?![\w:]|\.\d)")
_LOSS_SCALE = "the GradScaler's state"


@dataclasses.dataclass
class Findings:
    """What a replica's trials have found. They outlast a call, unless the user changes the job."""

    steps: int = 0
    #: What the last trial's batch came from, and its form.
    data: Any = None
    #: None until one has been seen to be exact. Until then, worker 0 takes each batch whole.
    method: Method | None = None
    coverage: Coverage = dataclasses.field(default_factory=Coverage)
    #: The step of the last trial that confirmed the method.
    confirmed: int = 0
    #: Whether a part may be one row, which code that calls `squeeze()` gets wrong.
    allows_one_row: bool | None = None
    needs_all_rows: bool = False
    largest_gradient: float = 0.0


class Trial:
    """Loads each step's parts, after a trial if one is due. Raises NotSplitError if that fails.

    A trial is due at steps 1, 2, 4, 8 and so on, and at the first step on other data. A step that
    runs code which no trial has seen is taken again by new replicas, after a trial of all its rows.
    """

    def __init__(
        self,
        job: Job,
        state: ModelState,
        side_effects: SideEffects,
        strategy: Replicated,
        step: SplitStep,
        findings: Findings,
    ) -> None:
        assert job.splitter is not None
        self._job, self._splitter, self._state = job, job.splitter, state
        self._side_effects = side_effects
        self._strategy, self._exchange, self._step = strategy, strategy.exchange, step
        self._device, self._found = strategy.context.model_device, findings
        self._is_first, self._is_precise = True, False
        self._exchange.use_device(self._device, direct_group(strategy.context))
        step.whole_batch.method = findings.method or Method()
        step.whole_batch.coverage = findings.coverage
        # Elsewhere, the whole batch may not fit in one worker's memory.
        collective = strategy.context.collective
        is_on_cpu, is_one_host = self._device.type == "cpu", on_this_host(collective) is collective
        self._fits_all_rows = is_on_cpu and is_one_host
        # A device that runs out of memory only raises. Every worker must be on one.
        self._may_fit_all_rows = not is_on_cpu and (is_one_host or self._exchange.is_direct)

    @contextlib.contextmanager
    def around_step(self, inputs: StepInputs, fetcher: Fetcher | None) -> Iterator[None]:
        found, whole = self._found, self._step.whole_batch
        found.steps += 1
        has_method = found.method is not None
        is_demanded = inputs.seed in found.coverage.due
        is_due = is_demanded or found.steps.bit_count() == 1
        if self._is_first:
            self._side_effects.refuse_unsendable()
        load = self._load if self._job.transform_batch is None else self._load_whole
        load(inputs, fetcher)
        if self._is_first:
            data = fetcher, _form_of(inputs.parts[0].batch)
            is_due, found.data, self._is_first = is_due or data != found.data, data, False
        samples, workers = inputs.parts[0].whole_samples, self._exchange.workers
        is_untried = not found.method or (found.allows_one_row is None and samples < 2 * workers)
        # One sample is not split, so the trial can find only a model that writes to its weights.
        runs = workers > 1 and (is_due or is_untried if samples > 1 else is_due and is_untried)
        if is_due and fetcher and not fetcher.is_one_gather:
            self._check_loading(inputs, lambda: load(inputs, fetcher))
        if self._job.transform_batch is not None:
            self._transform(inputs, self._job.transform_batch, is_due)
            self._load(inputs, fetcher)
        if runs:
            whole.is_learning = True
            with (
                self._strategy.rehearsing(),
                self._exchange.through_host(),
                gradients_on_host(self._job.parameters() if self._job.train_step else ()),
                refusing_writes(),
            ):
                for number, part in enumerate(inputs.parts[: None if is_demanded else 1]):
                    self._run(inputs, fetcher, number, part.whole_samples, is_demanded)
            self._load(inputs, fetcher)
        # A step runs some code that its trial does not, such as a GradScaler's.
        self._exchange.seed, whole.is_learning = inputs.seed, not has_method
        with refusing_writes() if workers > 1 else contextlib.nullcontext():
            yield
        self._side_effects.check(thorough=is_due or runs)

    def _load(self, inputs: StepInputs, fetcher: Fetcher | None) -> None:
        least = (1 if self._found.allows_one_row else 2) if self._found.method else 1 << 62
        inputs.load_parts(fetcher, self._device, self._splitter, least)

    def _load_whole(self, inputs: StepInputs, fetcher: Fetcher | None) -> None:
        gather = functools.partial(self._exchange.values, Tag.BATCH)
        inputs.load_whole(fetcher, self._device, self._splitter, gather)

    def _transform(self, inputs: StepInputs, function: Callable[[Any], Any], is_due: bool) -> None:
        """Every worker transforms the whole batch, once, and must get the same."""
        is_shared = self._exchange.workers > 1
        with self._step.host_tensors, refusing_writes() if is_shared else contextlib.nullcontext():
            inputs.transform(function, self._device)
        # Other processors and GPUs may round differently.
        if is_due and is_shared and self._fits_all_rows:
            own = batch_checksum(inputs.parts[0].batch)
            if any(each != own for each in self._exchange.values(Tag.BATCH, own)):
                raise NotSplitError(
                    "Workers get different batches from transform_batch. Have it and the data "
                    "draw only from the global generators of torch, NumPy and Python."
                )
        inputs.keep_whole()

    def _check_loading(self, inputs: StepInputs, load: Callable[[], None]) -> None:
        first = batch_checksum(inputs.parts[0].batch)
        load()
        if batch_checksum(inputs.parts[0].batch) != first:
            raise NotSplitError(
                "The data set gives other samples when it is asked for the same ones again, so it "
                "has state, such as a position or a random generator of its own. Have it depend on "
                "the index and on the global generators alone, or give its DataLoader num_workers."
            )

    def _run(
        self,
        inputs: StepInputs,
        fetcher: Fetcher | None,
        number: int,
        samples: int,
        is_demanded: bool,
        more_rows: int = 0,
    ) -> None:
        """On the step's batch of that number."""
        workers, wants_all = self._exchange.workers, is_demanded or not self._found.method
        # The code that has demanded it may run for only a few of the rows.
        dares_all = is_demanded and self._may_fit_all_rows and not self._found.needs_all_rows
        if not (self._found.needs_all_rows or dares_all or (self._fits_all_rows and wants_all)):
            rows = min(max(math.ceil(samples / workers), _LEAST_ROWS) + more_rows, samples)
        else:
            rows = samples
        batch = inputs.first_rows(fetcher, self._splitter, rows, number)
        reference = self._reference(batch, rows, inputs.seed, dares_all or rows < samples)
        if reference is None:
            if dares_all:
                self._may_fit_all_rows = False
            else:  # A loss may count on the size of the batch.
                self._found.needs_all_rows = True
            return self._run(inputs, fetcher, number, samples, is_demanded)
        may_dare = rows < samples and self._may_fit_all_rows and not self._found.method
        if may_dare and not reference[0].is_telling:  # The first rows may have no labels.
            return self._run(inputs, fetcher, number, samples, is_demanded=True)
        if samples == 1 or not reference[0].is_telling:
            return None
        failure = None
        compare = functools.partial(self._compare, batch, rows, samples, inputs.seed, reference)
        if samples < 2 * workers and self._found.allows_one_row is not False:
            failure = compare(is_one_row=True)
            self._found.allows_one_row = failure is None
        if rows >= 4 and (failure or samples >= 2 * workers or not self._found.allows_one_row):
            failure = compare(is_one_row=False)
        if failure is not None and self._found.method and rows < samples and not more_rows:
            # Once in a while, rounding switches a maximum. With other rows, it will not again.
            return self._run(inputs, fetcher, number, samples, is_demanded, more_rows=1)
        if failure is not None and (rows >= 4 or not self._found.method):
            raise self._with_doubt(failure)
        self._found.confirmed = self._found.steps
        return None

    def _compare(
        self,
        batch: Any,
        rows: int,
        samples: int,
        seed: int,
        reference: tuple[Effects, Shapes],
        is_one_row: bool,
    ) -> NotSplitError | None:
        """A failure counts only if precise passes fail too, or cannot run."""
        failure = self._try_methods(batch, rows, is_one_row, seed, *reference)
        if failure is None or reference[0].is_double:
            return failure
        self._is_precise = True
        try:
            precise = self._reference(batch, rows, seed, may_fail=True)
            if precise is None and 2 * _LEAST_ROWS <= rows < samples:  # It needs twice the memory.
                batch, rows = self._splitter.cut(batch, rows, slice(0, rows // 2)), rows // 2
                precise = self._reference(batch, rows, seed, may_fail=True)
            if precise is None or not precise[0].is_telling:
                return failure
            return self._try_methods(batch, rows, is_one_row, seed, *precise)
        finally:
            self._is_precise = False

    def _with_doubt(self, failure: NotSplitError) -> NotSplitError:
        unchecked = self._found.steps - self._found.confirmed - 1
        if not (self._found.method and unchecked):
            return failure
        return NotSplitError(
            f"{failure.reason} The {unchecked} step(s) before this one had no trial, and may "
            "differ from a plain loop's."
        )

    def _reference(
        self, batch: Any, rows: int, seed: int, may_fail: bool
    ) -> tuple[Effects, Shapes] | None:
        """Worker 0 takes the step alone, and tells the others."""
        exchange, whole, own = self._exchange, self._step.whole_batch, None
        if exchange.rank == 0:
            exchange.is_alone, whole.shapes = True, Shapes()
            try:
                effects = self._pass(batch, rows, slice(0, rows), seed)
                own = [list(effects), vars(whole.shapes), list(whole.coverage.code)]
            except Exception:
                if not may_fail:
                    raise
            finally:
                exchange.is_alone = False
            self._side_effects.check(thorough=True)
        found = exchange.values(Tag.TRIAL, own)[0]
        if found is None:
            return None
        effects = Effects(*found[0])
        whole.coverage.code.update(found[2])
        has_stepped = any(effects.gradients) or _LOSS_SCALE in effects.values
        if self._job.train_step is not None and not has_stepped:
            raise NotSplitError(
                "The train_step did not step an optimizer of the Builder's, by its step() method "
                "and with gradients from backward(). Workers need that for each batch."
            )
        if effects.is_telling and not self._is_precise:
            self._found.largest_gradient = max(
                self._found.largest_gradient, effects.largest_gradient
            )
        return effects, Shapes(**found[1])

    def _try_methods(
        self, batch: Any, rows: int, is_one_row: bool, seed: int, effects: Effects, shapes: Shapes
    ) -> NotSplitError | None:
        """Adopt the first method that is exact if worker 0 has one row, or else a third."""
        first = 1 if is_one_row else max(rows // 3, 2)
        whole, failures = self._step.whole_batch, []
        before, methods = whole.method, self._methods(shapes, rows)
        for method in methods:
            whole.method = method
            try:
                parts = self._split_pass(batch, rows, first, seed)
            except OutOfStepError as error:
                failures.append(error.reason)
                continue
            finally:
                method.reference = None
            if self._state.scalers and not all(each.is_telling for each in parts[:2]):
                whole.method = before  # A part overflows at a lower loss scale than the whole.
                return None
            if (name := self._difference(effects, parts)) is None:
                self._found.method = method
                # A later batch may happen not to show what is wrong with those.
                whole.coverage.refuted += [m.name for m in methods[: len(failures)] if first > 1]
                return None
            failures.append(_what_differs(name))
        whole.method = before
        return NotSplitError(failures[0])

    def _methods(self, shapes: Shapes, rows: int) -> list[Method]:
        methods = [Method(sums=each, reference=shapes) for each in Sums]
        if self._job.train_step is None and self._job.loss is not None:
            size = sum(math.prod(each) for each in shapes.outputs if each is not None)
            is_second = shapes.is_loss_standard and size >= _LARGE_OUTPUT * rows
            methods.insert(is_second, Method(gathers=True, reference=shapes))
        return [each for each in methods if each.name not in self._found.coverage.refuted]

    def _split_pass(self, batch: Any, rows: int, first: int, seed: int) -> list[Effects]:
        exchange = self._exchange
        own = slice(first, rows) if exchange.rank == 1 else slice(0, first)
        try:
            effects = self._pass(batch, rows, own, seed, counts=exchange.rank == bool(own.start))
        except Exception as error:
            raise exchange.report_failure(raised_on_a_part(error)) from error
        return [Effects(*each) for each in exchange.values(Tag.TRIAL, list(effects))]

    def _difference(self, whole: Effects, parts: list[Effects]) -> str | None:
        if self._job.train_step is None:
            parts = [each._replace(gradients=mean_gradients(parts)) for each in parts[:2]]
        tolerance = Tolerance.of(whole.epsilon, self._device)
        scale = (whole if self._is_precise else self._found).largest_gradient
        found = (difference(whole, each, tolerance, scale) for each in parts[:2])
        return next(filter(None, found), None)

    def _pass(self, batch: Any, rows: int, own: slice, seed: int, counts: bool = True) -> Effects:
        batch = map_leaves(_copy, self._splitter.cut(batch, rows, own))
        part = Part(to_device(batch, self._device), (own.stop - own.start) * counts, rows)
        self._strategy.context.status.beat()
        seed_generators(seed)
        torch.manual_seed(seed + own.start + own.stop)
        self._exchange.seed = seed
        gradients = GradientSketches(self._job)
        kind = PreciseRehearsal if self._is_precise else Rehearsal
        rehearsal = kind(self._state, self._strategy.shared_weights, own, seed)
        with rehearsal.undone(), silenced() as said:
            with eagerly(), gradients.taken_early(), rehearsal, self._step.host_tensors:
                totals = self._step.rehearse(part, gradients.observe)
            tensors = {self._name(k): sketch(v) for k, v in rehearsal.changed_tensors().items()}
            values = {self._name(k): v for k, v in rehearsal.changed_values().items()}
        values["what the step prints"] = _WHOLE_NUMBER.findall(said.getvalue())
        metrics = {f"the reported {name}": value for name, value in totals.means().items()}
        return Effects(
            gradients.updates, metrics, tensors, tree.without_objects(values), rehearsal.epsilon
        )

    def _name(self, key: Key) -> str:
        if key[0] == SCALER:
            return _LOSS_SCALE
        if isinstance(key[0], int):
            return f"the optimizer's {key[2]} (optimizer {key[0]}, group {key[1]})"
        module = self._state.modules[key[1]]
        paths = (
            path
            for prefix, root in self._job.named_roots().items()
            for path, each in root.named_modules(prefix=prefix)
            if each is module
        )
        kind = "attribute" if key[0] == ATTRIBUTE else "buffer"
        kind = "parameter" if key[2] in own_parameters(module) else kind
        return f"the {kind} {next(paths)}.{key[2] or 'extra_state'}"


def raised_on_a_part(error: BaseException) -> str:
    text = str(error).rstrip(". \n")
    advice = (
        "Workers need batches with a row for each sample, and a step that takes any number of "
        "rows. What needs the whole batch can go in a collate_fn"
    )
    if "same device" in text or "should be the same" in text:
        advice = (
            "Each worker gets its batches on its own device, so remove calls such as "
            "x.to('cuda:0'), and create tensors on the batch's device"
        )
    return (
        f"On a part of a batch, the step raised {type(error).__name__}: {text}. {advice}; "
        'see "What falls back" in the manual.'
    )


def _what_differs(name: str) -> str:
    if name.startswith(("the reported", "what the step prints")):
        return (
            f"Something depends on the size of a part: {name} comes out otherwise when the batch "
            "is split. A sum() is the whole batch's, while len() is a part's, so take a mean()."
        )
    return (
        f"The step mixes the samples of a batch, or they are not on its first axis: {name} comes "
        "out otherwise when the batch is split. Move what mixes them into loss(f) or into "
        'transform_batch(f) or a collate_fn, or see "What falls back" in the manual.'
    )


def _form_of(batch: Any) -> list[Any]:
    return [(type(each), getattr(each, "ndim", None)) for each in leaves_of(batch)]


def _copy(leaf: Any) -> Any:
    """A step may change its batch in place."""
    return leaf.clone() if isinstance(leaf, torch.Tensor) and not leaf.requires_grad else leaf
