"""The logs, config files, key files and traces in tests/formats, of earlier releases, are kept."""

import csv
import json
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

from paralleltrain.cli import config
from paralleltrain.listeners import rows
from paralleltrain.transport import keys
from tests.formats import text


def each_version_of(name):
    folders = [text.folder_of(name, version + 1) for version in range(text.VERSIONS[name])]
    return pytest.mark.parametrize("source", folders, ids=lambda folder: folder.name)


def rows_of(path):
    lines = path.read_text(encoding="utf-8").splitlines()
    return list(csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines))


def test_there_are_samples_of_the_versions_that_are_written():
    written = {"logs": rows._VERSION, "config": config.VERSION, "key": keys.VERSION}
    assert written.items() <= text.VERSIONS.items()


@each_version_of("logs")
def test_a_log_keeps_its_rows_and_gains_rows_with_the_same_columns(build, tmp_path, source):
    folder = shutil.copytree(source, tmp_path / "logs")
    text.write_logs(build(nn.Linear(2, 2), averaging_frequency=1), folder)
    for name in ("log.csv", "log.jsonl"):
        old, now = rows_of(source / name), rows_of(folder / name)
        assert {row["event"] for row in old} == {"round", "epoch"}
        for was, kept, added in zip(old, now[: len(old)], now[len(old) :], strict=True):
            assert was.items() <= kept.items()
            assert was.keys() <= added.keys()
            assert added["run"] != was["run"]
            assert all(added[key] == was[key] for key in ("event", "epoch", "batches", "samples"))


@each_version_of("config")
def test_a_config_file_trains_the_same_model(lender, monkeypatch, tmp_path, source):
    monkeypatch.setattr("paralleltrain.driver.workers.Pool", lender)
    monkeypatch.syspath_prepend(tmp_path / "job")  # Undoes what the command adds.
    trained = safetensors.torch.load_file(text.train_job(source, tmp_path / "job"))
    wanted = safetensors.torch.load_file(source / "trained.safetensors")
    # Another processor may round differently.
    torch.testing.assert_close(trained, wanted, rtol=1e-5, atol=1e-6)
    assert len(rows_of(tmp_path / "job" / "run" / "log.csv")) == 2
    assert list((tmp_path / "job" / "run").glob("checkpoint-*"))


@each_version_of("key")
def test_a_key_file_gives_its_secret(tmp_path, source):
    path = tmp_path / "sample.key"
    shutil.copy(source / path.name, path)
    path.chmod(0o600)  # git does not keep the mode.
    assert keys.read_key_file(path).hex() == json.loads(path.read_bytes())["secret"]


def test_a_trace_has_the_layout_of_the_sample_of_its_version(build, tmp_path):
    """Other programs read traces, and the library does not."""

    def layout(folder):
        trace = json.loads((folder / "trace.json").read_bytes())
        events = trace.pop("traceEvents")
        return trace, {(each["ph"], each["tid"], each["name"], *sorted(each)) for each in events}

    text.write_trace(build(nn.Linear(2, 2), averaging_frequency=1), tmp_path)
    header, kinds = layout(tmp_path)
    old_header, old_kinds = layout(text.folder_of("trace", text.VERSIONS["trace"]))
    assert header == old_header
    # Whether a worker ever waits depends on timing.
    assert {each for each in old_kinds if each[2] not in ("waiting", "caller")} <= kinds
