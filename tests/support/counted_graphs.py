"""A cheap backend in inductor's place, which logs each graph that it makes and each run of one."""

import collections
import os
from pathlib import Path

from paralleltrain.compat import inductor


class CountedGraphs:
    """As an attribute of a model, it takes effect in each worker that gets the model."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return installed, (self.path,)

    def __call__(self, graph, inputs):
        from torch._dynamo.backends.debugging import aot_eager

        self._log("made")
        compiled = aot_eager(graph, inputs)  # Like inductor, it hides autograd's nodes.

        def run(*arguments):
            self._log("run")
            return compiled(*arguments)

        return run

    def counts(self, event):
        """For each process that has logged it."""
        lines = Path(self.path).read_text().splitlines() if os.path.exists(self.path) else []
        return list(collections.Counter(each for each in lines if each.startswith(event)).values())

    def _log(self, event):
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, f"{event} {os.getpid()}\n".encode())
        os.close(descriptor)


def installed(path):
    inductor.build_kernels = CountedGraphs(path)
    return inductor.build_kernels
