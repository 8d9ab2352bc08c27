"""`ParallelWrapper`, the public face of the engine."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from torch.utils.data import DataLoader

from paralleltrain import checks
from paralleltrain.builder import ConfigBuilder
from paralleltrain.checks import check_batches
from paralleltrain.compat.switches import without_stale_casts
from paralleltrain.config.placement import Placement
from paralleltrain.config.settings import Settings, WorkspaceMode
from paralleltrain.config.wrapper_config import WrapperConfig
from paralleltrain.diagnostics import advice
from paralleltrain.driver import broadcast
from paralleltrain.driver.driver import Driver
from paralleltrain.driver.fit import Fit, Limits, Request
from paralleltrain.driver.loops.rounds import PausedFit, Rounds, run_to_end
from paralleltrain.driver.loops.steps import Steps, check_batches_of_step, check_settings
from paralleltrain.driver.plan import Plan, prepare
from paralleltrain.errors import DataError, ParallelTrainError, WorkerError
from paralleltrain.input.loaders import check_rows_are_batches
from paralleltrain.input.seeds import ambient_seed
from paralleltrain.job.steps import StepResult
from paralleltrain.job.tasks import BatchPrediction, Collector, Evaluation, Prediction
from paralleltrain.launch.cluster.roles import Role
from paralleltrain.launch.nesting import refuse_in_worker
from paralleltrain.launch.waiting import waits_ended_by
from paralleltrain.listeners.base import Event, check_listeners
from paralleltrain.listeners.framework import Framework
from paralleltrain.optim import views
from paralleltrain.results import FitResult
from paralleltrain.state.train_state import TrainState

logger = logging.getLogger("paralleltrain")

_Result = TypeVar("_Result")


class Builder(ConfigBuilder):
    """Collects the settings of a ParallelWrapper. Each setting's method returns the Builder.

    A wrong setting raises ValueError or TypeError, in `build` at the latest.
    """

    def build(self, *, reuse: ParallelWrapper | None = None) -> ParallelWrapper:
        """Check the settings, and start the workers in the background.

        Args:
            reuse: A wrapper that you have finished with, and must not use again. It hands over
                its workers if they are on this machine and placed as wanted, and else is closed.
        """
        refuse_in_worker()
        if reuse is not None and not isinstance(reuse, ParallelWrapper):
            raise TypeError(f"reuse takes a ParallelWrapper, not {type(reuse).__name__}.")
        if reuse is not None:
            reuse._end_loop()
        if reuse is not None and reuse.is_distributed:  # Hosts meet anew for each wrapper.
            reuse.close()
            reuse = None
        return ParallelWrapper._create(self.config, reuse)


class ParallelWrapper:
    """Trains your own model on worker processes. Make one with `ParallelWrapper.Builder`.

    The workers stay warm between calls. They end with `close`, at the end of a `with` block,
    when the wrapper is garbage-collected, or with this process.
    """

    Builder = Builder

    _plan: Plan
    _state: TrainState
    _listeners: tuple[Any, ...]
    #: The Builder's, which `set_listeners` leaves in place.
    _checkpoints: tuple[Any, ...]
    _framework: Framework | None
    #: A rank that follows rank 0 has none.
    _driver: Driver
    _lock: threading.RLock
    _fit: Fit | None = None
    #: The user's own loop. To the driver, it is one call with all that its body calls.
    _loop: Steps | PausedFit | None = None
    _has_stepped = False
    #: From ending the fit of an iterator that was dropped, where nothing could be raised.
    _unraised: BaseException | None = None
    #: Since the current call began, which may be before it has a Fit.
    _stop_requested = False
    _in_call = False
    _is_relaying = False
    _calls_relayed = 0
    _close_after_call = False

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError("Use ParallelWrapper.Builder(model).optimizer(...).loss(...).build().")

    @classmethod
    def _create(
        cls, config: WrapperConfig, predecessor: ParallelWrapper | None = None
    ) -> ParallelWrapper:
        """A `predecessor` is closed, or hands over its workers. It must not be used again."""
        wrapper = cls.__new__(cls)
        wrapper._framework = config.framework
        if config.framework is not None:
            config.framework.check(config)
        wrapper._plan, wrapper._state = plan, state = prepare(config)
        wrapper._listeners, wrapper._checkpoints = config.listeners, config.checkpoints
        wrapper._lock = threading.RLock()
        if plan.role.follower:
            if predecessor is not None:
                predecessor.close()
            return wrapper
        pool = predecessor._driver.hand_over(plan.role.placement) if predecessor else None
        wrapper._driver = Driver(plan, state, pool)
        if plan.role.actors:
            plan.role.actors.start()
        return wrapper

    @property
    def model(self) -> nn.Module:
        """The model given to the Builder."""
        return self._state.job.model

    @property
    def ema_model(self) -> nn.Module | None:
        """A copy of the model, in evaluation mode, with the Builder's `ema`; None without that.

        It is current wherever the model is: between calls, and in a listener.
        """
        return None if self._state.job.ema is None else self._state.ema_model.get()

    @property
    def optimizer(self) -> Any:
        """The optimizer, or dict of them, with any factory called."""
        return self._state.optimizer

    @property
    def scheduler(self) -> Any:
        """The scheduler, or dict of them, with any factory called; None if there is none."""
        return self._plan.scheduling.scheduler

    @property
    def listeners(self) -> tuple[Any, ...]:
        """The listeners, in the order in which they are called."""
        return self._listeners

    @property
    def settings(self) -> Settings:
        """The Builder's plain settings, such as `averaging_frequency`, with their defaults."""
        return self._plan.settings

    @property
    def placement(self) -> Placement:
        """Where this machine's workers run: their `devices`, and the `threads` of each."""
        return self._role.placement if self._role.follower else self._driver.plan.role.placement

    @property
    def rank(self) -> int:
        """This process's rank under torchrun or SLURM, else 0. Only rank 0 should write files."""
        return 0 if self._role.rank is None else self._role.rank.number

    @property
    def is_distributed(self) -> bool:
        """Whether other ranks or hosts take part, through `cluster` or `listen`."""
        return self._role.rank is not None or self.placement.listening is not None

    @property
    def worker_pids(self) -> list[int]:
        """The workers' process ids by rank; empty while none runs."""
        return [] if self._role.follower else self._driver.worker_pids

    @property
    def server_pids(self) -> list[int]:
        """The process ids of the parameter servers on this host."""
        return [] if self._role.follower else self._driver.server_pids

    def fit(
        self,
        data: Iterable[Any],
        epochs: int | None = 1,
        *,
        validation: Iterable[Any] | None = None,
        max_batches: int | None = None,
        max_samples: int | None = None,
        max_steps: int | None = None,
        validate_every_steps: int | None = None,
        first_epoch: int | None = None,
        resume: bool = False,
    ) -> FitResult:
        """Train until the first limit is reached, or until `stop_fit`.

        If that is in the middle of a pass, the next fit on the same `data` object goes on from
        there, and counts the rest of the pass as its first epoch.

        Args:
            data: Any iterable of batches, even an endless one.
            epochs: Passes over the data; None for no bound.
            validation: Batches to evaluate after each epoch.
            max_batches: Stop after exactly this many batches.
            max_samples: Stop after exactly this many samples, cutting the last batch if need be.
            max_steps: Stop after exactly this many optimizer steps, of `accumulate` batches each.
            validate_every_steps: Also validate at the first round's end past each multiple of this.
            first_epoch: The number of this fit's first epoch, or with `resume`, of the run's.
                Unset, it is 0, but a fit of one epoch goes on from the wrapper's earlier epochs.
            resume: Go on from the newest checkpoint, if there is one. `epochs` and the limits are
                then totals for the whole run.

        Raises:
            ParallelTrainError: The model, optimizer and scheduler hold the last completed round.
        """
        request = self._request(
            data,
            epochs,
            validation,
            max_batches,
            max_samples,
            max_steps,
            validate_every_steps,
            first_epoch,
            resume,
        )
        name = self._call_name("fit", data, **vars(request.limits))
        return self._on_every_rank(name, lambda: self._run_fit(request), trains=True)

    def iterate(
        self,
        data: Iterable[Any],
        epochs: int | None = 1,
        *,
        validation: Iterable[Any] | None = None,
        max_batches: int | None = None,
        max_samples: int | None = None,
        max_steps: int | None = None,
        validate_every_steps: int | None = None,
        first_epoch: int | None = None,
        resume: bool = False,
        every_steps: int = 1,
    ) -> Rounds:
        """`fit`, with the same arguments, as an iterator of the events of its rounds.

        Training waits while the body of your loop runs, which may do all that a listener may.
        Leaving the loop ends the fit as `stop_fit` does, so no batch is lost.

        Args:
            every_steps: Give only the first round past each multiple of this, and train the
                others without a pause.
        """
        self._refuse_ranks("iterate")
        request = self._request(
            data,
            epochs,
            validation,
            max_batches,
            max_samples,
            max_steps,
            validate_every_steps,
            first_epoch,
            resume,
        )
        every_steps = checks.whole_number("every_steps", every_steps, 1)
        fit = PausedFit(
            self._events(replace(request, yield_every_steps=every_steps)), self.stop_fit
        )
        return Rounds(fit, lambda: self._call(may_nest=False, loop=fit), self._abandon_loop)

    def step(self, batch: Any, *more: Any) -> StepResult:
        """One step in the synchronous mode, in place of `zero_grad`, `backward` and `step`.

        Afterwards the model and optimizer are current, and you may use or change them as in a
        plain loop. The Builder's scheduler is stepped. Listeners, checkpoints and schedulers that
        count epochs are refused.

        Args:
            batch: A whole batch, as a DataLoader gives it.
            more: With `accumulate(n)`, the step's other batches. Only a wrapper's first step must
                have all n.

        Returns:
            The `loss` and `metrics` as floats, and as `weight` what the loss is a mean over. On a
            device in your own process, only reading one of them waits for it.
        """
        self._refuse_ranks("step")
        if self._framework is not None:
            raise ValueError(
                "step cannot call the hooks that from_lightning and from_hf_trainer need at the "
                "start of a fit and of each epoch. Use iterate, or fit."
            )
        check_settings(self._plan, self._state.job.is_exact, self._listeners, self._checkpoints)
        check_batches_of_step((batch, *more), self.settings.accumulate, not self._has_stepped)
        steps = self._loop if isinstance(self._loop, Steps) else Steps(self._driver, self._seed())
        with self._call(may_nest=False, loop=steps):
            result = steps.take((batch, *more))
            self._has_stepped = True
            if self.settings.workspace_mode is WorkspaceMode.NONE:
                steps.end()
        return result

    def evaluate(self, data: Iterable[Any], metrics: Any = ()) -> dict[str, Any]:
        """Score every sample once, in evaluation mode.

        Args:
            metrics: Each is a name ("accuracy", "auc", "auprc", "mae", "mse"), a function
                `f(output, target)` or a TorchMetrics object. A dict gives the keys of the result.

        Returns:
            `loss`, `samples`, and each metric.
        """
        evaluation = Evaluation(metrics, self._state.job)
        try:
            return self._run_task("evaluate", data, evaluation)
        except WorkerError as error:
            job = self._state.job
            unused = [name for name in ("train_step", "transform_batch") if getattr(job, name)]
            if error.traceback and unused and not job.eval_step:
                hint = f"Evaluation does not use your {unused[0]}. It may need eval_step(f)."
                error.args = (f"{error.args[0]}\n{hint}", *error.args[1:])
            raise

    def predict(self, data: Iterable[Any]) -> Any:
        """The model's outputs on the CPU, in input order, joined along the axis of the samples.

        A tuple or dict is joined part by part. Tensors whose other dimensions differ between
        batches give a list, with one tensor per sample.
        """
        return self._run_task("predict", data, Prediction())

    def predict_batches(self, data: Iterable[Any]) -> list[Any]:
        """Like `predict`, but a list with each batch's output as it is."""
        return self._run_task("predict", data, BatchPrediction())

    def run_on_rank_zero(self, name: str, action: Callable[[], _Result]) -> _Result:
        """Call `action`, which may use this wrapper, on rank 0 alone. Every rank must call this.

        Every rank gets the result, which may hold plain values and tensors, and the trained
        model. With no other ranks, this is just `action()`.

        Args:
            name: The same on every rank. Errors use it.
        """
        return self._on_every_rank(name, action, trains=True)

    def set_listeners(self, *listeners: Any) -> None:
        """Replace the listeners."""
        self._listeners = check_listeners(listeners)

    def stop_fit(self) -> None:
        """End the running fit, if any, after its current round. Safe from any thread."""
        self._stop_requested = True
        if (fit := self._fit) is not None:
            fit.stop()

    def close(self, *, keep_hosts: bool = False) -> None:
        """Stop any running fit, end the workers, and forget unfinished passes.

        It can be called again. A later call to `fit`, `evaluate` or `predict` starts new workers.

        Args:
            keep_hosts: Have each `paralleltrain worker` wait for the next wrapper, and not exit.
        """
        if checks.flag("keep_hosts", keep_hosts) and not self._role.follower:
            self._driver.note_interruption()
        self._close(at_once=False)

    def __enter__(self) -> ParallelWrapper:
        return self

    def __exit__(self, _: object = None, error: BaseException | None = None, *__: object) -> None:
        is_success = error is None or (isinstance(error, SystemExit) and not error.code)
        if not is_success and not self._role.follower:
            self._driver.note_interruption()
        self._close(at_once=error is not None)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ParallelWrapper belongs to its own process; use its model instead")

    @property
    def _role(self) -> Role:
        return self._plan.role

    def _close(self, at_once: bool) -> None:
        self._close_after_call = True
        self.stop_fit()
        if not self._lock.acquire(timeout=self.settings.timeout):
            raise ParallelTrainError(
                "Another thread is still using this wrapper. It will close when that call ends."
            )
        try:
            if self._in_call or self._is_relaying:
                return
            self._close_after_call = False
            if self._role.follower:
                self._role.follower.close(at_once)
                return
            try:
                self._end_loop()
                self._raise_unraised()
            except Exception:
                if not at_once:  # It must not hide the exception that has ended a `with` block.
                    raise
            finally:
                self._driver.close()
                if self._role.actors:
                    self._role.actors.close()
        finally:
            self._lock.release()

    def _request(
        self,
        data: Iterable[Any],
        epochs: int | None,
        validation: Iterable[Any] | None,
        max_batches: int | None,
        max_samples: int | None,
        max_steps: int | None,
        validate_every_steps: int | None,
        first_epoch: int | None,
        resume: bool,
    ) -> Request:
        if isinstance(epochs, DataLoader):
            raise TypeError("fit takes batches and then epochs. Pass validation=loader by name.")
        if hasattr(epochs, "__len__") and hasattr(data, "__len__"):
            raise TypeError(
                "fit takes batches and then epochs, not inputs and then targets. "
                "Pass DataLoader(TensorDataset(inputs, targets), batch_size=64)."
            )
        if isinstance(resume, str | os.PathLike):
            raise TypeError("resume takes True or False. Give the directory to checkpoints(...).")
        given = {"epochs": epochs, "max_batches": max_batches, "max_samples": max_samples}
        given["max_steps"] = max_steps
        limits = Limits(
            *(
                math.inf if n is None else checks.whole_number(name, n, 1)
                for name, n in given.items()
            )
        )
        _check_data(data, validation, limits)
        if validate_every_steps is not None and validation is None:
            raise ValueError("validate_every_steps needs validation=... Add that, or leave it out.")
        if validate_every_steps is not None:
            checks.repeatable("With validate_every_steps, the validation data", validation)
        return Request(
            data,
            limits,
            validation,
            checks.flag("resume", resume),
            self._seed(),
            checks.count_or_none("validate_every_steps", validate_every_steps),
            None if first_epoch is None else checks.whole_number("first_epoch", first_epoch, 0),
            self._framework,
        )

    def _seed(self) -> int:
        return ambient_seed() if self.settings.seed is None else self.settings.seed

    def _run_fit(self, request: Request) -> FitResult:
        with self._call(may_nest=False):
            return run_to_end(self._events(request))

    def _events(self, request: Request) -> Generator[Event, None, FitResult]:
        self._fit = fit = Fit(
            self, self._driver, lambda: self._checkpoints + self._listeners, request
        )
        try:
            if self._stop_requested:
                fit.stop()
            return (yield from fit.run())
        finally:
            self._fit = None

    def _refuse_ranks(self, method: str) -> None:
        if self._role.rank is not None and not self._is_relaying:
            raise ParallelTrainError(
                f"With cluster(...), a loop over {method} must run on rank 0 alone. Put it in a "
                "function, and have every rank pass that to run_on_rank_zero."
            )

    def _end_loop(self) -> None:
        if (loop := self._loop) is not None and not self._in_call:
            with self._call(may_nest=False, loop=loop):
                loop.end()

    def _abandon_loop(self) -> None:
        try:
            self._end_loop()
        except BaseException as error:
            logger.error("Ending the fit of a loop over iterate has raised %r.", error)
            self._unraised = error

    def _raise_unraised(self) -> None:
        if (error := self._unraised) is not None:
            self._unraised = None
            raise error

    def _run_task(self, call: str, data: Iterable[Any], collector: Collector) -> Any:
        def run() -> Any:
            with self._call(may_nest=True), views.evaluating(self._state.optimizers):
                seed = self._seed() if self._fit is None else self._fit.seed
                self._driver.run_task(data, seed, collector)
            return collector.result()

        check_batches(data)
        check_rows_are_batches(data)
        advice.on_loader(data, call)
        action = functools.partial(self._with_hooks, run) if call == "evaluate" else run
        return self._on_every_rank(self._call_name(call, data), action, trains=False)

    def _with_hooks(self, evaluate: Callable[[], Any]) -> Any:
        if self._framework is None or (self._fit is not None and self._fit.workers_busy):
            return evaluate()
        with self._driver.noticing_changes() if self._fit else contextlib.nullcontext():
            return self._framework.evaluate(evaluate)

    def _call_name(self, method: str, data: Any, **limits: float) -> str:
        return method if self._role.rank is None else broadcast.call_name(method, data, **limits)

    def _on_every_rank(self, name: str, action: Callable[[], _Result], trains: bool) -> _Result:
        """Rank 0 does `action`, with any calls within it. Every rank gets its outcome."""
        if self._role.rank is None:
            return action()
        with self._exclusively():
            if self._is_relaying:
                return action()
            self._is_relaying = True
            self._calls_relayed += 1
            call = broadcast.Call(name, self._calls_relayed, trains)
            try:
                if self._role.follower:
                    return broadcast.receive(
                        self._role.follower.next_announcement(), call, self._state
                    )

                def whole() -> _Result:
                    try:
                        return action()
                    finally:
                        self._end_loop()

                return broadcast.run_and_send(whole, call, self._state, self._announce)
            finally:
                self._is_relaying = False
                if self._close_after_call:
                    self.close()

    def _announce(self, payload: bytes) -> None:
        if not self._driver.worker_pids:  # A failure has sent the other ranks away.
            self._driver.begin_call()
        self._driver.announce(payload)

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise ParallelTrainError(
                "Another thread is using this wrapper. Wait for it, or build one for each thread."
            )
        try:
            # Tensors made in inference mode could not be trained afterwards.
            is_threaded = torch.autograd.is_multithreading_enabled()
            with (
                torch.inference_mode(False),  # This turns autograd's threads on, too.
                torch.autograd.set_multithreading_enabled(is_threaded),
                without_stale_casts(),
            ):
                yield
        finally:
            self._lock.release()

    @contextlib.contextmanager
    def _call(self, may_nest: bool, loop: Steps | PausedFit | None = None) -> Iterator[None]:
        """A call that trains ends any loop of the user's, unless it is a turn of that `loop`."""
        with self._exclusively():
            if not self._in_call:
                if not may_nest and self._loop is not loop:
                    if isinstance(self._loop, PausedFit):
                        self._loop.was_displaced = True
                    self._end_loop()
                self._raise_unraised()
                self._stop_requested = False
                with (
                    waits_ended_by(
                        lambda: self._close_after_call or (self._stop_requested and not may_nest)
                    ),
                    self._outermost_call(loop),
                ):
                    yield
            elif may_nest and self._fit is not None and not self._fit.workers_busy:
                yield
            else:
                raise ParallelTrainError(
                    "This wrapper is in the middle of another call. A listener may call "
                    "evaluate and predict, unless it sets needs_weights = False, but not fit."
                )

    @contextlib.contextmanager
    def _outermost_call(self, loop: Steps | PausedFit | None) -> Iterator[None]:
        self._in_call = True
        try:
            if self._loop is None:
                if self._role.actors:
                    self._role.actors.wait_until_placed()
                self._driver.begin_call()
                self._loop = loop
            yield
        except BaseException as error:
            self._driver.note_interruption()
            if isinstance(error, WorkerError) and self.settings.channels_last:
                advice.on_failure_in_channels_last(str(error))
            raise
        finally:
            self._in_call = False
            if self._loop is None or not self._loop.is_open:
                self._loop = None
                self._driver.end_call()
            if self._close_after_call:
                self.close()
            elif self._loop is None and self.settings.workspace_mode is WorkspaceMode.NONE:
                self._driver.free_memory()


def _check_data(data: Any, validation: Any, limits: Limits) -> None:
    check_batches(data)
    check_rows_are_batches(data)
    if validation is not None:
        check_batches(validation, "validation")
        check_rows_are_batches(validation, "validation")
        if isinstance(validation, list | tuple) and any(
            isinstance(each, DataLoader) for each in validation[:1]
        ):
            raise TypeError("validation takes one loader. Call evaluate on others in a listener.")
        with contextlib.suppress(TypeError, NotImplementedError):
            if len(validation) == 0:
                raise DataError("The validation data is empty. Give it batches, or leave it out.")
    if limits.epochs == 1 or min(limits.batches, limits.samples, limits.steps) < math.inf:
        return
    # With no bound on epochs, the fit simply ends with a generator of training batches.
    if inspect.isgenerator(data) and limits.epochs < math.inf:
        name = "data"
    elif inspect.isgenerator(validation) and not inspect.isgenerator(data):
        name = "validation"
    else:
        return
    raise DataError(
        f"{name} is a generator, which can be read only once, but every epoch reads it. "
        "Pass a DataLoader, a list, or an object whose __iter__ starts afresh."
    )
