"""Programs written against a release keep working, and the API reference says what they may use."""

import pytest

from tests.support.api import reference, snapshot, surface

UPDATE = "Run `sh scripts/api`, and commit what it writes."


def test_the_public_surface_is_that_of_the_snapshot():
    stored, current = snapshot.FILE.read_text(encoding="utf-8"), snapshot.current()
    if breaks := snapshot.breaks(stored, current):
        advice = "Keep the old form working; see docs/contributing.md."
        pytest.fail("\n".join(["This is a break of the public API.", *breaks, advice]))
    if stored != current:
        added = sorted(set(current.splitlines()) - set(stored.splitlines()))
        advice = f"If it is meant to be public for good, update the snapshot. {UPDATE}"
        pytest.fail("\n".join(["The public API has grown.", *added, advice]))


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
        "paralleltrain train --precision choices: bf16 | fp16 | fp32",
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


def test_the_script_writes_no_break_unless_told_to(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(snapshot, "FILE", tmp_path / "surface.txt")
    monkeypatch.setattr(reference, "DOCS", tmp_path)
    snapshot.FILE.write_text("retired: function()\n")
    assert reference.main([]) == 1
    assert "Break: retired is gone" in capsys.readouterr().out
    assert list(tmp_path.iterdir()) == [snapshot.FILE]
    assert reference.main(["--allow-breaks"]) == 0
    assert snapshot.FILE.read_text(encoding="utf-8") == snapshot.current()
    assert len(list(tmp_path.glob("api/*.md"))) == len(surface.modules())


def test_the_reference_is_current():
    files = [reference.DOCS / "api.md", *reference.DOCS.glob("api/*")]
    stored, current = {f: f.read_text(encoding="utf-8") for f in files}, reference.pages()
    stale = [page.name for page in stored | current if stored.get(page) != current.get(page)]
    assert stale == [], UPDATE


def test_every_public_name_has_a_docstring():
    assert list(reference.undocumented()) == []
