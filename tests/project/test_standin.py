"""The stand-in accelerator is as strict as CUDA, and counts what it says it counts."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.support import standin


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 8)
        self.convolution = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8))
        self.lstm, self.gru = nn.LSTM(8, 8, batch_first=True), nn.GRU(8, 8, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, tokens):
        hidden = self.convolution(self.embedding(tokens).mT).mT
        return self.head(self.attention(self.gru(self.lstm(hidden)[0])[0]).mean(1))


def batches(count):
    return [(torch.randint(10, (6, 5)), torch.randint(3, (6,))) for _ in range(count)]


def train(model, data, device, **options):
    optimizer = torch.optim.Adam(model.to(device).parameters(), eps=1e-3, **options)
    for tokens, labels in data:
        optimizer.zero_grad()
        F.cross_entropy(model(tokens.to(device)), labels.to(device)).backward()
        optimizer.step()
    return model.cpu().state_dict()


@pytest.fixture
def device(accelerator):
    if accelerator.type != "standin":
        pytest.skip("There is a real GPU.")
    return accelerator.device


@pytest.mark.parametrize(
    "options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
def test_a_plain_loop_gives_the_cpus_result_and_never_reads_back(accelerator, device, options):
    model, data = Everything(), batches(4)
    expected = train(copy.deepcopy(model), data, "cpu")
    with accelerator.counting() as counted:
        torch.testing.assert_close(train(model, data, device, **options), expected)
    steady = counted.here.steps(1, 3)
    assert (steady.blocking_to_host, steady.waits, steady.blocking_to_device) == (0, 0, 4), steady
    assert not counted.here.races


def test_backward_runs_inside_a_block_that_resets_autograds_switches(device):
    weight = torch.ones(2, device=device, requires_grad=True)
    with torch.inference_mode(False):
        weight.square().sum().backward()
    assert weight.grad.tolist() == [2, 2]


def test_sparse_gradients(device):
    tables = [nn.Embedding(10, 4, sparse=True)]
    tables.append(copy.deepcopy(tables[0]).to(device))
    for table in tables:
        optimizer = torch.optim.SparseAdam(table.parameters())
        for rows in ([1, 1, 3], [3, 4]):
            table(torch.tensor(rows, device=table.weight.device)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(tables[1].weight.cpu(), tables[0].weight)
    torch.testing.assert_close(tables[1].weight.grad.cpu(), tables[0].weight.grad)


def test_autocast_dropout_and_saving(device):
    layer, ones = nn.Linear(64, 64).to(device), torch.ones(4, 64, device=device)
    with torch.autocast("standin", torch.bfloat16):
        assert layer(ones).dtype == torch.bfloat16
        F.mse_loss(layer(ones), ones).backward()
    assert layer.weight.grad.dtype == torch.float32

    host_state, state = torch.get_rng_state(), torch.standin.get_rng_state()
    first, second = F.dropout(ones), F.dropout(ones)
    torch.standin.set_rng_state(state)
    assert torch.equal(F.dropout(ones), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)

    torch.save(first, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), first)
    assert torch.equal(copy.deepcopy(first), first)


def test_devices_do_not_mix(device):
    values = torch.arange(3.0, device=device)
    for other in (torch.ones(3), torch.ones(3, device="standin:1")):
        with pytest.raises(RuntimeError, match="same device"):
            values + other
    with pytest.raises(TypeError, match="numpy"):
        values.numpy()
    assert (values * torch.tensor(2.0))[torch.tensor([2])].tolist() == [4.0]


def test_whatever_reads_back_is_counted(accelerator, device):
    values = torch.arange(4, device=device)
    reads = [
        *(lambda x: x[0].item(), lambda x: bool(x[0]), lambda x: x[x > 1], lambda x: x.equal(x)),
        *(torch.Tensor.cpu, torch.Tensor.tolist, torch.nonzero, torch.unique, torch.bincount),
        lambda x: x.masked_select(x > 1),
        lambda x: torch.empty(4).copy_(x, non_blocking=True),
    ]
    for read in reads:
        with accelerator.counting() as counted:
            read(values)
        assert counted.here.blocking_to_host == 1
    assert "project/test_standin.py:" in repr(counted.here)


def test_a_copy_to_pinned_memory_arrives_only_when_waited_for(accelerator, device):
    values = torch.ones(3, device=device)
    with accelerator.counting() as counted:
        early = torch.accelerator.current_stream().record_event()
        arriving = values.to("cpu", non_blocking=True)
        late = torch.accelerator.current_stream().record_event()
        assert not early.query()
        early.synchronize()
        assert arriving.is_pinned()
        assert arriving.isnan().all()
        late.synchronize()
    assert arriving.tolist() == [1, 1, 1]
    assert (counted.here.async_to_host, counted.here.bytes_to_host) == (1, 12)
    assert (counted.here.lagging_waits, counted.here.waits, counted.here.blocking_to_host) == (
        1,
        1,
        0,
    )


@pytest.mark.parametrize("omitted", [None, "wait", "record_stream", "synchronize"])
def test_races_between_streams_are_found(accelerator, device, omitted):
    main, side = torch.accelerator.current_stream(), torch.Stream(device)
    pinned = torch.ones(3).pin_memory()
    with accelerator.counting() as counted:
        with side:
            batch = pinned.to(device, non_blocking=True)
        if omitted != "wait":
            main.wait_stream(side)
        if omitted != "record_stream":
            batch.record_stream(main)
        batch.sum()
        del batch
        if omitted != "synchronize":
            side.synchronize()
        pinned.zero_()
        torch.accelerator.synchronize()
    assert counted.here.side_stream_to_device == 1
    assert counted.here.races == (omitted is not None), counted.here


def test_memory_is_counted_and_can_be_shared(accelerator, device):
    with accelerator.counting() as before:
        pass
    with accelerator.counting() as counted:
        kept = torch.zeros(1000, device=device) + 1
        opened = standin.open_shared(pickle.loads(pickle.dumps(standin.share(kept[10:]))))
        standin.on_host(opened).add_(1)
    assert counted.here.live_bytes - before.here.live_bytes == 4000
    assert counted.here.peak_bytes - before.here.live_bytes == 8000
    assert kept.sum().item() == 10 + 2 * 990


@pytest.mark.parametrize(
    "fresh", [False, pytest.param(True, marks=[pytest.mark.real_start, pytest.mark.slow])]
)
def test_workers_train_on_it_and_are_counted(synchronous, accelerator, fresh):
    model, data = nn.Sequential(nn.Embedding(10, 4), nn.Flatten(), nn.Linear(20, 3)), batches(5)
    expected = train(copy.deepcopy(model), data, "cpu")
    wrapper = synchronous(
        model,
        optimizer=lambda model: torch.optim.Adam(model.parameters(), eps=1e-3),
        devices=accelerator.devices,
        fresh=fresh,
    )
    with accelerator.counting() as counted:
        assert wrapper.fit(data).fallback is None
    torch.testing.assert_close(model.state_dict(), expected)
    assert len(counted.workers) == 2
    for worker in counted.workers:
        assert worker.backward_passes >= 5
        assert worker.peak_bytes > 0
