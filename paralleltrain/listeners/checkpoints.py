"""`CheckpointListener`: where and when a fit saves checkpoints."""

import os
from pathlib import Path

from paralleltrain import checks
from paralleltrain.listeners.base import Listener
from paralleltrain.system import urls


class CheckpointListener(Listener):
    """The Builder's `checkpoints(...)` as a listener, with more ways to choose what is kept.

    It saves at the first round's end past each mark, and when a fit ends or is stopped.

    Args:
        directory: A path, or a URL such as "s3://bucket/run".
        keep: How many of the newest whole checkpoints stay; None for all.
        keep_every: Also keep those whose number is a multiple of this.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every_epochs: int | None = None,
        every_batches: int | None = None,
        every_samples: int | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep: int | None = 5,
        keep_every: int | None = None,
    ) -> None:
        self.directory = urls.folder_or_url("directory", directory)
        if isinstance(self.directory, Path) and os.path.exists(self.directory / "checkpoint.json"):
            raise ValueError(
                f"{self.directory} is one checkpoint. Give the directory above it, whose newest "
                "checkpoint is the one that is resumed."
            )
        self.every_epochs = checks.count_or_none("every_epochs", every_epochs)
        self.every_batches = checks.count_or_none("every_batches", every_batches)
        self.every_samples = checks.count_or_none("every_samples", every_samples)
        self.every_steps = checks.count_or_none("every_steps", every_steps)
        self.every_seconds = every_seconds
        if every_seconds is not None:
            self.every_seconds = checks.number("every_seconds", every_seconds, above=0)
        self.keep = checks.count_or_none("keep", keep)
        self.keep_every = checks.count_or_none("keep_every", keep_every)
