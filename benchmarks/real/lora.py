"""LoRA adapters on distilgpt2, fine-tuned on a text with the model's own loss."""

from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.real.job import Job, Tuning, amount

SAMPLES, EPOCHS, BATCH_SIZE, HELD_OUT = 16, 2, 4, 4
CONTEXT = 64
#: More than a block of tokens takes, so that only the text that is used is tokenized.
CHARACTERS = 8 * CONTEXT
TUNING = Tuning(num_workers=0, spare_cores=0)


class Blocks(Dataset):
    def __init__(self, text, tokenizer, count):
        self.tokens = tokenizer(text[: count * CHARACTERS], verbose=False)["input_ids"]
        self.count = min(count, len(self.tokens) // CONTEXT)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        block = torch.tensor(self.tokens[index * CONTEXT : (index + 1) * CONTEXT])
        return {"input_ids": block, "attention_mask": torch.ones_like(block), "labels": block}


def make(folder: Path, scale: float, fused: bool | None = None) -> Job:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    text = (folder / "text.txt").read_text(encoding="utf-8")
    cut = len(text) * 9 // 10
    samples, epochs = amount(SAMPLES, EPOCHS, scale, cut // CHARACTERS, BATCH_SIZE)
    train = DataLoader(Blocks(text, tokenizer, samples), BATCH_SIZE, shuffle=True)
    adapters = LoraConfig(
        task_type="CAUSAL_LM", r=8, lora_alpha=32, lora_dropout=0.1, fan_in_fan_out=True
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "model"), adapters)
    model.train()  # from_pretrained leaves it in evaluation mode.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=fused)
    return Job(
        model=model,
        train=train,
        validation=DataLoader(Blocks(text[cut:], tokenizer, HELD_OUT), BATCH_SIZE),
        optimizer=optimizer,
        scheduler=get_linear_schedule_with_warmup(optimizer, 0, epochs * len(train)),
        interval="step",
        loss=None,
        epochs=epochs,
        metric="loss",
    )
