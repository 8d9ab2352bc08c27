"""The examples of real jobs, run small."""

import copy
import io
import re
import subprocess
import sys
import tarfile
import wave

import nbformat
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks import jobs, recipes
from examples import demo, gan, mixed_precision, model_forms, recordings, speech
from paralleltrain import ParallelWrapper, sync
from paralleltrain.driver import workers as driver
from tests.support import ROOT
from tests.support.helpers import adam, assert_identical, optimizer_state, weights_of
from tests.support.oracle import plain_loop


@pytest.fixture
def warm(lender, monkeypatch, caplog):
    """Code that builds its own wrapper borrows workers of one thread, and must train on them."""
    build = ParallelWrapper.Builder.build
    monkeypatch.setattr(driver, "Pool", lender)
    monkeypatch.setattr(
        ParallelWrapper.Builder, "build", lambda self: build(self.threads_per_worker(1))
    )
    yield
    assert [each for each in caplog.get_records("call") if "without workers" in each.message] == []


@pytest.mark.slow
@pytest.mark.timeout(620)
def test_the_notebook_fine_tunes_distilgpt2_with_lora(hub, tmp_path, monkeypatch):
    try:
        wanted = ["*.json", "*.txt", "model.safetensors"]
        hub.snapshot_download(recipes.LANGUAGE_MODEL, allow_patterns=wanted)
    except OSError as error:
        pytest.skip(f"{recipes.LANGUAGE_MODEL} cannot be downloaded: {error}")
    lines = [f"Zorp {'blim ' * (number % 3)}flarn." for number in range(18)]
    (tmp_path / "text.txt").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    notebook = nbformat.read(ROOT / "examples" / "language_model.ipynb", 4)
    notebook.cells[1].source += "\nTEXT, OUT, EPOCHS = 'text.txt', 'out', 1"
    nbformat.write(notebook, path := tmp_path / "notebook.ipynb")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    execute = [sys.executable, "-c", "from nbclient.cli import main; main()", "--inplace", path]
    subprocess.run(execute, check=True, timeout=600)
    notebook = nbformat.read(path, 4)

    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    text = "".join(output.get("text", "") for output in outputs)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", text).groups())
    assert after < before
    assert "Generated: Zorp flarn." in text
    saved = safetensors.torch.load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert all(each.any() for each in saved.values())
    assert "without workers" not in text
    # Two workers each send as much as the adapters' gradients.
    sent = float(re.search(r"Sent per round: ([\d.]+) MB", text)[1])
    assert sent == pytest.approx(2 * sum(each.nbytes for each in saved.values()) / 1e6, abs=0.1)


@pytest.mark.slow
@pytest.mark.usefixtures("warm", "one_thread")
def test_a_whole_language_model_trains_as_in_a_plain_loop_and_stays_usable(build, tmp_path):
    import transformers

    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 30}
    special = {"bos_token_id": 0, "eos_token_id": 0}
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    config = transformers.GPT2Config(**sizes, **special, **no_dropout)
    rows = [torch.arange(start, start + 2 + start % 7) for start in range(1, 20)]
    batches = [recipes.padded_tokens(rows[start : start + 3]) for start in range(0, 19, 3)]
    recipe = recipes.fine_tuning(lambda: transformers.GPT2LMHeadModel(config), rows, rows, 1e-2)
    trials = jobs.compare("gpt2", recipe, seeds=1)
    assert trials["1 worker"] == trials[jobs.PLAIN]

    model = recipe.model()
    options = {"loss": None, "batch_weight": recipe.batch_weight, "optimizer": recipe.optimizer}
    wrapper = build(model, accumulate=2, **options)
    assert wrapper.fit(batches, epochs=40).loss < 1
    assert model.lm_head.weight is model.transformer.wte.weight
    assert wrapper.predict(batches[:1]).logits.shape == (3, 5, 30)
    model.save_pretrained(tmp_path)
    for each in (model, type(model).from_pretrained(tmp_path)):
        tokens = each.generate(torch.tensor([[6, 7]]), max_new_tokens=3, pad_token_id=0)
        assert tokens.tolist() == [[6, 7, 8, 9, 10]]


@pytest.mark.usefixtures("one_thread")
def test_a_mixture_of_experts_keeps_its_balancing_loss(build, tmp_path, caplog):
    import transformers

    def make():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 20, "num_local_experts": 3}
        sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
        balancing = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **balancing))

    def step(model, batch, optimizer):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()

    expected, batch = make(), dict.fromkeys(("input_ids", "labels"), torch.randint(20, (2, 6)))
    optimizer = adam(expected)
    for epochs in (1, 3):  # The second model resumes, and has never recorded anything itself.
        model = make()
        wrapper = build(model, workers=1, loss=None, optimizer=adam, checkpoints=tmp_path)
        for total in (epochs, epochs + 1):
            wrapper.fit([batch], total, resume=True)
            plain_loop(expected, optimizer, [batch], step=step)
            torch.testing.assert_close(model.state_dict(), expected.state_dict())
            torch.testing.assert_close(model(**batch).loss, expected(**batch).loss)
        assert len(wrapper.predict([batch | {"output_hidden_states": True}]).hidden_states) == 2
        wrapper.close()
    assert "built otherwise" not in caplog.text


@pytest.mark.parametrize("mode", ["averaging", "shared_gradients"])
def test_both_of_a_gans_optimizers_train_and_survive_a_checkpoint(build, tmp_path, mode):
    start = gan.make_gan()
    data = [batch for batch, _ in zip(gan.ring(), range(8), strict=False)]

    def run(folder, batches):
        model = copy.deepcopy(start)
        options = {"optimizer": gan.make_optimizers, "train_step": gan.train_step, "loss": None}
        with build(model, training_mode=mode, checkpoints=tmp_path / folder, **options) as wrapper:
            wrapper.fit(data, max_batches=batches, resume=True)
        return weights_of(model), {n: optimizer_state(o) for n, o in wrapper.optimizer.items()}

    run("broken", 4)
    weights, states = whole = run("whole", 8)
    assert_identical(run("broken", 8), whole)
    assert [states[name][0]["step"] for name in ("generator", "critic")] == [4, 12]
    unchanged = [n for n, each in start.state_dict().items() if torch.equal(each, weights[n])]
    assert set(unchanged) <= {"critic.6.bias"}  # It cancels out of the critic's loss.


def test_adversarial_networks_are_flushed_as_if_an_epoch_had_ended(build):
    def step(model, batch, optimizers):
        for each in model.parameters():
            each.data += torch.rand_like(each) * batch[0]
        return 0.0

    def run(optimizer, *lengths, **options):
        torch.manual_seed(0)
        model = gan.make_gan()
        options |= {"optimizer": optimizer, "train_step": step, "seed": 0}
        with build(model, training_mode="shared_gradients", **options) as wrapper:
            data = [torch.ones(1)] * sum(lengths)
            sent = sum(wrapper.fit(data, max_batches=each).bytes_sent for each in lengths)
        return weights_of(model), sent

    unflushed = {"gradients_accumulator": sync.TopKAccumulator()}
    adversarial, sent = run(gan.make_optimizers, 120)
    in_parts, sent_in_parts = run(adam, 50, 50, 20, **unflushed)
    assert_identical(adversarial, in_parts)
    assert sent == pytest.approx(sent_in_parts, rel=0.02)
    assert run(gan.make_optimizers, 120, **unflushed)[1] < sent - 1e5


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("flags", [[], ["--mode", "averaging"], ["--mode", "shared_gradients"]])
def test_the_gan_example_runs(flags, capsys):
    gan.main([*flags, "--batches", "10"])
    assert re.fullmatch(r"Modes covered: \d of 8\n", capsys.readouterr().out)


@pytest.fixture
def bars():
    labels = torch.arange(600) % 4
    images = torch.randn(600, 1, 8, 8)
    images[torch.arange(600), 0, 2 * labels] += 3
    return TensorDataset(images, labels)


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("flags", [[], ["--precision", "fp16", "--plateau"]])
def test_the_mixed_precision_example_learns(flags, bars, monkeypatch, capsys):
    monkeypatch.setattr(demo, "load_data", lambda *_, **__: ("bars", bars, bars))
    mixed_precision.main([*flags, "--epochs", "3"])
    assert float(re.search(r"Test accuracy: ([\d.]+)%", capsys.readouterr().out)[1]) > 95


@pytest.mark.usefixtures("warm")
def test_the_example_of_many_forms_learns_from_each(capsys):
    model_forms.main()
    losses = list(map(float, re.findall(r": ([\d.]+)", capsys.readouterr().out)))
    assert len(losses) == 6
    assert losses == sorted(losses, reverse=True)


def tone(digit, seconds, rate=8000, channels=1, width=2):
    times = np.arange(int(seconds * rate)) / rate
    samples = 8000 * np.sin(2 * np.pi * 700 * (digit + 1) * times)
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((channels, width, rate, 0, "NONE", ""))
        sound.writeframes(np.repeat(samples, channels).astype("<i2").tobytes())
    return file.getvalue()


@pytest.fixture
def tones(tmp_path):
    (folder := tmp_path / "tones").mkdir()
    for digit in range(3):
        for index in range(16):
            (folder / f"{digit}_tone_{index}.wav").write_bytes(tone(digit, 0.1 + index / 100))
    return folder


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("flags", [["--parallel"], ["--packed"]])
def test_the_speech_example_learns_and_reports_frames(tones, flags, capsys):
    sizes = ["--batch-size", "4", "--minimum-batch-size", "2", "--epochs", "8"]
    speech.main([str(tones), "--device", "CPU", *flags, *sizes])
    output = capsys.readouterr().out
    assert re.search(r"44 batches in .* frames/s", output)
    assert "Test accuracy: 100.00% of 15" in output


def test_packed_and_padded_recordings_train_alike_weighted_by_frames(build, tones):
    train, _ = recordings.read(tones)
    start, parts = speech.Recogniser(8), [train[:2], train[8:13]]
    expected = copy.deepcopy(start)
    frames, labels = speech.padded([*parts[0], *parts[1]])
    nn.functional.cross_entropy(expected(frames), labels).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    for collate in (speech.packed, speech.padded):
        model = copy.deepcopy(start)
        assert build(model, batch_weight=speech.count_frames).fit(map(collate, parts)).samples == 7
        torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.usefixtures("warm", "one_thread")
def test_one_worker_has_the_plain_loops_bits_on_speech_and_in_mixed_precision(tones, bars):
    for recipe in (recipes.spoken_digits(tones, 2), recipes.cnn(bars, bars, "fp16", 1)):
        trials = jobs.compare("job", recipe, seeds=1)
        assert trials["1 worker"] == trials[jobs.PLAIN]


def test_recordings_read_the_same_however_they_were_saved(tones, tmp_path):
    expected = recordings.read(tones)
    (tones / "0_tone_0.wav").unlink()
    (tones / "0_TONE_0.WAV").write_bytes(tone(0, 0.1, channels=2))
    (tones / "._0_tone_1.wav").write_bytes(b"left by macOS")
    with tarfile.open(tmp_path / "tones.tgz", "w:gz") as archive:
        archive.add(tones, "recordings")
    assert_identical(recordings.read(tones), expected)
    assert_identical(recordings.read(tmp_path / "tones.tgz"), expected)


@pytest.mark.parametrize(
    "content", [b"", b"<html>", tone(0, 0.1)[:-50], tone(0, 0.1, width=1)], ids=range(4)
)
def test_a_bad_recording_is_named(tones, content, capsys):
    (tones / "1_tone_7.wav").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        speech.main([str(tones)])
    assert "1_tone_7.wav cannot be used" in capsys.readouterr().err
