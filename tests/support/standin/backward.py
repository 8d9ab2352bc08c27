"""Backward passes in a process whose autograd has no threads for the stand-in."""

from unittest import mock

import torch


def in_the_callers_thread():
    """torch's switch holds for one thread, and `inference_mode(False)` turns it on again."""
    run = torch.autograd._engine_run_backward

    def run_here(*arguments, **options):
        with torch.autograd.set_multithreading_enabled(False):
            return run(*arguments, **options)

    return mock.patch.object(torch.autograd, "_engine_run_backward", run_here)
