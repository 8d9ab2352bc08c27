"""Ways to find and copy checkpoints, and a listener with state to save."""

import shutil

from paralleltrain import Listener


def saved(folder):
    return sorted(folder.glob("checkpoint-*"))


def alone(source, folder):
    """A directory that holds only that checkpoint."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source, folder / source.name)
    return folder


class Counting(Listener):
    def __init__(self):
        self.seen = []

    def on_epoch_end(self, event):
        self.seen.append((event.epoch, event.batches, event.samples))

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]
