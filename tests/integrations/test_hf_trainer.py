"""Hugging Face Trainers, against their own `train`."""

import dataclasses
import functools
import logging

import pytest
import torch
from torch.nn import functional

from paralleltrain import DataError
from paralleltrain.integrations import from_hf_trainer

WORDS = 11
PLACES = pytest.mark.parametrize("workers", [0, 2], ids=["driver", "workers"])
MORE_SLOWLY = pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])


@pytest.fixture
def hf(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    pytest.importorskip("accelerate")
    return pytest.importorskip("transformers")


def texts(task, count):
    """Padded, so that batches and their parts have unequal numbers of labels."""
    generator = torch.Generator().manual_seed(count)
    for _ in range(count):
        ids = torch.randint(1, WORDS, (6,), generator=generator)
        mask = torch.arange(6) < torch.randint(2, 7, (), generator=generator)
        labels = ids.where(mask, -100) if task == "causal" else ids[0] % 3
        yield {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


def model_for(hf, task):
    torch.manual_seed(0)
    if task == "causal":
        rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        sizes = {"vocab_size": WORDS, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 3}
    config = hf.BertConfig(
        vocab_size=WORDS, **sizes, **rates, intermediate_size=8, initializer_range=0.3
    )
    return hf.BertForSequenceClassification(config)


@pytest.fixture
def make(hf, tmp_path):
    """`make(task, ...)` gives a new Trainer each time, with the same weights."""

    def make(task="causal", kind=None, given=None, dtype=torch.float64, **arguments):
        usual = {
            "output_dir": tmp_path,
            "report_to": "none",
            "disable_tqdm": True,
            "use_cpu": True,
            "save_strategy": "no",
            "num_train_epochs": 2,
            "per_device_train_batch_size": 6,
            "per_device_eval_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "learning_rate": 0.02,
            # Or Adam would blow rounding up where a gradient is zero, and hide a gradient's scale.
            "adam_epsilon": 0.1,
            "weight_decay": 0.1,
            "warmup_steps": 1,
        }
        return (kind or hf.Trainer)(
            model_for(hf, task).to(dtype),
            hf.TrainingArguments(**usual | arguments),
            train_dataset=list(texts(task, 29)),
            eval_dataset=list(texts(task, 9)),
            **given or {},
        )

    return make


@pytest.fixture
def compare(make, built):
    """Trains one Trainer by itself, and an equal one by a wrapper."""

    def compare(workers, *arguments, is_split=True, tolerance=2e-6, **options):
        expected = make(*arguments, **options)
        expected.train()
        trainer = make(*arguments, **options)
        wrapper = built(from_hf_trainer(trainer), workers)
        result = wrapper.fit(trainer.get_train_dataloader(), epochs=None)
        if is_split or not workers:
            assert (result.fallback, len(wrapper.worker_pids)) == (None, workers)
        assert_same(trainer, expected, tolerance)
        return trainer, expected, wrapper, result

    return compare


def assert_same(trainer, expected, tolerance=2e-6):
    weights = trainer.model.state_dict(), expected.model.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)
    assert trainer.state.global_step == expected.state.global_step
    names = "step", "epoch", "loss", "learning_rate", "eval_loss", "eval_accuracy"
    own, wanted = (
        [{name: entry[name] for name in names if name in entry} for entry in history]
        for history in (trainer.state.log_history, expected.state.log_history[:-1])
    )
    assert own == [pytest.approx(each, rel=max(1e-4, 10 * tolerance)) for each in wanted]


def accuracy(prediction):
    return {"accuracy": float((prediction.predictions.argmax(1) == prediction.label_ids).mean())}


@PLACES
def test_text_classification(compare, workers):
    options = {"eval_strategy": "epoch", "logging_steps": 2, "max_grad_norm": 0.5}
    trainer, _, wrapper, result = compare(
        workers, "classification", given={"compute_metrics": accuracy}, **options
    )
    scores = trainer.evaluate()
    assert [each["epoch"] for each in result.history] == [0, 1]
    assert result.history[-1]["eval_accuracy"] == scores["eval_accuracy"]
    own = wrapper.evaluate(trainer.get_eval_dataloader(), ["accuracy"])
    assert (own["loss"], own["accuracy"]) == pytest.approx(
        (scores["eval_loss"], scores["eval_accuracy"])
    )


@PLACES
def test_a_causal_model_weighs_accumulated_batches_by_their_tokens(compare, workers):
    options = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True, "max_steps": 5}
    logged = {"logging_steps": 3, "logging_first_step": True, "lr_scheduler_type": "cosine"}
    assert compare(workers, "causal", **options, **logged)[3].steps == 5


@MORE_SLOWLY
@pytest.mark.sampled("task", ["classification", "causal"])
@pytest.mark.parametrize("task", ["classification", "causal"])
def test_label_smoothing(compare, task, workers):
    compare(workers, task, label_smoothing_factor=0.2, logging_strategy="epoch")


@MORE_SLOWLY
def test_a_subclass_with_its_own_loss(compare, hf, workers):
    class Weighted(hf.Trainer):
        weights = torch.tensor([1.0, 2.0, 5.0]).double()

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = functional.cross_entropy(outputs.logits, labels, self.weights)
            loss = loss * (1 + self.state.global_step / self.state.max_steps + self.state.epoch)
            return (loss, outputs) if return_outputs else loss

    compare(workers, "classification", Weighted, logging_steps=1, max_grad_norm=0)


@MORE_SLOWLY
@pytest.mark.sampled("is_scaled", [None, False, True])
@pytest.mark.parametrize("is_scaled", [None, False, True])
def test_a_term_that_the_count_of_tokens_does_not_divide(compare, hf, workers, is_scaled):
    class Penalized(hf.Trainer):
        loss_is_scaled_for_ga = is_scaled

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            return loss + outputs.logits.square().mean()

    compare(workers, "causal", Penalized, max_grad_norm=0, num_train_epochs=1.5)


@pytest.mark.slow
@PLACES
def test_compute_loss_func(compare, workers):
    def summed(outputs, labels, num_items_in_batch):
        return (
            functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch
        )

    compare(workers, "classification", given={"compute_loss_func": summed})


@pytest.mark.slow
@PLACES
@pytest.mark.parametrize("how", ["counts", "logs"])
def test_a_loss_that_changes_its_trainer_falls_back(compare, hf, workers, how):
    class Counting(hf.Trainer):
        calls = 0

        def compute_loss(self, *arguments, **options):
            if how == "counts":
                self.calls += 1
            else:
                self.log({"own": 1.0})
            return super().compute_loss(*arguments, **options)

    trainer, expected, _, result = compare(workers, "causal", Counting, is_split=False)
    assert trainer.calls == expected.calls
    assert not workers or {"counts": "calls", "logs": "Trainer's log"}[how] in result.fallback


@pytest.mark.slow
@PLACES
@pytest.mark.parametrize(
    "options",
    [
        {"optim": "adafactor", "train_sampling_strategy": "sequential"},
        {"optim": "sgd", "gradient_checkpointing": True, "dataloader_drop_last": True},
        {
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5},
            "eval_strategy": "steps",
            "eval_steps": 2,
        },
    ],
    ids=["adafactor", "recomputed", "plateau"],
)
def test_other_arguments(compare, workers, options):
    tolerance = 1e-2 if options.get("optim") == "adafactor" else 2e-6
    trainer, expected, *_ = compare(workers, tolerance=tolerance, **options)
    assert trainer.model.is_gradient_checkpointing == expected.model.is_gradient_checkpointing


@pytest.mark.slow
@PLACES
def test_bf16(compare, workers):
    options = {"bf16": True, "eval_strategy": "epoch", "dtype": torch.float32}
    assert compare(workers, tolerance=2e-3, **options)[2].settings.precision == "bf16"


@pytest.mark.slow
def test_adapters_on_a_data_set_that_a_tokenizer_pads(make, built, hf):
    peft, datasets = pytest.importorskip("peft"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")

    def made():
        usual = make(logging_steps=2)
        words = tokenizers.models.WordLevel({str(n): n for n in range(WORDS)}, unk_token="1")
        tokenizer = hf.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(words), pad_token="0"
        )
        rows = [each["input_ids"][each["attention_mask"] > 0] for each in usual.train_dataset]
        lora = peft.LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM")
        return hf.Trainer(
            peft.get_peft_model(usual.model, lora),
            usual.args,
            hf.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            datasets.Dataset.from_list([{"input_ids": r.tolist(), "source": "a"} for r in rows]),
            processing_class=tokenizer,
        )

    (expected := made()).train()
    wrapper = built(from_hf_trainer(trainer := made()), 2)
    assert wrapper.fit(trainer.get_train_dataloader(), None).fallback is None
    assert_same(trainer, expected)


def test_a_run_resumes_from_the_checkpoints_of_save_strategy(make, built, tmp_path, caplog):
    made = functools.partial(make, save_strategy="steps", save_steps=2, logging_steps=3)
    expected = make(logging_steps=3)
    expected.train()
    with caplog.at_level(logging.WARNING, "paralleltrain"):
        built(from_hf_trainer(first := made())).fit(first.get_train_dataloader(), None, max_steps=4)
    assert "after 4 of the Trainer's 6 steps" in caplog.text
    assert len(list((tmp_path / "paralleltrain").glob("checkpoint-*"))) == 2
    for _ in range(2):  # The second time, nothing is left.
        wrapper = built(from_hf_trainer(trainer := made()))
        wrapper.fit(trainer.get_train_dataloader(), None, resume=True)
        assert_same(trainer, expected)


def test_a_run_that_the_trainer_has_saved_is_not_begun_again(make, built):
    make(save_strategy="epoch").train()
    wrapper = built(from_hf_trainer(trainer := make(save_strategy="epoch")))
    with pytest.raises(ValueError, match=r"which Trainer\.train has written"):
        wrapper.fit(trainer.get_train_dataloader(), None, resume=True)


def test_what_cannot_be_honoured_is_refused_by_name(make, built, hf):
    class Stepping(hf.Trainer):
        def training_step(self, *_):
            raise AssertionError

    arguments = {"neftune_noise_alpha": 1.0, "auto_find_batch_size": True, "save_only_model": True}
    trainer = make(kind=Stepping, given={"callbacks": [hf.EarlyStoppingCallback()]}, **arguments)
    trainer.args.report_to, trainer.args.optim = ["wandb"], "galore_adamw_layerwise"
    names = sorted([*arguments, "report_to", "optim", "training_step", "EarlyStoppingCallback"])
    with pytest.raises(ValueError, match=r"neftune_noise_alpha=1\.0 is not") as raised:
        from_hf_trainer(trainer)
    assert f"ignore={names}" in str(raised.value)
    trainer = make(kind=Stepping, **arguments)
    wrapper = built(from_hf_trainer(trainer, ignore=names))
    with pytest.raises(DataError, match="is a mapping"):
        wrapper.fit([torch.zeros(2)])
    assert wrapper.fit(trainer.get_train_dataloader()).steps == 3
    with pytest.raises(ValueError, match="has trained already"):
        from_hf_trainer(trainer)
    with pytest.raises(ValueError, match="gradient_accumulation_steps"):
        from_hf_trainer(make()).accumulate(3).build()
    with pytest.raises(TypeError, match="takes a Trainer, not GPT2"):
        from_hf_trainer(trainer.model)


def test_an_unknown_argument_is_refused_unless_it_is_the_users_own(make, hf):
    trainer = make()
    fields = [("novel", int, dataclasses.field(default=0))]
    kind = dataclasses.make_dataclass("Later", fields, bases=(hf.TrainingArguments,))
    trainer.args.__class__, trainer.args.novel = kind, 1
    from_hf_trainer(trainer)
    kind.__module__ = "transformers.training_args"
    with pytest.raises(ValueError, match="novel=1 is not supported"):
        from_hf_trainer(trainer)
