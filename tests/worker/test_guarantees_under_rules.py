"""The guarantees on data, state, seeds and failures hold under every sync rule."""

import copy
import math
import os
import signal
import threading
import time

import pytest
import torch
from torch import nn

from paralleltrain import EncodedGradientsAccumulator, TrainingMode, WorkerError, sync
from tests.support.helpers import (
    Journal,
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    momentum,
    network,
    numbered,
    optimizer_state,
)
from tests.support.oracle import cross_entropy_step, plain_loop
from tests.support.rule_oracles import flat, joined

SHARED = {"training_mode": TrainingMode.SHARED_GRADIENTS}
TOP_K = {**SHARED, "gradients_accumulator": sync.TopKAccumulator()}
RULES = {
    "default": {**SHARED, "averaging_frequency": 1},
    "encoded": {**SHARED, "threshold_algorithm": sync.AdaptiveThreshold(1e-3)},
    "one_bit": {**SHARED, "gradients_accumulator": sync.OneBitAccumulator()},
    "outer": {"outer_optimizer": sync.BlockMomentum(bits=8), "averaging_frequency": 2},
    "overlap": {"outer_optimizer": sync.OuterNesterov(overlap=True), "averaging_frequency": 2},
    "warm": {**SHARED, "warm_start": 6},
    "orthogonal": {
        "outer_optimizer": sync.OuterNesterov(momentum=0.5, orthogonalize=True),
        "averaging_frequency": 2,
    },
}


@pytest.fixture(params=RULES)
def rule(request):
    return RULES[request.param]


@pytest.mark.sampled(
    "rule", ["default"], ["one_bit", "encoded"], ["overlap", "warm", "outer", "orthogonal"]
)
def test_every_batch_is_trained_once_whatever_their_number(build, rule, tmp_path):
    journal = Journal(tmp_path)
    wrapper = build(network(), train_step=journal, workers=3, **rule)
    for count in (1, 2, 3, 4):
        assert wrapper.fit(numbered(count), epochs=3).batches == 3 * count
        assert journal.take_ids() == sorted(3 * list(range(count)))


@pytest.mark.sampled(
    "rule", ["default"], ["encoded", "one_bit"], ["outer", "overlap", "warm", "orthogonal"]
)
def test_transport_listeners_and_new_workers_leave_the_bits_alone(build, rule):
    original = network(nn.BatchNorm1d(8), nn.Dropout(), dtype=torch.float32)
    data = loader(78, 4, torch.float32, shuffle=True)

    def reload(event):
        event.model.visits = event.rounds

    results = []
    for transport, hook in (("shm", None), ("zmq", None), ("shm", repr), ("zmq", reload)):
        model = copy.deepcopy(original)
        with build(
            model, optimizer=adam, workers=3, transport=transport, seed=1, **rule
        ) as wrapper:
            if hook is None:
                wrapper.fit(data, epochs=2)
            else:
                wrapper.set_listeners(listener(on_round_end=hook))
                wrapper.fit(data)
                wrapper.close()
                wrapper.fit(data)
        results.append((model.state_dict(), optimizer_state(wrapper.optimizer)))
    assert_identical(results[1:], results[:1] * 3)
    assert not torch.equal(model[0].weight, original[0].weight)


@pytest.mark.sampled("name", ["default"])
@pytest.mark.parametrize("name", ["default", "overlap"])
def test_a_kill_loses_no_residual(build, name):
    original, data = network(nn.BatchNorm1d(8), nn.Dropout()), loader(2400, shuffle=True)
    unbroken, broken = copy.deepcopy(original), copy.deepcopy(original)
    with build(unbroken, optimizer=adam, seed=0, **RULES[name]) as wrapper:
        wrapper.fit(data)

    def kill(event):
        if event.rounds == 20:
            os.kill(event.wrapper.worker_pids[0], signal.SIGKILL)

    wrapper = build(
        broken, optimizer=adam, seed=0, prefetch_buffer=8, max_worker_failures=0, **RULES[name]
    )
    wrapper.set_listeners(listener(False, on_round_end=kill))
    with pytest.raises(WorkerError, match="Worker 0"):
        wrapper.fit(data)
    wrapper.set_listeners()
    assert 0 < wrapper.fit(data).batches <= 600 - 40

    assert_identical(broken.state_dict(), unbroken.state_dict())


class Assorted(nn.Module):
    """State of every kind."""

    def __init__(self):
        super().__init__()
        self.body = network(nn.BatchNorm1d(8), dtype=torch.float32)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.brief = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
        self.wave = nn.Parameter(torch.ones(2, 3, dtype=torch.complex64))
        self.scalar = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
        self.table = nn.Embedding(9, 3, sparse=True)
        self.unused = nn.Parameter(torch.randn(7))
        self.empty = nn.Parameter(torch.zeros(0))
        self.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
        self.target = nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, inputs):
        self.target.detach().fill_(1)
        pictures = inputs[:, :2, None, None].expand(-1, -1, 2, 2)
        scores = self.body(inputs) * self.brief * self.wave.abs().mean(0) * self.scalar.float()
        rows = self.table(inputs.argmax(1))
        return scores + self.conv(pictures).flatten(1) + rows + self.frozen + self.empty.sum()


def test_every_kind_of_state_gets_its_treatment(build, rule):
    model, data = Assorted(), loader(96, 4, torch.float32)
    before = copy.deepcopy(model.state_dict())

    wrapper = build(model, workers=3, **rule)
    losses = [each["loss"] for each in wrapper.fit(data, epochs=4).history]

    after = model.state_dict()
    assert losses[-1] < losses[0]
    unchanged = {name for name in after if torch.equal(after[name], before[name])}
    assert {"unused", "empty", "frozen"} <= unchanged
    assert not unchanged & {"conv.weight", "wave", "scalar", "table.weight", "body.0.weight"}
    assert_identical(after["table.weight"][5:], before["table.weight"][5:])
    assert_identical(after["target"], torch.ones(3))
    assert after["body.1.num_batches_tracked"] == 4 * 8
    assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)


def test_batch_norm_statistics_are_the_mean_and_not_the_sum(build, rule):
    model = nn.Sequential(nn.BatchNorm1d(5, momentum=0.5), nn.Linear(5, 3)).double()
    batch = (torch.randn(64, 5).double() * 3 + 7, torch.zeros(64).long())
    build(model, workers=3, **rule).fit([batch] * 12)
    assert_close(model[0].running_mean, batch[0].mean(0) * (1 - 0.5**4))
    assert_close(model[0].running_var, batch[0].var(0) * (1 - 0.5**4) + 0.5**4)


def drifting(slope):
    def step(model, batch, optimizer):
        for parameter in model.parameters():
            parameter.data += slope * batch[0] * parameter.requires_grad
        return 0.0

    return step


def test_residuals_follow_their_parameter_through_the_callers_changes(build):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    first, second = model.parameters()
    nn.init.zeros_(first), nn.init.zeros_(second)
    options = {"threshold_algorithm": sync.FixedThreshold(1), **SHARED}
    wrapper, data = build(model, train_step=drifting(0.25), **options), [[torch.ones(1)]] * 2

    wrapper.fit(data, epochs=2)
    first.requires_grad_(False)
    model.insert(0, nn.Identity())
    nn.init.constant_(second, 10)
    wrapper.fit(data, epochs=2)
    assert (first.item(), second.item()) == (0, 12)

    first.requires_grad_(True)
    wrapper.fit(data, epochs=2)
    assert (first.item(), second.item()) == (2, 12)


def test_a_listeners_change_moves_the_replicas_and_keeps_what_is_unsent(build):
    model = nn.Linear(16, 1, bias=False).double()
    nn.init.zeros_(model.weight)
    bump = listener(on_round_end=lambda event: event.model.weight.data.add_(100))
    options = {"train_step": drifting(torch.arange(16.0) == 0), "listeners": bump, **TOP_K}
    build(model, **options).fit([[torch.ones(1)]] * 4)
    assert_close(flat(model), 200 + 4 * (torch.arange(16) == 0).double())


@pytest.mark.parametrize("needs_weights", [True, False])
def test_a_stopped_fit_holds_every_workers_contribution(build, needs_weights):
    model = nn.Linear(1600, 1, bias=False)
    nn.init.zeros_(model.weight)
    stop = listener(needs_weights, on_round_end=lambda event: event.wrapper.stop_fit())
    wrapper = build(model, train_step=drifting(1), listeners=stop, **TOP_K)
    result = wrapper.fit([[torch.ones(1)], [3 * torch.ones(1)]] * 5000)
    assert result.batches < 10_000
    assert model.weight.median().item() == pytest.approx(2 * result.rounds, rel=0.3)


def test_rounds_are_reported_though_the_data_pauses(build):
    seen = threading.Event()

    def pausing():
        yield from loader(160)
        assert seen.wait(20)

    note = listener(False, on_round_end=lambda event: event.batches == 40 and seen.set())
    assert build(network(), listeners=note, **RULES["default"]).fit(pausing()).rounds == 20


def test_workers_may_step_different_optimizers_different_numbers_of_times(build, transport):
    def step(model, batch, optimizers):
        for name in batch[1]:
            optimizers[name].zero_grad()
            (model[name].weight.sum() * batch[0]).sum().backward()
            optimizers[name].step()
        return 0.0

    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in "ab"})
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    optimizers = {name: torch.optim.SGD(model[name].parameters(), 1) for name in "ab"}
    options = {"train_step": step, "batch_weight": lambda batch: 1, "warm_start": 3}
    wrapper = build(model, optimizer=optimizers, workers=3, transport=transport, **options)

    wrapper.fit([(torch.tensor([2.0]), "aab"), (torch.tensor([4.0]), "ab"), (torch.ones(1), "")])

    assert (model["a"].weight.item(), model["b"].weight.item()) == (-3 - 2, -3)


def test_synchronous_steps_keep_sparse_gradients_sparse(build):
    model = nn.Embedding(20, 3, sparse=True).double()
    batches = [(torch.tensor([n, n + 1]), torch.tensor([0, n % 3])) for n in range(5)]
    expected = copy.deepcopy(model)
    plain_loop(expected, torch.optim.SparseAdam(expected.parameters()), joined(batches, 2))
    build(model, optimizer=torch.optim.SparseAdam(model.parameters()), warm_start=5).fit(batches)
    assert_close(model.weight, expected.weight)


def test_what_a_step_changes_beside_a_joint_step_is_averaged_at_the_flush(build):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    wrapper = build(model, train_step=drifting(1), **RULES["one_bit"])
    wrapper.fit([[torch.ones(1)], [3 * torch.ones(1)]])
    assert model.weight.item() == 2


@pytest.mark.parametrize(("count", "frequency"), [(1, 1), (5, 1), (5, 2)])
def test_clipping_after_a_joint_step_holds_though_a_worker_had_no_batch(build, count, frequency):
    def step(model, batch, optimizer):
        loss = cross_entropy_step(model, batch, optimizer)
        for parameter in model.parameters():
            parameter.data.clamp_(-0.1, 0.1)
        return loss

    model, batches = network(), list(loader(4 * count))
    expected = copy.deepcopy(model)
    plain_loop(expected, momentum(expected), 2 * joined(batches, 3), step=step)
    options = {"optimizer": momentum, "train_step": step, "averaging_frequency": frequency}
    build(model, workers=3, warm_start=99, **options).fit(batches, epochs=2)
    assert_close(model.state_dict(), expected.state_dict())


def overflowing(skip):
    def step(model, batch, optimizer):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        if len(batch[0]) == 3:
            model[0].weight.grad[0, 0] = math.inf
        if not skip or len(batch[0]) != 3:
            optimizer.step()
        return loss

    return step


def with_a_short_batch():
    batches = list(loader(48))
    batches[7] = [each[:3] for each in batches[7]]
    return batches


def test_a_skipped_step_does_not_skip_the_exchange(build, rule):
    model = network()
    result = build(model, train_step=overflowing(skip=True), **rule).fit(with_a_short_batch())
    assert result.batches == 12
    assert flat(model).isfinite().all()


@pytest.mark.parametrize(
    "options", [{}, RULES["default"], RULES["one_bit"]], ids=["averaging", "default", "one_bit"]
)
def test_an_infinite_gradient_is_named_and_reaches_nothing(build, options):
    model, batches = network(), with_a_short_batch()
    expected = copy.deepcopy(model)
    with build(expected, optimizer=momentum, **options) as wrapper:
        wrapper.fit(batches[:7] + batches[8:])

    data = iter(batches)
    wrapper = build(model, optimizer=momentum, train_step=overflowing(skip=False), **options)
    with pytest.raises(WorkerError, match=r"Worker 1 failed at batch 7: .* 0\.weight.*finite"):
        wrapper.fit(data)
    wrapper.fit(data)

    assert_close(flat(model), flat(expected))


def test_averaging_lets_weights_be_that_were_never_finite(build):
    model = network()
    model.mask = nn.Parameter(torch.tensor([0, -math.inf], dtype=torch.float64))
    build(model).fit(loader(16))
    assert model.mask.tolist() == [0, -math.inf]
    with pytest.raises(ValueError, match=r"^mask holds values that are not finite"):
        build(model, **SHARED)


def test_an_overlapped_exchange_runs_during_the_next_step(build, tmp_path):
    def step(model, batch, optimizer):
        from paralleltrain.sync.group import Group

        if batch[0] < 2:
            original = Group.all_reduce

            def late(group, tensor):
                Group.all_reduce = original
                deadline = time.monotonic() + 20
                while not (tmp_path / "stepped").exists():
                    assert time.monotonic() < deadline
                    time.sleep(0.01)
                original(group, tensor)

            Group.all_reduce = late
        else:
            (tmp_path / "stepped").touch()
        return 0.0

    outer = sync.OuterNesterov(overlap=True)
    assert build(network(), train_step=step, outer_optimizer=outer).fit(numbered(4)).rounds == 2


def test_top_k_sends_a_five_hundredth_and_counts_its_flush(build):
    model = nn.Sequential(nn.Linear(5, 500), nn.Tanh(), nn.Linear(500, 500), nn.Linear(500, 3))
    ring = 2 * 2 * 4 * len(flat(model))
    sent = []
    note = listener(False, on_round_end=lambda event: sent.append(event.bytes_sent))
    options = {"train_step": cross_entropy_step, "listeners": note, "transport": "zmq"}
    result = build(model, workers=3, **options, **TOP_K).fit(loader(120, 4, torch.float32))
    assert ring / 1500 < sent[-1] / 10 < ring / 500
    assert ring / 4 < result.bytes_sent - sent[-1] < ring / 3.9


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gradients_accumulator": sync.OneBitAccumulator()}, ValueError, "under AVERAGING"),
        ({"threshold_algorithm": sync.FixedThreshold(1)}, ValueError, "under AVERAGING"),
        ({"residual_post_processor": sync.ResidualClipping()}, ValueError, "under AVERAGING"),
        ({"trainer_factory": sync.SymmetricTrainerContext()}, ValueError, "under AVERAGING"),
        ({"training_mode": "custom"}, ValueError, "needs a trainer_factory"),
        ({"training_mode": "shared"}, ValueError, "'shared_gradients'"),
        ({"warm_start": -1}, ValueError, "at least 0"),
        ({**SHARED, "average_updaters": True}, ValueError, "undoes SHARED_GRADIENTS"),
        ({**SHARED, "outer_optimizer": sync.OuterNesterov()}, ValueError, "Use TrainingMode.AVE"),
        (
            {**SHARED, "gradients_accumulator": EncodedGradientsAccumulator(3, 1e-3)},
            ValueError,
            "for 3 parties, but there are 2 workers",
        ),
        (
            {**RULES["encoded"], "gradients_accumulator": EncodedGradientsAccumulator(2, 0.1)},
            ValueError,
            "Both the accumulator",
        ),
        ({**RULES["one_bit"], **RULES["encoded"]}, ValueError, "not to OneBitAccumulator"),
        ({"gradients_accumulator": sync.OneBitAccumulator}, TypeError, "not the class"),
        ({"threshold_algorithm": 1e-3}, TypeError, r"FixedThreshold\(t\)"),
        ({"gradients_accumulator": sync.OuterNesterov()}, TypeError, r"goes to outer_optimizer\("),
        ({"outer_optimizer": torch.optim.SGD}, TypeError, "OuterNesterov"),
    ],
)
def test_contradictory_settings_fail_in_build(build, options, error, message):
    with pytest.raises(error, match=message):
        build(network(), **options)


def test_an_outer_step_after_every_batch_gets_a_warning(build, caplog):
    build(network(), outer_optimizer=sync.OuterNesterov())
    assert "Set averaging_frequency" in caplog.text


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: EncodedGradientsAccumulator(0), "parties"),
        (lambda: EncodedGradientsAccumulator(2, -1), "threshold"),
        (lambda: sync.FixedThreshold(math.nan), "threshold"),
        (lambda: sync.AdaptiveThreshold(min_density=0.5), "max_density"),
        (lambda: sync.TargetSparsity(decay=1), "decay"),
        (lambda: sync.ResidualClipping(0.5), "multiple"),
        (lambda: sync.TopKAccumulator(2), "density"),
        (lambda: sync.TopKAccumulator("0.1"), "density"),
        (lambda: sync.OuterNesterov(momentum=1), "momentum"),
        (lambda: sync.BlockMomentum(bits=16), "bits"),
        (lambda: sync.BlockMomentum(overlap="yes"), "overlap"),
    ],
)
def test_a_wrong_argument_is_named(make, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        make()
