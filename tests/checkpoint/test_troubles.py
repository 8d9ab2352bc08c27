"""Checkpoints and weights files when the disk, the fit or the user's patience fails."""

import errno
import functools
import itertools
import os
import resource
import shutil
import signal
import subprocess
import threading

import pytest
import torch
from torch import nn

from paralleltrain import CheckpointError, DataError, WorkerError, load_weights, save_weights
from paralleltrain.checkpoint import checkpoint, directory, files
from paralleltrain.driver import checkpointing
from paralleltrain.system import signals, writing
from tests.support.checkpoints import Counting, saved
from tests.support.helpers import adam, assert_close, assert_identical, listener, loader, network
from tests.support.oracle import plain_loop
from tests.synchronous.cases import IN_THE_DRIVER


@pytest.fixture
def here(synchronous, monkeypatch):
    monkeypatch.setattr(checkpointing, "_RETRY_SECONDS", (0.001, 0.002))
    return functools.partial(synchronous, **IN_THE_DRIVER, optimizer=adam)


def new_model():
    torch.manual_seed(0)
    return network(nn.BatchNorm1d(8))


def after_plain_loop(data, epochs=1):
    plain_loop(model := new_model(), adam(model), data, epochs=epochs)
    return model.state_dict()


def batches_in(folder):
    return [checkpoint.read(each).state["record"]["total"]["batches"] for each in saved(folder)]


def join_writers():
    for each in threading.enumerate():
        if each.name == "paralleltrain-checkpoint":
            each.join(20)


def fail_to_sync(monkeypatch, times):
    calls, sync = itertools.count(), files.sync

    def failing(path):
        if next(calls) < times:
            raise OSError(errno.EIO, "Input/output error")
        sync(path)

    monkeypatch.setattr(files, "sync", failing)


def test_a_failed_save_is_tried_again(here, tmp_path, monkeypatch):
    fail_to_sync(monkeypatch, 2)
    assert here(new_model(), checkpoints=(tmp_path, 4)).fit(loader(40)).batches == 10
    assert batches_in(tmp_path) == [4, 8, 10]


def test_a_save_that_keeps_failing_stops_the_fit_with_its_state_intact(here, tmp_path, monkeypatch):
    def wait(event):
        seen.append(event.batches)
        join_writers()

    seen, model, data = [], new_model(), loader(80)
    wrapper = here(model, checkpoints=(tmp_path, 12), listeners=listener(False, on_round_end=wait))
    with monkeypatch.context() as patch:
        fail_to_sync(patch, 1000)
        with pytest.raises(CheckpointError, match=r"000001: Input/output error\.$"):
            wrapper.fit(data)
    assert seen[-1] == 13
    assert wrapper.fit(data).batches == 7
    assert_close(model.state_dict(), after_plain_loop(data))


def test_a_deleted_directory_is_made_and_locked_again(here, tmp_path, monkeypatch):
    def disturb(event):
        join_writers()
        if event.batches == 5:
            shutil.rmtree(run)
        if event.batches == 9:
            with pytest.raises(CheckpointError, match="Another run"):
                here(new_model(), checkpoints=run).fit(loader(4), resume=True)

    monkeypatch.setattr(directory, "_LOCK_SECONDS", 0.01)
    run = tmp_path / "run"
    here(new_model(), checkpoints=(run, 4), listeners=listener(on_round_end=disturb)).fit(
        loader(40)
    )
    assert batches_in(run) == [8, 10]


def test_damaged_checkpoints_do_not_count_towards_keep(here, tmp_path):
    def damage(event):
        join_writers()
        if event.batches in (3, 4):
            path = saved(tmp_path)[-1] / "state.safetensors"
            path.write_bytes(path.read_bytes()[:-4] + b"harm")
        numbers.append([int(each.name[-1]) for each in saved(tmp_path)])

    numbers, marks = [], (tmp_path, 1, None, 2)
    here(new_model(), checkpoints=marks, listeners=listener(on_round_end=damage)).fit(loader(24))
    assert numbers[3:] == [[1, 2, 3], [1, 2, 3, 4], [4, 5]]


def test_nothing_writes_once_an_interrupted_fit_has_ended(here, tmp_path, monkeypatch):
    def slow_write(*arguments):
        for _ in range(5):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            if has_ended.wait(0.05):
                return
        write(*arguments)

    has_ended, write = threading.Event(), checkpoint.write
    monkeypatch.setattr(checkpoint, "write", slow_write)
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", 0.01)
    try:
        with pytest.raises(KeyboardInterrupt):
            here(new_model(), checkpoints=(tmp_path, 4)).fit(loader(40))
        assert batches_in(tmp_path) == [4]
    finally:
        has_ended.set()


def test_a_repeated_signal_waits_for_an_inner_critical_part(monkeypatch):
    def press_during_a_commit():
        with (
            signals.DeferredSignals(signal.SIGINT),
            signals.DeferredSignals(signal.SIGINT) as inner,
        ):
            signal.raise_signal(signal.SIGINT)
            inner.check()
            inner.is_critical = True
            signal.raise_signal(signal.SIGINT)
            done.append("commit")
        done.append("more")

    done = []
    monkeypatch.setattr(signals, "_PATIENCE_SECONDS", -1)
    with pytest.raises(KeyboardInterrupt):
        press_during_a_commit()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert done == ["commit"]


class Breaking:
    def __init__(self, at):
        self.at = at

    def __iter__(self):
        for number, batch in enumerate(loader(40)):
            if number == self.at:
                raise OSError("the disk has gone")
            yield batch


@pytest.mark.parametrize("where", [{}, {"workers": 2}], ids=["driver", "workers"])
def test_failing_data_or_validation_loses_no_training(here, tmp_path, where):
    def run(data, validation):
        with here(model := new_model(), checkpoints=tmp_path, **where) as wrapper:
            wrapper.fit(data, 2, validation=validation, resume=True)
        return model

    with pytest.raises(DataError):
        run(Breaking(7), Breaking(None))
    assert batches_in(tmp_path) == [7] or where  # Workers lose the steps that are under way.
    with pytest.raises(DataError, match="In validation"):
        run(Breaking(None), Breaking(1))
    assert batches_in(tmp_path)[-1] == 10
    assert_close(run(Breaking(None), Breaking(None)).state_dict(), after_plain_loop(loader(40), 2))


def test_a_step_that_is_half_done_is_saved_where_no_resume_looks(here, tmp_path):
    def failing_loss(output, target):
        assert next(calls) < 6
        return nn.functional.cross_entropy(output, target)

    calls, model = itertools.count(), new_model()
    with pytest.raises(WorkerError, match="AssertionError"):
        here(model, loss=failing_loss, checkpoints=(tmp_path, 4)).fit(loader(40))
    assert (batches_in(tmp_path), batches_in(tmp_path / "at-failure")) == ([4], [6])
    loaded = load_weights(new_model(), tmp_path / "at-failure")
    assert_identical(loaded.state_dict(), model.state_dict())
    here(model := new_model(), checkpoints=tmp_path).fit(loader(40), resume=True)
    assert_close(model.state_dict(), after_plain_loop(loader(40)))


def test_the_state_of_a_listener_that_is_left_out_is_kept(here, tmp_path):
    first, last = Counting(), Counting()
    for epochs, listeners in enumerate([first, None, last], 1):
        here(new_model(), checkpoints=(tmp_path, None, None, 1), listeners=listeners).fit(
            loader(4), epochs, resume=True
        )
    assert last.seen == [(0, 1, 4), (2, 3, 12)]


@pytest.mark.parametrize("name", ["best.pt", "best.safetensors"])
def test_a_save_within_another_leaves_one_whole_model(tmp_path, monkeypatch, name):
    def save_the_other(path):
        monkeypatch.setattr(files, "sync", sync)
        save_weights(inner, tmp_path / name)
        assert_identical(load_weights(network(), tmp_path / name).state_dict(), inner.state_dict())

    outer, inner, sync = network(), network(), files.sync
    monkeypatch.setattr(files, "sync", save_the_other)
    save_weights(outer, tmp_path / name)
    assert_identical(load_weights(network(), tmp_path / name).state_dict(), outer.state_dict())
    assert os.listdir(tmp_path) == [name]


def test_a_save_removes_what_a_killed_one_has_left(tmp_path):
    with subprocess.Popen(["true"]) as ended:
        pass
    (tmp_path / f".partial-file-{writing._machine()}-{ended.pid}-0123abcd").mkdir()
    (foreign := tmp_path / f".partial-file-00000000-{ended.pid}-0123abcd").mkdir()
    save_weights(network(), tmp_path / "best.pt")
    assert sorted(os.listdir(tmp_path)) == [foreign.name, "best.pt"]


@pytest.mark.parametrize("name", ["best.pt", "best.safetensors"])
def test_a_limit_on_the_files_size_is_named(tmp_path, name):
    save_weights(small := network(), tmp_path / name)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"File too large\. Raise the limit"):
            save_weights(nn.Linear(300, 300), tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_identical(load_weights(network(), tmp_path / name).state_dict(), small.state_dict())
    assert os.listdir(tmp_path) == [name]
