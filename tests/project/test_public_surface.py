"""Programs that follow the release's docs keep working, and the API reference is current."""

import pytest

from tests.support.api import reference, release, snapshot, surface

UPDATE = "Run `sh scripts/api`, and commit what it writes."


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty record of the release, changelog and manual, in a temporary folder."""
    for name in ("SURFACE", "NAMES", "CHANGELOG"):
        monkeypatch.setattr(release, name, tmp_path / name)
        (tmp_path / name).touch()
    monkeypatch.setattr(reference, "DOCS", tmp_path)
    return tmp_path


def test_what_the_release_documented_works_or_has_an_upgrade_step():
    assert release.unexplained_breaks() == [], release.ADVICE


def test_names_are_found_in_imports_code_and_prose():
    text = """
        from paralleltrain import earlystopping as es, tune
        from paralleltrain.data import (
            read_idx,
        )
        es.MaxEpochs(3), paralleltrain.device_count(), images.shape

        Choose `TrainingMode.CUSTOM`, or see [the page](api/sync.md) on `sync.TopKAccumulator`.
    """
    assert release.names_in(text) == {
        "paralleltrain.TrainingMode.CUSTOM",
        "paralleltrain.data.read_idx",
        "paralleltrain.device_count",
        "paralleltrain.earlystopping",
        "paralleltrain.earlystopping.MaxEpochs",
        "paralleltrain.sync.TopKAccumulator",
        "paralleltrain.tune",
    }


def test_the_snapshot_reaches_every_kind_of_name():
    assert set(snapshot.current().splitlines()) >= {
        "ParallelWrapper.Builder.workers: method(count)",
        "ParallelWrapper.worker_pids: attribute",
        "WorkerError.rank: attribute",
        "DataError < ValueError: base",
        "TrainingMode.CUSTOM: member = 'custom'",
        "FitResult.bytes_sent: field",
        "StepResult.__init__: method(loss, weight=None, metrics=None)",
        "listeners.Listener.on_round_end: hook(event)",
        "sync.SyncRule.exchange: abstract(round)",
        "optim.FTRL.step: method(closure=None)",
        "paralleltrain worker --key-file: required flag with a value",
        "paralleltrain train --precision choices: auto | bf16 | fp16 | fp32",
        "PARALLELTRAIN_WORKERS for from_env(): variable",
    }


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("f: function(a, b=1)", "f: function(a, b=1, c=2, *, d=3)", False),
        ("f: function(a, *, b=1)", "f: function(a, b=1)", False),
        ("f: function(a, /)", "f: function(b=1, /, **more)", False),
        ("A: class", "A: class\nA.f: hook(a)\nB: class\nB.f: abstract(a)", False),
        ("p: command", "p: command\np --a: flag with a value", False),
        ("p --a choices: x", "p --a choices: x | y", False),
        ("p --a choices: x | y", "p --a choices: x", True),
        ("f: function(a)", "g: function(a)", True),
        ("f: function(a)", "f: function(b)", True),
        ("f: function(a)", "f: function(a, *, b)", True),
        ("f: function(a=1)", "f: function(a=2)", True),
        ("f: function(a=1)", "f: function(*, a=1)", True),
        ("f: function(a=1)", "f: function(b=1, a=1)", True),
        ("f: function(*a)", "f: function(b=1, *a)", True),
        ("f: function(**a)", "f: function()", True),
        ("A.f: hook(a)", "A.f: hook(a, b=1)", True),
        ("A.X: member = 1", "A.X: member = 2", True),
        ("A: class", "A: class\nA.f: abstract(a)", True),
        ("p: command", "p: command\np --a: required flag with a value", True),
    ],
)
def test_breaks_are_told_from_additions(old, new, is_break):
    assert bool(snapshot.breaks(old, new)) == is_break


@pytest.mark.parametrize(
    ("record", "line", "step"),
    [
        ("SURFACE", "sync.Rule.retired: method()", "`retired()`"),
        ("SURFACE", "paralleltrain train --retired: flag with a value", "`--retired 3`"),
        ("NAMES", "paralleltrain.sync.retired", "`sync.retired`"),
    ],
)
def test_a_break_needs_an_upgrade_step_that_names_it(project, capsys, record, line, step):
    (project / record).write_text(f"{line}\n")
    release.CHANGELOG.write_text(
        f"## Unreleased\n### Upgrading\n`not_retired`\n### Added\n{step}\n"
        f"## 0.1.0\n### Upgrading\n{step}\n"
    )
    assert reference.main(["--release"]) == 1
    assert f"Break: {line.partition(':')[0]} is gone" in capsys.readouterr().out
    assert (project / record).read_text() == f"{line}\n"
    release.CHANGELOG.write_text(f"## Unreleased\n### Upgrading from 0.1.0\nReplace {step}.\n")
    assert release.unexplained_breaks() == []


def test_only_a_release_records_its_names(project):
    assert reference.main([]) == 0
    assert len(list(project.glob("api/*.md"))) == len(surface.modules())
    assert release.SURFACE.read_text() == release.NAMES.read_text() == ""
    assert reference.main(["--release"]) == 0
    assert release.SURFACE.read_text(encoding="utf-8").endswith(snapshot.current())
    assert "paralleltrain.ParallelWrapper.Builder" in release.NAMES.read_text().splitlines()


def test_the_reference_is_current():
    files = [reference.DOCS / "api.md", *reference.DOCS.glob("api/*")]
    stored, current = {f: f.read_text(encoding="utf-8") for f in files}, reference.pages()
    stale = [page.name for page in stored | current if stored.get(page) != current.get(page)]
    assert stale == [], UPDATE


def test_every_public_name_has_a_docstring():
    assert list(reference.undocumented()) == []
