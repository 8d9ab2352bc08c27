"""The examples' jobs, each in a form that both a plain loop and a wrapper can train."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from examples import mixed_precision, recordings, speech
from paralleltrain import TransferLearningHelper
from paralleltrain.data import FrameBalancedSampler

LANGUAGE_MODEL = "distilbert/distilgpt2"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: Callable[[], nn.Module]
    #: Is given the generator to shuffle with.
    loader: Callable[[torch.Generator], DataLoader]
    optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    #: Is given the optimizer, and the number of steps.
    scheduler: Callable[[Any, int], Any]
    #: The test loss, and the accuracy where there is one.
    score: Callable[[nn.Module], dict[str, float]]
    epochs: int
    lr_scaling: str
    #: None: the model has its own.
    loss: Callable[[Any, Any], torch.Tensor] | None = cross_entropy
    batch_weight: Callable[[Any], Any] = lambda batch: len(batch[1])
    accumulate: int = 1
    max_norm: float | None = None
    precision: str = "fp32"


def _classified(scores: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
    accuracy = (scores.argmax(1) == labels).double().mean().item()
    return {"loss": cross_entropy(scores, labels).item(), "accuracy": 100 * accuracy}


def cnn(train: TensorDataset, test: TensorDataset, precision: str, epochs: int) -> Recipe:
    return Recipe(
        model=lambda: mixed_precision.make_model(train.tensors[0].shape[-1]),
        loader=lambda order: DataLoader(train, mixed_precision.BATCH_SIZE, True, generator=order),
        optimizer=mixed_precision.make_optimizer,
        scheduler=mixed_precision.one_cycle,
        score=lambda model: _classified(model(test.tensors[0]), test.tensors[1]),
        epochs=epochs,
        lr_scaling="linear",
        max_norm=mixed_precision.MAX_NORM,
        precision=precision,
    )


def spoken_digits(source: Path, epochs: int) -> Recipe:
    train, test = recordings.read(source)
    lengths = [len(frames) for frames, _ in train]

    def loader(order: torch.Generator) -> DataLoader:
        sampler = FrameBalancedSampler(lengths, 16, generator=order)
        return DataLoader(train, batch_sampler=sampler, collate_fn=speech.padded)

    def score(model: nn.Module) -> dict[str, float]:
        frames, labels = speech.padded(test)
        loss = cross_entropy(model(frames), labels).item()
        return {"loss": loss, "accuracy": 100 * speech.accuracy(model, test)}

    return Recipe(
        model=speech.Recogniser,
        loader=loader,
        optimizer=speech.make_optimizer,
        scheduler=speech.one_cycle,
        score=score,
        epochs=epochs,
        lr_scaling="sqrt",
        batch_weight=speech.count_frames,
        max_norm=speech.MAX_NORM,
    )


def transfer(train: TensorDataset, test: TensorDataset, images: int, epochs: int) -> Recipe:
    from examples import transfer_learning as example

    model = example.load_model()
    helper = TransferLearningHelper(model, "resnet.pooler")
    features = list(map(helper.featurize, example.batches(train, images, 64)))
    held_out = map(helper.featurize, example.batches(test, images // 2, 64))
    inputs, labels = map(torch.cat, zip(*held_out, strict=True))

    def new_head() -> nn.Module:
        model.classifier[1].reset_parameters()
        return helper.unfrozen_model()

    return Recipe(
        model=new_head,
        loader=lambda order: DataLoader(features, None, shuffle=True, generator=order),
        optimizer=lambda head: torch.optim.SGD(head.parameters(), lr=0.01, momentum=0.9),
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR,
        score=lambda head: _classified(head(inputs).logits, labels),
        epochs=epochs,
        lr_scaling="linear",
        loss=example.loss,
    )


def language_model(text: str, lora: bool, paragraphs: int) -> Recipe:
    """The notebook's, but without dropout, whose draws a plain loop could not repeat."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    texts = [each for each in re.split(r"\n\s*\n", text) if each.strip()]
    texts = texts[:: max(len(texts) // paragraphs, 1)][:paragraphs]
    rows = list(map(torch.tensor, tokenizer(texts, truncation=True, max_length=48)["input_ids"]))
    train, test = [row for at, row in enumerate(rows) if at % 5], rows[::5]
    model = functools.partial(load_language_model, lora)
    return fine_tuning(model, train, test, rate=1e-3 if lora else 5e-5)


def fine_tuning(
    model: Callable[[], nn.Module], train: list[torch.Tensor], test: list[torch.Tensor], rate: float
) -> Recipe:
    import transformers

    def optimizer(model: nn.Module) -> torch.optim.Optimizer:
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [
            {"params": [each for each in trained if each.dim() > 1], "weight_decay": 0.01},
            {"params": [each for each in trained if each.dim() <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=rate)

    def score(model: nn.Module) -> dict[str, float]:
        batches = list(DataLoader(test, 2, collate_fn=padded_tokens))
        total = sum(model(**each).loss * _predicted_tokens(each) for each in batches)
        return {"loss": float(total / sum(map(_predicted_tokens, batches)))}

    return Recipe(
        model=model,
        loader=lambda order: DataLoader(train, 2, True, generator=order, collate_fn=padded_tokens),
        optimizer=optimizer,
        scheduler=lambda o, steps: transformers.get_linear_schedule_with_warmup(
            o, steps // 10, steps
        ),
        score=score,
        epochs=1,
        lr_scaling="linear",
        loss=None,
        batch_weight=_predicted_tokens,
        accumulate=2,
        max_norm=1.0,
    )


def load_language_model(lora: bool, is_hollow: bool = False) -> nn.Module:
    import peft
    import transformers

    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    if is_hollow:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=12, n_layer=1))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, **no_dropout)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
    return peft.get_peft_model(model, adapters) if lora else model


def padded_tokens(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    labels = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def _predicted_tokens(batch: dict[str, torch.Tensor]) -> int:
    return int((batch["labels"][:, 1:] != -100).sum())
