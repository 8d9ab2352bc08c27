"""Listeners that write lines of text: to the "paralleltrain" logger, the screen or a file."""

import functools
import logging
import os
from collections.abc import Mapping

from paralleltrain import checks
from paralleltrain.listeners.base import Event, Listener
from paralleltrain.listeners.output import Output, add_means, as_text, means_of
from paralleltrain.metrics.accumulator import MetricAccumulator

logger = logging.getLogger("paralleltrain")


class ScoreIterationListener(Listener):
    """Logs the loss of every `frequency`-th round, starting with the first."""

    needs_weights = False

    def __init__(self, frequency: int = 10) -> None:
        self._frequency = checks.whole_number("frequency", frequency, 1)

    def on_round_end(self, event: Event) -> None:
        if (event.rounds - 1) % self._frequency == 0:
            score = as_text({"loss": event.loss})
            logger.info("Score after round %d (%d batches): %s", event.rounds, event.batches, score)


class PerformanceListener(Listener):
    """Logs the speed of all workers together, over each `frequency` rounds."""

    needs_weights = False

    def __init__(self, frequency: int = 1, report_score: bool = False) -> None:
        self._frequency = checks.whole_number("frequency", frequency, 1)
        self._report_score = checks.flag("report_score", report_score)
        self._logged = (0.0, 0, 0)

    def on_fit_start(self, event: Event) -> None:
        self._logged = (event.training_seconds, event.samples, event.batches)

    def on_round_end(self, event: Event) -> None:
        if event.rounds % self._frequency:
            return
        seconds, samples, batches = self._logged
        self._logged = (event.training_seconds, event.samples, event.batches)
        elapsed = max(event.training_seconds - seconds, 1e-9)
        logger.info(
            "Round %d: %.0f samples/s, %.1f batches/s, %.2f ms per round%s",
            event.rounds,
            (event.samples - samples) / elapsed,
            (event.batches - batches) / elapsed,
            1000 * elapsed / self._frequency,
            f", loss {event.loss:.6g}" if self._report_score else "",
        )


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
        self._seen_batches = self._seen_samples = 0
        self.start_epoch_at(0, 0.0)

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
        add_means(event, self._unprinted)
        self._seen_batches, self._seen_samples = event.batches, event.samples
        if self._is_due(event.rounds):
            totals, self._unprinted = self._unprinted, MetricAccumulator()
            span = f"Batches {event.batches - totals.batches + 1} to {event.batches}"
            self._print(span, totals.means(), f"{totals.samples:,} samples")

    def on_validation(self, event: Event) -> None:
        self._print(f"Step {event.steps}", means_of(event), f"after {event.batches:,} batches")

    def on_epoch_end(self, event: Event) -> None:
        samples = event.samples - self._epoch_samples
        seconds = event.training_seconds - self._epoch_began
        self.start_epoch_at(event.samples, event.training_seconds)
        speed = f"{samples:,} samples in {seconds:.3g} s ({samples / max(seconds, 1e-9):,.0f}/s)"
        self._print(f"Epoch {event.epoch + 1}", means_of(event), speed)

    def on_fit_end(self, event: Event) -> None:
        if self._output is not None:
            self._output.end_fit()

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
            self._output.add(functools.partial(self._output.append, f"{line}\n".encode()))
