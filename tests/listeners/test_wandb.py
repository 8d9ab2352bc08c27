"""`WandbListener` with the real client. That patches its process, so it gets one of its own."""

import json

import pytest

from tests.support.helpers import adam, loader, network
from tests.support.oracle import plain_loop
from tests.support.processes import run_python


def curve(run, name):
    return {row["batches"]: row[name] for row in run["rows"] if name in row}


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_runs_are_started_resumed_borrowed_and_ended(tmp_path, monkeypatch, workers):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    run_python("-m", "tests.support.wandb_job", str(tmp_path), str(workers))
    found = json.loads((tmp_path / "found.json").read_text())
    first, resumed, users = found["first"], found["resumed"], found["users"]

    model = network()
    losses = plain_loop(model, adam(model), loader(12), 2)
    logged = curve(first, "round/loss") | curve(resumed, "round/loss")
    assert logged == pytest.approx(dict(enumerate(losses, 1)))
    assert curve(resumed, "epoch/loss") == pytest.approx({6: sum(losses[3:]) / 3})
    assert first["axes"]["round/loss"] == resumed["axes"]["epoch/loss"] == "batches"
    assert (resumed["id"], resumed["project"]) == (first["id"], "digits")
    assert found["failed"]["id"] != first["id"]
    endings = [found[name]["exit"] for name in ("first", "resumed", "failed", "interrupted")]
    assert endings == [0, 0, 1, 255]

    assert (users["id"], users["exit"], users["rows"][-1]["after"]) == ("mine", 0, 1)
    assert list(curve(users, "round/loss")) == [1, 2, 3]
    assert first["config"]["lr"] == users["config"]["lr"] == 0.01
    assert found["mistake"].endswith("Did you mean project?")
