"""Writes the logs, key file and trace of new format versions: `python -m tests.formats.text`.

It also trains the job of a new config file, and keeps the weights beside it.
"""

import shutil
import tempfile
from pathlib import Path

import torch
from torch import nn

from paralleltrain import ParallelWrapper, cli, listeners, profiler

#: The newest version of each format.
VERSIONS = {"logs": 1, "config": 1, "key": 1, "trace": 1}
BATCHES = [(each, each.argmax(1)) for each in torch.arange(64.0).view(8, 4, 2).sin()]


def folder_of(name, version):
    return Path(__file__).parent / f"{name}-v{version}"


def write_logs(wrapper, folder):
    wrapper.set_listeners(
        listeners.CSVListener(folder / "log.csv", every_batches=4),
        listeners.JSONLinesListener(folder / "log.jsonl", every_batches=4),
    )
    wrapper.fit(BATCHES, 2, validation=BATCHES)
    wrapper.set_listeners()


def write_trace(wrapper, folder):
    window = {"first_batches_to_skip": 4, "max_batch_num": 8, "operators": False}
    profiler.profile(wrapper, BATCHES, **window).save_trace(folder / "trace.json")


def train_job(source, folder):
    """Returns the weights file of the job in `source`, which is run in `folder`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    assert cli.main(["train", "--config", str(folder / "job.toml")]) == 0
    return folder / "trained.safetensors"


if __name__ == "__main__":
    folders = {name: folder_of(name, version) for name, version in VERSIONS.items()}
    model = nn.Linear(2, 2)
    builder = ParallelWrapper.Builder(model).optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    builder.loss(nn.functional.cross_entropy).workers(2).averaging_frequency(1).progress(False)
    with builder.build() as wrapper:
        for name, write in (("logs", write_logs), ("trace", write_trace)):
            if not folders[name].exists():
                write(wrapper, folders[name])
    if not folders["key"].exists():
        folders["key"].mkdir()
        cli.main(["keygen", str(folders["key"] / "sample.key")])
    if not (folders["config"] / "trained.safetensors").exists():
        with tempfile.TemporaryDirectory() as scratch:
            shutil.copy(train_job(folders["config"], Path(scratch, "job")), folders["config"])
