"""ParallelInference against a plain model: its modes, its copies, its limits and its end."""

import os
import signal
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import __main__ as benchmarks
from paralleltrain import InferenceMode, ParallelInference, ParallelTrainError
from tests.support.helpers import assert_close, assert_identical, network, weights_of
from tests.support.serving import Function, rows

pytestmark = pytest.mark.usefixtures("one_thread")
every_mode = pytest.mark.parametrize("mode", [mode.value for mode in InferenceMode])


@every_mode
@pytest.mark.parametrize("workers", [1, 3])
def test_many_threads_get_the_plain_answers(rig, mode, workers):
    model = network(nn.BatchNorm1d(8), nn.Dropout())
    served, inputs = rig(model, inference_mode=mode, workers=workers), rows(*[1, 2, 3, 0] * 15)
    answers = list(served.pool.map(served.output, inputs))

    assert all(module.training for module in model.modules())
    assert_close(answers, [model.eval()(each) for each in inputs])
    assert not any(each.requires_grad or each.is_inference() for each in answers)


@every_mode
def test_numpy_arrays_of_any_layout_become_tensors(rig, mode):
    served = rig(lambda x, extra: x + extra["y"], inference_mode=mode)
    array = np.arange(6.0).reshape(2, 3)
    for odd in (array[::-1], np.broadcast_to(array[0], (2, 3)), array.astype(">f8")):
        assert_identical(served.output(odd, extra={"y": array}), torch.from_numpy(odd + array))


@every_mode
def test_changing_a_result_leaves_the_served_model_alone(rig, mode):
    model = Function(lambda x: {"state": model.state})
    model.state = nn.Parameter(torch.zeros(2))
    served = rig(model, inference_mode=mode)
    served.output(*rows(1))["state"].add_(1)
    assert served.output(*rows(1))["state"].tolist() == [0, 0]


@every_mode
@pytest.mark.parametrize("kind", [ValueError, SystemExit, KeyboardInterrupt])
def test_the_models_exception_reaches_its_caller_and_serving_goes_on(rig, mode, kind):
    def picky(x):
        if x is None:
            raise kind("no input")
        return x

    served = rig(picky, inference_mode=mode)
    with pytest.raises(kind, match="no input") as caught:
        served.output(None)
    assert traceback.extract_tb(caught.tb)[-1].name == "picky"
    assert served.output(torch.ones(1)) == 1


@every_mode
def test_each_request_sees_one_whole_model_and_never_an_older_one(mode):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    published, done = [0], threading.Event()

    def set_version(version):
        for layer, bias in zip(model, (version, 1000 * version), strict=True):
            nn.init.ones_(layer.weight), nn.init.constant_(layer.bias, bias)
        return model

    def call():
        while not done.is_set():
            oldest = published[0]
            second, first = divmod(server.output(torch.zeros(1, 1)).item(), 1000)
            assert first == second >= oldest

    builder = ParallelInference.Builder(set_version(0)).inference_mode(mode).workers(2)
    with builder.devices(["cpu"]).build() as server, ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call) for _ in range(4)]
        try:
            for version in range(1, 8):
                set_version(version)
                assert server.output(torch.zeros(1, 1)) == 1001 * (version - 1)
                server.update_model(model)
                published[0] = version
        finally:
            done.set()
        for caller in callers:
            caller.result()


class Tapped(nn.Module):
    """Its hook writes to `self`, as those of feature extractors do."""

    def __init__(self):
        super().__init__()
        self.body, self.taps = network(), {}
        self.body[0].register_forward_hook(lambda _, __, out: self.taps.update(first=out))

    def forward(self, x):
        self.body(x)
        return self.taps["first"]


def hooked():
    model = network()
    layers = list(model)
    model[0].register_forward_hook(lambda _, __, out: out - layers[-1].bias[1])
    model[0].register_forward_hook(lambda _, __, out, last=model[-1]: out * last.bias[0])
    model[0].register_forward_hook(partial(lambda first, _, __, out: out + first.bias, model[0]))
    return model


def compiled_in_place():
    model = nn.utils.parametrizations.weight_norm(nn.Linear(5, 3).double())
    model.compile(backend="eager")
    return model


def compiled_forward():
    model = Tapped()
    model.forward = torch.compile(model.forward, backend="eager")
    return model


@pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: network(nn.utils.weight_norm(nn.Linear(8, 8))), id="weight_norm"),
        pytest.param(
            lambda: network(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))),
            id="parametrized",
        ),
        pytest.param(lambda: torch.compile(network(), backend="eager"), id="compiled"),
        *(Tapped, hooked, compiled_in_place, compiled_forward),
    ],
)
def test_models_that_trip_deepcopy_are_served_apart_from_the_callers(make):
    model, (x,) = make().eval(), rows(2)
    with torch.compiler.set_stance("force_eager"):
        expected, weights = model(x).detach(), weights_of(model)
    with ParallelInference.Builder(model).devices(["cpu", "cpu"]).build() as server:
        assert_identical(weights_of(model), weights)
        for parameter in model.parameters():
            parameter.data.add_(1)
        assert_close(server.output(x), expected)

        server.update_model(model)
        with torch.compiler.set_stance("force_eager"):
            assert_close(server.output(x), model(x))


def test_a_compiled_model_stays_compiled():
    model = Function(lambda x: x + torch.compiler.is_compiling())
    model.compile(backend="eager")
    with ParallelInference.Builder(model).build() as server:
        assert server.output(torch.zeros(1)) == 1


@every_mode
def test_workers_run_at_once(rig, mode):
    served = rig(network(), inference_mode=mode, workers=3)
    served.hold(), served.hold()
    assert served.output(*rows(1)).shape == (1, 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "every worker is busy"),
        ({"inference_mode": "sequential", "queue_limit": 1}, "the queue of 1 is full"),
        ({"inference_mode": "inplace"}, "every replica is in use"),
    ],
)
def test_a_request_that_times_out_says_why_and_is_never_run(rig, options, cause):
    served = rig(network(), **options)
    served.hold()
    queued = [served.send(*rows(1)) for _ in range(options.get("queue_limit", 0))]
    with served.timing_out(), pytest.raises(ParallelTrainError, match=cause) as caught:
        served.output(*rows(7))
    served.let_go()
    served.output(*rows(2))

    assert isinstance(caught.value, TimeoutError)
    assert served.sizes == [1] * len(queued) + [2]


def test_a_stuck_model_does_not_hold_up_close(rig, caplog):
    served = rig(network())
    held, queued = served.hold(), served.send(*rows(1))
    with served.timing_out():
        served.server.close()
    served.let_go()

    assert "still running" in caplog.text
    assert held.result() is None
    assert "is closed" in str(queued.exception())


def test_ctrl_c_in_a_waiting_caller_costs_the_others_in_its_batch_nothing(rig):
    interrupted, armed = threading.Event(), []

    def double(x):
        if armed:
            # A signal that lands just before a wait begins does not end that wait.
            while not interrupted.wait(0.005):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return 2 * x

    def ctrl_c(*_):
        if not interrupted.is_set():
            interrupted.set()
            raise KeyboardInterrupt

    served, inputs = rig(double), rows(1, 1, 1)
    served.together(inputs)
    served.hold()
    served.passes.clear()
    armed.append(True)
    others = [served.send(inputs[0])]

    def follow():
        served.after_put = None
        others.append(served.send(inputs[2]))
        served.let_go()

    served.after_put, before = follow, signal.signal(signal.SIGINT, ctrl_c)
    try:
        with pytest.raises(KeyboardInterrupt):
            served.output(inputs[1])
        assert_close([each.result() for each in others], [2 * inputs[0], 2 * inputs[2]])
    finally:
        signal.signal(signal.SIGINT, before)
    assert served.sizes == [3]
    assert_close(served.output(inputs[1]), 2 * inputs[1])


def test_close_answers_the_queue_and_refuses_those_who_wait_for_a_place(rig):
    served, inputs = rig(lambda x: x, queue_limit=2), rows(1, 1, 1)
    served.hold()
    *queued, blocked = map(served.send, inputs)
    closing = served.pool.submit(served.server.close)
    with pytest.raises(ParallelTrainError, match="is closed"):
        blocked.result()
    served.let_go()
    closing.result()
    assert_identical([each.result() for each in queued], inputs[:2])


@every_mode
@pytest.mark.parametrize("closed", [True, False])
def test_threads_and_copies_end_with_close_or_with_the_last_reference(mode, closed):
    def state():
        return threading.enumerate(), torch.get_num_threads(), torch.get_rng_state().tolist()

    model, (x,), copies = network(), rows(1), []
    model.register_forward_pre_hook(lambda copy, _: copies.append(weakref.ref(copy)))
    before = state()
    server = ParallelInference.Builder(model).inference_mode(mode).workers(2).build()
    server.output(x)
    if closed:
        server.close(), server.close()
        for call in (partial(server.output, x), partial(server.update_model, model)):
            with pytest.raises(ParallelTrainError, match="is closed"):
                call()
    else:
        del server

    assert state() == before
    assert torch.is_grad_enabled()
    assert copies[0]() is None


def test_use_after_a_fork_is_refused(rig, monkeypatch):
    served = rig(network())
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: -1)
        with pytest.raises(ParallelTrainError, match="before a fork"):
            served.output(*rows(1))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"inference_mode": "fast"}, ValueError, "'sequential', 'batched', 'inplace'"),
        ({"workers": 0}, ValueError, "at least 1"),
        ({"batch_limit": 2.5}, TypeError, "whole number"),
        ({"queue_limit": 0}, ValueError, "at least 1"),
        ({"timeout": 0}, ValueError, "above 0"),
        ({"devices": "cpu"}, TypeError, "takes a list"),
        ({"devices": ["cpu", "cpu"], "workers": 1}, ValueError, "unused"),
        ({"batch_limit": 4, "inference_mode": "SEQUENTIAL"}, ValueError, "one request at a time"),
        ({"batch_limit": 4, "inference_mode": "inplace"}, ValueError, "each request alone"),
        ({"queue_limit": 4, "inference_mode": InferenceMode.INPLACE}, ValueError, "no queue"),
    ],
)
def test_wrong_or_unused_settings_are_refused(rig, options, error, words):
    with pytest.raises(error, match=words):
        rig(network(), **options)


def test_a_model_that_cannot_be_served_is_refused_and_the_old_one_stays(rig):
    served, locked = rig(lambda x: x), network()
    locked.lock = threading.Lock()
    for model, error, words in [
        (network().state_dict(), TypeError, "load them into a model"),
        (nn.LazyLinear(2), ValueError, "lazy layer"),
        (nn.Linear(2, 2, device="meta"), ValueError, "meta device"),
        (locked, TypeError, "cannot be copied"),
    ]:
        with pytest.raises(error, match=words):
            ParallelInference.Builder(model).build()
        with pytest.raises(error, match=words):
            served.server.update_model(model)
    assert served.output(torch.ones(1)) == 1


@every_mode
def test_devices_serve_and_answer_on_the_inputs_device(mode, accelerator):
    model, inputs = network(), rows(*[1, 2] * 16)
    expected, devices = [model(each) for each in inputs], set()
    model.register_forward_pre_hook(lambda _, inputs: devices.add(inputs[0].device.type))
    builder, device = ParallelInference.Builder(model).inference_mode(mode), accelerator.device
    if accelerator.type != "cuda":  # GPUs serve by default.
        builder.devices(accelerator.devices)
    with builder.build() as server, ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(server.output, inputs)), expected)
        assert_close(server.output(inputs[0].to(device)), expected[0].to(device))
    assert devices == {accelerator.type}


def test_the_serving_benchmark_runs_every_contender(monkeypatch, capsys):
    arguments = ["serving", "--quick", "--callers", "4", "--workloads", "small", "lstm"]
    monkeypatch.setattr("sys.argv", ["benchmarks", *arguments])
    benchmarks.main()
    printed = capsys.readouterr().out
    for contender in ("\nlocked", "unlocked", *InferenceMode.__members__):
        assert printed.count(contender) == 2


@pytest.mark.parametrize("mode", ["batched", "sequential", "inplace"])
def test_an_autocast_around_a_request_applies_to_it(mode):
    model, inputs = nn.Linear(4, 2), torch.randn(3, 4)
    with ParallelInference.Builder(model).inference_mode(mode).build() as server:
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(server.output(inputs), model(inputs))
        assert server.output(inputs).dtype is torch.float32


def test_a_hook_that_names_the_model_as_a_global_reads_the_served_copy():
    script = {"model": (model := nn.Linear(4, 2))}
    exec("model.register_forward_hook(lambda _, __, output: output + model.bias)", script)
    wanted = model(inputs := torch.randn(3, 4)).detach()
    with ParallelInference.Builder(model).build() as server:
        model.bias.data += 1
        assert torch.equal(server.output(inputs), wanted)
