"""`ProgressPrinter`: lines of progress, in the manner of CNTK's."""

import os
from collections.abc import Mapping

from paralleltrain import checks
from paralleltrain.listeners.base import Event, Listener
from paralleltrain.listeners.output import Output, as_text, means_of
from paralleltrain.metrics.accumulator import MetricAccumulator


class ProgressPrinter(Listener):
    """Prints a summary of each epoch, and the mean loss and metrics of every `frequency` rounds.

    Args:
        frequency: None prints only summaries. 0 prints after rounds 1, 2, 4, 8 and so on.
        first: Also print after each of the first so many rounds.
        tag: Begins each line.
        log_to_file: Append the lines to this file, in place of standard output.
    """

    needs_weights = False

    def __init__(
        self,
        frequency: int | None = None,
        *,
        first: int = 0,
        tag: str = "",
        log_to_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._frequency = (
            None if frequency is None else checks.whole_number("frequency", frequency, 0)
        )
        self._first = checks.whole_number("first", first, 0)
        self._tag = f"[{tag}] " if checks.text("tag", tag) else ""
        self._output = None
        if log_to_file is not None:
            self._output = Output(checks.file("log_to_file", log_to_file))
        self._unprinted = MetricAccumulator()
        self._seen_batches = self._seen_samples = self._epoch_samples = 0
        self._epoch_began = 0.0

    def on_fit_start(self, event: Event) -> None:
        self._unprinted = MetricAccumulator()
        self._seen_batches, self._seen_samples = event.batches, event.samples
        self.start_epoch_at(event.samples, event.training_seconds)
        if self._output is not None:
            with self._output.preparing():
                self._output.append(b"")

    def on_round_end(self, event: Event) -> None:
        samples = event.samples - self._seen_samples
        self._unprinted.add(MetricAccumulator(event.batches - self._seen_batches, samples))
        self._unprinted.record_means(means_of(event), samples)
        self._seen_batches, self._seen_samples = event.batches, event.samples
        if self._is_due(event.rounds):
            totals, self._unprinted = self._unprinted, MetricAccumulator()
            span = f"Batches {event.batches - totals.batches + 1} to {event.batches}"
            self._print(span, totals.means(), f"{totals.samples:,} samples")

    def on_epoch_end(self, event: Event) -> None:
        samples = event.samples - self._epoch_samples
        seconds = event.training_seconds - self._epoch_began
        self.start_epoch_at(event.samples, event.training_seconds)
        speed = f"{samples:,} samples in {seconds:.3g} s ({samples / max(seconds, 1e-9):,.0f}/s)"
        self._print(f"Epoch {event.epoch + 1}", means_of(event), speed)

    def start_epoch_at(self, samples: int, training_seconds: float) -> None:
        """Measure the next summary's samples and speed from these counts of an Event."""
        self._epoch_samples, self._epoch_began = samples, training_seconds

    def write_figures(self, title: str, figures: Mapping[str, float], batches: int) -> None:
        """A line for figures from outside the fit, such as what `evaluate` returned."""
        shown = {name: value for name, value in figures.items() if name != "samples"}
        samples = f"{figures['samples']:,} samples " if "samples" in figures else ""
        self._print(title[:1].upper() + title[1:], shown, f"{samples}after {batches:,} batches")

    def _is_due(self, rounds: int) -> bool:
        if rounds <= self._first or self._frequency is None:
            return rounds <= self._first
        return rounds % self._frequency == 0 if self._frequency else rounds.bit_count() == 1

    def _print(self, title: str, figures: dict[str, float], ending: str) -> None:
        line = f"{self._tag}{title}: {as_text(figures, ending)}"
        if self._output is None:
            print(line, flush=True)
        else:
            with self._output.tolerating_failure():
                self._output.append(f"{line}\n".encode())
