"""Listeners that write to the "paralleltrain" logger, at level INFO."""

import logging

from paralleltrain import checks
from paralleltrain.listeners.base import Event, Listener

logger = logging.getLogger("paralleltrain")


class ScoreIterationListener(Listener):
    """Logs the loss of every `frequency`-th round, starting with the first."""

    needs_weights = False

    def __init__(self, frequency: int = 10) -> None:
        self._frequency = checks.whole_number("frequency", frequency, 1)

    def on_round_end(self, event: Event) -> None:
        if (event.rounds - 1) % self._frequency == 0:
            logger.info(
                "Score after round %d (%d batches): loss %.6g",
                event.rounds,
                event.batches,
                event.loss,
            )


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
