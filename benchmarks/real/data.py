"""Puts each job's files into a folder of its own, once and off the clock."""

import json
import re
import shutil
import tarfile
import wave
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.recipes import LANGUAGE_MODEL
from examples import fashion_mnist

#: The flag that names each job's source. Fashion-MNIST is found without one.
FLAGS = {"transformer": "text", "lora": "text", "speech": "recordings", "wide_deep": "census"}
_PHOTOS = {"train": 6400, "test": 512}
_RECORDING = re.compile(r"\d_.+_\d+\.wav")


def prepare(job: str, root: Path, sources: Mapping[str, Path | None], quick: bool) -> None:
    """A job that is ready needs no source. `quick` makes up a little data instead."""
    folder, source = root / job, sources.get(FLAGS.get(job, ""))
    stamp = folder / "source.json"
    wanted = {"quick": quick, "source": None if quick or not source else str(source.resolve())}
    found = json.loads(stamp.read_text()) if stamp.exists() else {}
    if found == wanted or (not source and found.get("quick") == quick):
        return
    if job in FLAGS and not (source or quick):
        raise SystemExit(f"The {job} job needs --{FLAGS[job]}. Give it, or choose other --jobs.")
    if folder.exists() and not stamp.exists():
        raise SystemExit(f"{folder} is not this benchmark's. Remove it, or choose another --data.")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    stamp.write_text("{}")
    try:
        _WRITERS[job](folder, source, quick)
    except (OSError, UnicodeError, tarfile.TarError, fashion_mnist.UnavailableError) as error:
        raise SystemExit(f"The {job} job's data could not be prepared: {error}") from None
    stamp.write_text(json.dumps(wanted))


def _images(quick: bool) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    if quick:
        images = np.random.default_rng(0).integers(256, size=(128, 28, 28), dtype=np.uint8)
        return dict.fromkeys(_PHOTOS, (images, np.arange(128) % 10))
    if (folder := fashion_mnist.local_folder()) is None:
        raise SystemExit("This benchmark needs Fashion-MNIST. Run the demo once to download it.")
    found = {}
    for part, each in zip(_PHOTOS, fashion_mnist.read_folder(folder), strict=True):
        pixels = each.tensors[0].squeeze(1) * fashion_mnist.DEVIATION + fashion_mnist.MEAN
        found[part] = pixels.round().byte().numpy(), each.tensors[1].numpy()
    return found


def _arrays(folder: Path, _: Path | None, quick: bool) -> None:
    arrays = {}
    for part, (images, labels) in _images(quick).items():
        arrays |= {f"{part}_images": images, f"{part}_labels": labels}
    np.savez(folder / "fashion-mnist.npz", **arrays)


def _photos(folder: Path, _: Path | None, quick: bool) -> None:
    """Enlarged, tinted and grainy, so that each takes as long to decode as a small photo."""
    draws = np.random.default_rng(0)
    grain = draws.normal(0, 6, (256, 256, 3)).astype(np.float32)
    for part, (images, labels) in _images(quick).items():
        for number, label in enumerate(labels[: _PHOTOS[part]]):
            width, height = draws.integers(160, 257, 2).tolist()
            grey = np.asarray(Image.fromarray(images[number]).resize((width, height)))
            tint = draws.uniform(0.6, 0.9, 3).astype(np.float32)
            pixels = (grey[..., None] * tint + 20 + grain[:height, :width]).clip(0, 255)
            path = folder / part / str(label) / f"{number:05}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(path, quality=90)


def _text(folder: Path, source: Path, quick: bool) -> None:
    if quick:
        text = "".join(np.random.default_rng(0).choice(list("abcdefgh \n"), 8000))
    else:
        text = source.read_text(encoding="utf-8-sig")
    (folder / "text.txt").write_text(text, encoding="utf-8")


def _text_and_model(folder: Path, source: Path, quick: bool) -> None:
    import tokenizers
    import transformers

    _text(folder, source, quick)
    if quick:
        letters = tokenizers.Tokenizer(tokenizers.models.BPE())
        letters.train([str(folder / "text.txt")], tokenizers.trainers.BpeTrainer(vocab_size=32))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
        sizes = {"n_embd": 24, "n_layer": 1, "bos_token_id": 0, "eos_token_id": 0}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, **sizes))
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
    tokenizer.save_pretrained(folder / "model")
    model.save_pretrained(folder / "model")


def _recordings(folder: Path, source: Path, quick: bool) -> None:
    if quick:
        draws = np.random.default_rng(0)
        for digit, index in np.ndindex(10, 12):
            with wave.open(str(folder / f"{digit}_noise_{index}.wav"), "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes(draws.bytes(2 * draws.integers(500, 1500)))
        return
    for name, content in _files_in(source):
        if _RECORDING.fullmatch(name):
            (folder / name).write_bytes(content)
    if not any(folder.glob("*.wav")):
        raise FileNotFoundError(f"{source} has no files named digit_speaker_index.wav")


def _files_in(source: Path) -> Iterator[tuple[str, bytes]]:
    if source.is_dir():
        yield from ((path.name, path.read_bytes()) for path in source.rglob("*.wav"))
        return
    with tarfile.open(source) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            yield Path(member.name).name, archive.extractfile(member).read()


def _census(folder: Path, source: Path, quick: bool) -> None:
    for name in ("adult.data", "adult.test"):
        if quick:
            rows = np.random.default_rng(0).integers(5, size=(1024, 14))
            lines = (", ".join([*map(str, row), ">50K" if row[0] else "<=50K"]) for row in rows)
            (folder / name).write_text("\n".join(lines))
        else:
            shutil.copyfile(source / name, folder / name)


_WRITERS = {
    "cnn": _arrays,
    "resnet": _photos,
    "transformer": _text,
    "speech": _recordings,
    "lora": _text_and_model,
    "wide_deep": _census,
}
