"""Watching all that a step can reach, other than the state that the engine keeps in step."""

from collections.abc import Sequence
from typing import Any

import torch

from paralleltrain.errors import NotSplitError
from paralleltrain.job.job import Job
from paralleltrain.job.side_effects import Watchlist, differences, globals_used_by
from paralleltrain.state.model_state import ModelState
from paralleltrain.state.structure import structure_digest, tracked_tensors

_JOB = "something that it refers to, such as a list, a global or another network"


class OtherState:
    """A change to it would stay on the workers, and could differ between them.

    Args:
        ignored: The engine's own objects, which its hooks on the model refer to.
    """

    def __init__(
        self, job: Job, state: ModelState, watchlist: Watchlist, ignored: Sequence[Any]
    ) -> None:
        for difference in differences(watchlist.values):
            raise NotSplitError(difference)
        self._job, self._state, self._ignored = job, state, ignored
        self._globals = dict.fromkeys(globals_used_by(watchlist.code))
        self._digests: dict[str, bytes | None] = {}
        self._attributes: dict[str, tuple[int, int]] = {}

    def remember(self) -> None:
        self._digests, self._attributes = self._read_digests(), self._read_attributes()
        for name in (name for name, digest in self._digests.items() if digest is None):
            raise NotSplitError(
                f"The step uses {name}, of which each worker would have its own. Use that in a "
                "listener instead."
            )

    def check(self) -> None:
        now = self._read_digests()
        for name in (name for name in now if now[name] != self._digests[name]):
            if name is _JOB:
                attributes = self._read_attributes().items()
                name = next((n for n, each in attributes if each != self._attributes.get(n)), name)
            raise NotSplitError(
                f"The step changes {name}. Workers can keep only parameters, buffers and numbers "
                "on modules in step. Keep it in one of those, return it from forward, change it in "
                "a listener or, if it is a scheduler, give it to the Builder's scheduler().",
                NotSplitError.CHANGED_STATE,
            )

    def _read_digests(self) -> dict[str, bytes | None]:
        parts = {f"{each.__name__}.{n}": vars(each).get(n) for each, n in self._globals}
        parts[_JOB] = self._job, self._state.optimizers
        tracked = tracked_tensors(self._state)
        return {
            name: structure_digest(each, self._state, tracked, self._ignored)
            for name, each in parts.items()
        }

    def _read_attributes(self) -> dict[str, tuple[int, int]]:
        """Enough to name the usual culprits: a tensor that is replaced, or a list that grows."""
        return {
            f"{path}.{name}": (id(value), len(value) if isinstance(value, list | dict) else 0)
            for prefix, root in self._job.named_roots().items()
            for path, module in root.named_modules(prefix=prefix)
            for name, value in vars(module).items()
            if isinstance(value, torch.Tensor | list | dict | tuple) and not name.startswith("_")
        }
