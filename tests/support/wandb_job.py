"""Fits with the real wandb client, offline. It prints what wandb has recorded of each."""

import contextlib
import json
import sys
from pathlib import Path

import torch
import wandb
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.internal.datastore import DataStore

from paralleltrain import ParallelWrapper
from paralleltrain.listeners import WandbListener
from tests.support.helpers import adam, listener, loader, network


def recorded(file):
    found, store = {"rows": [], "axes": {}, "exit": None, "config": {}}, DataStore()
    store.open_for_scan(str(file))
    while (data := store.scan_data()) is not None:
        record = Record.FromString(data)
        kind = record.WhichOneof("record_type")
        if kind == "run":
            found |= {"id": record.run.run_id, "project": record.run.project}
        if kind in ("run", "config"):
            updates = (record.run.config if kind == "run" else record.config).update
            found["config"] |= {each.key: json.loads(each.value_json) for each in updates}
        elif kind == "history":
            items = record.history.item
            found["rows"] += [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}]
        elif kind == "metric":
            found["axes"][record.metric.name] = record.metric.step_metric
        elif kind == "exit":
            found["exit"] = record.exit.exit_code
    return found


def fit(folder, epochs, *others, workers=None, **options):
    torch.manual_seed(0)
    model = network()
    builder = ParallelWrapper.Builder(model).optimizer(adam(model)).progress(False)
    builder.loss(torch.nn.functional.cross_entropy).checkpoints(folder)
    builder.listeners(WandbListener(every_batches=1, **options), *others)
    if workers:
        builder.workers(workers)
    with builder.build() as wrapper, contextlib.suppress(KeyError, KeyboardInterrupt):
        assert wrapper.fit(loader(12), epochs, resume=True).fallback is None


def raising(error):
    def hook(event):
        raise error

    return listener(on_epoch_end=hook)


def main(folder, workers):
    own = {"project": "digits", "config": {"lr": 0.01}, "workers": workers}
    fit(folder / "a", 1, dir=folder / "first", **own)
    fit(folder / "a", 2, dir=folder / "resumed")
    fit(folder / "b", 1, raising(KeyError), dir=folder / "failed")
    fit(folder / "c", 1, raising(KeyboardInterrupt), dir=folder / "interrupted")
    with wandb.init(dir=folder / "users", id="mine") as run:
        run.log({"before": 1}, step=1000)
        fit(folder / "d", 1, raising(KeyError), **own)
        run.log({"after": 1})
    try:
        WandbListener(projct="digits")
    except TypeError as error:
        found = {"mistake": str(error)}
    wandb.teardown()
    files = folder.glob("*/wandb/offline-run-*/*.wandb")
    found |= {file.relative_to(folder).parts[0]: recorded(file) for file in files}
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
