"""A step on a device gives a plain loop's result, and the host does not wait for it."""

import copy
import dataclasses
import functools
import gc
import os
import signal

import psutil
import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, default_collate

from paralleltrain import DivergedError, StepResult
from paralleltrain.input.batches import to_device
from paralleltrain.job.recurrent import layer_by_layer
from tests.support.helpers import adam, assert_close, assert_identical, listener
from tests.support.oracle import cross_entropy_step
from tests.synchronous.cases import (
    CASES,
    Case,
    assert_same,
    labelled,
    network,
    numbers,
    some_ignored,
)

#: The last trial comes at step 8.
STEPS = 14
MAKE_TENSORS_ON_THE_CPU = {"in-batch negatives", "cache", "step that clips"}
_WEIGHTS = torch.tensor([0.1, 1, 2, 5], dtype=torch.float64)


def normalized():
    return network(nn.BatchNorm1d(8), outputs=4)


def weighted_loss(output, target):
    return functional.cross_entropy(output, target, _WEIGHTS / _WEIGHTS.sum())


def reporting_step(model, batch, optimizer):
    optimizer.zero_grad()
    output = model(batch[0])
    loss = functional.cross_entropy(output, batch[1]) + output.square().mean()
    loss.backward()
    optimizer.step()
    return StepResult(loss, metrics={"size": output.abs().mean()})


def masked_step(model, batch, optimizer):
    optimizer.zero_grad()
    mask = batch[1] > 0.5
    loss = ((model(batch[0]) - batch[1]).square() * mask).sum() / mask.sum()
    loss.backward()
    optimizer.step()
    return loss


JOBS = {
    "usual": Case(normalized, some_ignored, adam, count=labelled, clip_grad_norm=0.5),
    "own step": Case(normalized, some_ignored, train_step=reporting_step, count=labelled),
    "accumulation": Case(
        lambda: network(outputs=5000), some_ignored, accumulate=2, count=labelled, sizes=(13, 9)
    ),
    "closure": Case(loss=weighted_loss, count=lambda b: _WEIGHTS[b[1]].sum() / _WEIGHTS.sum()),
    "mask": Case(batch=numbers, train_step=masked_step, count=lambda b: (b[1] > 0.5).sum()),
}


@pytest.fixture
def placed(synchronous, here, accelerator, monkeypatch):
    """Like `build`. With 0 workers, the model is on the only device, and none are named."""

    def build(model, workers, **options):
        if workers:
            devices = accelerator.devices[:workers]
            return synchronous(model, workers=workers, devices=devices, **options)
        monkeypatch.setattr(
            "paralleltrain.config.settings.visible_gpus", lambda: (accelerator.devices[0],)
        )
        return here(model.to(accelerator.device), **options)

    return build


def steady_steps(process, passes=1):
    """The last four but for any with a snapshot, which copies more than a few numbers."""
    last = process.backward_passes - 1
    steps = [process.steps(last - (n + 1) * passes, last - n * passes) for n in range(4)]
    found = [each for each in steps if each.bytes_to_host < 200]
    assert found, steps
    return found


def assert_never_waits(process, passes=1):
    assert not process.races, process
    for step in steady_steps(process, passes):
        assert step.blocking_to_host == step.waits == 0, step
        assert step.blocking_to_device == step.pageable_to_device == 0, step
        assert step.side_stream_to_device >= 2, step


def check(placed, case, workers):
    model, options, batches = case.made(STEPS)
    events = []
    listeners = listener(needs_weights=False, on_round_end=events.append)
    wrapper = placed(model, workers, **options, listeners=listeners)
    result = wrapper.fit(batches)
    wanted, _, _, losses = case.plain_loop(STEPS)
    assert result.fallback is None
    assert len(wrapper.worker_pids) == workers
    assert_same(copy.deepcopy(model).cpu(), wanted)
    counts = torch.tensor([float(case.count(each)) for each in batches], dtype=float).view(
        STEPS, -1
    )
    sums = (torch.tensor(losses, dtype=float).view(STEPS, -1) * counts).sum(1)
    assert [each.loss for each in events] == pytest.approx((sums / counts.sum(1)).tolist(), 1e-9)
    assert [each.weights["loss"] for each in events] == pytest.approx(counts.sum(1).tolist())


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_synchronous_step_never_waits(placed, accelerator, name, workers):
    with accelerator.counting() as counted:
        check(placed, JOBS[name], workers)
    assert len(counted.workers) == workers
    for process in counted.workers or [counted.here]:
        assert_never_waits(process, JOBS[name].accumulate or 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_nor_does_it_wait_for_what_the_builder_adds(placed, accelerator, workers):
    added = {
        "metrics": ["accuracy", lambda output, _: output.abs().mean()],
        "transform_batch": lambda batch: (batch[0].clamp(max=99), batch[1]),
        "ema": 0.9,
    }
    with accelerator.counting() as counted:
        check(functools.partial(placed, **added), JOBS["usual"], workers)
    for process in counted.workers or [counted.here]:
        assert_never_waits(process)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CASES.keys() - MAKE_TENSORS_ON_THE_CPU))
@pytest.mark.parametrize("workers", [0, 1, 2])
def test_any_job_gives_a_plain_loops_result(placed, name, workers):
    check(placed, CASES[name], workers)


class Keeping(nn.Linear):
    def forward(self, inputs):
        self.last = inputs.detach()
        return super().forward(inputs)


def test_a_loss_that_has_stayed_on_the_host_serves_a_model_on_the_device(placed):
    case = Case(loss=nn.CrossEntropyLoss(_WEIGHTS))
    model, options, batches = case.made(4)
    wrapper = placed(model, 0, **options)
    wrapper.fit(batches, validation=batches[:1])
    assert_same(copy.deepcopy(model).cpu(), case.plain_loop(4)[0])
    assert options["loss"].weight.is_cpu


@pytest.mark.parametrize(("workers", "frequency"), [(2, None), (1, 2)])
def test_cpu_workers_train_a_model_that_lies_on_a_device(build, accelerator, workers, frequency):
    case = Case(optimizer=adam)
    model, options, batches = case.made(8)
    options |= {"devices": ["cpu"], "workers": workers, "averaging_frequency": frequency}
    wrapper = build(model.to(accelerator.device), **options, fresh=True)
    assert [wrapper.fit(each).fallback for each in (batches[:4], batches[4:])] == [None, None]
    assert next(model.parameters()).device == accelerator.device
    assert_same(copy.deepcopy(model).cpu(), case.plain_loop(8)[0])


def test_a_step_that_names_one_device_is_told_so(placed, accelerator):
    first, second = accelerator.devices
    if first == second:
        pytest.skip("It needs two devices.")

    def step(model, batch, optimizer):
        return reporting_step(model, [each.to(first) for each in batch], optimizer)

    model, options, batches = Case(train_step=step).made(2)
    assert "remove calls such as x.to(" in placed(model, 2, **options).fit(batches).fallback


def test_local_steps_never_wait_and_count_by_their_labels(build, accelerator):
    found = []
    with accelerator.counting() as counted:
        for devices in (accelerator.devices, ["cpu"]):
            case = Case(lambda: network(nn.BatchNorm1d(8), Keeping(8, 8)), some_ignored, adam)
            model, options, batches = case.made(2 * STEPS)
            wrapper = build(model, **options, devices=devices, averaging_frequency=STEPS)
            found.append((wrapper.fit(batches).loss, model.state_dict()))
    assert_close(*found)
    for worker in counted.workers:
        assert_never_waits(worker)


@pytest.mark.parametrize(("workers", "kind"), [(0, "Adam"), (0, "SGD"), (0, "RMSprop"), (1, "SGD")])
def test_a_fit_that_diverges_keeps_a_good_round_and_goes_on_from_it(placed, workers, kind):
    case = Case(
        batch=numbers,
        loss=functional.mse_loss,
        optimizer=lambda model: getattr(optim, kind)(model.parameters(), lr=0.01),
        scheduler=lambda optimizer: optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    )
    model, options, batches = case.made(STEPS)
    bad = torch.full_like(batches[0][0], torch.nan), batches[0][1]
    data, rounds = iter([*batches[:5], bad, *batches[5:]]), []
    listeners = listener(needs_weights=False, on_round_end=rounds.append)
    wrapper = placed(model, workers, **options, listeners=listeners)
    with pytest.raises(DivergedError, match=r"batch 5\b.* 0\.weight "):
        wrapper.fit(data)
    assert len(rounds) == 5 or (workers and len(rounds) < 5)
    assert_same(copy.deepcopy(model).cpu(), case.plain_loop(len(rounds))[0])
    wrapper.fit(data)
    assert len(rounds) == STEPS
    assert_same(model.cpu(), case.plain_loop(STEPS)[0])


def test_rounds_that_were_read_late_survive_a_death(placed, tmp_path):
    case = JOBS["own step"]

    def step(model, batch, optimizer):
        if len(batch[0]) == 5 and (tmp_path / "armed").exists():
            os.unlink(tmp_path / "armed")
            os.kill(os.getpid(), signal.SIGKILL)
        return reporting_step(model, batch, optimizer)

    # Only worker 1 has a part of five rows, and only in the last step.
    case = dataclasses.replace(case, train_step=step, sizes=(*[16] * (STEPS - 1), 11))
    wanted, _, _, losses = case.plain_loop(STEPS)
    model, options, batches = case.made(STEPS)
    events = []
    listeners = listener(needs_weights=False, on_round_end=events.append)
    wrapper = placed(model, 2, **options, listeners=listeners, fresh=True)
    wrapper.fit(batches[:9])
    (tmp_path / "armed").touch()
    result = wrapper.fit(batches[9:])
    assert (result.worker_failures, result.fallback) == (1, None)
    assert [each.loss for each in events] == pytest.approx(losses, rel=1e-9)
    assert_same(model, wanted)


@pytest.mark.parametrize(("workers", "step"), [(0, None), (1, reporting_step), (2, reporting_step)])
def test_adam_and_the_trials_keep_to_four_times_the_weights(placed, accelerator, workers, step):
    def wide():
        layers = [nn.Linear(256, 256) for _ in range(24)]
        return network(nn.Linear(8, 256), *layers, nn.Linear(256, 8))

    model, options, batches = Case(wide, optimizer=adam, train_step=step, sizes=(6,)).made(3)
    gc.collect()
    with accelerator.counting() as counted:
        assert placed(model, workers, **options).fit(batches).fallback is None
    size = sum(each.nbytes for each in model.parameters())
    # Two workers also have buffers for their exchanges.
    limit = (4.4 if workers == 2 else 4.2) * size
    assert max(each.peak_bytes for each in counted.workers or [counted.here]) <= limit


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(3, 4, 2, dropout=0.5, batch_first=True)

    def forward(self, inputs):
        return self.layers(inputs.view(-1, 2, 3))[0][:, -1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_resumed_run_draws_what_an_unbroken_one_does(placed, tmp_path, workers):
    found = []
    for limits in ([6], [3, 6]):
        for limit in limits:
            model, options, batches = Case(Remembering, optimizer=adam).made(6)
            folder = tmp_path / str(len(limits))
            with placed(model, workers, **options, seed=3, checkpoints=folder) as wrapper:
                wrapper.fit(batches, max_batches=limit, resume=True)
        found.append(model.cpu().state_dict())
    assert_identical(*found)


def test_workers_draw_alike_in_a_loss_that_each_computes_whole(placed):
    def loss(output, _):
        return output.std() * torch.rand((), device=output.device)

    found = []
    for devices in (2, 3):
        model, options, batches = Case(loss=loss).made(4)
        assert placed(model, devices, **options, seed=3).fit(batches).fallback is None
        found.append(model.state_dict())
    assert_close(*found)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_the_driver_computes_in_16_bits_as_a_plain_loop_does(placed, accelerator, precision, dtype):
    model, device = network(), accelerator.device
    wanted = copy.deepcopy(model).to(device)
    batches = [(inputs.float(), labels) for inputs, labels in map(some_ignored, [8] * 6)]
    optimizer = optim.SGD(wanted.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    for inputs, labels in batches:
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype):
            loss = functional.cross_entropy(wanted(inputs.to(device)), labels.to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    placed(model, 0, precision=precision).fit(batches)
    assert_same(model.cpu(), wanted.cpu(), 1e-3)


def test_a_batch_with_nothing_to_divide_by_is_left_out(placed):
    def loss(output, target):
        return ((output - target).square() * (target > 0)).sum() / (target > 0).sum()

    case = Case(batch=numbers, loss=loss)
    model, options, batches = case.made(4)
    batches.insert(2, (batches[0][0], -batches[0][1]))
    placed(model, 0, **options).fit(batches)
    assert_same(model.cpu(), case.plain_loop(4)[0])


def test_a_fallback_moves_the_model_once_and_listeners_find_it_at_home(placed, accelerator):
    seen = []

    def step(model, batch, optimizer):
        seen.append(batch[0].device)
        return reporting_step(model, batch, optimizer)

    model, options, batches = Case(lambda: network(outputs=5000), train_step=step).made(2)
    wrapper = placed(model, 1, **options)
    assert wrapper.fit(batches).fallback
    with accelerator.counting() as counted:
        wrapper.fit(batches, epochs=5)
    assert set(seen) == {accelerator.device}
    assert model[0].weight.is_cpu
    wrapper.set_listeners(listener(on_epoch_end=lambda event: event.model(batches[0][0])))
    wrapper.fit(batches, epochs=2)
    state = 2 * sum(each.nbytes for each in model.parameters())  # With the momentum.
    assert state <= counted.here.bytes_to_host < 2 * state


@pytest.mark.parametrize("workers", [0, 1])
def test_evaluation_reads_its_scores_late(placed, here, accelerator, workers):
    model, options, batches = JOBS["closure"].made(12)
    metrics = {"accuracy": "accuracy", "top": lambda output, _: output.amax(1).mean()}
    wanted = here(model, **options).evaluate(batches, metrics)
    wrapper = placed(model, workers, **options)
    with accelerator.counting() as counted:
        assert wrapper.evaluate(batches, metrics) == pytest.approx(wanted, rel=1e-9)
    (process,) = counted.workers or [counted.here]
    assert process.blocking_to_host < len(batches) <= process.async_to_host, process


class Graphs:
    """Like a batch of PyTorch Geometric's, whose `to` works in place."""

    def __init__(self, nodes):
        self.nodes = nodes

    def to(self, device, non_blocking=False):
        self.nodes = self.nodes.to(device, non_blocking=non_blocking)
        return self

    def pin_memory(self):
        self.nodes = self.nodes.pin_memory()
        return self


def test_batches_go_ahead_whatever_their_form_and_pinned_memory_may_be_filled_again(accelerator):
    class Duration:
        def to(self, unit):
            raise TypeError(unit)

    graphs, pinned, duration = Graphs(torch.ones(3)), torch.ones(2).pin_memory(), Duration()
    with accelerator.counting() as counted:
        moved = to_device([graphs, pinned, torch.ones(1).expand(4), duration], accelerator.device)
        pinned.zero_()
        total = moved[0].nodes.sum() + moved[1].sum() + moved[2].sum()
    assert (total.device, total.item(), moved[3]) == (accelerator.device, 9, duration)
    assert graphs.nodes.is_cpu
    assert (counted.here.async_to_device, counted.here.races) == (3, 0), counted.here


class Noisy(Dataset):
    """Large enough to travel outside the pickle."""

    def __len__(self):
        return 16 * STEPS

    def __getitem__(self, index):
        return torch.rand(2048, dtype=torch.float64) + index / 100, index % 3


def collate(samples):
    return default_collate(samples)


@pytest.mark.parametrize(("workers", "collate_fn"), [(1, collate), (2, None)])
def test_a_loaders_processes_are_the_workers_own(placed, workers, collate_fn):
    def fit(**options):
        torch.manual_seed(0)
        model, children = nn.Linear(2048, 3).double(), []
        data = DataLoader(Noisy(), 16, True, collate_fn=collate_fn, **options)

        def look(event):
            pids = [os.getpid(), *event.wrapper.worker_pids]
            children.append([len(psutil.Process(each).children()) for each in pids])
            for fork in psutil.Process(pids[1]).children() if options["num_workers"] == 1 else ():
                fork.kill()

        wrapper = placed(model, workers, listeners=listener(on_epoch_end=look), seed=1)
        before = len(psutil.Process().children())
        assert wrapper.fit(data, epochs=2).fallback is None
        wrapper.close()
        assert children[0] == [before, *[options["num_workers"]] * workers]
        return model.state_dict()

    # The first run loses a fork, and its worker then loads by itself.
    assert_identical(
        fit(num_workers=1, persistent_workers=True), fit(num_workers=2, persistent_workers=True)
    )


class Fixed(Noisy):
    def __getitem__(self, index):
        return torch.full((2,), index / 100, dtype=torch.float64), index % 3


def test_forks_keep_the_order_of_persistent_workers(placed):
    found = []
    for is_plain in (False, True):
        torch.manual_seed(0)
        model = nn.Linear(2, 3).double()
        data = DataLoader(Fixed(), 16, True, num_workers=1, persistent_workers=True)
        if is_plain:
            optimizer = optim.SGD(model.parameters(), lr=0.1)
            for batch in (batch for _ in range(3) for batch in data):
                cross_entropy_step(model, batch, optimizer)
        else:
            wrapper = placed(model, 1)
            wrapper.fit(data, epochs=3)
            assert len(psutil.Process(wrapper.worker_pids[0]).children()) == 1
        found.append(model.state_dict())
    assert_close(*found)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dropout_between_recurrent_layers_is_the_generators(kind, is_packed):
    whole = kind(3, 4, 3, dropout=0.5, bidirectional=True, batch_first=True).double()
    inputs, calls = torch.randn(5, 6, 3).double(), []
    if is_packed:
        inputs = nn.utils.rnn.pack_padded_sequence(inputs, [2, 6, 3, 1, 6], True, False)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            if function in (torch.lstm, torch.gru):
                calls.append(args[5 + is_packed])
            return function(*args, **kwargs or {})

    # In float64, torch itself runs the layers one by one, with its usual dropout.
    torch.manual_seed(1)
    wanted = whole(inputs)
    torch.manual_seed(1)
    with Watch(), layer_by_layer([whole], torch.device("meta")):
        assert_close(whole(inputs), wanted)
    assert calls == [0, 0, 0]
