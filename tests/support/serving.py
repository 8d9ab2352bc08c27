"""A way to decide which requests wait together, by holding the worker inside the model."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import torch
from torch import nn

from paralleltrain import ParallelInference

PATIENCE = 30


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs, **named):
        return self.function(*inputs, **named)


class Rig:
    """Serves `model`. `passes` lists the inputs of every forward pass."""

    def __init__(self, model, **options):
        self.passes, self._open = [], threading.Event()
        self._entered, self._queued = threading.Semaphore(0), threading.Semaphore(0)
        self.after_put = None
        self.pool = ThreadPoolExecutor(40)
        builder = ParallelInference.Builder(self.gated(model))
        for name, value in ({"devices": ["cpu"], "timeout": PATIENCE} | options).items():
            getattr(builder, name)(value)
        self.server = builder.build()
        self.output = self.server.output
        if queue := getattr(self.server._runner, "_queue", None):
            queue.put = partial(self._put, queue.put)

    def _put(self, put, request):
        queued = self._queued
        put(request)
        if "hold" not in request.named:
            queued.release()
        if self.after_put:
            self.after_put()

    def gated(self, model):
        def forward(*inputs, hold=False, **named):
            if hold:
                self._entered.release()
                assert self._open.wait(PATIENCE)
                return None
            self.passes.append(inputs)
            return inner(*inputs, **named)

        inner = model if isinstance(model, nn.Module) else Function(model)
        gated = Function(forward)
        gated.inner = inner
        return gated

    def hold(self):
        """Keep one worker busy until `let_go`."""
        self._open.clear()
        held = self.pool.submit(self.output, hold=True)
        assert self._entered.acquire(timeout=PATIENCE)
        return held

    def let_go(self):
        self._open.set()

    def send(self, *inputs, **named):
        """A future, once its request is waiting."""
        self._queued = threading.Semaphore(0)
        future = self.pool.submit(self.output, *inputs, **named)
        assert self._queued.acquire(timeout=PATIENCE)
        return future

    def together(self, calls):
        """Finished futures for calls that all waited at once, each a tensor or (inputs, named)."""
        self.hold()
        calls = [call if isinstance(call, tuple) else ((call,), {}) for call in calls]
        futures = [self.send(*inputs, **named) for inputs, named in calls]
        self.passes.clear()
        self.let_go()
        for future in futures:
            future.exception(PATIENCE)
        return futures

    def answers(self, calls):
        return [future.result() for future in self.together(calls)]

    def timing_out(self):
        """A context in which waits end at once. Those begun before it keep their patience."""
        return mock.patch.object(self.server._runner, "_timeout", 0.001)

    @property
    def sizes(self):
        return [len(inputs[0]) for inputs in self.passes]

    def close(self):
        self.let_go()
        self.server.close()
        self.pool.shutdown()


def rows(*counts, shape=(5,)):
    return [torch.randn(count, *shape, dtype=torch.float64) for count in counts]
