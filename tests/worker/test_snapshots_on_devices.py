"""Snapshots on a device are far apart. What waits for the next one is bounded, and is not lost."""

import functools
import os

import pytest
from torch import optim
from torch.nn import functional

from paralleltrain import WorkerError
from paralleltrain.driver import in_flight
from paralleltrain.worker import rounds
from tests.support.faults import die, is_first_time
from tests.support.helpers import listener, most_batches_held, network
from tests.synchronous.cases import Case, assert_same, with_options


def loss_without_timed_snapshots(outputs, labels):
    rounds._PACE = rounds._PACE_ON_DEVICE = (0.01, 600, 600)
    rounds._AT_RISK = 1
    return functional.cross_entropy(outputs, labels)


@pytest.fixture
def on_devices(synchronous, accelerator):
    """With workers of its own, as the loss leaves them changed."""

    def build(model, workers, **options):
        options.setdefault("devices", accelerator.devices[:workers])
        return synchronous(model, workers=workers, fresh=True, **options)

    return build


@pytest.mark.parametrize(
    ("workers", "frequency"),
    [(1, None), *(pytest.param(2, each, marks=pytest.mark.slow) for each in (None, 1))],
)
def test_the_batches_that_the_driver_keeps_take_bounded_memory(
    on_devices, monkeypatch, workers, frequency
):
    monkeypatch.setattr(in_flight, "available_memory", lambda: 4_000_000)
    monkeypatch.setattr(in_flight, "_BYTES_BETWEEN_LOOKS", 0)
    options = {"loss": loss_without_timed_snapshots, "averaging_frequency": frequency}
    wrapper = on_devices(network(), workers, prefetch_buffer=2, **options)
    assert 10 <= most_batches_held(wrapper, 100_000, 60) <= 20


def dying_before_a_long_report(marker, outputs, labels):
    def report(self, settled):
        if len(settled) > 1000 and is_first_time(marker):
            die()
        usual(self, settled)

    if (usual := rounds.Rounds._report_late).__name__ != "report":
        rounds.Rounds._report_late = report
    return loss_without_timed_snapshots(outputs, labels)


@pytest.mark.slow
def test_a_death_after_many_rounds_loses_none_of_their_losses(on_devices, tmp_path):
    model, options, batches = Case().made(1500)
    options["loss"] = functools.partial(dying_before_a_long_report, tmp_path / "died")
    heard = []
    hearing = listener(False, on_round_end=lambda event: heard.append(event.loss))
    result = on_devices(model, 1, listeners=hearing, **options).fit(batches)
    assert (result.worker_failures, result.fallback) == (1, None)
    wanted, _, _, losses = Case().plain_loop(1500)
    assert heard == pytest.approx(losses, rel=1e-6)
    assert_same(model, wanted, 1e-6)


def refusing_batches_of_nine(driver, journal, outputs, labels):
    if os.getpid() == driver:
        journal.write_text(f"{journal.read_text()}{len(labels)} ")
    if len(labels) == 9:
        raise KeyError("nine")
    if os.getpid() == driver:
        return functional.cross_entropy(outputs, labels)
    return loss_without_timed_snapshots(outputs, labels)


@pytest.mark.parametrize("where", [{}, {"devices": ["cpu"]}], ids=["device", "replicas on CPUs"])
def test_a_step_that_raises_long_after_a_snapshot_leaves_the_job_on_its_workers(
    on_devices, tmp_path, where
):
    case = Case(optimizer=with_options(optim.RMSprop))
    model, options, batches = case.made(12)
    (journal := tmp_path / "journal").touch()
    options["loss"] = functools.partial(refusing_batches_of_nine, os.getpid(), journal)
    data = iter([*batches[:10], [each[:9] for each in batches[0]], *batches[10:]])
    wrapper = on_devices(model, 1, **options, **where)
    with pytest.raises(WorkerError, match=r"batch 10\b.*nine"):
        wrapper.fit(data)
    assert wrapper.fit(data).fallback is None
    assert journal.read_text() == "9 "
    assert_same(model, case.plain_loop(12)[0])
