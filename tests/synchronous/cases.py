"""Jobs in float64, each of which can be given to a wrapper or trained by a plain loop."""

import copy
import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import nn, optim
from torch.nn import functional

STEPS = 50
IN_THE_DRIVER = {"workers": None, "devices": None, "threads_per_worker": None}


def network(*middle, outputs=4):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def classes(size):
    return torch.randn(size, 6, dtype=torch.float64), torch.randint(4, (size,))


def some_ignored(size):
    inputs, labels = classes(size)
    labels[: size // 2 + 1] = -100  # Some workers have no label at all.
    labels[-1] = 1
    return inputs, labels


def class_weights(batch):
    return _WEIGHTS[batch[1]].sum()


def labelled(batch):
    return (batch[1] != -100).sum()


def numbers(size):
    return torch.randn(size, 6, dtype=torch.float64), torch.rand(size, 4, dtype=torch.float64)


def images(size):
    return torch.randn(size, 2, 6, 6, dtype=torch.float64), torch.randint(4, (size,))


def ids(size):
    return torch.randint(40, (size, 3)), torch.randint(4, (size,))


def momentum(model):
    return optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


@dataclasses.dataclass
class Case:
    model: Callable = network
    batch: Callable = classes
    optimizer: Callable = momentum
    loss: Callable | None = functional.cross_entropy
    train_step: Callable | None = None
    scheduler: Callable | None = None
    clip_grad_norm: float | None = None
    accumulate: int | None = None
    sizes: tuple = (13, 13, 13, 11)
    #: What a batch's loss is a mean over.
    count: Callable = lambda batch: len(next(iter(_parts(batch))))

    def made(self, steps=STEPS):
        """The model, the Builder's options and the batches; the same on each call."""
        torch.manual_seed(0)
        model = self.model().double()
        options = {name: getattr(self, name) for name in _OPTIONS}
        options["loss"] = None if self.train_step else copy.deepcopy(self.loss)
        if isinstance(options["loss"], nn.Module):
            trained = nn.ModuleList([model, options["loss"].double()])
            options["optimizer"] = self.optimizer(trained)
        count = steps * (self.accumulate or 1)
        return model, options, [self.batch(self.sizes[n % len(self.sizes)]) for n in range(count)]

    def plain_loop(self, steps=STEPS):
        """The model, the loss and the optimizer afterwards, and each batch's loss."""
        model, options, batches = self.made(steps)
        loss, optimizer, losses = options["loss"], options["optimizer"], []
        if isinstance(optimizer, dict):
            optimizer = {name: each(model) for name, each in optimizer.items()}
        elif callable(optimizer):
            optimizer = optimizer(model)
        scheduler = self.scheduler and self.scheduler(optimizer)

        def closure(group, report):
            optimizer.zero_grad()
            sizes, total = [float(self.count(each)) for each in group], 0
            for batch, size in zip(group, sizes, strict=True):
                own = model(**batch).loss if loss is None else loss(model(batch[0]), batch[1])
                share = 1 if getattr(loss, "reduction", None) == "sum" else size / sum(sizes)
                (own * share).backward()
                total += own.item() * share
                losses.extend([own.item()] if next(report, None) else [])
            if self.clip_grad_norm:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip_grad_norm)
            return total

        for start in range(0, len(batches), self.accumulate or 1):
            group = batches[start : start + (self.accumulate or 1)]
            if self.train_step:
                result = self.train_step(model, group[0], optimizer)
                losses.append(torch.as_tensor(getattr(result, "loss", result), dtype=float).item())
            else:
                optimizer.step(functools.partial(closure, group, iter(group)))
            if scheduler:
                scheduler.step()
        return model, loss, optimizer, losses


_OPTIONS = ("optimizer", "train_step", "scheduler", "clip_grad_norm", "accumulate")


def _parts(batch):
    return batch.values() if isinstance(batch, dict) else batch


def assert_same(found, wanted, tolerance=1e-9):
    """Of two modules or optimizers, or dicts of those."""
    if isinstance(wanted, dict):
        for name in wanted:
            assert_same(found[name], wanted[name], tolerance)
    elif isinstance(wanted, nn.Module):
        torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=tolerance)
    elif isinstance(wanted, optim.Optimizer) and not isinstance(wanted, optim.LBFGS):
        states = [_dense(each.state_dict()["state"]) for each in (found, wanted)]
        torch.testing.assert_close(*states, rtol=1e-6, atol=tolerance)


def _dense(states):
    return {
        (number, name): torch.as_tensor(value).to_dense()
        for number, state in states.items()
        for name, value in state.items()
    }


def rmse(output, target):
    return (output - target).square().mean().sqrt()


def dice(output, target):
    scores = output.sigmoid()
    return 1 - 2 * (scores * target).sum() / (scores.sum() + target.sum())


def in_batch_negatives(output, target):
    return functional.cross_entropy(output @ target.T, torch.arange(len(output)))


def hardest_half(output, target):
    each = functional.cross_entropy(output, target, reduction="none")
    return each.topk((len(each) + 1) // 2).values.mean()


class Temperature(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, output, target):
        return functional.cross_entropy(output * self.scale, target) + self.scale.square() / 10


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(40, 5), nn.Linear(5, 40)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids).sum(1).tanh())


class Bag(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table, self.head = nn.Embedding(40, 5, **options), nn.Linear(5, 4)

    def forward(self, ids):
        return self.head(self.table(ids).mean(1))


class Experts(nn.Module):
    """Few rows reach the second, so that some workers, or all, have no gradient for it."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare = nn.Linear(6, 4), nn.Linear(6, 4)

    def forward(self, inputs):
        output, rows = self.usual(inputs), (inputs[:, 0] > 1.3).nonzero()[:, 0]
        return output.index_add(0, rows, self.rare(inputs[rows])) if len(rows) else output


class Recurrent(nn.Module):
    """It also returns its state, which has the samples on the second axis."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 4, 2, batch_first=True)

    def forward(self, inputs):
        output, (state, _) = self.lstm(inputs.view(-1, 3, 2))
        return output[:, -1], state


class Counting(nn.Module):
    """What it writes is the same on every worker."""

    def __init__(self):
        super().__init__()
        self.layers, self.calls = network(), 0
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        self.steps += 1
        return self.layers(inputs) * (1 + (self.calls + self.steps) / 100)


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.mask = network(), None

    def forward(self, inputs):
        if self.mask is None:
            self.mask = torch.arange(6.0).double() / 6
        return self.layers(inputs * self.mask)


class Squeezing(nn.Module):
    """A part of one row would lose its axis."""

    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, inputs):
        return self.layers(inputs[:, None]).squeeze().log_softmax(1)


class Constrained(nn.Linear):
    def forward(self, inputs):
        self.weight.data.mul_(0.99)
        return super().forward(inputs)


def frozen():
    model = network()
    model[0].requires_grad_(False)
    return model


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU()),
        *(nn.Conv2d(3, 3, 3, bias=False), nn.BatchNorm2d(3, affine=False, momentum=None)),
        *(nn.Flatten(), nn.Linear(12, 4)),
    )


def language_model():
    import transformers

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8, "vocab_size": 20}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_function = next_token_loss
    return model


def next_token_loss(logits, labels, **_):
    """Transformers' own, without its cast to float32."""
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def masked_model():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0)
    config = transformers.BertConfig(**sizes, **rates, intermediate_size=8)
    return transformers.BertForMaskedLM(config)


def padded_text(size):
    tokens, lengths = torch.randint(1, 20, (size, 8)), torch.randint(2, 9, (size, 1))
    mask = torch.arange(8) < lengths
    labels = tokens.masked_fill(~mask, -100)
    return {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels}


def step_with(loss_of):
    def step(model, batch, optimizer):
        optimizer.zero_grad()
        loss = loss_of(model, *batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def clipping_step(model, batch, optimizer):
    loss = functional.cross_entropy(model(batch[0]), batch[1], torch.arange(1.0, 5).double())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    return loss


def two_backward_passes(model, batch, optimizer):
    optimizer.zero_grad()
    for scale in (1.0, 0.5):
        loss = functional.cross_entropy(model(batch[0] * scale), batch[1])
        loss.backward()
    optimizer.step()
    return loss


def decaying_step(model, batch, optimizer):
    optimizer.param_groups[0]["lr"] *= 0.98
    return step_with(lambda m, x, y: functional.cross_entropy(m(x), y))(model, batch, optimizer)


def closure_step(model, batch, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = (model(batch[0]) - batch[1]).square().sum() / len(batch[0])
        loss.backward()
        return loss

    return optimizer.step(closure)


def rivals():
    critic = network(nn.BatchNorm1d(8), outputs=1)
    return nn.ModuleDict({"maker": nn.Linear(4, 6), "critic": critic})


def adversarial_step(model, batch, optimizers):
    real, fake = batch[0], model["maker"](batch[1])
    optimizers["critic"].zero_grad()
    loss = functional.softplus(-model["critic"](real)).mean()
    (loss + functional.softplus(model["critic"](fake.detach())).mean()).backward()
    optimizers["critic"].step()
    optimizers["maker"].zero_grad()
    functional.softplus(-model["critic"](fake)).mean().backward()
    optimizers["maker"].step()
    for each in model["critic"].parameters():
        each.data.clamp_(-0.9, 0.9)
    return loss


def masked_mean_with_penalty(model, inputs, target):
    mask = target > 0.5
    penalty = sum(each.square().sum() for each in model.parameters())
    return ((model(inputs) - target).square() * mask).sum() / mask.sum() + penalty / 100


def with_rare_term(term, least=2.1):
    """A step whose `term(errors, mask)` selects nothing at most steps."""

    def loss_of(model, inputs, labels):
        output = model(inputs)
        mask = inputs[:, 0] > least
        return functional.cross_entropy(output, labels) + term(output[:, 0].abs(), mask)

    return Case(train_step=step_with(loss_of))


def gradient_penalty(model, inputs, _):
    inputs = inputs.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def with_options(kind, **options):
    return lambda model: kind(model.parameters(), **options)


def groups(model):
    first, second = ({"params": model[n].parameters()} for n in (0, -1))
    return optim.AdamW([first | {"lr": 0.02, "weight_decay": 0.1}, second], lr=0.003)


_WEIGHTS = torch.tensor([0.1, 1, 2, 5], dtype=torch.float64)
_ADAM = with_options(optim.Adam, lr=0.01)
_LBFGS = with_options(optim.LBFGS, lr=0.05, max_iter=2, history_size=3)

CASES = {
    "mean": Case(),
    "sum": Case(loss=nn.CrossEntropyLoss(reduction="sum")),
    "class weights": Case(
        loss=nn.CrossEntropyLoss(_WEIGHTS, label_smoothing=0.1),
        count=class_weights,
    ),
    "ignore_index": Case(batch=some_ignored, count=labelled),
    "rmse": Case(batch=numbers, loss=rmse),
    "dice": Case(batch=numbers, loss=dice),
    "in-batch negatives": Case(batch=numbers, loss=in_batch_negatives),
    "hardest half": Case(loss=hardest_half),
    "loss with parameters": Case(loss=Temperature()),
    "large outputs": Case(lambda: network(outputs=5000), some_ignored, count=labelled),
    "two outputs": Case(
        Recurrent, loss=lambda out, y: functional.cross_entropy(out[0], y) + out[1].std()
    ),
    "causal model": Case(
        language_model,
        padded_text,
        loss=None,
        count=lambda batch: batch["attention_mask"][:, 1:].sum(),
    ),
    "masked model": Case(
        masked_model, padded_text, loss=None, count=lambda batch: batch["attention_mask"].sum()
    ),
    "batch norm": Case(lambda: network(nn.BatchNorm1d(8))),
    "batch norm of images": Case(convolutions, images),
    "clipping": Case(clip_grad_norm=0.2),
    "clipping on replicas": Case(optimizer=with_options(optim.RMSprop), clip_grad_norm=0.2),
    "accumulation": Case(lambda: network(nn.BatchNorm1d(8)), accumulate=3, clip_grad_norm=0.5),
    "schedule": Case(scheduler=lambda o: optim.lr_scheduler.OneCycleLR(o, 0.1, total_steps=60)),
    "groups": Case(optimizer=groups),
    "tied weights": Case(Tied, ids, _ADAM),
    "frozen weights": Case(frozen, optimizer=_ADAM),
    "unused weights": Case(Experts, optimizer=_ADAM),
    "unused weights on replicas": Case(Experts, optimizer=with_options(optim.Adamax)),
    "sparse table": Case(lambda: Bag(sparse=True), ids, with_options(optim.SGD, lr=0.1)),
    "sparse table with adagrad": Case(lambda: Bag(sparse=True), ids, with_options(optim.Adagrad)),
    "sparse adam": Case(
        lambda: Bag(sparse=True), ids, lambda model: optim.SparseAdam(model.table.parameters())
    ),
    "tiny batches": Case(sizes=(1, 2, 3, 1, 4)),
    "tiny batches with batch norm": Case(convolutions, images, sizes=(2, 1, 3)),
    "squeezing": Case(Squeezing, sizes=(13, 2, 3, 7)),
    "counters": Case(Counting),
    "cache": Case(Caching),
    "weights that the model writes to": Case(lambda: Constrained(6, 4)),
    "spectral norm": Case(lambda: network(nn.utils.spectral_norm(nn.Linear(8, 8)))),
    "step that clips": Case(train_step=clipping_step, count=lambda batch: (batch[1] + 1).sum()),
    "step with two backward passes": Case(train_step=two_backward_passes),
    "step that sets the rate": Case(train_step=decaying_step),
    "step with a closure": Case(batch=numbers, optimizer=_LBFGS, train_step=closure_step),
    "step with a summed loss": Case(
        batch=numbers,
        optimizer=_ADAM,
        train_step=step_with(lambda m, x, y: functional.mse_loss(m(x), y, reduction="sum")),
    ),
    "step with a masked mean": Case(
        batch=numbers,
        train_step=step_with(masked_mean_with_penalty),
        count=lambda batch: (batch[1] > 0.5).sum(),
    ),
    "step with a rare sum": with_rare_term(lambda errors, mask: errors[mask].sum()),
    "step with a rare mean": with_rare_term(lambda e, k: e[k].sum() / k.sum().clamp(min=1)),
    "step with a rare sum for each sample": with_rare_term(lambda e, k: e[k].sum() / len(k)),
    "step with a gradient penalty": Case(train_step=step_with(gradient_penalty)),
    "step with two optimizers": Case(
        rivals,
        numbers,
        {name: lambda m, name=name: momentum(m[name]) for name in ("maker", "critic")},
        train_step=adversarial_step,
    ),
}

OPTIMIZERS = {
    "SGD": with_options(optim.SGD, lr=0.1, weight_decay=0.01),
    "SGD, Nesterov": with_options(optim.SGD, lr=0.02, momentum=0.9, nesterov=True),
    "SGD, dampened": with_options(optim.SGD, momentum=0.5, dampening=0.3, maximize=True),
    "Adam, decayed": with_options(optim.Adam, lr=0.01, betas=(0.3, 0.9), weight_decay=0.1),
    "Adam, amsgrad": with_options(optim.Adam, lr=0.01, amsgrad=True),
    "Adam, fused": with_options(optim.Adam, lr=0.01, fused=True),
    "LBFGS": _LBFGS,
    "Muon": lambda model: optim.Muon([each for each in model.parameters() if each.ndim == 2]),
}
for _name in optim.__all__:
    _kind = getattr(optim, _name)
    if isinstance(_kind, type) and _name not in ("Optimizer", "SparseAdam"):
        OPTIMIZERS.setdefault(_name, with_options(_kind))
if not hasattr(optim, "Muon"):
    del OPTIMIZERS["Muon"]
