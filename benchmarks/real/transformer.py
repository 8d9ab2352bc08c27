"""A small GPT that predicts the next character of a text, with dropout and clipped gradients."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from benchmarks.real.job import Job, Tuning, amount

SAMPLES, EPOCHS, BATCH_SIZE, HELD_OUT = 864, 2, 32, 128
CONTEXT, WIDTH, HEADS, LAYERS, DROPOUT = 64, 128, 4, 4, 0.1
TUNING = Tuning(num_workers=0, spare_cores=0)


class Characters(Dataset):
    def __init__(self, text, alphabet):
        numbers = {character: number for number, character in enumerate(alphabet)}
        self.tokens = torch.tensor([numbers[character] for character in text])

    def __len__(self):
        return (len(self.tokens) - 1) // CONTEXT

    def __getitem__(self, index):
        window = self.tokens[index * CONTEXT : (index + 1) * CONTEXT + 1]
        return window[:-1], window[1:]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.inputs, self.output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x):
        batch, length, _ = x.shape
        query, key, value = (
            part.view(batch, length, HEADS, -1).transpose(1, 2)
            for part in self.inputs(x).split(WIDTH, dim=2)
        )
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=DROPOUT if self.training else 0.0, is_causal=True
        )
        return self.dropout(self.output(mixed.transpose(1, 2).reshape(batch, length, WIDTH)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(WIDTH), Attention())
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
            nn.Dropout(DROPOUT),
        )

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.dropout = nn.Dropout(DROPOUT)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary, bias=False))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        return self.head(self.blocks(self.dropout(x)))


def next_character_loss(logits, targets):
    return functional.cross_entropy(logits.view(-1, logits.shape[-1]), targets.view(-1))


def make(folder: Path, scale: float, fused: bool | None = None) -> Job:
    text = (folder / "text.txt").read_text(encoding="utf-8")
    alphabet, cut = sorted(set(text)), len(text) * 9 // 10
    samples, epochs = amount(SAMPLES, EPOCHS, scale, (cut - 1) // CONTEXT, BATCH_SIZE)
    train = DataLoader(Characters(text[: samples * CONTEXT + 1], alphabet), BATCH_SIZE, True)
    held_out = Characters(text[cut : cut + HELD_OUT * CONTEXT + 1], alphabet)
    model = GPT(len(alphabet))
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1, fused=fused
    )
    return Job(
        model=model,
        train=train,
        validation=DataLoader(held_out, BATCH_SIZE),
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(train), 1e-4),
        interval="step",
        loss=next_character_loss,
        epochs=epochs,
        metric="loss",
        max_norm=1.0,
    )
