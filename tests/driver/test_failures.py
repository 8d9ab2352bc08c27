"""Failure is prompt and clean, and leaves the user's objects at a completed round."""

import copy
import os
import pickle
import signal
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.optim.lr_scheduler import StepLR

from paralleltrain import DataError, ParallelTrainError, WorkerError
from paralleltrain.launch.processes import WorkerProcess
from tests.support.helpers import (
    Journal,
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    network,
    numbered,
    optimizer_state,
)
from tests.support.oracle import Simulation, cross_entropy_step


def assert_gone(pids):
    assert pids
    assert not any(map(psutil.pid_exists, pids))


def test_an_exception_arrives_with_rank_and_traceback(build, group):
    model, batches = network(), list(loader(48))
    workers, poisoned = group["workers"], batches[7][0]

    def fragile_step(model, batch, optimizer):
        if torch.equal(batch[0], poisoned):
            raise ArithmeticError("no good")
        return cross_entropy_step(model, batch, optimizer)

    wrapper = build(model, optimizer=adam, train_step=fragile_step, averaging_frequency=2, **group)
    expected = Simulation(model, adam, workers, 2).run(batches[: 7 - 7 % (2 * workers)])
    pids = wrapper.worker_pids
    with pytest.raises(WorkerError, match="at batch 7: ArithmeticError: no good") as caught:
        wrapper.fit(batches)

    error = pickle.loads(pickle.dumps(caught.value))
    assert error.rank == 7 % workers
    assert "in fragile_step" in error.traceback
    assert 'raise ArithmeticError("no good")' in error.traceback
    assert error.traceback in str(error)
    assert_close(model.state_dict(), expected.model.state_dict())
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(expected.optimizer))
    assert_gone(pids)
    assert wrapper.worker_pids == []


def die_in_reduction(marker):
    """Make this worker write half of its share in its next reduction, and then die."""
    from paralleltrain.sync import kernels

    kernel = kernels.mean_in_place

    def faulty(rows, weights, start, stop, out):
        assert stop - start > 1
        kernel(rows, weights, start, (start + stop) // 2, out)
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)

    kernels.mean_in_place = faulty


@pytest.mark.parametrize(("workers", "average_updaters"), [(2, True), (3, False)])
def test_a_death_in_mid_reduction_loses_no_sample(
    build, transport, tmp_path, workers, average_updaters
):
    model, data, marker = network(), loader(96), tmp_path / "died"
    batches, rates = list(data), [0.01 * 0.9**step for step in range(24)]
    trigger = batches[3 * workers + 1][0]

    def step(model, batch, optimizer):
        if torch.equal(batch[0], trigger) and not marker.exists():
            die_in_reduction(marker)
        return cross_entropy_step(model, batch, optimizer)

    expected = Simulation(model, adam, workers, 1, average_updaters)
    wrapper = build(
        model,
        optimizer=adam,
        train_step=step,
        scheduler=lambda optimizer: StepLR(optimizer, 1, 0.9),
        average_updaters=average_updaters,
        workers=workers,
        transport=transport,
        max_worker_failures=0,
    )
    pids = wrapper.worker_pids
    with pytest.raises(WorkerError, match=r"Worker 1 .* was killed by SIGKILL"):
        wrapper.fit(data)

    assert marker.exists()
    assert_gone(pids)
    expected.run(batches[: 3 * workers], rates=rates)
    assert_close(model.state_dict(), expected.model.state_dict())
    assert_close(optimizer_state(wrapper.optimizer), optimizer_state(expected.optimizer))
    assert wrapper.scheduler.last_epoch == 3 * workers

    rest = wrapper.fit(data)
    assert (rest.batches, rest.history[0]["samples"]) == (24 - 3 * workers, 96)
    expected.run(batches[3 * workers :], first=3 * workers, rates=rates)
    assert_close(model.state_dict(), expected.model.state_dict())


def test_a_kill_at_an_arbitrary_moment_leaves_a_run_that_ends_as_an_unbroken_one(build):
    original, data = network(torch.nn.Dropout()), loader(4000, shuffle=True)
    unbroken, broken = copy.deepcopy(original), copy.deepcopy(original)
    with build(unbroken, optimizer=adam, seed=0) as wrapper:
        wrapper.fit(data)

    def kill(event):
        if event.rounds == 20:
            os.kill(event.wrapper.worker_pids[0], signal.SIGKILL)

    wrapper = build(
        broken,
        optimizer=adam,
        seed=0,
        listeners=listener(False, on_round_end=kill),
        max_worker_failures=0,
    )
    with pytest.raises(WorkerError, match="Worker 0"):
        wrapper.fit(data)
    wrapper.set_listeners()
    wrapper.fit(data)

    assert_identical(broken.state_dict(), unbroken.state_dict())


def test_a_sleeping_worker_times_out_by_name(build, transport):
    def step(model, batch, optimizer):
        time.sleep(3600 if batch[0] == 11 else 0.4)
        return 0.0

    # The round lasts longer than the timeout, which bounds each step alone.
    wrapper = build(
        network(),
        train_step=step,
        timeout=1.5,
        averaging_frequency=5,
        transport=transport,
        max_worker_failures=0,
    )
    rounds = []
    wrapper.set_listeners(listener(False, on_round_end=rounds.append))
    with pytest.raises(WorkerError, match=r"Worker 1 .* timed out.* 1\.5 s"):
        wrapper.fit(numbered(14))
    assert len(rounds) == 1


def test_the_time_that_a_start_took_is_not_silence(monkeypatch):
    monkeypatch.setattr("paralleltrain.launch.processes.cause_of_death", lambda _: None)
    status = SimpleNamespace(beats=0, is_loading=False)
    worker = WorkerProcess(0, None, status, None, is_replacement=True)
    assert worker.failure(elapsed=10, timeout=1) is None
    worker.ready = True
    assert worker.failure(elapsed=0.1, timeout=1) is None
    assert "timed out" in worker.failure(elapsed=2, timeout=1)[0]


def test_a_stopped_worker_times_out_but_a_slow_listener_does_not(build):
    def hook(event):
        if event.rounds == 1:
            time.sleep(2)
        else:
            os.kill(event.wrapper.worker_pids[0], signal.SIGSTOP)

    wrapper = build(
        network(), timeout=1.5, listeners=listener(on_round_end=hook), max_worker_failures=0
    )
    pids = wrapper.worker_pids
    with pytest.raises(WorkerError, match=r"Worker 0 .* timed out"):
        wrapper.fit(loader(40))
    assert_gone(pids)


def test_a_failing_reader_fails_the_fit_with_its_own_traceback(build, tmp_path):
    class Flaky:
        broken = True

        def __iter__(self):
            for batch in numbered(6):
                time.sleep(0.05)
                if self.broken and batch[0] == 3:
                    raise OSError("disk on fire")
                yield batch

    journal, data = Journal(tmp_path), Flaky()
    wrapper = build(network(), train_step=journal)
    with pytest.raises(DataError, match="OSError: disk on fire") as caught:
        wrapper.fit(data)
    assert caught.value.__cause__.__traceback__.tb_next is not None

    data.broken = False
    assert wrapper.fit(data).batches == 6


def test_a_data_set_that_raises_on_a_worker(build):
    class Broken(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            raise KeyError("lost sample")

    with pytest.raises(WorkerError, match=r"(?s)lost sample.*__getitem__"):
        build(network(), workers=1).evaluate(torch.utils.data.DataLoader(Broken()))


@pytest.mark.parametrize("ending", ["stop_fit", "timeout"])
def test_a_reader_that_hangs_does_not_hang_the_fit(build, tmp_path, ending):
    released = threading.Event()

    def stuck():
        yield from numbered(4)
        released.wait(60)
        yield [torch.tensor([4])]

    journal, data = Journal(tmp_path), stuck()
    if ending == "stop_fit":
        stopper = listener(False, on_round_end=lambda e: e.batches == 4 and e.wrapper.stop_fit())
        wrapper = build(network(), train_step=journal, listeners=stopper)
        before = torch.get_rng_state()
        assert wrapper.fit(data).batches == 4
    else:
        wrapper = build(network(), train_step=journal, timeout=3)
        before = torch.get_rng_state()
        with pytest.raises(DataError, match="timed out"):
            wrapper.fit(data)
    assert_identical(torch.get_rng_state(), before)

    released.set()
    wrapper.fit(data)
    assert journal.take_ids() == list(range(5))


def test_a_generators_bad_batch_is_not_retried_and_the_rest_is_not_lost(build):
    good = list(loader(24))
    data = iter([*good[:2], "rubbish", *good[2:]])
    wrapper = build(network(), workers=1)
    with pytest.raises(DataError, match=r"A batch must be .* type str.*train_step.*batch 2"):
        wrapper.fit(data)
    assert wrapper.fit(data).batches == 4


def test_a_listeners_exception_is_raised_as_it_is(build):
    def fail(event):
        raise LookupError("from the listener")

    model, data = network(), loader(24)
    expected = Simulation(model, adam, workers=2).run(data)
    wrapper = build(model, optimizer=adam, listeners=listener(on_round_end=fail))
    with pytest.raises(LookupError, match="from the listener"):
        wrapper.fit(data)
    assert_close(model.state_dict(), expected.rounds[1])

    wrapper.set_listeners()
    wrapper.fit(data)
    assert_close(model.state_dict(), expected.rounds[-1])


def test_a_worker_that_died_while_idle_is_replaced(build, caplog):
    wrapper = build(network(), workers=1)
    (pid,) = wrapper.worker_pids
    os.kill(pid, signal.SIGKILL)
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)

    assert wrapper.fit(loader(8)).batches == 2
    assert "died while idle" in caplog.text


@pytest.mark.real_start
def test_a_worker_that_cannot_start_is_reported(build, monkeypatch):
    monkeypatch.setattr("sys.executable", "/bin/false")
    with pytest.raises(ParallelTrainError, match="exited with code 1 while starting"):
        build(network(), fresh=True).fit(loader(8))
    monkeypatch.setattr("sys.executable", "/no/such/python")
    with pytest.raises(ParallelTrainError, match=r"Could not start 2 worker.*/no/such/python"):
        build(network(), fresh=True)
