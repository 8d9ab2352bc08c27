"""The benchmarks of single features run."""

import json

import pytest
import torch

from benchmarks import __main__ as benchmarks
from benchmarks import network
from benchmarks.gpu import everything
from benchmarks.gpu import jobs as gpu_jobs
from tests.support.processes import run_python


@pytest.fixture
def quick(tmp_path):
    def benchmark(name, *flags):
        arguments = [name, *flags, "--quick", "--json", str(tmp_path / "report.json")]
        if name in ("rules", "parity", "overhead", "front_ends", "own_loop", "soak"):
            benchmarks.main(arguments)
        else:  # These start peers, enter namespaces, or set torch's threads.
            run_python("-m", "benchmarks", *arguments)
        return json.loads((tmp_path / "report.json").read_text())

    return benchmark


@pytest.mark.slow
def test_the_parity_benchmark_trains_every_contender(quick):
    trials = quick("parity", "--models", "mlp", "transformer", "--optimizers", "adam")["trials"]
    assert [len(each) for each in trials.values()] == [2, 2, 4, 4, 2, 2]
    assert trials["shared, mlp, adam"]["shared gradients"][0]["saving"] > 1


@pytest.mark.timeout(620)
@pytest.mark.slow
def test_the_rules_benchmark_counts_against_a_ring(quick):
    trials = quick("rules", "--optimizers", "adam", "--workers", "2")["trials"]
    assert len(trials) == 3 * 9
    assert trials["mlp, adam, synchronous"][0]["saving"] == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_the_overhead_benchmark_runs(quick):
    assert [len(each) for each in quick("overhead")["seconds"].values()] == [5, 2]


@pytest.mark.slow
def test_the_cores_benchmark_runs(quick):
    assert quick("cores")["driver"]["2"]["index lists"]["exchanges on a worker"] > 0


@pytest.mark.slow
def test_the_sparse_benchmark_runs(quick):
    (run,) = quick("sparse", "--contenders", "ddp", "host", "--batch", "8")["runs"]
    assert list(run) == ["ddp 2000", "ddp 200", "host 2000", "host 200"]
    assert run["host 2000"]["bytes"][0] > 0


def test_the_front_ends_benchmark_runs(quick):
    seconds = quick("front_ends", "--workloads", "small")["seconds"]
    assert [list(each["small"]) for each in seconds.values()] == [["front end", "wrapper"]] * 5


@pytest.mark.slow
def test_the_benchmark_of_own_loops_runs(quick):
    seconds = quick("own_loop", "--workloads", "small")["seconds"]
    assert [list(each) for each in seconds.values()] == [["fit", "step", "iterate", "plain"]] * 4


@pytest.mark.slow
def test_the_gpu_benchmark_runs(quick, accelerator):
    results = quick("gpu", "--device", accelerator.devices[0], "--jobs", "resnet50", "gpt2")
    assert all(each["is_met"] for each in results["agreement"].values())
    assert results["memory"]["plain loop"] > 4
    assert len(results["waits"]) == len(results["speed"]) * 2 == 4


def test_the_gpu_benchmarks_models_have_the_published_sizes():
    with torch.device("meta"):
        models = gpu_jobs.ResNet(), gpu_jobs.GPT(words=50_257)
    sizes = [sum(each.numel() for each in model.parameters()) for model in models]
    assert sizes == [25_557_032, 124_439_808]


def test_the_gpu_report_goes_on_past_a_part_that_fails_or_hangs(tmp_path, monkeypatch):
    failing = everything.Part("failing", 60, ["-c", "print('so far'); 1 / 0"])
    hanging = everything.Part("hanging", 0.2, ["-c", "import time; time.sleep(300)"])
    last = everything.Part("last", 60, ["-c", "print('Met: a target')"])
    monkeypatch.setattr(everything, "_plan", lambda *_: ([failing, hanging], [last]))
    monkeypatch.setattr(everything, "_ABOUT_THE_MACHINE", "print('2 cores')")
    assert everything.main(["--report", str(tmp_path / "gpu.md")]) == 1
    report = (tmp_path / "gpu.md").read_text()
    for text in ("failed with code 1", "so far", "| stopped after", "| Met: a target |"):
        assert text in report


def test_the_soak_reads_every_process(quick):
    (reading,) = quick("soak")["readings"]
    assert len(reading) == 1 + 3 * 3
    assert min(reading.values()) > 0


@pytest.mark.slow
def test_the_encoding_benchmark_runs(quick):
    assert len(quick("encoding")["milliseconds"]) == 5


@pytest.mark.skipif(not network.is_possible(), reason="needs network namespaces and iproute2")
@pytest.mark.timeout(620)
@pytest.mark.slow
def test_the_slow_link_carries_every_contenders_traffic(quick):
    results = quick("slowlink")["links"]["1000 Mbit/s"]
    dense = 2 * 4 * 1_863_690
    copies = [each["bytes_sent"][0] / dense for each in results.values()]
    # Four steps. Our flush takes a byte per weight, and PowerSGD begins with two dense steps.
    assert copies == pytest.approx([0.25, 0.25, 4, 2, 2], rel=0.1)


@pytest.mark.skipif(not network.is_possible(), reason="needs network namespaces and iproute2")
@pytest.mark.slow
@pytest.mark.parametrize(("name", "rates"), [("link", 3), ("hosts", 1)])
def test_the_benchmarks_of_a_link_run(quick, name, rates):
    links = quick(name)["links"]
    assert [list(map(len, each.values())) for each in links.values()] == [[1, 1]] * rates


@pytest.mark.skipif(not network.is_possible(), reason="needs network namespaces and iproute2")
@pytest.mark.timeout(620)
@pytest.mark.slow
def test_three_hosts_train_through_a_partition_and_its_healing(quick):
    figures = quick("partition")["figures"]
    assert figures["failures counted"] == 1
    assert len(figures["samples in an epoch"]) == 1
    assert figures["exit codes of the other hosts"] == [0, 0]
