"""A stretch of training: from one moment when the workers are idle and agreed to the next."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paralleltrain.engine import messages
from paralleltrain.engine.dealer import Dealer
from paralleltrain.engine.feed import Cursor
from paralleltrain.engine.interrupts import DeferredInterrupt
from paralleltrain.engine.ledger import Ledger
from paralleltrain.engine.pool import Pool
from paralleltrain.engine.schedule import Schedule
from paralleltrain.engine.stage import Stage
from paralleltrain.engine.tally import Tally
from paralleltrain.transport import wire


@dataclass(frozen=True)
class Orders:
    """How far to train, at most to the end of the pass, and whom to tell."""

    max_batches: float
    max_samples: float
    #: Return after one round, so that listeners can see its weights.
    one_round: bool
    should_stop: Callable[[], bool]
    #: Gets each round as it commits, while the workers go on.
    on_round: Callable[[Tally], None]
    #: Train nothing, and have the sync rule give up what it has held back.
    flushing: bool = False


class Stretch:
    """Deals steps and round ends ahead of the workers, and books what they report."""

    def __init__(
        self,
        pool: Pool,
        stage: Stage,
        ledger: Ledger,
        schedule: Schedule,
        cursor: Cursor,
        orders: Orders,
        round_batches: int,
    ) -> None:
        self._pool = pool
        self._stage = stage
        self._ledger = ledger
        self._schedule = schedule
        self._cursor = cursor
        self._orders = orders
        self._round_batches = round_batches
        self._batches_left = orders.max_batches
        self._samples_left = orders.max_samples
        self._dealing = True
        self._manifests: dict[int, Any] = {}
        self._answers: dict[int, Any] = {}

    def run(self, dealer: Dealer, interrupt: DeferredInterrupt) -> list[Any]:
        """Train, and return worker 0's settings, attributes and irregular optimizer state."""
        self._schedule.begin()
        self._pool.board.stop_requested = False
        if self._orders.flushing and self._dealing:
            self._post_empty_round(flushing=True)
        while len(self._answers) < self._pool.placement.workers:
            interrupt.check()
            if self._orders.should_stop():
                # Workers vote on this at the end of each round, and skip what is dealt beyond.
                self._pool.board.stop_requested = True
                self._finish(last=True)
            if self._dealing:
                self._deal(dealer)
            for slot, reply in self._pool.exchange():
                self._handle(dealer, slot, *reply)
        return self._answers[0][1:]

    def run_empty_round(self, dealer: Dealer, interrupt: DeferredInterrupt) -> None:
        """Agree on frozen tensors whose change came to light only after the last round."""
        if any(answer[0] for answer in self._answers.values()):
            self._answers.clear()
            self._post_empty_round(flushing=False)
            self.run(dealer, interrupt)

    def _post_empty_round(self, flushing: bool) -> None:
        self._dealing = False
        self._pool.post_to_all(messages.EndRound(self._ledger.seal(), flushing))
        self._pool.post_to_all(messages.Settle(audit=False))

    def _deal(self, dealer: Dealer) -> None:
        # Every batch has a sample, so no more batches are needed than samples are left.
        most = min(self._batches_left, self._samples_left)
        for batch in dealer.batches(most, lambda: self._samples_left):
            self._ledger.deal(batch)
            dealer.post(batch, self._schedule.deal(dealer.slot))
            self._batches_left -= 1
            self._samples_left -= batch.samples
            if min(self._batches_left, self._samples_left) <= 0:
                return self._finish(last=True)
            if self._ledger.open_batches == self._round_batches:
                if self._orders.one_round:
                    return self._finish(last=self._cursor.finished)
                self._end_round()
        if self._cursor.finished:
            self._finish(last=True)

    def _end_round(self) -> None:
        if self._ledger.open_batches:
            self._pool.post_to_all(messages.EndRound(self._ledger.seal()))

    def _finish(self, last: bool) -> None:
        if self._dealing:
            self._dealing = False
            self._end_round()
            self._pool.post_to_all(messages.Settle(audit=last))

    def _handle(self, dealer: Dealer, slot: int, kind: str, *fields: Any) -> None:
        if kind == messages.PROGRESS:
            dealer.note_done(fields[0])
            for number, report in fields[1]:
                total = self._ledger.report(slot, number, Tally(*wire.decode(report)))
                if total is not None:
                    self._schedule.commit(total.batches)
                    self._stage.retire_before(number)
                    self._orders.on_round(total)
        elif kind == messages.MANIFEST:
            self._manifests[slot] = fields[1]
            if len(self._manifests) == self._pool.placement.workers:
                manifests = [self._manifests.pop(each) for each in sorted(self._manifests)]
                self._pool.post_to_all(messages.Relayout(self._stage.lay_out(manifests, fields[0])))
        elif kind == messages.DONE:
            self._answers[slot] = fields[0]
