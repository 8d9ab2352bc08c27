"""What training must compute, written in plain PyTorch with nothing from paralleltrain."""

import copy

import torch


def cross_entropy_step(model, batch, optimizer):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss.item()


def plain_loop(model, optimizer, batches, epochs=1, scheduler=None, step=cross_entropy_step):
    losses = []
    for _ in range(epochs):
        for batch in batches:
            losses.append(step(model, batch, optimizer))
            if scheduler is not None:
                scheduler.step()
    return losses


class Simulation:
    """Replicas that take the batches in turn, and are averaged by what each trained on."""

    def __init__(self, model, make_optimizer, workers, frequency=1, average_updaters=True):
        self.models = [copy.deepcopy(model) for _ in range(workers)]
        self.optimizers = [make_optimizer(each) for each in self.models]
        self.model, self.optimizer = self.models[0], self.optimizers[0]
        self.frequency, self.average_updaters = frequency, average_updaters
        #: The weights at the start, and after each round.
        self.rounds = [copy.deepcopy(model.state_dict())]

    def run(self, batches, first=0, step=cross_entropy_step, rates=None):
        workers, size = len(self.models), len(self.models) * self.frequency
        numbered = list(enumerate(batches, first))
        for start in range(0, len(numbered), size):
            weights = [0] * workers
            for position, batch in numbered[start : start + size]:
                rank = position % workers
                if rates is not None:
                    self.optimizers[rank].param_groups[0]["lr"] = rates[position]
                step(self.models[rank], batch, self.optimizers[rank])
                weights[rank] += len(batch[0])
            self._average(weights)
            self.rounds.append(copy.deepcopy(self.model.state_dict()))
        return self

    @torch.no_grad()
    def _average(self, weights):
        for tensors in zip(*(each.state_dict().values() for each in self.models), strict=True):
            agreed = _agree(tensors, weights, counter=not tensors[0].is_floating_point())
            for tensor in tensors:
                tensor.copy_(agreed)
        if not self.average_updaters:
            return
        for parameters in zip(*(each.parameters() for each in self.models), strict=True):
            states = [o.state[p] for o, p in zip(self.optimizers, parameters, strict=True)]
            for name in {name for state in states for name in state}:
                held = [(s[name], w) for s, w in zip(states, weights, strict=True) if name in s]
                agreed = _agree(*zip(*held, strict=True), counter=name == "step")
                for state in states:
                    state[name] = copy.deepcopy(agreed)


def _agree(values, weights, counter):
    if counter:
        return copy.deepcopy(max(values))
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / sum(weights)
