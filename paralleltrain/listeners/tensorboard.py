"""`TensorBoardListener`."""

import io
import os
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from paralleltrain import checks
from paralleltrain.listeners.base import Event, Listener, periods
from paralleltrain.listeners.output import Output, means_of, sharing_of

_EVERY_BATCHES = 100


class TensorBoardListener(Listener):
    """Writes scalars for TensorBoard, with the batches trained as the step.

    `epoch/<name>` follows each epoch, and `round/<name>` the first round past `every_batches`,
    or past `every_steps` if you give that. `validation/<name>` follows `on_validation`.
    """

    needs_weights = False

    def __init__(
        self,
        log_dir: str | os.PathLike[str],
        every_batches: int | None = _EVERY_BATCHES,
        *,
        every_steps: int | None = None,
    ) -> None:
        self._folder = checks.folder("log_dir", log_dir)
        if every_steps is not None and every_batches == _EVERY_BATCHES:
            every_batches = None
        self.every_batches, self.every_steps = periods(every_batches, every_steps)
        # torch's SummaryWriter has a thread, which would outlive a fit that fails.
        load = partial(checks.optional_module, needed_by="TensorBoardListener", extra="tensorboard")
        self._events = load("tensorboard.compat.proto.event_pb2")
        self._records = load("tensorboard.summary.writer.record_writer")
        self._output: Output | None = None
        self._begins_at = 0

    def on_fit_start(self, event: Event) -> None:
        self._open()
        self._begins_at = event.total_batches

    def on_round_end(self, event: Event) -> None:
        self._write_event("round", event)

    def on_validation(self, event: Event) -> None:
        self._write_event("validation", event)

    def on_epoch_end(self, event: Event) -> None:
        self._write_event("epoch", event)

    def on_fit_end(self, event: Event) -> None:
        if self._output is not None:
            self._output.end_fit()

    def write_figures(self, title: str, figures: Mapping[str, float], batches: int) -> None:
        """Write `<title>/<name>` at that step, also for figures from outside a fit."""
        values = [{"tag": f"{title}/{name}", "simple_value": v} for name, v in figures.items()]
        output = self._output or self._open()
        data = self._record(step=batches, summary={"value": values})
        if 0 < self._begins_at < batches:
            # This has TensorBoard drop later steps, which were lost and are trained again.
            start = self._events.SessionLog(status=self._events.SessionLog.START)
            data = self._record(step=self._begins_at + 1, session_log=start) + data
            self._begins_at = 0
        output.add(partial(self._append, output, data))

    def _open(self) -> Output:
        # TensorBoard reads a folder's files in the order of their names.
        stamp = f"{time.time():.6f}.paralleltrain.{os.getpid()}"
        earlier, output = self._output, Output(self._folder / f"events.out.tfevents.{stamp}")
        with output.preparing():
            self._append(output, b"")
        if earlier is not None:
            earlier.catch_up()
        self._output = output
        return output

    def _append(self, output: Output, data: bytes) -> None:
        is_begun = output.path.exists() and output.path.stat().st_size
        output.append(data if is_begun else self._record(file_version="brain.Event:2") + data)

    def _write_event(self, kind: str, event: Event) -> None:
        if self._output is None:  # It was added in the middle of a fit.
            self.on_fit_start(event)
        self.write_figures(kind, sharing_of(event) | means_of(event), event.total_batches)

    def _record(self, **fields: Any) -> bytes:
        record, event = io.BytesIO(), self._events.Event(wall_time=time.time(), **fields)
        self._records.RecordWriter(record).write(event.SerializeToString())
        return record.getvalue()
