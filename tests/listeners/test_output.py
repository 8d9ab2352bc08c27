"""Following a run: the listeners that print or write, summaries and plots."""

import csv
import json
import math
import re
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from paralleltrain import ParallelTrainError, StepResult, listeners, summary
from paralleltrain import earlystopping as es
from tests.support import oracle
from tests.support.checkpoints import saved
from tests.support.early_stopping import configure, search
from tests.support.helpers import (
    adam,
    assert_close,
    listener,
    loader,
    network,
    numbered,
    weights_of,
)


def step_of_known_loss(model, batch, optimizer):
    return StepResult(batch[0].item(), metrics={"=double": 2 * batch[0].item(), "rounds": math.inf})


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def read_json_lines(path):
    return [json.loads(line, parse_constant=pytest.fail) for line in path.read_text().splitlines()]


WRITERS = [(listeners.CSVListener, read_csv), (listeners.JSONLinesListener, read_json_lines)]


def test_a_listener_with_a_spacing_sees_the_weights_of_just_those_rounds(build):
    def keep(event):
        seen[event.batches] = weights_of(event.model)

    model, seen, every = network(), {}, []
    rounds = oracle.Simulation(model, adam, 2).run(loader(48)).rounds
    spaced = listener(on_round_end=keep, every_batches=5)
    light = listener(False, on_round_end=lambda event: every.append(event.batches))
    build(model, optimizer=adam, listeners=(spaced, light)).fit(loader(48))
    assert_close(seen, {6: dict(rounds[3]), 10: dict(rounds[5])})
    assert every == [2, 4, 6, 8, 10, 12]


def test_the_evaluative_listener(build, caplog):
    caplog.set_level("INFO", "paralleltrain")
    told = []
    by_epoch = listeners.EvaluativeListener(loader(9), ["accuracy"], every_epochs=2)
    by_batch = listeners.EvaluativeListener(
        loader(9), every_batches=6, callback=lambda event, scores: told.append(scores["samples"])
    )
    wrapper = build(network(), listeners=(by_epoch, by_batch))
    wrapper.fit(loader(16), epochs=4)
    assert [each["batches"] for each in by_epoch.results] == [8, 16]
    assert ([each["batches"] for each in by_batch.results], told) == ([6, 12], [9, 9])
    wanted = wrapper.evaluate(loader(9), ["accuracy"])
    assert by_epoch.results[-1] == {"epoch": 3, "batches": 16, **wanted}
    assert re.search(r"after 16 batches: loss [\d.]+, accuracy", caplog.text)


def test_the_progress_printer(build, tmp_path, capsys):
    path = tmp_path / "logs" / "progress.txt"
    printers = (
        listeners.ProgressPrinter(0, tag="run"),
        listeners.ProgressPrinter(first=1, log_to_file=path),
    )
    build(network(), train_step=lambda m, batch, o: batch[0].item(), listeners=printers).fit(
        numbered(10)
    )
    *rounds, epoch = capsys.readouterr().out.splitlines()
    assert rounds == [
        "[run] Batches 1 to 2: loss 0.5, 2 samples",
        "[run] Batches 3 to 4: loss 2.5, 2 samples",
        "[run] Batches 5 to 8: loss 5.5, 4 samples",
    ]
    assert epoch.startswith("[run] Epoch 1: loss 4.5, 10 samples in ")
    assert path.read_text().splitlines() == [rounds[0][6:], epoch[6:]]


def test_rows_hold_every_figure_and_names_stay_text(build, tmp_path):
    writers = [kind(tmp_path / kind.__name__, every_batches=4) for kind, _ in WRITERS]
    settings = {"train_step": step_of_known_loss, "eval_step": lambda model, batch: 7.0}
    build(network(), listeners=writers, **settings).fit(numbered(6), validation=numbered(2))
    table, objects = (read(tmp_path / kind.__name__) for kind, read in WRITERS)

    names = ["event", "batches", "loss", "'=double", "metric_rounds", "val_loss"]
    assert [[row[name] for name in names] for row in table] == [
        ["round", "4", "2.5", "5.0", "inf", ""],
        ["epoch", "6", "2.5", "5.0", "inf", "7.0"],
    ]
    assert [(row["event"], row["=double"], row["metric_rounds"]) for row in objects] == [
        ("round", 5.0, None),
        ("epoch", 5.0, None),
    ]


def test_logs_of_a_resumed_run_tell_of_each_batch_once(build, tmp_path):
    def run(resume):
        writers = [kind(tmp_path / kind.__name__, every_batches=2) for kind, _ in WRITERS]
        writers.append(listeners.TensorBoardListener(tmp_path / "board", every_batches=2))
        settings = {"train_step": step_of_known_loss, "checkpoints": (tmp_path / "run", 4)}
        with build(network(), listeners=writers, **settings) as wrapper:
            wrapper.fit(numbered(6), epochs=2, resume=resume)

    run(resume=False)
    for lost in saved(tmp_path / "run")[1:]:
        lost.rename(tmp_path / lost.name)
    for kind, _ in WRITERS:  # The kill has cut the last line short.
        path = tmp_path / kind.__name__
        path.write_text(path.read_text()[:-30])
    run(resume=True)

    for kind, read in WRITERS:
        steps = [int(row["total_batches"]) for row in read(tmp_path / kind.__name__)]
        assert steps == [2, 4, 6, 6, 8, 10, 12, 12]
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    rounds = [(each.step, each.value) for each in board.Scalars("round/loss")]
    assert rounds == [(2, 0.5), (4, 2.5), (6, 4.5), (8, 0.5), (10, 2.5), (12, 4.5)]
    assert [(each.step, each.value) for each in board.Scalars("epoch/=double")] == [(6, 5), (12, 5)]


@pytest.mark.parametrize(("kind", "read"), WRITERS)
def test_a_saved_log_is_added_to_and_a_foreign_file_left_alone(build, tmp_path, kind, read):
    path = tmp_path / "log"
    wrapper = build(network(), listeners=kind(path))
    wrapper.fit(loader(8))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    wrapper.fit(loader(8))
    assert [int(row["total_batches"]) for row in read(path)] == [2, 4]

    foreign = "lacks 'version'" if kind is listeners.CSVListener else "line 1 is not a JSON object"
    for content, cause in ((b"name;age\nx;3\n", foreign), (b"\xff\xfe\x00", "Save it as UTF-8")):
        path.write_bytes(content)
        with pytest.raises(ParallelTrainError, match="The file is unchanged") as caught:
            wrapper.fit(loader(8))
        assert cause in str(caught.value)
        assert path.read_bytes() == content


@pytest.mark.parametrize("separator", [";", "\t", ", "])
def test_a_log_that_a_spreadsheet_has_saved_keeps_its_separator(build, tmp_path, separator):
    path = tmp_path / "log.csv"
    wrapper = build(network(), listeners=listeners.CSVListener(path))
    wrapper.fit(loader(8))
    path.write_text(path.read_text().replace(",", separator).title())
    wrapper.fit(loader(8))
    rows = csv.DictReader(path.read_text().splitlines(), delimiter=separator[0])
    assert [row["total_batches"] for row in rows] == ["2", "4"]


@pytest.mark.parametrize(("kind", "read"), WRITERS)
def test_resuming_leaves_another_runs_rows_alone(build, tmp_path, kind, read):
    for name, epochs in [("a", 1), ("b", 3), ("a", 2)]:
        with build(network(), listeners=kind(tmp_path / "log"), checkpoints=tmp_path / name) as run:
            run.fit(loader(8), epochs, resume=True)
    rows = read(tmp_path / "log")
    assert [int(row["epoch"]) for row in rows] == [0, 0, 1, 2, 1]
    assert [row["run"] == rows[0]["run"] for row in rows] == [True, False, False, False, True]


def test_a_log_that_cannot_be_written_is_named_and_ends_no_fit(build, tmp_path, caplog):
    def writers(folder):
        printer = listeners.ProgressPrinter(log_to_file=folder / "lines")
        rows = (kind(folder / kind.__name__) for kind, _ in WRITERS)
        return [printer, listeners.TensorBoardListener(folder), *rows]

    folder = tmp_path / "logs"

    def block_for_an_epoch(event):
        if event.epoch == 0:
            shutil.rmtree(folder)
            folder.touch()
        elif event.epoch == 2:
            folder.unlink()

    blocking = listener(on_epoch_end=block_for_an_epoch)
    wrapper = build(network(), listeners=(blocking, *writers(folder)))
    assert wrapper.fit(loader(8), epochs=3).batches == 6
    assert caplog.text.count(f"Could not write {folder}") == 4
    assert (folder / "lines").read_text().count("Epoch") == 3
    assert next(folder.glob("events*")).read_bytes().count(b"epoch/loss") == 3
    for kind, read in WRITERS:
        assert [int(row["epoch"]) for row in read(folder / kind.__name__)] == [0, 1, 2]

    (tmp_path / "file").touch()
    for writer in writers(tmp_path / "file" / "below"):
        wrapper.set_listeners(writer)
        with pytest.raises(ParallelTrainError, match=r"Could not write .*below"):
            wrapper.fit(loader(8))


def test_a_log_that_becomes_unreadable_during_a_fit_ends_no_fit(build, tmp_path, caplog):
    path, content = tmp_path / "log.csv", "saved by hand".encode("utf-16")
    saving = listener(on_fit_start=lambda _: path.write_bytes(content))
    wrapper = build(network(), listeners=(listeners.CSVListener(path), saving))
    assert wrapper.fit(loader(8), epochs=2, validation=loader(8)).batches == 4
    assert caplog.text.count("Save it as UTF-8") == 1
    assert path.read_bytes() == content


def test_summary_counts_frozen_and_tied_parameters(capsys):
    model = nn.Sequential(nn.Embedding(1000, 4), nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1000))
    model[3].weight = model[0].weight
    model[1].requires_grad_(False)
    assert summary(model) == (5020, 5000, 20)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[2:] == [
        ["0", "Embedding", "1000x4", "4,000", "0"],
        ["1", "Linear", "4x4,", "4", "0", "20"],
        ["2", "ReLU", "0", "0"],
        ["3", "Linear", "tied,", "1000", "1,000", "0"],
        ["5,020", "parameters:", "5,000", "trainable,", "20", "frozen"],
    ]
    assert summary(nn.LazyLinear(3)).total == 0


def test_results_plot_their_curves(build, tmp_path):
    def curves(axes):
        return {line.get_label(): list(line.get_ydata()) for line in axes.lines}

    def step(model, batch, optimizer):
        return StepResult(oracle.cross_entropy_step(model, batch, optimizer), metrics={r"$\x$": 1})

    wrapper = build(network(), train_step=step)
    result = wrapper.fit(loader(16), epochs=2, validation=loader(8))
    loss, odd = result.plot(tmp_path / "fit.png").axes
    history = {name: [each[name] for each in result.history] for name in ("loss", "val_loss")}
    assert curves(loss) == {"training": history["loss"], "validation": history["val_loss"]}
    assert odd.get_ylabel() == r"$\x$"
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")

    found = search(wrapper, configure(es.ClassificationScore(loader(8)), es.MaxEpochs(2)))
    figure = found.plot()
    assert curves(figure.axes[1])["validation"] == list(found.score_vs_epoch.values())
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="no epoch was completed"):
        wrapper.fit(loader(16), max_batches=1).plot()
