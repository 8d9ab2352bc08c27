"""The demo, its ways of finding data, and the short examples."""

import functools
import gzip
import hashlib
import http.server
import re
import socket
import struct
import threading

import numpy as np
import pytest

from examples import demo, early_stopping, fashion_mnist
from examples.fashion_mnist import UnavailableError
from tests.support import ROOT
from tests.support.processes import run_python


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


@pytest.mark.slow
def test_the_custom_rule_is_short_and_learns():
    script = ROOT / "examples" / "custom_rule.py"
    assert len(script.read_text().splitlines()) < 40
    assert float(re.search(rb"Accuracy: ([\d.]+)%", run_python(script))[1]) > 85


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
        in run_python("-m", "examples.early_stopping", *arguments, "--score-only").decode()
    )
