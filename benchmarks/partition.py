"""Three hosts train while one of them is cut off from the others, and comes back."""

import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import network, workloads
from paralleltrain import Listener, ParallelWrapper
from paralleltrain.transport import keys

_HOSTS, _PORT, _ROUNDS_PER_PHASE, _LIMIT_SECONDS = 3, 5555, 100, 200


class _Saboteur(Listener):
    """Cuts the last host off, heals the link once training has gone on, and awaits its return."""

    needs_weights = False

    def __init__(self, hosts: network.Network, epochs: int) -> None:
        self._hosts, self._epochs = hosts, epochs
        self._phases = [(_HOSTS, "cut"), (_HOSTS - 1, "healed"), (_HOSTS, "")]
        self._batches = self._rounds = 0
        self._since, self._event = time.monotonic(), ""
        self.seconds: dict[str, float] = {}

    def on_round_end(self, event: Any) -> None:
        workers, self._batches = event.batches - self._batches, event.batches
        if not self._phases:
            return
        if time.monotonic() > self._since + _LIMIT_SECONDS:
            raise TimeoutError(f"The group did not come to {self._phases[0][0]} workers.")
        if workers != self._phases[0][0]:
            return
        if self._event and not self._rounds:
            self.seconds[self._event] = time.monotonic() - self._since
        self._rounds += 1
        if self._rounds == _ROUNDS_PER_PHASE:
            self._event, self._rounds = self._phases.pop(0)[1], 0
            self._hosts.plug(_HOSTS - 1, is_in=self._event != "cut")
            self._since = time.monotonic()

    def on_epoch_end(self, event: Any) -> None:
        if not self._phases and event.epoch + 1 >= self._epochs:
            event.wrapper.stop_fit()


def run(data: Sequence[TensorDataset], epochs: int) -> dict[str, Any]:
    hosts, address = network.Network(_HOSTS), f"{network.address_of(0)}:{_PORT}"
    saboteur = _Saboteur(hosts, epochs)
    builder = ParallelWrapper.Builder(workloads.make_model("small")).listeners(saboteur)
    builder.optimizer(workloads.make_optimizer).loss(nn.functional.cross_entropy).progress(False)
    with tempfile.TemporaryDirectory() as folder:
        keys.write_key_file(key := Path(folder, "key"))
        builder.devices(["cpu"]).threads_per_worker(1).averaging_frequency(1).listen(address, key)
        with hosts.agents(address, key) as agents, hosts.on_host(0):
            with builder.build() as wrapper:
                result = wrapper.fit(DataLoader(data[0], workloads.BATCH_SIZE, True), epochs=None)
                scores = wrapper.evaluate(DataLoader(data[1], 500), ["accuracy"])
            codes = [agent.wait(30) for agent in agents]
    figures = {
        "seconds from the cut until two hosts train": saboteur.seconds["cut"],
        "seconds from the healing until three do": saboteur.seconds["healed"],
        "failures counted": result.worker_failures,
        "epochs": len(result.history),
        "samples in an epoch": sorted({each["samples"] for each in result.history}),
        "test accuracy": scores["accuracy"],
        "exit codes of the other hosts": codes,
    }
    for name, value in figures.items():
        print(f"{name:<46}{round(value, 4) if isinstance(value, float) else value}")
    return figures
