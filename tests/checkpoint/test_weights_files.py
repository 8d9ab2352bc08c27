"""Saving a model's weights to a file, and loading them from a file or a checkpoint."""

import pickle

import pytest
import torch

from paralleltrain import CheckpointError, load_weights, save_weights
from paralleltrain.checkpoint.models import read_weights
from paralleltrain.embeddings import HostDeviceMix
from tests.support import recommender as rec
from tests.support.helpers import assert_identical, network


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt", "W.PTH", "deep/w"])
def test_weights_go_to_a_file_and_back_whatever_it_is_called(tmp_path, name):
    model = network()
    save_weights(model, tmp_path / name)
    renamed = (tmp_path / name).rename(tmp_path / "other.bin")
    assert_identical(load_weights(network(), renamed).state_dict(), model.state_dict())
    if name.lower().endswith((".pt", ".pth")):
        assert_identical(torch.load(renamed), model.state_dict())


def test_weights_load_from_a_checkpoint_with_placed_tables(build, tmp_path):
    model = rec.Recommender()
    options = rec.options(table_placement=HostDeviceMix(), checkpoints=tmp_path)
    build(model, **options).fit(rec.clicks(4))
    for path in (tmp_path, tmp_path / "checkpoint-000001"):
        assert_identical(load_weights(rec.Recommender(), path).state_dict(), model.state_dict())
        assert_identical(read_weights(path), dict(model.state_dict()))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "is missing"),
        (lambda path: path.mkdir(), "no checkpoint in"),
        (lambda path: path.write_bytes(b""), "neither safetensors nor a state_dict"),
        (lambda path: path.write_text("hello, world"), "neither safetensors nor a state_dict"),
        (lambda path: torch.save(network(), path), "could run code"),
        (lambda path: path.write_bytes(pickle.dumps(print, 2)), "could run code"),
        (lambda path: save_weights(torch.nn.Linear(1, 1), path), "the model has no bias"),
    ],
)
def test_files_without_fitting_weights_are_refused(tmp_path, write, message):
    write(tmp_path / "file")
    with pytest.raises(CheckpointError, match=message):
        load_weights(network(), tmp_path / "file")


def test_what_safetensors_cannot_hold_is_not_dropped_in_silence(tmp_path):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("graph", torch.eye(2).to_sparse_csr())
    with pytest.raises(CheckpointError, match=r"not whole: graph .* ends in \.pt"):
        save_weights(model, tmp_path / "model.safetensors")
    save_weights(model, tmp_path / "model.pt")
    assert torch.load(tmp_path / "model.pt").keys() == model.state_dict().keys()
