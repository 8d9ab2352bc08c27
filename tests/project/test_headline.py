"""The benchmark of real jobs runs, and its tables' arithmetic is right."""

import json
import math

import pytest

from benchmarks import network, plots
from benchmarks.real import AS_WRITTEN, CONTENDERS, DDP, JOBS, OURS, TUNED, data, tables
from benchmarks.real.job import amount
from tests.support.processes import run_python


def outcomes(*seconds):
    """None stands for a run that failed."""
    done = {"metric": "accuracy", "score": 90.0}
    return [{"seconds": s, "training": s - 1, **done} if s else {"error": "no"} for s in seconds]


RUNS = {
    "cnn": {AS_WRITTEN: outcomes(8, 16, 9), OURS: outcomes(4, 2, 3), DDP: outcomes(None, 8)},
    "lora": {AS_WRITTEN: outcomes(8, 8, 9), OURS: outcomes(16, 4, 3), TUNED: outcomes(4)},
}


def test_speed_ups_pair_the_runs_of_a_repeat_and_a_mean_needs_every_job():
    found = tables.speed_ups(RUNS, "seconds")
    assert found["cnn"] == {OURS: [2, 8, 3], DDP: [2]}
    assert found["lora"] == {OURS: [0.5, 2, 3], TUNED: [2]}
    assert found[tables.MEAN] == {OURS: pytest.approx([1, 4, 3])}
    assert tables.speed_ups(RUNS, "training")["cnn"][OURS] == [7 / 3, 15, 4]


def test_the_tables_and_the_plot_show_a_run_with_gaps(tmp_path):
    results = {"setup": "", "runs": RUNS, "startup": {}, "cold": {"cnn": 41.2}, "cold_scale": 1}
    text = tables.markdown(results)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert ["cnn", "9.0 (8.0 to 16.0)", "-", "2.00 (2.00 to 2.00)", "3.00 (2.00 to 8.00)"] in rows
    assert [tables.MEAN, "-", "-", "-", "3.00 (1.00 to 4.00)"] in rows
    assert "cnn 41 s" in text
    assert "cnn; DDP, tuned. Failed in 1 of 2 runs" in text
    plots.headline(RUNS, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("scale", "expected"), [(1, (100, 2)), (0.001, (10, 2)), (3, (300, 2)), (10, (400, 5))]
)
def test_a_larger_scale_takes_more_data_and_then_more_epochs(scale, expected):
    assert amount(100, 2, scale, available=405, batch=10) == expected


def test_preparing_names_a_missing_flag_and_spares_a_strangers_folder(tmp_path):
    with pytest.raises(SystemExit, match="needs --census"):
        data.prepare("wide_deep", tmp_path, {}, quick=False)
    (tmp_path / "wide_deep").mkdir()
    with pytest.raises(SystemExit, match="is not this benchmark's"):
        data.prepare("wide_deep", tmp_path, {}, quick=True)


@pytest.mark.slow
def test_the_peers_import_nothing_of_paralleltrain():
    modules = ", ".join(f"benchmarks.real.{each}" for each in ("__main__", "contenders", *JOBS))
    run_python("-c", f"import sys, {modules}; assert 'paralleltrain' not in sys.modules")


@pytest.mark.slow
@pytest.mark.timeout(620)
@pytest.mark.parametrize(
    ("jobs", "names", "parts"),
    [(JOBS, [AS_WRITTEN, OURS], ["jobs"]), (["wide_deep"], list(CONTENDERS), ["startup", "jobs"])],
    ids=["every job", "every contender"],
)
def test_the_headline_runs(tmp_path, jobs, names, parts):
    flags = ["--jobs", *jobs, "--contenders", *names, "--parts", *parts, "--out", str(tmp_path)]
    run_python("-m", "benchmarks", "headline", "--quick", *flags)
    results = json.loads((tmp_path / "headline.json").read_text())
    assert list(results["runs"]) == jobs
    for runs in results["runs"].values():
        assert list(runs) == [name for name in names if name != DDP or network.is_possible()]
        assert all(math.isfinite(run["score"]) for (run,) in runs.values())
        assert "fallback" in runs[OURS][0]
    assert ("warm fit" in (tmp_path / "headline.md").read_text()) == ("startup" in parts)
    assert (tmp_path / "headline.png").exists()
