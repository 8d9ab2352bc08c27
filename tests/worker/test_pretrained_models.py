"""Transformers and PEFT models: their tokens, their metrics and the modes of their layers."""

import copy

import pytest
import torch
from torch import nn

from paralleltrain import earlystopping as es

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def decoder(dropout=0.0):
    """In evaluation mode, as `from_pretrained` leaves it."""
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 7, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).eval()


def texts():
    ids = torch.randint(7, (8, 6), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    labels[:4, 2:] = -100
    whole = {"input_ids": ids, "labels": labels}
    return whole, [{name: each[n : n + 4] for name, each in whole.items()} for n in (0, 4)]


def test_a_decoder_is_weighed_and_scored_by_its_next_tokens(here):
    model, (whole, data) = decoder(), texts()
    expected = copy.deepcopy(model)
    output, following = expected(**whole), whole["labels"][:, 1:]
    guesses = output.logits[:, :-1].argmax(-1)
    accuracy = (guesses == following)[following != -100].double().mean().item()
    output.loss.backward()
    torch.optim.SGD(expected.parameters(), lr=0.1).step()

    wrapper = here(model, loss=None, accumulate=2)
    scores = {"loss": output.loss.item(), "accuracy": accuracy, "samples": 8}
    assert wrapper.evaluate(data, ["accuracy"]) == pytest.approx(scores)
    recall = es.ClassificationScore(data, "recall", average="weighted")
    assert recall.calculate_score(wrapper) == pytest.approx(accuracy)
    assert wrapper.fit(data).loss == pytest.approx(scores["loss"])
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_labels_that_the_data_has_shifted_are_not_shifted_again(here):
    def loss(output, labels):
        return nn.functional.cross_entropy(output.logits.transpose(1, 2), labels)

    model, ids = decoder(), texts()[0]["input_ids"]
    right = (model(ids[:, :-1]).logits.argmax(-1) == ids[:, 1:]).double().mean().item()
    scores = here(model, loss=loss).evaluate([(ids[:, :-1], ids[:, 1:])], ["accuracy"])
    assert scores["accuracy"] == pytest.approx(right)


class Around(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.scale = body, nn.Parameter(torch.ones(()))

    def forward(self, input_ids, labels):
        return self.scale * self.body(input_ids=input_ids, labels=labels).loss


def with_lora(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    )


def without_dropout(model):
    for each in model.train().modules():
        each.training = not type(each).__name__.endswith(("Dropout", "Attention"))
    return model


@pytest.mark.parametrize(
    ("make", "has_dropout"),
    [
        (lambda body: body, True),
        (with_lora, True),
        (lambda body: Around(with_lora(body)), True),
        (Around, True),
        (lambda body: Around(body.requires_grad_(False)), False),
        (lambda body: without_dropout(with_lora(body)), False),
        (lambda body: Around(with_lora(body).eval()), False),
        (lambda body: (with_lora(body), body.eval())[0], False),
    ],
)
def test_what_from_pretrained_left_in_evaluation_mode_trains_with_dropout(here, make, has_dropout):
    model, data = make(decoder(0.5)), texts()[1][1:]
    modes = [each.training for each in model.modules()]
    wrapper = here(model, loss=None)
    scored = wrapper.evaluate(data)["loss"]
    assert (wrapper.fit(data).loss != pytest.approx(scored)) == has_dropout
    assert [each.training for each in model.modules()] == modes
