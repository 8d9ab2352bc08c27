"""Resuming on other data, and on a stream that cannot be replayed."""

import dataclasses
import itertools
import time
from typing import Any

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, default_collate

from paralleltrain.listeners import ProgressPrinter
from tests.support.helpers import Journal, listener, network, numbered


def with_generator(data):
    data.dataset.generator = torch.Generator()
    return DataLoader(data.dataset, 4, collate_fn=lambda rows: default_collate(rows))


@pytest.mark.parametrize("form", [lambda data: data, with_generator, list])
@pytest.mark.parametrize("ids", [range(48), range(100, 140), range(39)], ids=str)
def test_other_data_starts_at_its_beginning(build, tmp_path, form, ids):
    journal, other = Journal(tmp_path), DataLoader(TensorDataset(torch.tensor(ids)), 4)
    if form in (list, with_generator) and len(ids) == 39:
        ids = ids[16:]  # As far as it was trained, it is the same.
    with build(network(), train_step=journal, checkpoints=tmp_path / "run") as wrapper:
        wrapper.fit(form(numbered(40, 4)), max_batches=4)
    journal.take()
    with build(network(), train_step=journal, checkpoints=tmp_path / "run") as wrapper:
        wrapper.fit(form(other), resume=True)
    assert journal.take_ids() == list(ids)


@dataclasses.dataclass
class Message:
    ids: torch.Tensor
    sender: Any


@pytest.mark.parametrize("sender", ["storable", range(1)], ids=str)
def test_a_stream_loses_nothing_that_was_read_ahead(build, tmp_path, sender):
    def stream(source):
        return (Message(torch.tensor([number]), sender) for number in source)

    def stop(event):
        time.sleep(0.01)
        if event.batches % 6 == 0:
            event.wrapper.stop_fit()

    journal, source = Journal(tmp_path, lambda _, batch, __: batch.ids.tolist()), iter(range(60))
    options = {"train_step": journal, "checkpoints": tmp_path / "run"}
    for listeners in [*itertools.repeat(listener(on_round_end=stop), 3), None]:
        with build(network(), listeners=listeners, **options) as wrapper:
            wrapper.fit(stream(source), resume=True)
    assert journal.take_ids() == list(range(60))


def test_a_printers_epoch_takes_in_what_came_before_the_resume(build, tmp_path, capsys):
    options = {"train_step": lambda *_: 0.0, "checkpoints": tmp_path}
    for limit in (3, None):
        with build(network(), listeners=ProgressPrinter(), **options) as wrapper:
            wrapper.fit(numbered(40, 4), max_batches=limit, resume=True)
    assert "40 samples in" in capsys.readouterr().out
