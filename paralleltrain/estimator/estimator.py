"""`Estimator`, each of whose calls is one call of a ParallelWrapper, and `train_and_evaluate`."""

import contextlib
import functools
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from paralleltrain import checks
from paralleltrain.checkpoint.locations import newest_checkpoint
from paralleltrain.errors import DivergedError
from paralleltrain.estimator import inputs, predicting
from paralleltrain.estimator.arguments import ModeKeys, UserFunction, by_name, listed, seeded
from paralleltrain.estimator.building import WrapperCache, builder_for
from paralleltrain.estimator.config import RunConfig
from paralleltrain.estimator.directory import ModelDirectory, SavedWeights, folder_for
from paralleltrain.estimator.hooks import (
    HookListener,
    SessionRunHook,
    StopAtStepHook,
    check_hooks,
    fails_on_nan,
    last_step_of,
    with_defaults,
)
from paralleltrain.estimator.job_file import job_for
from paralleltrain.estimator.placement import placement_calls
from paralleltrain.estimator.spec import EstimatorSpec, EvalSpec, TrainSpec, loss_with_tensors
from paralleltrain.estimator.warm_start import WarmStartSettings, warm_start_for
from paralleltrain.listeners.base import Event, Listener
from paralleltrain.wrapper import Builder, ParallelWrapper

logger = logging.getLogger("paralleltrain")

_Path = str | os.PathLike[str]
_Hooks = Sequence[SessionRunHook] | None
_Keys = Sequence[str] | None
#: An evaluation's scores, and what each exporter returned.
_Outcome = tuple[dict[str, Any], list[Any]]
_InputFn = Callable[..., Iterable[Any]]


class Estimator:
    """Trains, evaluates and predicts with what `model_fn` builds. The weights live in `model_dir`.

    The workers stay warm between calls. They end with `close`, at the end of a `with` block,
    when the Estimator is garbage-collected, or with this process.

    Args:
        model_fn: Returns an EstimatorSpec, once for each call. It gets those that it declares of
            `features` and `labels` (a first batch), `mode`, `params` and `config`.
        warm_start_from: A path or WarmStartSettings, for as long as there is no checkpoint.
    """

    def __init__(
        self,
        model_fn: Callable[..., EstimatorSpec],
        model_dir: _Path | None = None,
        config: RunConfig | None = None,
        params: Mapping[str, Any] | None = None,
        warm_start_from: _Path | WarmStartSettings | None = None,
    ) -> None:
        offered = ("features", "labels", "mode", "params", "config")
        self._model_fn = UserFunction("model_fn", model_fn, offered)
        self._params = by_name("params", params)
        config = RunConfig() if config is None else checks.instance("config", config, RunConfig)
        job = job_for(config)
        self._placement = placement_calls(config, job)
        warm_start = warm_start_for(warm_start_from, job)
        self._directory = ModelDirectory(folder_for(model_dir, config), warm_start)
        self._config = config.replace(model_dir=self._directory.path)
        self._workers = WrapperCache(config)

    @property
    def model_dir(self) -> str:
        """The folder of the checkpoints and summaries."""
        return os.fspath(self._directory.path)

    @property
    def config(self) -> RunConfig:
        """The RunConfig, with `model_dir` filled in."""
        return self._config

    @property
    def params(self) -> dict[str, Any]:
        """A copy of what `model_fn` and `input_fn` get as `params`."""
        return dict(self._params)

    def latest_checkpoint(self) -> str | None:
        """The path of the newest whole checkpoint in `model_dir`, if there is one."""
        found = newest_checkpoint(self._directory.path)
        return None if found is None else str(found.path)

    def train(
        self,
        input_fn: _InputFn,
        hooks: _Hooks = None,
        steps: int | None = None,
        max_steps: int | None = None,
        *,
        epochs: int | None = 1,
    ) -> "Estimator":
        """Go on from the latest checkpoint, and its place in the input, until the first limit.

        Args:
            input_fn: Returns an iterable of `(features, labels)` batches. It gets those that it
                declares of `mode`, `params` and `config`.
            steps: So many more batches, over all workers.
            max_steps: Up to this global step. Nothing is done once it has been reached.
            epochs: Passes over the input, an unfinished one included. None repeats it.
        """
        if steps is not None and max_steps is not None:
            raise ValueError("Give steps, which are additional, or max_steps, a total; not both.")
        if checks.count_or_none("steps", steps):
            hooks = [*listed("hooks", hooks), StopAtStepHook(num_steps=steps)]
        self._train(TrainSpec(input_fn, max_steps, hooks, epochs=epochs))
        return self

    def evaluate(
        self,
        input_fn: _InputFn,
        steps: int | None = None,
        hooks: _Hooks = None,
        checkpoint_path: _Path | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """Return each of `eval_metric_ops`, `loss` and `global_step`, over at most `steps` batches.

        Args:
            checkpoint_path: Anything that `load_weights` reads. Default: the latest checkpoint.
            name: Summaries go to `eval_<name>` in `model_dir`, and without one to `eval`.
        """
        eval_spec = EvalSpec(input_fn, steps, name, hooks)
        scores, _ = self._evaluate(eval_spec, self._directory.load(checkpoint_path))
        return scores

    def predict(
        self,
        input_fn: _InputFn,
        predict_keys: str | Sequence[str] | None = None,
        hooks: _Hooks = None,
        checkpoint_path: _Path | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Any]:
        """A generator of each example's predictions, or else each batch's, in input order.

        Args:
            input_fn: Its batches may also be features alone.
            predict_keys: Which of a dict of predictions to keep.
        """
        inputs.check_input_fn(input_fn)
        keys = predicting.check_keys(predict_keys)
        hooks = check_hooks("hooks", hooks, ModeKeys.PREDICT)
        batches = self._predict(input_fn, keys, hooks, self._directory.load(checkpoint_path))
        if not checks.flag("yield_single_examples", yield_single_examples):
            return batches
        return (example for batch in batches for example in predicting.examples_in(batch))

    def close(self) -> None:
        """End the workers. It can be called again, and a later call starts new ones."""
        self._workers.close()

    def __enter__(self) -> "Estimator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _train(self, train_spec: TrainSpec, evaluator: "_Evaluator | None" = None) -> None:
        hooks = list(train_spec.hooks or ())
        if train_spec.max_steps is not None:
            hooks.append(StopAtStepHook(last_step=train_spec.max_steps))
        if (plan := self._plan(hooks)) is None:
            return
        spec, data = self._prepare(train_spec.input_fn, ModeKeys.TRAIN)
        hooks = with_defaults([*hooks, *spec.training_hooks], self._config.log_step_count_steps)
        if spec.training_hooks and (plan := self._plan(hooks)) is None:
            return
        epochs_done, last_step = plan
        self._directory.warm_start_if_new(spec)
        runner = HookListener(hooks, last_step)
        own = [runner, evaluator.watching(spec, last_step)] if evaluator else [runner]
        with (
            loss_with_tensors(spec.loss, spec.tensors) as loss,
            self._workers.wrapper_for(self._builder(spec, loss=loss)) as wrapper,
        ):
            writers = self._directory.writers(self._config, wrapper)
            wrapper.set_listeners(*writers, *own, *wrapper.listeners)
            try:
                _fit(wrapper, data, epochs_done, train_spec.epochs, last_step)
            except DivergedError as error:
                if fails_on_nan(hooks):
                    raise
                logger.warning("Stopping without a new checkpoint. %s", error.args[0])
            finally:
                wrapper.set_listeners()  # One that refers to us would keep the workers alive.
            runner.end()

    def _plan(self, hooks: Sequence[SessionRunHook]) -> tuple[int, int | None] | None:
        """The whole epochs so far, and the step to stop at. None if that has been reached."""
        # If no fit follows, nothing else would find the newest checkpoint's tensors altered.
        for verify in (False, True):
            step, epochs_done = self._directory.progress(verify)
            last_step = last_step_of(hooks, step)
            if last_step is None or step < last_step:
                return epochs_done, last_step
        logger.info("Nothing is trained, as the global step is %d already.", step)
        return None

    def _evaluate(
        self, eval_spec: EvalSpec, saved: SavedWeights | None, workers: WrapperCache | None = None
    ) -> _Outcome:
        spec, data = self._prepare(eval_spec.input_fn, ModeKeys.EVAL)
        hooks = eval_spec.hooks or ()
        runner = HookListener(hooks)
        step = self._directory.restore(spec, saved)
        metrics = spec.eval_metric_ops or {}
        watched = {n: f for n, f in (spec.tensors or {}).items() if hooks and n not in metrics}
        with (workers or self._workers).wrapper_for(self._builder(spec, loss=spec.loss)) as wrapper:
            runner.start_run(wrapper, step)
            found = wrapper.evaluate(inputs.at_most(data, eval_spec.steps), {**metrics, **watched})
            del found["samples"]
            runner.end_run(found)
            runner.end()
        scores = {name: value for name, value in found.items() if name not in watched}
        if wrapper.rank == 0:
            self._directory.write_scores(eval_spec.name, scores, step)
            logger.info("Evaluation at step %d: %s", step, scores)
        scores["global_step"] = step
        return scores, [export(spec.model, dict(scores)) for export in eval_spec.exporters or ()]

    def _predict(
        self, input_fn: _InputFn, keys: _Keys, hooks: _Hooks, saved: SavedWeights | None
    ) -> Iterator[Any]:
        spec, data = self._prepare(input_fn, ModeKeys.PREDICT)
        runner = HookListener(hooks or ())
        step = self._directory.restore(spec, saved)
        predict = functools.partial(predicting.predict_step, spec.predictions, keys)
        builder = self._builder(spec, predict_step=predict)
        for chunk in predicting.chunks(data, self._config.tf_random_seed):
            # The workers are free while this is suspended, and may have served another call.
            with self._workers.wrapper_for(builder) as wrapper:
                runner.start_run(wrapper, step)
                batches = wrapper.predict_batches(chunk)
                runner.end_run({})
            yield from (predicting.picked(each, keys) for each in batches)
            if runner.context.stop_requested:
                break
        runner.end()

    def _prepare(self, input_fn: _InputFn, mode: str) -> tuple[EstimatorSpec, Iterable[Any]]:
        offered: dict[str, Any] = {"mode": mode, "params": self.params, "config": self._config}
        seed = self._config.tf_random_seed
        make = functools.partial(inputs.check_input_fn(input_fn), **offered)
        data = inputs.batches_from(make, seed)
        if {"features", "labels"} & set(self._model_fn.names):
            first, data = inputs.first_batch(data, seed)
            offered["features"], offered["labels"] = inputs.features_and_labels(first, mode)
        with seeded(seed):
            spec = self._model_fn(**offered)
        if not isinstance(spec, EstimatorSpec):
            raise TypeError(f"model_fn must return an EstimatorSpec, not {type(spec).__name__}.")
        if spec.mode != mode:
            raise ValueError(
                f"model_fn was called for {mode!r}, but its EstimatorSpec is for {spec.mode!r}. "
                "Have it declare `mode`, and pass that on."
            )
        return spec, data

    def _builder(self, spec: EstimatorSpec, **functions: Any) -> Builder:
        return builder_for(spec, self._config, **self._placement, **functions)


def train_and_evaluate(
    estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec
) -> tuple[dict[str, Any], list[Any]]:
    """Train, and evaluate after checkpoints as `eval_spec` allows, and always at the end.

    Returns:
        The last evaluation's scores, and what each exporter returned for it.
    """
    checks.instance("estimator", estimator, Estimator)
    checks.instance("train_spec", train_spec, TrainSpec)
    checks.instance("eval_spec", eval_spec, EvalSpec)
    evaluator = _Evaluator(estimator, eval_spec)
    with contextlib.closing(evaluator.workers):
        estimator._train(train_spec, evaluator)
    # Other ranks have run no listener, and all must make the same calls.
    wrapper = estimator._workers.wrapper
    if evaluator.outcome and wrapper and not wrapper.is_distributed:
        return evaluator.outcome
    return estimator._evaluate(eval_spec, estimator._directory.load())


class _Evaluator(Listener):
    """It has workers of its own, as EVAL's model and loss need not be those being trained."""

    def __init__(self, estimator: Estimator, eval_spec: EvalSpec) -> None:
        self._estimator, self._eval_spec = estimator, eval_spec
        self._due = time.monotonic() + eval_spec.start_delay_secs
        self.workers = WrapperCache(estimator.config, is_local=True)
        #: Of the newest checkpoint, if that was evaluated.
        self.outcome: _Outcome | None = None

    def watching(self, spec: EstimatorSpec, last_step: int | None) -> Listener:
        self._loss, self._last_step = spec.loss, last_step or math.inf
        return self

    def on_checkpoint(self, event: Event) -> None:
        self.outcome, now = None, time.monotonic()
        if now < self._due or event.batches >= self._last_step:
            return
        self._due = now + self._eval_spec.throttle_secs
        # The checkpoint may not be on the disk yet.
        of_loss = self._loss.state_dict() if isinstance(self._loss, nn.Module) else {}
        folder = Path(self._estimator.model_dir)
        saved = SavedWeights(folder, event.batches, event.model.state_dict(), of_loss)
        self.outcome = self._estimator._evaluate(self._eval_spec, saved, self.workers)


def _fit(
    wrapper: ParallelWrapper, data: Any, done: int, epochs: int | None, last_step: int | None
) -> None:
    """Train `epochs` more than are `done`."""
    result = wrapper.fit(data, epochs and done + epochs, max_batches=last_step, resume=True)
    # The last call had ended on the input's very last batch, without knowing that it was.
    if epochs and not result.batches and len(result.history) > done:
        wrapper.fit(data, len(result.history) + epochs, max_batches=last_step, resume=True)
