"""`Estimator`, each of whose calls is one call of a ParallelWrapper."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from paralleltrain import checks
from paralleltrain.checkpoint.models import newest_checkpoint
from paralleltrain.errors import DivergedError
from paralleltrain.estimator import building, inputs, predicting
from paralleltrain.estimator.arguments import Declared, by_name, check_instance, seeded
from paralleltrain.estimator.config import RunConfig
from paralleltrain.estimator.directory import ModelDirectory, folder_for
from paralleltrain.estimator.hooks import (
    NanTensorHook,
    SessionRunContext,
    SessionRunHook,
    StopAtStepHook,
    check_hooks,
    with_defaults,
)
from paralleltrain.estimator.inputs import check_input_fn
from paralleltrain.estimator.job_file import JobStart, job_in, read_job_file
from paralleltrain.estimator.lifecycle import HookListener, Lifecycle
from paralleltrain.estimator.modes import ModeKeys
from paralleltrain.estimator.placement import SessionConfig, choose_places
from paralleltrain.estimator.restoring import Snapshot, WarmStartSettings, warm_start_for
from paralleltrain.estimator.spec import EstimatorSpec, loss_with_tensors
from paralleltrain.estimator.summaries import eval_folder
from paralleltrain.wrapper import Builder, ParallelWrapper

logger = logging.getLogger("paralleltrain")

_Path = str | os.PathLike[str]
_Hooks = Sequence[SessionRunHook] | None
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
        self._model_fn = Declared("model_fn", model_fn, offered)
        self._params = by_name("params", params)
        config = RunConfig() if config is None else config
        check_instance("config", config, RunConfig)
        job = _job_for(config)
        self._places = choose_places(config.chip, config.session_config or SessionConfig(), job)
        warm_start = warm_start_for(warm_start_from, job)
        self._directory = ModelDirectory(folder_for(model_dir, config), warm_start)
        self._config = config.replace(model_dir=self._directory.path)
        self._workers = building.Workers(config)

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
        return None if found is None else os.fspath(found.path)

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
        stops = []
        if checks.count_or_none("steps", steps):
            stops.append(StopAtStepHook(num_steps=steps))
        if checks.count_or_none("max_steps", max_steps):
            stops.append(StopAtStepHook(last_step=max_steps))
        given = (*check_hooks("hooks", hooks, ModeKeys.TRAIN), *stops)
        self._train(check_input_fn(input_fn), given, checks.count_or_none("epochs", epochs))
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
        return self._evaluate(
            check_input_fn(input_fn),
            checks.count_or_none("steps", steps),
            check_hooks("hooks", hooks, ModeKeys.EVAL),
            eval_folder(name),
            self._directory.snapshot(checkpoint_path),
            self._workers,
        )[0]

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
        keys = predicting.check_keys(predict_keys)
        is_by_example = checks.flag("yield_single_examples", yield_single_examples)
        batches = self._predict(
            check_input_fn(input_fn),
            keys,
            check_hooks("hooks", hooks, ModeKeys.PREDICT),
            self._directory.snapshot(checkpoint_path),
        )
        if not is_by_example:
            return batches
        return (example for batch in batches for example in predicting.examples_in(batch))

    def close(self) -> None:
        """End the workers. It can be called again, and a later call starts new ones."""
        self._workers.close()

    def __enter__(self) -> "Estimator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _train(
        self,
        input_fn: Declared,
        hooks: Sequence[SessionRunHook],
        epochs: int | None,
        listeners_for: Callable[[EstimatorSpec, int | None], list[Any]] = lambda *_: [],
    ) -> None:
        if (plan := self._plan(hooks)) is None:
            return
        spec, data = self._prepare(input_fn, ModeKeys.TRAIN)
        hooks = with_defaults([*hooks, *spec.training_hooks], self._config.log_step_count_steps)
        if spec.training_hooks and (plan := self._plan(hooks)) is None:
            return
        passes, limit = plan
        self._directory.warm_start_if_new(spec)
        runs = HookListener(hooks, limit)
        with loss_with_tensors(spec) as loss:
            builder = self._builder(spec, lambda builder: builder.loss(loss))
            with self._workers.lent_to(builder) as wrapper:
                own = [
                    *self._directory.writers(self._config, wrapper),
                    runs,
                    *listeners_for(spec, limit),
                ]
                wrapper.set_listeners(*own, *wrapper.listeners)
                try:
                    _fit(wrapper, data, passes, epochs, limit)
                except DivergedError as error:
                    if any(isinstance(each, NanTensorHook) and each._fails for each in hooks):
                        raise
                    logger.warning("Stopping without a new checkpoint. %s", error.args[0])
                finally:
                    wrapper.set_listeners()  # One that refers to us would keep the workers alive.
                runs.lifecycle.end()

    def _plan(self, hooks: Sequence[SessionRunHook]) -> tuple[int, int | None] | None:
        """The whole passes so far, and the step to stop at. None if that has been reached."""
        stops = [each for each in hooks if isinstance(each, StopAtStepHook)]
        # If no fit follows, nothing else would find the newest checkpoint's tensors altered.
        for find in (self._directory.progress, self._directory.verified_progress):
            step, passes = find()
            limit = min((each._limit(step) for each in stops), default=None)
            if limit is None or step < limit:
                return passes, limit
        logger.info("Nothing is trained, as the global step is %d already.", step)
        return None

    def _evaluate(
        self,
        input_fn: Declared,
        steps: int | None,
        hooks: Sequence[SessionRunHook],
        folder: str,
        snapshot: Snapshot | None,
        workers: building.Workers,
    ) -> tuple[dict[str, Any], EstimatorSpec]:
        spec, data = self._prepare(input_fn, ModeKeys.EVAL)
        lifecycle = Lifecycle(hooks)
        step = self._directory.restore(spec, snapshot)
        metrics = spec.eval_metric_ops or {}
        watched = {n: f for n, f in (spec.tensors or {}).items() if hooks and n not in metrics}
        with workers.lent_to(self._builder(spec, lambda b: b.loss(spec.loss))) as wrapper:
            lifecycle.open(SessionRunContext(wrapper, step))
            lifecycle.before_run()
            found = wrapper.evaluate(inputs.at_most(data, steps), {**metrics, **watched})
            del found["samples"]
            lifecycle.after_run({**found, "global_step": step})
            lifecycle.end()
        scores = {name: value for name, value in found.items() if name not in watched}
        if wrapper.rank == 0:
            self._directory.summaries.write_scores(self._directory.path / folder, scores, step)
            logger.info("Evaluation at step %d: %s", step, scores)
        return {**scores, "global_step": step}, spec

    def _predict(
        self,
        input_fn: Declared,
        keys: Sequence[str] | None,
        hooks: Sequence[SessionRunHook],
        snapshot: Snapshot | None,
    ) -> Iterator[Any]:
        spec, data = self._prepare(input_fn, ModeKeys.PREDICT)
        lifecycle = Lifecycle(hooks)
        step = self._directory.restore(spec, snapshot)
        predict = functools.partial(predicting.predict_step, spec.predictions, keys)
        builder = self._builder(spec, lambda builder: builder.predict_step(predict))
        for portion in predicting.portions(data, self._config.tf_random_seed):
            # The workers are free while this is suspended, and may have served another call.
            with self._workers.lent_to(builder) as wrapper:
                if not lifecycle.has_session:
                    lifecycle.open(SessionRunContext(wrapper, step))
                lifecycle.context.session = wrapper
                lifecycle.before_run()
                batches = wrapper.predict_batches(portion)
                lifecycle.after_run({"global_step": step})
            yield from (predicting.picked(each, keys) for each in batches)
            if lifecycle.context.stop_requested:
                break
        lifecycle.end()

    def _prepare(self, input_fn: Declared, mode: str) -> tuple[EstimatorSpec, Iterable[Any]]:
        offered: dict[str, Any] = {"mode": mode, "params": self.params, "config": self._config}
        random_state = functools.partial(seeded, self._config.tf_random_seed)
        source = inputs.Input(functools.partial(input_fn, **offered), random_state)
        if {"features", "labels"} & set(self._model_fn.names):
            pair = inputs.features_and_labels(source.first_batch(), mode)
            offered["features"], offered["labels"] = pair
        with random_state():
            spec = self._model_fn(**offered)
        if not isinstance(spec, EstimatorSpec):
            raise TypeError(f"model_fn must return an EstimatorSpec, not {type(spec).__name__}.")
        if spec.mode != mode:
            raise ValueError(
                f"model_fn was called for {mode!r}, but its EstimatorSpec is for {spec.mode!r}. "
                "Have it declare `mode`, and pass that on."
            )
        return spec, source.batches

    def _builder(self, spec: EstimatorSpec, add_functions: Callable[[Any], Any]) -> Builder:
        builder = building.builder_for(spec, self._config, self._places)
        return building.finish(add_functions(builder), self._config)


def _fit(
    wrapper: ParallelWrapper, data: Any, passes: int, epochs: int | None, limit: int | None
) -> None:
    result = wrapper.fit(data, epochs and passes + epochs, max_batches=limit, resume=True)
    # The last call had ended on the input's very last batch, without knowing that it was.
    if epochs and not result.batches and len(result.history) > passes:
        wrapper.fit(data, len(result.history) + epochs, max_batches=limit, resume=True)


def _job_for(config: RunConfig) -> JobStart | None:
    if config.job_start_file:
        return read_job_file(Path(config.job_start_file))
    has_workers = config.session_config and config.session_config.workers
    return job_in(os.environ) if config.chip == "npu" and not has_workers else None
