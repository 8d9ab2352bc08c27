"""Listeners, stopping, and the progress display."""

import io
import itertools
import logging
import re
import threading

import pytest
import torch

from paralleltrain import Listener, ParallelTrainError
from paralleltrain.listeners import PerformanceListener, ScoreIterationListener
from tests.support.defaults import PlainTwin, named_or_not, options_for
from tests.support.helpers import (
    Journal,
    adam,
    assert_close,
    listener,
    loader,
    network,
    numbered,
)
from tests.support.oracle import Simulation


class Recorder(Listener):
    def __init__(self, needs_weights=True):
        self.needs_weights, self.seen, self.threads = needs_weights, [], set()

    def _note(self, name, event):
        self.seen.append((name, event.epoch, event.batches, event.samples))
        self.threads.add(threading.get_ident())

    def on_fit_start(self, event):
        self._note("start", event)

    def on_round_end(self, event):
        self._note("round", event)

    def on_epoch_end(self, event):
        self._note("epoch", event)

    def on_fit_end(self, event):
        self._note("end", event)


@pytest.mark.parametrize("needs_weights", [True, False])
def test_with_four_workers_each_event_comes_once_in_the_callers_thread(build, needs_weights):
    recorder = Recorder(needs_weights)
    build(network(), workers=4, listeners=recorder).fit(loader(22), epochs=2)

    assert recorder.seen == [
        ("start", 0, 0, 0),
        *(("round", 0, 4, 16), ("round", 0, 6, 22), ("epoch", 0, 6, 22)),
        *(("round", 1, 10, 38), ("round", 1, 12, 44), ("epoch", 1, 12, 44)),
        ("end", 1, 12, 44),
    ]
    assert recorder.threads == {threading.get_ident()}


def test_a_listener_may_evaluate_the_agreed_weights(build, group):
    model, data, held_out, losses = network(), loader(28), loader(9, 9), []
    expected = Simulation(model, adam, group["workers"]).run(data)
    hook = listener(on_round_end=lambda e: losses.append(e.wrapper.evaluate(held_out)["loss"]))

    result = build(model, optimizer=adam, listeners=hook, **group).fit(data, validation=held_out)

    assert_close(model.state_dict(), expected.model.state_dict())
    ((inputs, targets),) = held_out
    for weights, loss in zip(expected.rounds[1:], losses, strict=True):
        model.load_state_dict(weights)
        assert loss == pytest.approx(
            torch.nn.functional.cross_entropy(model(inputs), targets).item()
        )
    assert result.history[0]["val_loss"] == losses[-1]


def test_a_listener_stops_the_fit_at_its_round(build, group):
    model, data = network(), loader(200)
    expected = Simulation(model, adam, group["workers"]).run(data)
    stopper = listener(on_round_end=lambda event: event.rounds == 2 and event.wrapper.stop_fit())
    wrapper = build(model, optimizer=adam, listeners=stopper, **group)
    wrapper.stop_fit()

    assert wrapper.fit(data, epochs=None).rounds == 2
    assert_close(model.state_dict(), expected.rounds[2])


@pytest.mark.parametrize("method", ["stop_fit", "close"])
def test_another_thread_stops_an_endless_round(build, tmp_path, method):
    reading, refusals = threading.Event(), []

    def endless():
        for number in itertools.count():
            if number == 50:
                reading.set()
            yield [torch.tensor([number])]

    def interfere():
        assert reading.wait(60)
        with pytest.raises(ParallelTrainError, match="Another thread") as caught:
            wrapper.evaluate(loader(4))
        refusals.append(caught)
        getattr(wrapper, method)()

    journal = Journal(tmp_path)
    wrapper = build(network(), train_step=journal, averaging_frequency=10**9)
    thread = threading.Thread(target=interfere)
    thread.start()
    result = wrapper.fit(endless())
    thread.join()

    assert journal.take_ids() == list(range(result.batches))
    assert (result.rounds, len(refusals)) == (1, 1)
    assert bool(wrapper.worker_pids) == (method == "stop_fit")


def test_a_listener_may_close_the_wrapper_but_not_fit(build):
    def hook(event):
        with pytest.raises(ParallelTrainError, match="but not fit"):
            event.wrapper.fit(loader(4))
        event.wrapper.close()

    wrapper = build(network(), listeners=listener(on_round_end=hook))
    assert wrapper.fit(loader(40)).rounds == 1
    assert wrapper.worker_pids == []


def test_a_listener_without_weights_cannot_evaluate(build):
    def hook(event):
        with pytest.raises(ParallelTrainError, match="needs_weights"):
            event.wrapper.evaluate(loader(4))

    assert build(network(), listeners=listener(False, on_round_end=hook)).fit(loader(8)).rounds == 1


def test_scores_and_speeds_are_logged(build, caplog):
    listeners = [ScoreIterationListener(2), PerformanceListener(2, report_score=True)]
    wrapper = build(
        network(),
        train_step=lambda model, batch, optimizer: batch[0],
        listeners=listeners,
        report_score_after_averaging=True,
    )
    with caplog.at_level(logging.INFO, "paralleltrain"):
        wrapper.fit(numbered(8))

    assert re.findall(r"Averaged score.*loss (.*)", caplog.text) == ["0.5", "2.5", "4.5", "6.5"]
    assert re.findall(r"Score after round (\d).*loss (.*)", caplog.text) == [
        ("1", "0.5"),
        ("3", "4.5"),
    ]
    speeds = re.findall(r"Round (\d): (\d+) samples/s, ([\d.]+) batches/s.*loss (.*)", caplog.text)
    assert [(number, loss) for number, _, _, loss in speeds] == [("2", "2.5"), ("4", "6.5")]
    assert all(abs(float(samples) - float(batches)) <= 1 for _, samples, batches, _ in speeds)


def test_a_log_file_gets_whole_lines(build, capsys):
    build(network(), progress=None).fit(loader(16), epochs=2, validation=loader(4))
    line = r"Epoch \d/2: 4/4 batches, loss [\d.]+, val_loss [\d.]+, [\d,]+ samples/s\n"
    output = capsys.readouterr()
    assert re.fullmatch(line * 2, output.err)
    assert output.out == ""


def test_a_terminal_gets_a_bar_that_is_redrawn(build, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    logger = logging.getLogger("paralleltrain")
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler(terminal)])
    hook = listener(on_round_end=lambda event: logger.warning("round %d", event.rounds))
    build(network(), progress=True, listeners=hook).fit(loader(16))
    assert re.findall(r"\rround (\d)\n", terminal.getvalue()) == ["1", "2"]
    assert logger.filters == []
    assert re.search(r"\rEpoch 1/1: 100%\|.*4/4.*loss.*samples/s\] *\n$", terminal.getvalue())


def test_without_progress_nothing_is_printed(build, capsys):
    build(network(), report_score_after_averaging=True).fit(loader(16))
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("needs_weights", [True, False])
def test_listeners_may_count_samples_and_hear_of_checkpoints(build, tmp_path, needs_weights):
    rounds, saves = [], []
    hooks = {"on_round_end": rounds.append, "on_checkpoint": saves.append}
    watch = listener(needs_weights, every_samples=20, **hooks)
    build(network(), listeners=watch, checkpoints=(tmp_path, 6)).fit(loader(60))
    assert [each.samples for each in rounds] == [24, 40, 60]
    assert [each.batches for each in saves] == [6, 12, 15]


def test_a_stop_at_a_checkpoint_trains_no_further(build, tmp_path):
    stop = listener(on_checkpoint=lambda event: event.wrapper.stop_fit())
    assert build(network(), listeners=stop, checkpoints=(tmp_path, 4)).fit(loader(60)).batches == 4


@named_or_not
def test_by_default_listeners_follow_a_plain_loop(synchronous, workers):
    def look(event):
        plain.assert_trained(event.model.state_dict(), batches[: event.batches])
        looks.append(event.wrapper.evaluate(batches)["samples"])

    plain, batches, looks, losses = PlainTwin(), list(loader(46, 8)), [], []
    looking = listener(on_round_end=look, every_batches=2)
    following = listener(False, on_round_end=lambda event: losses.append(event.loss))
    options = {"optimizer": adam, "listeners": (looking, following), **options_for(workers)}
    result = synchronous(plain.model, **options).fit(batches)
    assert losses == pytest.approx(plain.assert_trained(plain.model.state_dict(), batches))
    assert (result.fallback, result.rounds, looks) == (None, 6, [46] * 3)
