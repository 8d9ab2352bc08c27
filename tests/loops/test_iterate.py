"""`iterate` is `fit`, with the user's own loop in the place of a listener."""

import concurrent.futures
import contextvars
import gc
import inspect
import os
import signal
import time

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from paralleltrain import CheckpointError, ParallelTrainError, ParallelWrapper, TrainingMode
from tests.support import cluster_jobs
from tests.support.helpers import (
    adam,
    assert_close,
    assert_identical,
    listener,
    loader,
    network,
    weights_of,
)
from tests.support.oracle import cross_entropy_step, plain_loop
from tests.support.processes import run_isolated
from tests.synchronous.cases import IN_THE_DRIVER

MODES = {
    "driver": {"averaging_frequency": None, **IN_THE_DRIVER},
    "synchronous": {"averaging_frequency": None},
    "averaging": {"averaging_frequency": 2},
    "shared gradients": {"training_mode": TrainingMode.SHARED_GRADIENTS},
}
exact = pytest.mark.parametrize("mode", ["driver", "synchronous"])


@pytest.fixture
def made(build):
    def made(mode="driver", **options):
        torch.manual_seed(0)
        return build(network(), **{"optimizer": adam, "seed": 1} | MODES[mode] | options)

    return made


def plain_weights(batches, epochs=1):
    torch.manual_seed(0)
    model = network()
    plain_loop(model, adam(model), batches, epochs)
    return weights_of(model)


def test_it_takes_the_arguments_of_fit():
    fit, iterate = map(inspect.signature, (ParallelWrapper.fit, ParallelWrapper.iterate))
    assert list(iterate.parameters.values())[:-1] == list(fit.parameters.values())


@pytest.mark.parametrize("mode", MODES)
def test_it_gives_the_events_the_bits_and_the_result_of_fit(made, mode):
    def numbers(event):
        return event.epoch, event.rounds, event.batches, event.samples, event.loss

    heard, data = [], loader(44, shuffle=True)
    with made(mode, listeners=listener(False, on_round_end=heard.append)) as fitted:
        wanted = fitted.fit(data, 2, validation=loader(8), max_samples=81)
    wrapper = made(mode)
    events = wrapper.iterate(data, 2, validation=loader(8), max_samples=81)
    assert list(map(numbers, events)) == list(map(numbers, heard))
    assert_identical(weights_of(wrapper.model), weights_of(fitted.model))
    assert (events.result.samples, events.result.loss) == (81, wanted.loss)
    assert events.result.history[0]["val_loss"] == wanted.history[0]["val_loss"]


def test_every_steps_leaves_rounds_out(made):
    events = made(accumulate=2).iterate(loader(40), None, max_steps=12, every_steps=4)
    assert [(each.steps, each.batches) for each in events] == [(4, 8), (8, 16), (12, 24)]
    with pytest.raises(ValueError, match="every_steps must be at least 1"):
        made().iterate(loader(40), every_steps=0)


def by_break(wrapper, data):
    for event in wrapper.iterate(data):
        if event.rounds == 2:
            break


def by_exception(wrapper, data):
    def loop():
        for event in wrapper.iterate(data):
            if event.rounds == 2:
                raise KeyError

    with pytest.raises(KeyError):
        loop()


def by_with(wrapper, data):
    with wrapper.iterate(data) as events:
        next(events), next(events)
    assert events.result.rounds == 2
    assert list(events) == []


def by_the_collector(wrapper, data):
    cycle = [wrapper.iterate(data)]
    cycle.append(cycle)
    next(cycle[0]), next(cycle[0])
    del cycle
    gc.collect()


def by_stop_fit(wrapper, data):
    for event in wrapper.iterate(data):
        assert event.rounds <= 2
        if event.rounds == 2:
            wrapper.stop_fit()


def by_ctrl_c(wrapper, data):
    def loop():
        for event in wrapper.iterate(data):
            if event.rounds == 2:
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(5)

    with pytest.raises(KeyboardInterrupt):
        loop()


WAYS_OUT = [by_break, by_exception, by_with, by_the_collector, by_stop_fit, by_ctrl_c]


@pytest.mark.parametrize("mode", ["driver", "synchronous", "averaging"])
def test_leaving_the_loop_ends_the_fit_and_loses_no_batch(made, mode):
    ends, batches = [], list(loader(4 * 60))
    wrapper, data = made(mode, listeners=listener(on_fit_end=ends.append)), iter(batches)
    for count, leave in enumerate(WAYS_OUT, 1):
        leave(wrapper, data)
        assert [each.rounds for each in ends] == [2] * count, leave
    wrapper.fit(data)
    assert ends[-1].total_batches == 60
    if mode == "averaging":
        (unbroken := made(mode)).fit(batches)
    wanted = weights_of(unbroken.model) if mode == "averaging" else plain_weights(batches)
    assert_close(weights_of(wrapper.model), wanted)


@exact
def test_the_body_sees_and_changes_the_model_as_in_a_plain_loop(made, mode):
    torch.manual_seed(0)
    data, plain, wrapper = loader(32, 8), network(), made(mode)
    optimizer = adam(plain)
    for event, batch in zip(wrapper.iterate(data), data, strict=True):
        assert event.loss == pytest.approx(cross_entropy_step(plain, batch, optimizer))
        for model, own in ((plain, optimizer), (event.model, wrapper.optimizer)):
            model[0].weight.data.mul_(0.9)
            own.param_groups[0]["lr"] *= 0.5
        assert_close(wrapper.predict([batch]), plain(batch[0]))
    assert_close(weights_of(wrapper.model), weights_of(plain))


class Shifted(Dataset):
    shift = 0.0

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full((5,), index / 16 + self.shift, dtype=torch.float64), index % 3


@exact
def test_a_change_to_the_data_set_holds_from_the_next_epoch(made, mode):
    data, wrapper = DataLoader(Shifted(), 8), made(mode)
    first = list(data)
    for event in wrapper.iterate(data, 2):
        if event.batches == 2:
            data.dataset.shift = 1.0
    assert_close(weights_of(wrapper.model), plain_weights(first + list(data)))


def test_the_body_and_the_fit_each_keep_torchs_settings_for_the_thread(made):
    wrapper, batches = made(), list(loader(12))
    with torch.inference_mode():
        for _ in wrapper.iterate(batches):
            assert torch.is_inference_mode_enabled()
    assert_close(weights_of(wrapper.model), plain_weights(loader(12)))
    data, before = loader(12, shuffle=True), torch.get_rng_state()
    for _ in wrapper.iterate(data):
        assert torch.is_grad_enabled()
        assert torch.equal(torch.get_rng_state(), before)


def test_each_turn_may_come_from_another_thread_or_context(made, tmp_path):
    wrapper = made("synchronous", checkpoints=tmp_path)
    events = wrapper.iterate(loader(16))
    contextvars.copy_context().run(next, events)
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        assert threads.submit(next, events).result().rounds == 2
    assert [each.rounds for each in events] == [3, 4]
    assert_close(weights_of(wrapper.model), plain_weights(loader(16)))
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_training_or_closing_ends_the_fit_of_an_iterator_that_is_kept(made):
    wrapper, data = made(), loader(40)
    unused, events = wrapper.iterate(data), wrapper.iterate(data)
    next(events)
    del unused
    assert next(events).batches == 2
    assert wrapper.fit(data).batches == 8
    with pytest.raises(ParallelTrainError, match="was ended by a call to fit"):
        next(events)
    assert_close(weights_of(wrapper.model), plain_weights(data))
    assert [wrapper.close() for _ in wrapper.iterate(data)] == [None]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("where", ["body", "fit"])
def test_a_signal_ends_the_loop_with_a_checkpoint(made, tmp_path, number, where):
    def send(event):
        if event.batches == 3:
            os.kill(os.getpid(), number)

    def loop():
        for event in wrapper.iterate(loader(40), resume=True):
            if where == "body":
                send(event)
            assert event.batches < 3

    hooks = {"on_round_end": send} if where == "fit" else {}
    wrapper = made(checkpoints=tmp_path, listeners=listener(**hooks))
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        loop()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    resumed = made(checkpoints=tmp_path)
    assert [each.batches for each in resumed.iterate(loader(40), resume=True)] == [*range(4, 11)]
    assert_close(weights_of(resumed.model), plain_weights(loader(40)))


def test_a_failure_after_a_break_is_logged_and_raised_by_the_next_call(made, caplog):
    def fail(_):
        raise CheckpointError("The disk is full.")

    wrapper = made(listeners=listener(on_fit_end=fail))
    by_break(wrapper, loader(40))
    assert "The disk is full." in caplog.text
    with pytest.raises(CheckpointError):
        wrapper.close()
    events = wrapper.iterate(loader(40))
    next(events)
    with pytest.raises(CheckpointError):
        events.close()
    assert wrapper.evaluate(loader(8))["samples"] == 8


@pytest.mark.slow
def test_a_death_in_the_body_loses_nothing(made):
    wrapper = made("synchronous", fresh=True)
    for event in (events := wrapper.iterate(loader(40))):
        if event.rounds == 3:
            os.kill(wrapper.worker_pids[1], signal.SIGKILL)
    assert (events.result.batches, events.result.worker_failures) == (10, 1)
    assert_close(weights_of(wrapper.model), plain_weights(loader(40)))


@pytest.mark.slow
def test_on_a_cluster_rank_0_runs_the_loop_and_every_rank_gets_the_model(short_folder):
    task = (
        "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=2 "
        'SLURM_NODEID=0 SLURM_PROCID={0} SLURM_LOCALID={0} SLURM_SUBMIT_DIR="$FOLDER" '
        '"$PYTHON" -m tests.loops.on_ranks "$FOLDER"'
    )
    run_isolated(f"{task.format(1)} & {task.format(0)}; wait $!", short_folder)
    for rank in range(2):
        losses, weights = torch.load(short_folder / f"{rank}.pt")
        assert len(losses) == 24
        assert_close(weights, cluster_jobs.plain_loop("synchronous", 2))
