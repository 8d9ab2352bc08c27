"""The sync rules, written in plain PyTorch with nothing from paralleltrain."""

import copy
import math

import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from tests.support.oracle import cross_entropy_step


def flat(model):
    return parameters_to_vector(model.parameters()).detach().clone()


def as_float32(number):
    return torch.tensor(float(number), dtype=torch.float32).item()


def orthogonalized(vector, model):
    """By the singular value decomposition of each block of 64 rows."""
    sizes, vector = [each.numel() for each in model.parameters()], vector.clone()
    for part, like in zip(vector.split(sizes), model.parameters(), strict=True):
        for block in part.view(len(like), -1).split(64):
            if norm := block.norm():
                left, values, right = torch.linalg.svd(block / norm, full_matrices=False)
                for _ in range(3):
                    values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
                even = (left * values) @ right * norm / values.norm()
                block.copy_(even.sign() * torch.minimum(even.abs(), 16 * block.abs()))
    return vector


def dealt(batches, workers, frequency=1):
    """For each round, each worker's batches."""
    batches, size = list(batches), workers * frequency
    for start in range(0, len(batches), size):
        yield [batches[start : start + size][rank::workers] for rank in range(workers)]


class Replicas:
    """Replicas with private optimizers. Subclasses say how a round ends."""

    def __init__(self, model, make_optimizer, workers, frequency=1):
        self.models = [copy.deepcopy(model) for _ in range(workers)]
        self.optimizers = [make_optimizer(each) for each in self.models]
        self.workers, self.frequency = workers, frequency
        self.agreed = flat(model)
        #: The agreed weights after each round.
        self.rounds = []

    def run(self, batches):
        for hands in dealt(batches, self.workers, self.frequency):
            for model, optimizer, hand in zip(self.models, self.optimizers, hands, strict=True):
                for batch in hand:
                    cross_entropy_step(model, batch, optimizer)
            counts = torch.tensor([sum(len(x) for x, _ in hand) for hand in hands]).double()
            self.place(self.end_round(self.replicas(), counts / counts.sum()))
            self.rounds.append(self.agreed.clone())
        return self

    def replicas(self):
        return torch.stack([flat(model) for model in self.models])

    def damp(self, factor, shares):
        for optimizer, share in zip(self.optimizers, shares, strict=True):
            for state in optimizer.state.values() if share else ():
                state.get("momentum_buffer", torch.zeros(())).mul_(factor)

    def place(self, replicas):
        for model, vector in zip(self.models, replicas.expand(self.workers, -1), strict=True):
            vector_to_parameters(vector.clone(), model.parameters())


class TopK(Replicas):
    density = None

    def end_round(self, replicas, shares):
        messages = torch.zeros_like(replicas)
        for message, unsent in zip(messages, replicas - self.agreed, strict=True):
            order = unsent.abs().argsort(descending=True, stable=True)
            hits = order[: math.ceil(self.density * len(unsent))]
            hits = hits[unsent[hits] != 0]
            message[hits] = unsent[hits].sign() * as_float32(unsent[hits].abs().mean())
        self.agreed += messages.sum(0)
        return replicas + messages.sum(0) - messages


class Deeplearning4j(Replicas):
    def configure(self, threshold, band=None, clipping=None):
        self.thresholds, self.band, self.clipping = [threshold] * self.workers, band, clipping
        self.residuals = torch.zeros_like(self.replicas())
        #: The mean density and threshold of each round.
        self.figures = []
        return self

    def end_round(self, replicas, shares):
        self.residuals += replicas - self.agreed
        figures = []
        for rank, residual in enumerate(self.residuals):
            threshold = as_float32(self.thresholds[rank])
            message = residual.sign() * (residual.abs() >= threshold) * threshold
            residual -= message
            self.agreed += message
            density = message.count_nonzero().item() / len(message)
            figures.append([density, threshold])
            if self.band:
                direction = (density > self.band[1]) - (density < self.band[0])
                self.thresholds[rank] = threshold * 2 ** (direction / 20)
            if self.clipping and (len(self.rounds) + 1) % self.clipping[1] == 0:
                residual.clamp_(-self.clipping[0] * threshold, self.clipping[0] * threshold)
        self.figures.append(torch.tensor(figures, dtype=torch.float64).mean(0).tolist())
        return self.agreed


class Outer(Replicas):
    """The outer step is torch's own SGD."""

    def configure(self, reset=False, overlap=False, inner_momentum=1, **options):
        self.outer = torch.optim.SGD([self.agreed], **options)
        self.reset, self.overlap, self.inner_momentum = reset, overlap, inner_momentum
        self.starts, self.late = self.replicas(), None
        return self

    def end_round(self, replicas, shares):
        for optimizer in self.optimizers if self.reset else ():
            optimizer.state.clear()
        self.damp(self.inner_momentum, shares)
        changes, guesses = replicas - self.starts, self.starts.clone()
        self.close()
        self.late = shares @ changes
        if not self.overlap:
            return self.close()
        options = self.outer.defaults
        kept = options["lr"] * (1 + options["momentum"]) / 2
        for start, change, error in zip(self.starts, changes, guesses - self.agreed, strict=True):
            start.copy_(_outer_step(copy.deepcopy(self.outer), change) + kept * error)
        return self.starts

    def close(self):
        if self.late is not None:
            _outer_step(self.outer, self.late)
        self.late = None
        self.place(self.starts.copy_(self.agreed))
        return self.agreed


class OrthogonalOuter(Outer):
    def close(self):
        before = self.agreed.clone()
        step = super().close() - before
        self.agreed.copy_(before + orthogonalized(step, self.models[0]))
        return super().close()


def _outer_step(optimizer, change):
    (weights,) = optimizer.param_groups[0]["params"]
    weights.grad = -change
    optimizer.step()
    return weights


def one_bit(model, optimizer, workers, batches, rates=None):
    """Train `model` in place by CNTK's rule. Rows are independent, so stripes need no mention."""
    parameters = list(model.parameters())
    residuals = [[torch.zeros_like(p) for p in parameters] for _ in range(workers + 1)]
    for number, hands in enumerate(dealt(batches, workers)):
        count = sum(len(x) for hand in hands for x, _ in hand)
        totals = [torch.zeros_like(p) for p in parameters]
        for hand, carried in zip(hands, residuals, strict=False):
            gradients = [torch.zeros_like(p) for p in parameters]
            for x, y in hand:
                loss = torch.nn.functional.cross_entropy(model(x), y) * len(x) / count
                gradients = torch.autograd.grad(loss, parameters)
            for total, gradient, residual in zip(totals, gradients, carried, strict=True):
                total += _to_signs(gradient, residual)
        for parameter, total, residual in zip(parameters, totals, residuals[-1], strict=True):
            parameter.grad = _to_signs(total, residual)
        if rates is not None:
            optimizer.param_groups[0]["lr"] = rates[number * workers]
        optimizer.step()


def _to_signs(values, residual):
    residual += values
    rounded = torch.empty_like(values)
    for row, target in zip(*torch.atleast_2d(residual, rounded), strict=True):
        for side in (row < 0, row >= 0):
            target[side] = as_float32(row[side].mean())
    residual -= rounded
    return rounded


def joined(batches, workers):
    """The batches that synchronous training amounts to."""
    rounds = ([batch for hand in hands for batch in hand] for hands in dealt(batches, workers))
    return [tuple(map(torch.cat, zip(*each, strict=True))) for each in rounds]


class DecayingTopK(Replicas):
    """For rounds in which some worker takes `frequency` steps."""

    def configure(self, density):
        self.part = min(self.frequency / 8, 1)
        sizes = [each.numel() for each in self.models[0].parameters()]
        units = [torch.full([n], round((n / max(sizes)) ** 0.15, 4), dtype=float) for n in sizes]
        self.units, self.hits = torch.cat(units), math.ceil(density * self.part * sum(sizes))
        beta, self.starts = 0.5**self.part, self.replicas()
        self.outer = torch.optim.SGD([self.agreed], 1.25 * (1 - beta), beta, nesterov=True)
        return self

    def end_round(self, replicas, shares):
        self.damp(0.7**self.part, shares)
        if self.part == 1:
            changes = [orthogonalized(each, self.models[0]) for each in replicas - self.starts]
            replicas = self.starts + 1.15 * torch.stack(changes)
        residuals, messages = replicas - self.agreed, torch.zeros_like(replicas)
        for message, unsent in zip(messages, residuals / self.units, strict=True):
            hits = unsent.abs().topk(self.hits).indices
            message[hits] = unsent[hits].sign() * as_float32(unsent[hits].abs().mean())
        messages *= self.units
        _outer_step(self.outer, messages.sum(0) / messages.count_nonzero(0).clamp(min=1))
        self.starts = self.agreed + (residuals - messages) * 0.93**self.part
        return self.starts

    def coast(self):
        _outer_step(self.outer, torch.zeros_like(self.agreed))
