"""What the wrapper offers everyone for the sake of its front ends."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch.nn.functional import cross_entropy

from paralleltrain import CheckpointError, StepResult, load_weights, save_weights
from paralleltrain.embeddings import HostDeviceMix
from paralleltrain.engine import timing
from paralleltrain.saved import read_weights
from paralleltrain.settings import CHECKS, Settings
from tests import recommender as rec
from tests.helpers import assert_close, assert_identical, listener, loader, network, samples
from tests.oracle import Simulation


def test_a_loss_may_report_metrics(build):
    def loss(output, target):
        return StepResult(
            cross_entropy(output, target), metrics={"zeros": (target == 0).double().mean()}
        )

    model = network()
    twin, zeros = copy.deepcopy(model), (samples(22)[1] == 0).double().mean().item()
    build(twin).fit(loader(22))
    (epoch,) = build(model, loss=loss).fit(loader(22), validation=loader(22, 5)).history
    assert [epoch["zeros"], epoch["val_zeros"]] == pytest.approx([zeros, zeros])
    assert_identical(model.state_dict(), twin.state_dict())


def test_a_schedule_by_samples_goes_on_over_fits(build):
    def rates(optimizer, samples_before, samples):
        optimizer.param_groups[0]["lr"] = samples / (40 + samples_before)

    model, data = network(), loader(22)
    expected = Simulation(model, lambda model: torch.optim.SGD(model.parameters()), 2)
    for before in (0, 22):
        expected.run(data, rates=[len(y) / (40 + before + 4 * n) for n, (_, y) in enumerate(data)])
    wrapper = build(model, scheduler=(rates, "sample"))
    wrapper.fit(data)
    wrapper.fit(data)
    assert_close(model.state_dict(), expected.model.state_dict())


@pytest.mark.parametrize("needs_weights", [True, False])
def test_listeners_may_count_samples_and_hear_of_checkpoints(build, tmp_path, needs_weights):
    rounds, saves = [], []
    hooks = {"on_round_end": rounds.append, "on_checkpoint": saves.append}
    watch = listener(needs_weights, every_samples=20, **hooks)
    build(network(), listeners=watch, checkpoints=(tmp_path, 6)).fit(loader(60))
    assert [each.samples for each in rounds] == [24, 40, 60]
    assert [each.batches for each in saves] == [6, 12, 15]


def test_a_stop_at_a_checkpoint_trains_no_further(build, tmp_path):
    stop = listener(on_checkpoint=lambda event: event.wrapper.stop_fit())
    assert build(network(), listeners=stop, checkpoints=(tmp_path, 4)).fit(loader(60)).batches == 4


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


@pytest.mark.parametrize("sync_gpu", [True, False])
def test_timers_wait_for_the_device_only_if_asked(sync_gpu):
    timer = timing.PhaseTimer(torch.device("cuda:0"))
    timer.begin(False, sync_gpu)
    timer.begin_step(timed=True)
    with mock.patch.object(torch.cuda, "synchronize") as synchronize:
        timer.switch(timing.Phase.FORWARD)
    assert synchronize.called is sync_gpu


def test_any_accelerator_that_torch_has_can_be_named():
    with mock.patch.object(torch.xpu, "device_count", return_value=2):
        devices = CHECKS["devices"]("devices", ["xpu", "xpu:1"])
    placement = Settings(devices=devices).placement()
    assert (placement.devices, placement.arenas_on_device) == (("xpu:0", "xpu:1"), False)
    with pytest.raises(ValueError, match="sees 0 XPU device"):
        CHECKS["devices"]("devices", ["xpu"])
