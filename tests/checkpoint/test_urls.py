"""Checkpoints and weights at URLs, in stores that are quick to set up and can be made to fail."""

import contextlib
import copy
import functools
import re
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paralleltrain import CheckpointError, cli, estimator, load_weights, save_weights, session
from paralleltrain import earlystopping as es
from paralleltrain.checkpoint.models import read_weights
from paralleltrain.checkpoint.remote import lease, store
from paralleltrain.checkpoint.remote.directory import RemoteDirectory
from paralleltrain.driver import checkpointing
from paralleltrain.embeddings import HostDeviceMix
from paralleltrain.listeners import CheckpointListener, CSVListener, TensorBoardListener
from paralleltrain.system import urls, writing
from tests.checkpoint.test_long_runs import with_backbone
from tests.support import FORMATS
from tests.support import recommender as rec
from tests.support.early_stopping import configure, search
from tests.support.helpers import (
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    network,
    weights_of,
)
from tests.support.oracle import plain_loop

RUN = "watched://bucket/run"
SECRET = "hunter2"


class Watched(LocalFileSystem):
    """A store with real folders and no atomic writes. `hook(verb, path)` precedes each call."""

    protocol, root, hook = "watched", None, None

    @classmethod
    def _strip_protocol(cls, path):
        if "://" not in (path := str(path)):
            return path
        return f"{cls.root}/{path.partition('://')[2].rpartition('@')[2].partition('?')[0]}"

    def put_file(self, source, path):
        Watched.hook("put", path)
        Path(path).write_bytes(Path(source).read_bytes())

    def get_file(self, path, target):
        Watched.hook("get", path)
        Path(target).write_bytes(Path(path).read_bytes())

    def cp_file(self, source, path):
        Watched.hook("copy", path)
        super().cp_file(source, path)

    def pipe_file(self, path, data):
        Watched.hook("pipe", path)
        super().pipe_file(path, data)

    def rm_file(self, path):
        Watched.hook("remove", path)
        super().rm_file(path)


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    """Where watched://bucket lies. No test may leave a file here or in the temporary folder."""
    fsspec.register_implementation("watched", Watched, clobber=True)
    monkeypatch.setattr(Watched, "root", tmp_path)
    monkeypatch.setattr(Watched, "hook", lambda verb, path: None)
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    monkeypatch.setattr(checkpointing, "_RETRY_SECONDS", (0.01, 0.02, 0.03))
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield tmp_path / "bucket"
    assert list((tmp_path / "cwd").iterdir()) == []
    own = f".partial-file-{writing.unique_name().rpartition('-')[0]}-*"
    assert list(Path(tempfile.gettempdir()).glob(own)) == []


def on(pattern, action, times=1):
    """Call `action` before the next calls whose "verb path" matches."""
    left = iter(range(times))

    def hook(verb, path):
        if re.search(pattern, f"{verb} {path}") and next(left, None) is not None:
            action()

    Watched.hook = hook


def fail(error=None):
    raise error or ConnectionResetError("The link is down")


def names(folder):
    return sorted(each.name.removeprefix("checkpoint-0000") for each in folder.iterdir())


def trained(model, batches):
    twin = copy.deepcopy(model)
    plain_loop(twin, adam(twin), batches)
    return weights_of(twin)


@pytest.mark.parametrize("url", ["memory://runs/a/", pytest.param(RUN, marks=pytest.mark.slow)])
def test_a_resumed_fit_gives_a_plain_loops_result(synchronous, url):
    model, batches = network(nn.BatchNorm1d(8)), loader(40)
    wanted = trained(model, batches)
    with synchronous(model, optimizer=adam, checkpoints=(url, 2, None, 2)) as wrapper:
        wrapper.fit(batches, max_batches=7)
    fresh = network(nn.BatchNorm1d(8))
    wrapper = synchronous(fresh, optimizer=adam, checkpoints=(url, 2, None, 2))
    with pytest.raises(CheckpointError, match="holds checkpoints of another run"):
        wrapper.fit(batches)
    assert wrapper.fit(batches, resume=True).batches == 3
    assert_close(weights_of(fresh), wanted)
    assert_close(weights_of(load_weights(network(nn.BatchNorm1d(8)), url)), wanted)
    wrapper.fit(batches)  # The run is now its own.
    fs, path = fsspec.core.url_to_fs(url)
    older, newest = sorted(fs.ls(path, detail=False))
    one = f"{url.rstrip('/')}/{Path(newest).name}"
    assert_identical(weights_of(load_weights(network(nn.BatchNorm1d(8)), one)), weights_of(fresh))
    assert len(fs.ls(older)) == 3
    with pytest.raises(CheckpointError, match="directory above"):
        synchronous(network(), checkpoints=one).fit(batches)


def test_a_directory_opens_after_a_copy_to_a_store_and_back(here, tmp_path):
    model, batches, memory = network(), loader(36), fsspec.filesystem("memory")
    wanted, disk = trained(model, batches), tmp_path / "disk"
    here(model, optimizer=adam, checkpoints=f"file://{disk}").fit(batches, max_batches=3)
    (disk / ".partial-checkpoint-2-0123abcd").mkdir()
    (disk / ".partial-checkpoint-2-0123abcd" / "model.safetensors").touch()
    memory.put(str(disk), "/run", recursive=True)
    wrapper = here(network(), optimizer=adam, checkpoints="memory://run")
    assert wrapper.fit(batches, max_batches=6, resume=True).batches == 3
    memory.get("/run", str(tmp_path / "back"), recursive=True)
    assert not list((tmp_path / "back").glob(".partial*"))
    wrapper = here(last := network(), optimizer=adam, checkpoints=tmp_path / "back")
    assert wrapper.fit(batches, resume=True).batches == 3
    assert_close(weights_of(last), wanted)


def test_a_released_checkpoint_opens_in_a_store():
    folder = FORMATS / "checkpoint-v1" / "outer"
    fsspec.filesystem("memory").put(str(folder), "/old", recursive=True)
    found = RemoteDirectory(urls.parse("memory://old"), None, None).load()
    assert_identical(found.model, read_weights(folder))


def test_at_no_moment_does_a_reader_find_less_than_the_last_whole_checkpoint(here, caplog):
    seen, is_reading = [], threading.Lock()

    def look(verb, path):
        if verb != "get" and "heartbeat" not in path and is_reading.acquire(blocking=False):
            found = RemoteDirectory(urls.parse(RUN), None, None).load()
            seen.append(found.state["record"]["total"]["batches"] if found else 0)
            is_reading.release()

    Watched.hook = look
    here(network(), checkpoints=(RUN, 1, None, 1)).fit(loader(12))
    assert seen == sorted(seen)
    assert set(seen) == {0, 1, 2, 3}
    assert not caplog.messages


def test_a_reader_whose_checkpoint_is_removed_takes_the_next(here):
    wrapper = here(network(), checkpoints=(RUN, None, None, 1))
    wrapper.fit(loader(8))
    on("get .*state.safetensors", lambda: wrapper.fit(loader(8)))
    assert_identical(weights_of(load_weights(network(), RUN)), weights_of(wrapper.model))


def test_damage_is_passed_over_and_does_not_count_as_kept(here, bucket, caplog):
    run = bucket / "run"
    here(network(), checkpoints=(RUN, 1, None, 3)).fit(loader(20), max_batches=3)
    altered = run / "checkpoint-000003" / "model.safetensors"
    altered.write_bytes(altered.read_bytes()[:-1] + b"?")
    (run / "checkpoint-000002" / "checkpoint.json").unlink()
    wrapper = here(network(), checkpoints=(RUN, None, None, 2))
    assert wrapper.fit(loader(20), resume=True).batches == 4
    assert f"{RUN}/checkpoint-000003/model.safetensors is truncated or altered" in caplog.text
    assert names(run) == ["01", "02", "03", "04"]
    for index in run.glob("*/checkpoint.json"):
        index.unlink()
    with pytest.raises(CheckpointError, match=f"No checkpoint in {RUN} is whole"):
        wrapper.fit(loader(20), resume=True)


def test_a_store_that_cannot_be_read_is_not_taken_for_an_empty_one(here, bucket):
    here(network(), checkpoints=(RUN, 1)).fit(loader(8))
    on("get .*state", fail, times=99)
    with pytest.raises(CheckpointError, match=r"Could not read watched.*The link is down"):
        here(network(), checkpoints=RUN).fit(loader(8), resume=True)
    assert names(bucket / "run") == ["01", "02"]


@pytest.mark.parametrize("call", ["pipe .*partial", "put .*02/state", "put .*02/checkpoint.json"])
def test_a_failed_upload_is_repeated_under_a_new_number_that_is_kept_alike(here, bucket, call):
    saving = CheckpointListener(RUN, every_epochs=1, keep=1, keep_every=2)
    wrapper = here(network(), listeners=saving)
    wrapper.fit(loader(8))
    on(call, fail)
    wrapper.fit(loader(8), 2)
    assert names(bucket / "run") == ["04", "05"]


def test_a_lasting_failure_ends_the_fit_and_loses_nothing(here, bucket, caplog):
    model, batches = network(), loader(40)
    wanted, url = trained(model, batches), f"watched://me:{SECRET}@bucket/run?key={SECRET}x"
    wrapper = here(model, optimizer=adam, checkpoints=(url, 2, None, 1))
    wrapper.fit(batches, max_batches=2)
    on("put .*state", lambda: fail(PermissionError(f"{url} is refused for {SECRET}")), times=99)
    with caplog.at_level("INFO"):
        with pytest.raises(CheckpointError, match=r"\*\*\*@bucket/run.*the credentials") as caught:
            wrapper.fit(batches)
        assert (bucket / "run" / "checkpoint-000001" / "checkpoint.json").exists()
        on("", None, times=0)
        wrapper.fit(batches, max_batches=10, resume=True)
    assert_close(weights_of(model), wanted)
    assert len(names(bucket / "run")) == 1
    shown = [*traceback.format_exception(caught.value), repr(es.LocalFileModelSaver(url))]
    assert "Resumed from watched://***@bucket/run/checkpoint-000001?***" in caplog.text
    assert SECRET not in caplog.text + "".join(shown)


def test_the_state_at_a_failure_is_saved_in_the_store(here):
    wrapper = here(network(), checkpoints=RUN, listeners=listener(on_round_end=lambda e: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        wrapper.fit(loader(8))
    loaded = load_weights(network(), f"{RUN}/at-failure")
    assert_identical(weights_of(loaded), weights_of(wrapper.model))


def test_a_store_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(store, "CALL_SECONDS", 0.2)
    release = threading.Event()
    on("put", lambda: release.wait() and fail())
    try:
        with pytest.raises(CheckpointError, match="has not finished within"):
            save_weights(network(), f"{RUN}.safetensors")
    finally:
        release.set()


def test_frozen_weights_are_uploaded_once_unless_the_store_has_lost_them(here, bucket):
    calls, run = [], bucket / "run"

    def note(verb, path):
        calls.extend([verb] * ("frozen" in Path(path).name and verb in ("put", "copy")))
        if verb == "put" and path.endswith("2/checkpoint.json"):
            min(Path(path).parent.glob("*frozen*")).write_bytes(b"lost")

    Watched.hook, model = note, with_backbone()
    here(model, checkpoints=(RUN, 1, None, 1)).fit(loader(40), max_batches=3)
    here(model, checkpoints=(RUN, 1, None, 1)).fit(loader(40), max_batches=4, resume=True)
    assert (calls.count("put"), calls.count("copy")) == (2 + 1, 2 + 1 + 2)
    assert_identical(weights_of(load_weights(with_backbone(), run)), weights_of(model))


@pytest.mark.slow
def test_placed_tables_are_saved_and_read(build):
    options = rec.options(table_placement=HostDeviceMix(), checkpoints="memory://run")
    wrapper = build(rec.Recommender(), **options)
    wrapper.fit(rec.clicks(4))
    loaded = load_weights(rec.Recommender(), "memory://run")
    assert_identical(weights_of(loaded), weights_of(wrapper.model))


# Two writers


def directory():
    return RemoteDirectory(urls.parse(RUN), None, None)


def test_a_second_fit_is_refused_and_leaves_the_first_alone(here, bucket):
    def intrude(event):
        with pytest.raises(CheckpointError, match="Another run is writing"):
            here(network(), checkpoints=RUN).fit(loader(8), resume=True)

    here(network(), checkpoints=(RUN, 1), listeners=listener(on_epoch_end=intrude)).fit(loader(8))
    assert names(bucket / "run") == ["01", "02"]


def test_of_writers_that_start_together_one_holds_the_lease_at_a_time():
    holders, counts, start = [], [], threading.Barrier(4)

    def contend():
        start.wait()
        with contextlib.suppress(CheckpointError), directory().locked():
            holders.append(1)
            threading.Event().wait(0.02)
            counts.append(len(holders))
            holders.pop()

    for _ in range(4):
        threads = [threading.Thread(target=contend) for _ in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    assert set(counts) == {1}


def test_a_rival_that_withdraws_and_then_wins_keeps_its_lease(bucket, monkeypatch):
    (bucket / "run").mkdir(parents=True)
    (rival := bucket / "run" / ".lease-rival").touch()
    listings, owners = iter([{"rival"}, set()]), lease.Lease._owners

    def seen(self, kind=".lease-"):
        found = owners(self, kind)
        return next(listings, found) if kind == ".lease-" else found

    monkeypatch.setattr(lease.Lease, "_owners", seen)
    monkeypatch.setattr(lease, "_MOST_TRIES", 1)
    with pytest.raises(CheckpointError, match="Another run is writing"), directory().locked():
        pass
    assert list(rival.parent.iterdir()) == [rival]


def test_a_writer_that_was_taken_for_dead_spoils_nothing(here, bucket, monkeypatch):
    """It stalls in an upload, while another takes over, trains and ends."""
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    rival = here(network(), checkpoints=(RUN, 1, None, 2))
    stalled, results = here(network(), checkpoints=(RUN, 1)), []

    def hook(verb, path):
        if "heartbeat" in path and verb == "pipe":
            fail()
        if verb == "put" and path.endswith("2/state.safetensors") and not results:
            results.append(rival.fit(loader(16), resume=True))
            Path(path).parent.mkdir()

    Watched.hook = hook
    with pytest.raises(CheckpointError, match="Another run has saved"):
        stalled.fit(loader(16), max_batches=2)
    assert results[0].batches == 3
    assert_identical(weights_of(load_weights(network(), RUN)), weights_of(rival.model))
    assert [each.parent.name for each in sorted(bucket.glob("run/*/checkpoint.json"))] == [
        "checkpoint-000004",
        "checkpoint-000005",
    ]


def test_a_directory_that_is_deleted_during_an_upload_is_made_again(here, bucket):
    fs = fsspec.filesystem("file")

    def delete():
        fs.rm(str(bucket / "run"), recursive=True)
        (bucket / "run" / "checkpoint-000002").mkdir(parents=True)

    on("put .*02/state", delete)
    wrapper = here(network(), checkpoints=(RUN, 1))
    wrapper.fit(loader(8))
    assert_identical(weights_of(load_weights(network(), RUN)), weights_of(wrapper.model))


# Weights files, and the front ends


@pytest.mark.parametrize("url", ["memory://a.safetensors", "watched://bucket/deep/a.pt"])
def test_weights_go_to_a_url_and_back(url):
    model = network()
    with pytest.raises(CheckpointError, match=f"{url} is missing"):
        load_weights(model, url)
    save_weights(network(), url)
    save_weights(model, url)
    assert_identical(weights_of(load_weights(network(), url)), weights_of(model))
    with pytest.raises(CheckpointError, match=f"{url} is from a different model"):
        load_weights(nn.Linear(1, 1), url)
    fs, path = fsspec.core.url_to_fs(url)
    assert fs.ls(path.rpartition("/")[0], detail=False) == [path]
    fs.pipe_file(path, b"no weights")
    with pytest.raises(CheckpointError, match=f"{url} is neither"):
        load_weights(model, url)


def test_a_file_that_is_replaced_during_its_download_is_read_again():
    url, calls = f"{RUN}.safetensors", []
    save_weights(network(), url)
    on("get", lambda: calls.append(len(calls) or save_weights(network(nn.PReLU()), url)), times=9)
    load_weights(network(nn.PReLU()), url)
    assert len(calls) == 2


def test_a_model_saver_keeps_the_old_model_if_an_upload_fails(here, bucket):
    saver = es.LocalFileModelSaver("watched://bucket/best")
    assert saver.load("best") is None
    config = configure(es.DataSetLoss(loader(8)), es.MaxEpochs(2), model_saver=saver)
    best = search(here(network()), config).best_model
    Watched.hook = lambda verb, path: verb == "put" and Path(path).write_text("half") and fail()
    with pytest.raises(CheckpointError, match="The link is down"):
        saver.save("best", network().state_dict(), 3, 0.0)
    assert_identical(weights_of(saver.load_best(network())), weights_of(best))
    assert names(bucket / "best") == ["best_model.safetensors"]


def test_a_session_goes_on_from_a_url():
    def train(limit):
        model, (x, y) = network(), loader(40).dataset.tensors
        trainer = session.Trainer(model, nn.functional.cross_entropy, adam(model))
        source, saving = session.MinibatchSource({"x": x, "y": y}), session.CheckpointConfig(RUN)
        options = {"max_samples": limit, "checkpoint_config": saving}
        return session.training_session(
            trainer, source, 4, {"x": "x", "labels": "y"}, **options
        ).train()

    assert [train(limit).fit.samples for limit in (8, 20)] == [8, 12]


@pytest.mark.slow
def test_an_estimator_reads_weights_from_a_url(here, tmp_path):
    def model_fn(mode):
        loss = nn.functional.cross_entropy
        return estimator.EstimatorSpec(mode, model=network(), loss=loss, optimizer=adam)

    wrapper = here(network(), checkpoints=RUN)
    wrapper.fit(loader(8))
    wanted = pytest.approx(wrapper.evaluate(loader(8))["loss"])
    make = functools.partial(estimator.Estimator, model_fn, tmp_path / "own")
    with make(warm_start_from=RUN) as warm, make() as cold:
        assert warm.evaluate(lambda: loader(8))["loss"] == wanted
        assert cold.evaluate(lambda: loader(8), checkpoint_path=RUN)["loss"] == wanted


def test_the_command_takes_urls(capsys):
    root = f"watched://me:{SECRET}@bucket"
    job = ["--model", f"{__name__}:network", "--data", f"{__name__}:eight", "--progress", "no"]
    job += ["--loss", "cross_entropy", "--optimizer", "sgd", "--lr", "0.1"]
    places = ["--checkpoints", f"{root}/run", "--output", f"{root}/model.pt"]
    assert cli.main(["train", *job, *places]) == 0
    assert cli.main(["train", *job, *places, "--resume", "--epochs", "2"]) == 0
    assert cli.main(["evaluate", *job[:4], *job[6:8], "--weights", f"{root}/model.pt"]) == 0
    assert cli.main(["inspect", f"{root}/run"]) == 0
    assert cli.main(["train", *job, "--csv-log", f"{root}/log.csv"]) != 0
    assert cli.main(["train", *job, "--checkpoints", "s3:/bucket"]) != 0
    on("pipe", fail)
    assert cli.main(["train", *job, "--output", f"{root}/other.pt"]) != 0
    output, errors = capsys.readouterr()
    assert "path: watched://***@bucket/run/checkpoint-000002\nepochs: 2" in output
    assert output.count("batches:") == 3
    assert SECRET not in output + errors


def eight():
    return loader(8)


# What is taken for a URL


def test_a_url_never_becomes_a_local_folder(monkeypatch):
    url = f"watched://me:{SECRET}@bucket/run"
    for refuses in (TensorBoardListener, CSVListener, lambda d: estimator.RunConfig(model_dir=d)):
        with pytest.raises(
            ValueError, match=r"this machine's file systems, not 'watched://\*\*\*@"
        ):
            refuses(url)
    for takes in (CheckpointListener, es.LocalFileModelSaver, lambda p: save_weights(network(), p)):
        for wrong, message in [
            (Path("s3://bucket/run"), "lost a slash"),
            ("s3:/bucket/run", "lost a slash"),
            ("memry://run", "knows no memry://. Did you mean memory"),
            ("memory://", "names no place"),
            ("simplecache::memory://run", "Drop simplecache::"),
        ]:
            with pytest.raises(ValueError, match=message):
                takes(wrong)
    with pytest.raises(ValueError, match="Add a file's name"):
        save_weights(network(), "memory://run/")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match=r"paralleltrain\[fsspec\]"):
        CheckpointListener(url)


def test_paths_need_no_fsspec(here, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    wrapper = here(network(), checkpoints=tmp_path / "12:30")
    wrapper.fit(loader(8))
    save_weights(load_weights(network(), tmp_path / "12:30"), f"file://{tmp_path}/model.pt")
    assert_identical(torch.load(tmp_path / "model.pt"), wrapper.model.state_dict())


WORD = st.text("abcXYZ019+=%-_", min_size=1, max_size=8)


@given(WORD, st.sampled_from(["", "/", "@", ":", "?"]), st.sampled_from(["", ":22"]), st.booleans())
def test_credentials_are_hidden_whatever_they_hold(word, odd, port, has_query):
    password, query = f"p{word}{odd}{SECRET}", f"?sig={word}{SECRET}&a=b" * has_query
    url = urls.parse(f"sftp://me:{password}@host{port}/runs/a@b/{query}")
    child = url / "model.pt"
    assert child.in_full() == f"sftp://me:{password}@host{port}/runs/a@b/model.pt{query}"
    assert (child.parent, child.suffix) == (url, ".pt")
    assert str(child).endswith(f"b/model.pt{'?***' * has_query}")
    assert SECRET not in f"{child} {child!r} {url.hide_in(f'No {password} at {url.in_full()}')}"
