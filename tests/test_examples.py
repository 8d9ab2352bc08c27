"""The demo, its ways of finding data, the other examples, and the benchmarks."""

import functools
import gzip
import hashlib
import http.server
import json
import re
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from benchmarks import __main__ as benchmarks
from benchmarks import network
from examples import demo, early_stopping, fashion_mnist
from examples.fashion_mnist import UnavailableError

ROOT = Path(__file__).parent.parent


def idx_file(name):
    shape = (3, 28, 28) if "images" in name else (3,)
    header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
    return header + (bytes([163]) * 3 * 784 if "images" in name else bytes([9, 0, 4]))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for name in fashion_mnist.SHA256:
        (tmp_path / "data" / f"{name}.gz").write_bytes(gzip.compress(idx_file(name)))
    return tmp_path / "data"


@pytest.fixture
def mirror(folder, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()
        thread.join()


@pytest.mark.parametrize(
    ("rename", "unpack"),
    [
        (lambda name: f"{name}.gz", False),
        (lambda name: name, True),
        (lambda name: f"{name}.gz", True),
        (lambda name: name.replace("-idx", ".idx").upper(), False),
        (lambda name: f"FashionMNIST/raw/{name}", True),
    ],
)
def test_a_folder_reads_the_same_however_it_was_saved(tmp_path, rename, unpack):
    for name in fashion_mnist.SHA256:
        path = tmp_path / rename(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(idx_file(name) if unpack else gzip.compress(idx_file(name)))
    for images, labels in (each.tensors for each in fashion_mnist.read_folder(tmp_path)):
        assert (images.shape, images.unique().tolist()) == ((3, 1, 28, 28), [1.0])
        assert labels.tolist() == [9, 0, 4]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>",
        idx_file("labels")[:-1],
        gzip.compress(idx_file("labels"), mtime=0)[:-9],
        idx_file("images"),
    ],
)
def test_a_damaged_file_is_named(folder, content):
    (folder / "t10k-labels-idx1-ubyte.gz").write_bytes(content)
    with pytest.raises(UnavailableError, match="t10k-labels"):
        fashion_mnist.read_folder(folder)


def test_a_download_is_kept_only_with_the_right_checksum(mirror, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    with pytest.raises(UnavailableError, match="wrong checksum"):
        fashion_mnist.download(cache, [mirror])
    assert list(cache.iterdir()) == []

    sums = {name: hashlib.sha256(idx_file(name)).hexdigest() for name in fashion_mnist.SHA256}
    monkeypatch.setattr(fashion_mnist, "SHA256", sums)
    fashion_mnist.download(cache, [f"{mirror}missing/", mirror])
    assert len(fashion_mnist.read_folder(cache)[0]) == 3


def test_with_a_silent_mirror_the_demo_says_so_and_trains_on_digits(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", tmp_path / "absent")
    monkeypatch.setattr(fashion_mnist, "_SILENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        mirrors = [f"http://127.0.0.1:{silent.getsockname()[1]}/"]
        download = functools.partial(fashion_mnist.download, mirrors=mirrors)
        monkeypatch.setattr(fashion_mnist, "download", download)
        demo.main([])
    output = capsys.readouterr().out
    assert re.search(r"Cannot get Fashion-MNIST.*digits.*plain loop", output, re.DOTALL)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) > 95


def test_a_wrong_folder_is_an_error_not_a_fallback(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        demo.main(["--data", str(tmp_path)])
    assert "lacks train-images-idx3-ubyte" in capsys.readouterr().err


def run(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, check=True, timeout=600, stdout=subprocess.PIPE).stdout


def test_the_custom_rule_is_short_and_learns():
    script = ROOT / "examples" / "custom_rule.py"
    assert len(script.read_text().splitlines()) < 40
    assert float(re.search(rb"Accuracy: ([\d.]+)%", run(script))[1]) > 85


def test_the_early_stopping_example_stops_and_its_best_model_reloads(tmp_path, capsys):
    generator = np.random.default_rng(0)
    labels = generator.integers(10, size=600, dtype=np.uint8)
    images = generator.integers(150, size=(600, 28, 28), dtype=np.uint8)
    images[np.arange(600), labels] += 30
    for name in fashion_mnist.SHA256:
        array = images if "images" in name else labels
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (tmp_path / name).write_bytes(header + array.tobytes())
    arguments = ["--data", str(tmp_path), "--out", str(tmp_path / "out")]

    early_stopping.main(arguments)
    best = re.search(r"by ScoreImprovement.*\nBest accuracy: ([\d.]+)%", capsys.readouterr().out)[1]
    assert float(best) > 30
    assert (
        f"model: {best}%"
        in run("-m", "examples.early_stopping", *arguments, "--score-only").decode()
    )


@pytest.fixture
def quick(tmp_path):
    def benchmark(name, *flags):
        arguments = [name, *flags, "--quick", "--json", str(tmp_path / "report.json")]
        if name in ("rules", "overhead", "front_ends", "soak"):
            benchmarks.main(arguments)
        else:  # These start peers, enter namespaces, or set torch's threads.
            run("-m", "benchmarks", *arguments)
        return json.loads((tmp_path / "report.json").read_text())

    return benchmark


@pytest.mark.timeout(620)
@pytest.mark.slow
def test_the_rules_benchmark_counts_against_a_ring(quick):
    trials = quick("rules", "--optimizers", "adam", "--workers", "2")["trials"]
    assert len(trials) == 3 * 8
    assert trials["mlp, adam, synchronous"][0]["saving"] == pytest.approx(1, abs=0.01)


@pytest.mark.slow
def test_the_overhead_benchmark_runs(quick):
    assert [len(each) for each in quick("overhead")["seconds"].values()] == [5, 2]


@pytest.mark.slow
def test_the_sparse_benchmark_runs(quick):
    (run,) = quick("sparse", "--contenders", "ddp", "host", "--batch", "8")["runs"]
    assert list(run) == ["ddp 2000", "ddp 200", "host 2000", "host 200"]
    assert run["host 2000"]["bytes"][0] > 0


def test_the_front_ends_benchmark_runs(quick):
    seconds = quick("front_ends", "--workloads", "small")["seconds"]
    assert [list(each["small"]) for each in seconds.values()] == [["front end", "wrapper"]] * 5


@pytest.mark.slow
def test_the_gpu_benchmark_runs(quick):
    assert len(quick("gpu", "--workloads", "mlp")["seconds"]["mlp"]) == 2 * 4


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
@pytest.mark.timeout(620)
def test_three_hosts_train_through_a_partition_and_its_healing(quick):
    figures = quick("partition")["figures"]
    assert figures["failures counted"] == 1
    assert len(figures["samples in an epoch"]) == 1
    assert figures["exit codes of the other hosts"] == [0, 0]
