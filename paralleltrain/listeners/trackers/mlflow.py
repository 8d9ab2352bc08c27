"""`MLflowListener`."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from paralleltrain import checks
from paralleltrain.listeners.trackers.base import EVERY_BATCHES, Identity, TrackerListener
from paralleltrain.listeners.trackers.delivery import Ending, Point, Run

logger = logging.getLogger("paralleltrain")

_STATUSES = {Ending.FINISHED: "FINISHED", Ending.FAILED: "FAILED", Ending.INTERRUPTED: "KILLED"}
_NOT_IN_NAMES = re.compile(r"[^/\w.\- :]")
_DEFAULT_EXPERIMENT_ID = "0"
_TOO_MANY_REQUESTS, _SERVER_ERROR = 429, 500


class _Options(NamedTuple):
    experiment: str | None
    run_name: str | None
    tracking_uri: str | None
    params: Mapping[str, str]
    tags: Mapping[str, str]


class MLflowListener(TrackerListener):
    """Logs what TensorBoardListener does to MLflow, with the batches trained as the step.

    It uses the run of your own `mlflow.start_run`, and leaves that open. Without one, it starts a
    run, goes on with it in later and resumed fits, and ends it whenever a fit ends.

    Args:
        experiment: Its name. It is made if need be. Default: that of `mlflow.set_experiment`.
        tracking_uri: Default: that of `mlflow.set_tracking_uri`, or MLFLOW_TRACKING_URI.
        params, tags: They are logged when a fit starts.
        timeout: The seconds that a fit waits for the server at its start, and again at its end.
    """

    def __init__(
        self,
        experiment: str | None = None,
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
        every_batches: int | None = EVERY_BATCHES,
        every_steps: int | None = None,
        timeout: float = 30.0,
    ) -> None:
        super().__init__(every_batches, every_steps, timeout)
        _mlflow()
        self._options = _Options(
            experiment=None if experiment is None else checks.text("experiment", experiment),
            run_name=None if run_name is None else checks.text("run_name", run_name),
            tracking_uri=None
            if tracking_uri is None
            else checks.text("tracking_uri", tracking_uri),
            params=_as_texts("params", params),
            tags=_as_texts("tags", tags),
        )

    def _new_run(self, identity: Identity) -> Run:
        return _MLflowRun(identity, self._options)


class _MLflowRun(Run):
    def __init__(self, identity: Identity, options: _Options) -> None:
        self._identity, self._options, self._mlflow = identity, options, _mlflow()
        self.address = options.tracking_uri or self._mlflow.get_tracking_uri()
        self._experiment = options.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._experiment_id, self._users_run = _DEFAULT_EXPERIMENT_ID, None
        if self.address.rstrip("/") == self._mlflow.get_tracking_uri().rstrip("/"):
            # `set_experiment` sets this variable, and `mlflow run` the next.
            if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):
                self._experiment, self._experiment_id = options.experiment, chosen
            active = self._mlflow.active_run()  # Only the thread that has started it sees it.
            self._users_run = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
        self._id = ""
        self._client: Any = None

    def open(self) -> None:
        self._client = self._mlflow.MlflowClient(self.address)
        if self._users_run:
            self._warn_of_unused(self._client.get_run(self._users_run).info)
        self._id = self._users_run or self._reopen() or self._create()
        self._identity.settle("MLflowListener", id=self._id)
        entities = self._mlflow.entities
        tags = [entities.RunTag(*each) for each in self._options.tags.items()]
        self._client.log_batch(self._id, params=self._new_params(), tags=tags, synchronous=True)

    def send(self, points: Sequence[Point]) -> None:
        metrics = [
            self._mlflow.entities.Metric(_NOT_IN_NAMES.sub("_", name), value, int(time * 1e3), step)
            for figures, step, time in points
            for name, value in figures.items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def close(self, ending: Ending) -> None:
        if self._users_run or not self._id:
            return
        # `set_terminated` also notes the time, but prints a link, with any password in it.
        has_secret = checks.without_credentials(self.address) != self.address
        end = self._client.update_run if has_secret else self._client.set_terminated
        end(self._id, _STATUSES[ending])

    def may_pass(self, error: Exception) -> bool:
        if not isinstance(error, self._mlflow.exceptions.MlflowException):
            return isinstance(error, OSError) and not isinstance(error, PermissionError)
        status = error.get_http_status_code()
        return status >= _SERVER_ERROR or status == _TOO_MANY_REQUESTS

    def _reopen(self) -> str | None:
        if (earlier := self._identity.fields.get("id")) is None:
            return None
        try:
            if self._client.get_run(earlier).info.lifecycle_stage != "active":
                return None
        except self._mlflow.exceptions.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        self._client.update_run(earlier, status="RUNNING")
        return earlier

    def _create(self) -> str:
        experiment = self._experiment_named(self._experiment) if self._experiment else None
        run = self._client.create_run(
            experiment or self._experiment_id, run_name=self._options.run_name
        )
        return run.info.run_id

    def _experiment_named(self, name: str) -> str:
        if self._client.get_experiment_by_name(name) is None:
            try:
                return self._client.create_experiment(name)
            except self._mlflow.exceptions.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another job was sooner.
                    raise
        return self._client.get_experiment_by_name(name).experiment_id

    def _new_params(self) -> list[Any]:
        """MLflow refuses to change one, which must not keep a run from being resumed."""
        params = self._options.params
        logged = self._client.get_run(self._id).data.params if params else {}
        if changed := [name for name, value in params.items() if logged.get(name, value) != value]:
            logger.warning("MLflow keeps the run's first value of %s.", " and ".join(changed))
        return [self._mlflow.entities.Param(n, v) for n, v in params.items() if n not in logged]

    def _warn_of_unused(self, run: Any) -> None:
        experiment, name = self._options.experiment, self._options.run_name
        unused = ["run_name"] if name and name != run.run_name else []
        if experiment and experiment != self._client.get_experiment(run.experiment_id).name:
            unused.append("experiment")
        if unused:
            text = "MLflowListener uses the run that you have started, so its %s cannot apply."
            logger.warning(text, " and ".join(unused))


def _as_texts(name: str, values: Mapping[str, Any] | None) -> dict[str, str]:
    checks.instance(name, {} if values is None else values, Mapping)
    return {str(key): str(value) for key, value in (values or {}).items()}


def _mlflow() -> Any:
    return checks.optional_module("mlflow", "MLflowListener", extra="mlflow")
