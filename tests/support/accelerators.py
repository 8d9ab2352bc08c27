"""What the `accelerator` fixture gives: CUDA where there is a GPU, and else the stand-in."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.support import standin
from tests.support.standin.build import built_library, compiler
from tests.support.standin.counts import Counting


class Accelerator:
    def __init__(self, devices, journals=None):
        #: Two names, which are the same on a machine with one GPU.
        self.devices = devices
        self.device = torch.device(devices[0])
        self.type = self.device.type
        self._journals = journals

    def counting(self):
        """A context that counts. With a real GPU, reading the counts skips the rest of the test."""
        return Counting(self._journals) if self._journals else contextlib.nullcontext(_Uncounted())


class _Uncounted:
    @property
    def workers(self):
        pytest.skip("Passed as far as the counts, which only the stand-in keeps.")

    here = workers


def real_gpus():
    return Accelerator(["cuda:0", f"cuda:{min(1, torch.cuda.device_count() - 1)}"])


def _backward_in_the_callers_thread():
    """torch's switch holds for one thread, and `inference_mode(False)` turns it on again."""
    run = torch.autograd._engine_run_backward

    def run_here(*arguments, **options):
        with torch.autograd.set_multithreading_enabled(False):
            return run(*arguments, **options)

    return mock.patch.object(torch.autograd, "_engine_run_backward", run_here)


@contextlib.contextmanager
def standin_plugged_in(journals):
    """In this process, and in those that it starts meanwhile."""
    if compiler() is None:
        pytest.skip("The stand-in accelerator needs a C++ compiler.")
    # Autograd counts the devices at its first use. With threads for them, no later fork of this
    # process could use it, so here it gets none. Workers have them.
    torch.ones(1, requires_grad=True).sum().backward()
    standin.register(journals)
    with pytest.MonkeyPatch.context() as patch, _backward_in_the_callers_thread():
        for name, value in standin.environment(journals).items():
            patch.setenv(name, value)
        patch.syspath_prepend(built_library().parent)  # Workers take this process's path.
        standin.plug_in()
        try:
            torch.standin.manual_seed_all(0)
            yield Accelerator(list(standin.DEVICES), journals)
        finally:
            standin.plug_in(0)
