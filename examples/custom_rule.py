"""A sync rule of your own: each round, the workers average one tenth of the weights, in turn."""

import torch
from torch import nn

from paralleltrain import ParallelWrapper, TrainerContext, TrainingMode, sync


class TakeTurns(sync.SyncRule):
    def exchange(self, round):
        turn = round.state["turn"] = (round.state.get("turn", -1) + 1) % 10
        self.average(round, slice(turn, None, 10))

    def flush(self, round):
        self.average(round, slice(None))

    def average(self, round, part):
        change = (round.local[part] - round.agreed[part]) * round.group.share
        round.group.all_reduce(change)
        round.agreed[part] += change
        round.local[part] = round.agreed[part]


class Context(TrainerContext):
    def create(self, rank, workers, accumulator):
        return TakeTurns()


x = torch.randn(6000, 20)
batches = list(zip(x.split(32), (x[:, 0] * x[:, 1] > 0).long().split(32), strict=True))
model = nn.Sequential(nn.Linear(20, 256), nn.ReLU(), nn.Linear(256, 2))
builder = ParallelWrapper.Builder(model).optimizer(torch.optim.Adam(model.parameters(), 1e-2))
builder.loss(nn.functional.cross_entropy).workers(2).training_mode(TrainingMode.CUSTOM)
with builder.trainer_factory(Context()).build() as wrapper:
    print(f"Sent {wrapper.fit(batches[:150], epochs=5).bytes_sent:,} bytes")
    print(f"Accuracy: {wrapper.evaluate(batches[150:], ['accuracy'])['accuracy']:.1%}")
