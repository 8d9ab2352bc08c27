"""`WandbListener`."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from paralleltrain import checks
from paralleltrain.listeners.trackers.base import EVERY_BATCHES, Identity, TrackerListener
from paralleltrain.listeners.trackers.delivery import Ending, Point, Run

logger = logging.getLogger("paralleltrain")

_AXIS = "batches"
# 255 is what wandb's own hook reports after Ctrl-C.
_EXIT_CODES = {Ending.FINISHED: 0, Ending.FAILED: 1, Ending.INTERRUPTED: 255}
#: They say where a new run begins, and wandb refuses them beside `resume`.
_BRANCHING = ("fork_from", "resume_from")


class WandbListener(TrackerListener):
    """Logs what TensorBoardListener does to Weights & Biases, over an axis named `batches`.

    It uses the run of your own `wandb.init`, and leaves that open. Without one, it starts a run,
    goes on with it in later and resumed fits, and finishes it whenever a fit ends.

    Args:
        timeout: The seconds that a fit waits for the tracker at its start, and again at its end.
        options: For `wandb.init`, such as `name`, `entity` and `config`.
    """

    def __init__(
        self,
        project: str | None = None,
        *,
        every_batches: int | None = EVERY_BATCHES,
        every_steps: int | None = None,
        timeout: float = 30.0,
        **options: Any,
    ) -> None:
        super().__init__(every_batches, every_steps, timeout)
        known = inspect.signature(_wandb().init).parameters
        for name in options.keys() - known:
            raise TypeError(f"wandb.init has no option {name}.{checks.suggestion(name, known)}")
        if project is not None:
            options["project"] = checks.text("project", project)
        self._options = options
        self._last: _WandbRun | None = None

    def _new_run(self, identity: Identity) -> Run:
        active = _wandb().run
        if self._last and self._last.owns(active):  # The last fit's is still finishing.
            active = None
        self._last = _WandbRun(identity, self._options, active)
        return self._last


class _WandbRun(Run):
    def __init__(self, identity: Identity, options: Mapping[str, Any], active: Any) -> None:
        self._identity, self._options, self._run = identity, options, active
        self._is_own = active is None
        self._charted: set[str] = set()

    def owns(self, run: Any) -> bool:
        return self._is_own and self._run is run

    def open(self) -> None:
        if self._is_own:
            self._run = _wandb().init(**self._init_options())
        else:
            self._apply_options()
        run = self._run
        found = {"project": run.project, "entity": run.entity}
        self._identity.settle("WandbListener", id=run.id, **{n: v for n, v in found.items() if v})
        run.define_metric(_AXIS)

    def send(self, points: Sequence[Point]) -> None:
        # Not as wandb's own step, which cannot go back, and which the user's calls move too.
        for figures, batches, _ in points:
            row = {name.replace("*", "_"): value for name, value in figures.items()}  # A wildcard.
            for name in row.keys() - self._charted:
                self._run.define_metric(name, step_metric=_AXIS)
                self._charted.add(name)
            self._run.log({**row, _AXIS: batches})

    def close(self, ending: Ending) -> None:
        if self._is_own and self._run is not None:
            self._run.finish(exit_code=_EXIT_CODES[ending])

    def may_pass(self, error: Exception) -> bool:
        # Once a run is open, wandb's own process does the sending, and tries again by itself.
        return self._run is None and isinstance(error.__context__, TimeoutError)

    def _init_options(self) -> dict[str, Any]:
        options, earlier = dict(self._options), self._identity.fields
        if earlier and options.get("id", earlier["id"]) == earlier["id"]:
            kept = {name: value for name, value in options.items() if name not in _BRANCHING}
            return earlier | kept | {"resume": "allow"}
        if "id" in options and not options.keys() & {*_BRANCHING}:
            options.setdefault("resume", "allow")
        return options

    def _apply_options(self) -> None:
        if "config" in self._options:
            self._run.config.update(self._options["config"], allow_val_change=True)
        others = (name for name in self._options if name != "config")
        if unused := [n for n in others if getattr(self._run, n, None) != self._options[n]]:
            text = "WandbListener uses the run that you have started, so its %s cannot apply."
            logger.warning(text, " and ".join(unused))


def _wandb() -> Any:
    return checks.optional_module("wandb", "WandbListener", extra="wandb")
