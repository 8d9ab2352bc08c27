"""A small model with tables, and what training it must compute, in plain PyTorch."""

import copy

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as loss

from paralleltrain import optim

ROWS = 60
#: No batch has an id from this one on.
UNTOUCHED = 50


class Recommender(nn.Module):
    def __init__(self, rows=ROWS, dtype=torch.float64):
        super().__init__()
        self.wide = nn.EmbeddingBag(rows, 1, mode="sum", sparse=True, padding_idx=3)
        self.deep = nn.Embedding(rows, 4, sparse=True, padding_idx=0)
        self.idle = nn.Embedding(7, 2, sparse=True)
        self.head = nn.Linear(12, 1)
        self.to(dtype)

    def forward(self, ids):
        return (self.wide(ids) + self.head(self.deep(ids).flatten(1).tanh())).squeeze(1)


def optimizers(model):
    return {
        "wide": optim.FTRL(model.wide.parameters(), lr=0.1, l1=0.01),
        "deep": torch.optim.SparseAdam([model.deep.weight, model.idle.weight], lr=0.05),
        "head": torch.optim.Adam(model.head.parameters(), lr=0.05),
    }


def sgd(model):
    return {"all": torch.optim.SGD(model.parameters(), lr=0.5)}


def clicks(count, size=4, dtype=torch.float64):
    """Skewed ids, and a shorter last batch."""
    generator = torch.Generator().manual_seed(count)
    ids = (torch.rand(count * size - 1, 3, generator=generator) ** 2 * UNTOUCHED).long()
    return list(zip(ids.split(size), (ids.sum(1) % 2).to(dtype).split(size), strict=True))


def step(model, batch, optimizers):
    model.zero_grad()
    value = loss(model(batch[0]), batch[1])
    value.backward()
    for each in optimizers.values() if isinstance(optimizers, dict) else [optimizers]:
        each.step()
    return value.item()


def options(**changes):
    return {"optimizer": optimizers, "loss": loss, **changes}


def state_of(model, optimizers):
    """But for that of the table that is never used, which only a placement gives any."""
    names = {each: name for name, each in model.named_parameters() if name != "idle.weight"}
    states = {
        f"{names[parameter]} {name}": torch.as_tensor(value).clone()
        for each in optimizers.values()
        for parameter, state in each.state.items()
        for name, value in state.items()
        if parameter in names
    }
    return {**copy.deepcopy(model.state_dict()), **states}


def rounds_of(batches, workers, frequency):
    """Each round's batches, by worker."""
    size = workers * frequency
    for start in range(0, len(batches), size):
        yield [batches[start : start + size][rank::workers] for rank in range(workers)]


def with_placed_tables(model, batches, workers, frequency=1):
    """Tables take one step a round, on all of its batches; the head's replicas are averaged."""
    replicas = [copy.deepcopy(model) for _ in range(workers)]
    steppers = list(map(optimizers, replicas))
    first = replicas[0]
    for each in replicas:
        each.wide, each.deep = first.wide, first.deep
    for shares in rounds_of(batches, workers, frequency):
        counts = [sum(len(batch[1]) for batch in share) for share in shares]
        gradients = {first.wide.weight: [], first.deep.weight: []}
        for replica, stepper, share in zip(replicas, steppers, shares, strict=True):
            for batch in share:
                step(replica, batch, stepper["head"])
                for weight, parts in gradients.items():
                    parts.append(weight.grad * (len(batch[1]) / sum(counts)))
        for weight, parts in gradients.items():
            weight.grad = sum(parts[1:], parts[0])
        steppers[0]["wide"].step()
        steppers[0]["deep"].step()
        _average(replicas, steppers, counts, ["head.weight", "head.bias"])
    return state_of(first, steppers[0])


def with_replicas(
    model, batches, workers, frequency=1, touched=False, make=optimizers, states=True
):
    replicas = [copy.deepcopy(model) for _ in range(workers)]
    steppers = list(map(make, replicas))
    for shares in rounds_of(batches, workers, frequency):
        counts = [sum(len(batch[1]) for batch in share) for share in shares]
        masks = {name: torch.zeros(workers, ROWS, 1) for name in ("wide.weight", "deep.weight")}
        for rank, share in enumerate(shares):
            for batch in share:
                step(replicas[rank], batch, steppers[rank])
                for name, mask in masks.items():
                    mask[rank, replicas[rank].get_parameter(name).grad.coalesce().indices()[0]] = 1
        names = [name for name, _ in model.named_parameters()]
        _average(replicas, steppers if states else [], counts, names, masks if touched else {})
    return state_of(replicas[0], steppers[0])


@torch.no_grad()
def _average(replicas, steppers, counts, names, masks=()):
    def mean(values, ranks, mask):
        plain = sum(v * counts[r] for v, r in zip(values, ranks, strict=True))
        plain = plain / sum(counts[r] for r in ranks)
        if mask is None:
            return plain
        total = sum(mask[r] * counts[r] for r in ranks)
        touched = sum(v * mask[r] * counts[r] for v, r in zip(values, ranks, strict=True)) / total
        return torch.where(total > 0, touched, plain)

    for name in names:
        weights, mask = [each.get_parameter(name) for each in replicas], dict(masks).get(name)
        agreed = mean(weights, range(len(weights)), mask)
        for weight in weights:
            weight.copy_(agreed)
        states = [
            next(o for o in own.values() if any(p is w for p in o.param_groups[0]["params"])).state[
                w
            ]
            for own, w in zip(steppers, weights, strict=False)
        ]
        for key in {key for state in states for key in state}:
            ranks = [rank for rank, state in enumerate(states) if key in state]
            values = [states[rank][key] for rank in ranks]
            agreed = max(values) if key == "step" else mean(values, ranks, mask)
            for state in states:
                state[key] = copy.deepcopy(agreed)
