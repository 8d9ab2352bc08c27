"""Checkpoints on disk: when they appear, and what can go wrong with them."""

import errno
import json
import math
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from paralleltrain import CheckpointError, DivergedError, ParallelWrapper, TrainingMode
from paralleltrain.checkpoint import checkpoint, directory, files
from paralleltrain.driver import checkpointing
from paralleltrain.listeners import CheckpointListener
from tests.support import FORMATS, oracle
from tests.support.checkpoints import Counting, saved
from tests.support.helpers import adam, assert_identical, listener, loader, network, weights_of


def batches_in(folder):
    return [checkpoint.read(each).state["record"]["total"]["batches"] for each in saved(folder)]


@pytest.fixture
def trained(build, tmp_path):
    """A directory with checkpoints after 4 and 8 batches."""
    with build(network(), optimizer=adam, checkpoints=(tmp_path, 4)) as wrapper:
        wrapper.fit(loader(40), max_batches=8)
    return tmp_path


@pytest.mark.parametrize(
    ("marks", "wanted"),
    [
        ({}, [30]),
        ({"every_batches": 7, "keep": None}, [8, 14, 24, 28, 30]),
        ({"every_batches": 7, "keep": 2}, [28, 30]),
        ({"every_batches": 7, "keep": 1, "keep_every": 2}, [14, 28, 30]),
        ({"every_epochs": 2}, [20, 30]),
        ({"every_seconds": 1e-9, "keep": 3}, None),
    ],
    ids=str,
)
def test_marks_and_what_is_kept(build, tmp_path, marks, wanted):
    (tmp_path / "checkpoint-notes.txt").write_text("mine")
    saving = CheckpointListener(tmp_path, **marks)
    build(network(), averaging_frequency=2, listeners=saving).fit(loader(40), epochs=3)
    (tmp_path / "checkpoint-notes.txt").unlink()
    found = batches_in(tmp_path)
    assert found == wanted or (not wanted and len(found) == 3 and found[-1] == 30)


def test_the_weights_load_without_the_library(build, tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5)).double()
        model[2].weight = model[0].weight
        return model

    model, fresh = tied(), tied()
    build(model, checkpoints=tmp_path).fit(loader(20))
    (folder,) = saved(tmp_path)
    fresh.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    assert_identical(fresh.state_dict(), model.state_dict())
    modes = {each.name: each.stat().st_mode for each in folder.iterdir()}
    assert sorted(modes) == ["checkpoint.json", "model.safetensors", "state.safetensors"]
    assert len(set(modes.values())) == 1
    index = json.loads((folder / "checkpoint.json").read_text(), parse_constant=pytest.fail)
    assert index["version"] == 3


def test_training_goes_on_while_a_checkpoint_is_written(build, tmp_path, monkeypatch):
    went_on, write = threading.Event(), checkpoint.write

    def slow_write(folder, packed):
        assert went_on.wait(20)
        write(folder, packed)

    def watch(event):
        if event.batches == 6:
            seen.append(list(saved(tmp_path)))
            went_on.set()

    seen, model = [], network()
    wanted = oracle.Simulation(model, adam, 2).run(list(loader(40))[:4]).model
    monkeypatch.setattr(checkpoint, "write", slow_write)
    watching = listener(on_round_end=watch)
    build(model, optimizer=adam, checkpoints=(tmp_path, 4), listeners=watching).fit(loader(40))
    assert seen == [[]]
    torch.testing.assert_close(checkpoint.read(saved(tmp_path)[0]).model, dict(wanted.state_dict()))


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "emptied": lambda path: path.write_bytes(b""),
    "missing": Path.unlink,
    "flipped": flip_last_byte,
    "edited": lambda path: path.write_bytes(path.read_bytes().replace(b"0.weight", b"1.weight")),
    "replaced": lambda path: path.write_text("[1]"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(build, trained, caplog, damage):
    for name in ("checkpoint.json", "model.safetensors", "state.safetensors"):
        DAMAGE[damage](path := saved(trained)[-1] / name)
        with build(network(), optimizer=adam, checkpoints=(trained, None, None, None)) as wrapper:
            assert wrapper.fit(loader(40), max_batches=8, resume=True).batches == 4
        assert str(path) in caplog.text
    assert "Reading checkpoint-000001 instead" in caplog.text


def test_with_no_whole_checkpoint_the_run_does_not_start_afresh(build, trained):
    for folder in saved(trained):
        flip_last_byte(folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"No checkpoint .* is whole.*000002.*000001"):
        build(network(), optimizer=adam, checkpoints=trained).fit(loader(40), resume=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_has_saved_is_whole(trained, encoding):
    path = saved(trained)[-1] / "checkpoint.json"
    text = json.dumps(json.loads(path.read_text()), indent=4).replace("\n", "\r\n")
    path.write_text(text, encoding=encoding)
    assert batches_in(trained) == [4, 8]


def test_a_newer_format_is_refused(build, trained):
    (saved(trained)[-1] / "checkpoint.json").write_text('{"version": 4}')
    with pytest.raises(CheckpointError, match=r"version 4, .* up to 3\. Upgrade"):
        build(network(), optimizer=adam, checkpoints=trained).fit(loader(40), resume=True)


def two_groups(model):
    return torch.optim.Adam([{"params": model[at].parameters()} for at in (0, 2)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": lambda: network(nn.Linear(8, 8))}, r"model has no 2\.weight.*1\.weight was not"),
        (
            {"model": lambda: nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3)).double()},
            r"0\.weight was float64 of shape \(8, 5\), and is now float64 of shape \(9, 5\)",
        ),
        ({"model": lambda: network(dtype=torch.float32)}, "and is now float32"),
        ({"optimizer": lambda m: torch.optim.SGD(m.parameters())}, "was Adam, and is now SGD"),
        ({"optimizer": two_groups}, r"held \[4\] parameters, and now hold \[2, 2\]"),
        (
            {"scheduler": lambda o: torch.optim.lr_scheduler.LinearLR(o)},
            "was none, and is now LinearLR",
        ),
        ({"training_mode": TrainingMode.SHARED_GRADIENTS}, "was averaging, and is now Decay"),
    ],
)
def test_another_set_up_is_refused_with_the_difference(build, trained, change, message):
    settings = {"optimizer": adam, "checkpoints": trained, **change}
    model = settings.pop("model", network)()
    before = weights_of(model)
    with pytest.raises(CheckpointError, match=message):
        build(model, **settings).fit(loader(40), resume=True)
    assert_identical(dict(model.state_dict()), before)
    assert batches_in(trained) == [4, 8]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_failed_write_is_reported_and_harms_nothing(build, trained, monkeypatch, caplog, code):
    def fail(path):
        raise OSError(code, errno.errorcode[code])

    wrapper = build(network(), optimizer=adam, checkpoints=(trained, 4, None, 1))
    with monkeypatch.context() as patch:
        patch.setattr(checkpointing, "_RETRY_SECONDS", (0.001,))
        patch.setattr(files, "sync", fail)
        with pytest.raises(CheckpointError, match=f"checkpoint-000003: {errno.errorcode[code]}"):
            wrapper.fit(loader(40), epochs=2, resume=True)
    assert ("Free some space" in caplog.text) == (code == errno.ENOSPC)
    assert batches_in(trained) == [4, 8]
    assert len(list(trained.glob(".partial*"))) == 0
    wrapper.fit(loader(40), epochs=2, resume=True)
    assert batches_in(trained) == [20]


def test_two_runs_cannot_write_one_directory(build, tmp_path, monkeypatch):
    def intrude(_):
        with pytest.raises(CheckpointError, match="Another run is writing"):
            second.fit(loader(8), resume=True)
        tried.append(True)

    monkeypatch.setattr(directory, "_LOCK_SECONDS", 0.1)
    tried, second = [], build(network(), workers=1, checkpoints=tmp_path)
    first = build(network(), checkpoints=tmp_path, listeners=listener(on_epoch_end=intrude))
    first.fit(loader(8))
    with pytest.raises(CheckpointError, match=r"another run.*resume=True"):
        second.fit(loader(8))
    second.fit(loader(8), epochs=2, resume=True)
    with pytest.raises(CheckpointError, match="another run"):
        first.fit(loader(8))
    assert (tried, batches_in(tmp_path)) == ([True], [2, 4])


def test_no_nan_reaches_a_checkpoint_and_counts_survive_a_failure(build, tmp_path):
    batches = list(loader(40))
    batches[6][0][0, 0] = math.nan
    wrapper = build(network(), workers=1, checkpoints=(tmp_path, 1))
    with pytest.raises(DivergedError):
        wrapper.fit(batches)
    assert all(
        each.isfinite().all() for each in checkpoint.read(saved(tmp_path)[-1]).model.values()
    )
    wrapper.fit(loader(8))
    assert batches_in(tmp_path) == [4, 5, 6, 7, 8]


def test_wrong_use_is_named_before_any_training(build, tmp_path):
    builder = ParallelWrapper.Builder(network())
    (tmp_path / "file").touch()
    for arguments, kind, message in [
        ((None,), TypeError, "directory takes a path"),
        ((tmp_path / "file",), ValueError, "is a file"),
        ((FORMATS / "checkpoint-v1/outer/checkpoint-000001",), ValueError, "directory above"),
        (("s3:/bucket/run",), ValueError, "like a URL"),
        ((tmp_path, 0), ValueError, "every_batches must be at least 1"),
        ((tmp_path, None, "10"), TypeError, "every_seconds takes a number"),
        ((tmp_path, None, None, 0), ValueError, "keep must be"),
    ]:
        with pytest.raises(kind, match=message):
            builder.checkpoints(*arguments)
    wrapper = build(network())
    with pytest.raises(ValueError, match="needs checkpoints"):
        wrapper.fit(loader(8), resume=True)
    wrapper.set_listeners(CheckpointListener(tmp_path / "file" / "below"))
    with pytest.raises(CheckpointError, match="Could not write"):
        wrapper.fit(loader(8))
    hoarder = Counting()
    hoarder.seen = [object()]
    wrapper.set_listeners(CheckpointListener(tmp_path), hoarder)
    with pytest.raises(TypeError, match="listeners/Counting/seen/0 is of type object"):
        wrapper.fit(loader(8))
