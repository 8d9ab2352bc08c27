"""The suite runs, its contenders train what they claim to, and its sums are right."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks import accuracy, loops, network, projection, search, tasks
from benchmarks.contenders import OURS
from benchmarks.runs import Outcome
from tests.support import ROOT


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_the_quick_suite_runs_every_part_and_contender(tmp_path):
    chosen = ["small", tasks.TRANSFORMER]
    command = [sys.executable, "-m", "benchmarks", "--quick", "--out", str(tmp_path)]
    subprocess.run([*command, "--tasks", *chosen], cwd=ROOT, check=True, timeout=890)
    results = json.loads((tmp_path / "results.json").read_text())

    peers = [p for p in loops.PEERS if p != loops.TORCHFT or network.is_possible()]
    names = {OURS, *(f"{peer}, {style}" for peer in peers for style in ("tuned", "tutorial"))}
    for task in chosen:
        assert set(results["throughput"][task]) == {loops.LIMIT, *names}
        assert set(results["accuracy"][task]) == names
    # After one round, all local methods hold the same mean of the same batches.
    found = results["accuracy"][tasks.TRANSFORMER]
    score = {name: seeds[0]["curve"][-1][2] for name, seeds in found.items()}
    for name in (each for each in names if each.endswith("tuned")):
        twin = OURS if search.family_of(name) == search.LOCAL else "one process, tuned"
        assert score[name] == pytest.approx(score[twin], abs=3e-4), name
    assert score[OURS] != pytest.approx(score["one process, tuned"], abs=3e-4)
    traffic = results["growth"]["traffic"]["2"]["averaging"]
    assert traffic["bytes"] == pytest.approx(2 * 4 * results["growth"]["parameters"], rel=0.01)
    assert "PROJECTED" in (tmp_path / "tables.md").read_text(encoding="utf-8")
    pictures = {each.stem for each in tmp_path.glob("*.png")}
    assert pictures == {"accuracy", "throughput", "collective"}


def test_the_search_finds_the_best_rate_and_the_horizon_that_it_needs(tmp_path):
    def train(name, run):
        penalty = abs(run.rate - 0.008) * 100 + (0.2 if name.startswith("Periodic") else 0)
        return Outcome(run.steps, 1.0, [[run.steps, 1.0, 89.15 + run.horizon / 700 - penalty]])

    contenders = SimpleNamespace(workers=2, train=train)
    found = search.run(contenders, ["cnn"], tasks.Source(False), tmp_path / "found.json")["cnn"]
    assert [found[each]["rate"] for each in (search.JOINED, search.LOCAL)] == [0.008] * 2
    assert found[search.JOINED]["horizon"] == pytest.approx(700, rel=0.02)
    assert found[search.LOCAL]["horizon"] == pytest.approx(840, rel=0.02)


def test_a_run_that_misses_its_target_has_no_time():
    def train(name, run):
        return Outcome(8, 9.0, [[8, 9.0, 86.0 if name == OURS else 85.9]])

    contenders, peers = SimpleNamespace(workers=2, train=train), ["DDP, tuned"]
    found = accuracy.run(contenders, ["small"], peers, tasks.Source(False), 1, search.SETTINGS)
    assert [each[0]["seconds"] for each in found["small"].values()] == [9.0, None]


def test_the_cost_model_adds_messages_and_bytes_to_the_steps():
    times = {"1000": {"tcp": [0.204]}, "1000000": {"tcp": [4.2]}}
    link = projection.measured_link(times, "tcp", 2)
    assert link == pytest.approx((1e-4, 1e9))
    sent = {"averaging": {"bytes": 8.0, "messages": 3}}
    growth = {"parameters": 1, "traffic": {"2": sent}}
    exchange = 9 * 1e-4 + 12 * projection.PARAMETERS / 1e9
    assert projection.efficiency(growth, "averaging", 4, 2, link) == pytest.approx(
        0.2 / (0.2 + exchange)
    )
