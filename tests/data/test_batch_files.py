"""Folders of saved minibatches, and IDX files."""

import collections
import dataclasses
import gzip
import shutil
import struct
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence

from paralleltrain import DataError
from paralleltrain.data import AsyncDataSetIterator, minibatch, read_idx, reading, save_minibatches
from paralleltrain.data import ExistingMiniBatchDataSetIterator as Existing
from tests.formats.minibatches import BATCH
from tests.support import FORMATS
from tests.support.helpers import assert_identical

each_format = pytest.mark.parametrize("format", minibatch.FORMATS)


def spelled_out(value):
    """Equal for two values only if their types, shapes and bits are."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.flatten().contiguous().view(torch.uint8).tolist()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict | list | tuple):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value), [(key, spelled_out(part)) for key, part in parts]
    return repr(value)


numbers = st.builds(
    lambda shape: torch.arange(int(np.prod(shape))).reshape(shape) * 3,
    st.lists(st.integers(0, 3), max_size=3),
)
TORCH_TYPES = [torch.bfloat16, torch.float8_e5m2, torch.float64, torch.bool, torch.complex64]
leaves = (
    st.builds(torch.Tensor.to, numbers, st.sampled_from([*TORCH_TYPES, torch.int64]))
    | numbers.map(lambda each: each.transpose(0, -1))
    | st.builds(lambda n, kind: n.numpy().astype(kind), numbers, st.sampled_from([">f4", "u2"]))
    | st.sampled_from([None, True, -3, 2**70, float("nan"), 0.1, "", "é\0", b"\xff"])
)
keys = st.sampled_from(["x", "", "$", "name", "a/b", "__metadata__", "\0", "0", 0])
nested = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=6,
)


@each_format
@settings(max_examples=30)
@given(batches=st.lists(nested, min_size=1, max_size=2))
def test_batches_come_back_as_they_were_saved(batches, format):
    with tempfile.TemporaryDirectory() as folder:
        assert save_minibatches(iter(batches), folder, format=format) == len(batches)
        assert spelled_out(list(Existing(folder))) == spelled_out(batches)


def test_classes_become_plain_containers_or_are_refused(tmp_path):
    pair = collections.namedtuple("Pair", "x y")(1, np.array(["a", "b"]))
    save_minibatches([dataclasses.make_dataclass("Batch", ["pair"])(pair)], tmp_path / "plain")
    assert spelled_out(Existing(tmp_path / "plain")[0]) == spelled_out({"pair": (1, ["a", "b"])})
    for value, words in [(pack_sequence([torch.ones(2)]), "padded"), (print, "batch/1 is of")]:
        with pytest.raises(DataError, match=f"batch-000001.*{words}"):
            save_minibatches([(0, 0), (0, value)], tmp_path / "refused")
        assert list((tmp_path / "refused").iterdir()) == []


@each_format
def test_version_1_loads_and_a_newer_one_is_refused(format, tmp_path, monkeypatch):
    saved = Existing(FORMATS / "minibatches-v1" / format)
    assert spelled_out(list(saved)) == spelled_out([BATCH])
    with monkeypatch.context() as patch:
        patch.setattr(minibatch, "VERSION", 99)
        save_minibatches([BATCH], tmp_path, format=format)
    with pytest.raises(DataError, match=r"batch-000000.*version 99.*Upgrade"):
        Existing(tmp_path)[0]


def test_files_made_by_hand_are_read(tmp_path):
    x, y = np.ones((2, 3), "f4"), np.array([1, 0])
    np.savez(tmp_path / "1.npz", x.astype(">f4"), y)
    np.savez_compressed(tmp_path / "2.npz", x=x, labels=y)
    safetensors.torch.save_file({"x": torch.tensor(x)}, tmp_path / "3.safetensors", {"by": "me"})
    expected = [(x, y), {"x": x, "labels": y}, {"x": torch.tensor(x)}]
    assert spelled_out(list(Existing(tmp_path))) == spelled_out(expected)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 1200)), min_size=1, unique=True))
def test_the_order_is_natural_whatever_the_case_and_padding(places):
    with tempfile.TemporaryDirectory() as folder:
        for at, (part, number) in enumerate(places):
            name = f"part{part}-{number:04}.NPZ" if at % 2 else f"Part{part}-{number}.npz"
            with open(Path(folder) / name, "wb") as file:
                np.savez(file, part, number)
        assert list(Existing(folder)) == sorted(places)


def test_strays_patterns_indices_and_the_preprocessor(tmp_path):
    save_minibatches(range(3), tmp_path)
    for stray in ("README", ".DS_Store", "._batch-000000.npz", "batch-3.npz.part", "Thumbs.db"):
        (tmp_path / stray).write_text("stray")
    save_minibatches([9], tmp_path / "more.npz")
    doubled = Existing(tmp_path, preprocessor=lambda batch: 2 * batch)
    assert (len(doubled), list(doubled), doubled[1], doubled[-1]) == (3, [0, 2, 4], 2, 4)
    with pytest.raises(IndexError, match="has 3"):
        doubled[3]
    with pytest.raises(DataError, match="returned None"):
        Existing(tmp_path, preprocessor=lambda batch: None)[0]
    assert list(Existing(tmp_path, pattern="*[02].*")) == [0, 2]

    np.savez(tmp_path / "batch-000001.npz", 1)
    with pytest.raises(DataError, match=r"both batch-000001\.npz and"):
        Existing(tmp_path)
    assert list(Existing(tmp_path, pattern="BATCH-%d.safetensors")) == [0, 1, 2]
    with pytest.raises(DataError, match=r"matches.*batch-000000"):
        Existing(tmp_path, pattern="test-*")


@each_format
@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b.replace(b"ZZZZ", b"ZZZY", 1)]
)
def test_a_damaged_file_is_named(tmp_path, format, damage):
    save_minibatches([0, torch.full((8,), ord("Z"), dtype=torch.uint8)], tmp_path, format=format)
    path = tmp_path / f"batch-000001.{format}"
    path.write_bytes(damage(path.read_bytes()))
    batches = iter(Existing(tmp_path))
    assert next(batches) == 0
    with pytest.raises(DataError, match=path.name):
        next(batches)


def test_a_pickle_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    np.savez(tmp_path / "batch.npz", np.array([Trap()]))
    with pytest.raises(DataError, match=r"batch\.npz.*Object arrays"):
        Existing(tmp_path)[0]
    assert not (tmp_path / "ran").exists()


def test_the_size_limit_counts_unpacked_bytes_and_binds_the_writer_too(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_BYTES", 10_000)
    np.savez_compressed(tmp_path / "batch.npz", np.zeros(5000))
    with pytest.raises(DataError, match=r"batch\.npz.*limit"):
        Existing(tmp_path)[0]
    with pytest.raises(DataError, match="limit"):
        save_minibatches([torch.zeros(5000)], tmp_path / "new")
    with zipfile.ZipFile(tmp_path / "batch.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", "Unpacking this has no bound.")
    with pytest.raises(DataError, match="compressed by a method"):
        Existing(tmp_path)[0]


def test_an_interrupted_save_never_looks_complete(tmp_path):
    folder, killed = tmp_path / "folder", tmp_path / "killed"

    def batches():
        yield 0
        shutil.copytree(folder, killed)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save_minibatches(batches(), folder)
    assert list(folder.iterdir()) == []
    for use in (Existing, lambda folder: save_minibatches([1], folder), Existing):
        with pytest.raises(DataError, match="still running, or was interrupted"):
            use(killed)


@each_format
def test_a_second_save_is_refused_and_changes_nothing(tmp_path, format):
    save_minibatches([1, 2], tmp_path)
    with pytest.raises(DataError, match="already holds minibatches"):
        save_minibatches([3], tmp_path, format=format)
    assert list(Existing(tmp_path)) == [1, 2]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda path: AsyncDataSetIterator([1], 0), ValueError, "queue_size"),
        (lambda path: AsyncDataSetIterator(torch.ones(3)), TypeError, "iterable of batches"),
        (lambda path: save_minibatches([], path), DataError, "empty"),
        (lambda path: save_minibatches([1], path, format="pt"), ValueError, "'npz'"),
        (lambda path: save_minibatches([1], Path(__file__, "x")), DataError, "Could not write"),
        (lambda path: Existing(path), DataError, "holds no"),
        (lambda path: Existing(path / "absent"), DataError, "absent: No such"),
        (lambda path: Existing(path, preprocessor=3), TypeError, "preprocessor"),
        (lambda path: read_idx(path / "absent"), DataError, "absent: No such"),
    ],
)
def test_bad_input(tmp_path, call, error, words):
    with pytest.raises(error, match=words):
        call(tmp_path)


IDX_TYPES = {8: "u1", 9: "i1", 11: "i2", 12: "i4", 13: "f4", 14: "f8"}


@settings(max_examples=40)
@given(st.sampled_from(list(IDX_TYPES)), numbers, st.sampled_from([bytes, gzip.compress]))
def test_idx_files_of_every_type_are_read(code, values, pack):
    array = (values - 5).numpy().astype(f">{IDX_TYPES[code]}")
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(pack(header + array.tobytes()))
        assert_identical(read_idx(file.name), torch.from_numpy(array.astype(IDX_TYPES[code])))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"<html>", "two zero bytes"),
        (b"\0\0\x08\1\0\0\0\2a", "early"),
        (b"\0\0\x08\1\0\0\0\2abc", "more than"),
        (b"\0\0\x08\2" + b"\xff" * 8, "4 GiB"),
        (gzip.compress(b"\0\0\x08\1\0\0\0\2ab", mtime=0)[:-8] + bytes(8), "CRC"),
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, content, words):
    (tmp_path / "labels").write_bytes(content)
    with pytest.raises(DataError, match=f"labels.*{words}"):
        read_idx(tmp_path / "labels")


def test_one_batch_is_not_taken_for_several_and_a_folder_can_be_sliced(tmp_path):
    with pytest.raises(TypeError, match="looks like one"):
        save_minibatches((torch.ones(2), torch.ones(2)), tmp_path)
    save_minibatches([[number] for number in range(4)], tmp_path)
    assert Existing(tmp_path)[1::2] == [[1], [3]]
