"""Checks of arguments, each raising an error that names the argument and what it takes."""

import difflib
import enum
import importlib
import inspect
import math
import numbers
import operator
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

#: What follows a URL's "://" up to the host. A secret key may hold a slash, and a port is none.
URL_CREDENTIALS = r"[^/\n]*@|[^/:\s]*:(?!:|[0-9]+/)(?:(?!://)\S)*@"
#: A URL, also after pathlib has folded its two slashes into one.
URL_START = re.compile(r".*://|[A-Za-z][\w+.-]+:/")


def whole_number(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} takes a whole number, not {reprlib.repr(value)}.")
    number = int(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}.")
    if maximum is not None and number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {number}.")
    return number


def count_or_none(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value, 1)


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} takes a number, not {reprlib.repr(value)}.")
    bounds = [
        ("above", above, operator.gt),
        ("at least", at_least, operator.ge),
        ("below", below, operator.lt),
        ("at most", at_most, operator.le),
    ]
    given = [(words, limit, holds) for words, limit, holds in bounds if limit is not None]
    if not math.isfinite(value) or not all(holds(value, limit) for _, limit, holds in given):
        wanted = " and ".join(f"{words} {limit:g}" for words, limit, _ in given)
        raise ValueError(
            f"{name} must be a finite number{f' {wanted}' * bool(given)}, not {value}."
        )
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} takes True or False, not {value!r}.")
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} takes a string, not {reprlib.repr(value)}.")
    return value


def path(name: str, value: Any) -> Path:
    """Absolute, so that a later change of the working directory does not move it."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} takes a path, not {reprlib.repr(value)}.")
    given = os.fspath(value)
    if not given or "://" in given:
        shown = without_credentials(given)
        raise ValueError(f"{name} takes a path on this machine's file systems, not {shown!r}.")
    if URL_START.match(given):
        raise ValueError(
            f"{name} begins with {given.partition('/')[0]}/, like a URL that has lost a slash, as "
            "it does in a pathlib.Path. Give a URL as a string, or a local path as an absolute one."
        )
    return Path(os.path.expanduser(value)).resolve()


def without_credentials(text: str) -> str:
    """With the user, the password and the query of each URL in it hidden."""
    text = re.sub(rf"://(?:{URL_CREDENTIALS})", "://***@", text)
    return re.sub(r"(://[^\s?]*\?)[^\s'\"]+", r"\1***", text)


def folder(name: str, value: Any) -> Path:
    found = path(name, value)
    if os.path.exists(found) and not os.path.isdir(found):
        raise ValueError(f"{name} takes a directory, but {found} is a file.")
    return found


def file(name: str, value: Any) -> Path:
    found = path(name, value)
    if os.path.isdir(found):
        raise ValueError(f"{name} takes a file, but {found} is a directory.")
    return found


def read_text(source: Path, most_mib: int) -> str:
    """A file that a person wrote, with any byte-order mark dropped and "\\n" to end its lines."""
    try:
        with source.open(encoding="utf-8-sig") as stream:
            content = stream.read((most_mib << 20) + 1)
    except OSError as error:
        raise ValueError(f"Could not read {source}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ValueError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None
    if len(content) > most_mib << 20:
        raise ValueError(f"{source} is over {most_mib} MiB, the most that is read. Check the path.")
    return content


def instance(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        hint = " Call its build() first." if hasattr(value, "build") else ""
        raise TypeError(
            f"{name} takes an instance of {kind.__name__}, not {type(value).__name__}.{hint}"
        )
    return value


def repeatable(name: str, data: Any) -> Any:
    if isinstance(data, Iterator):
        raise TypeError(
            f"{name} is read many times, and a generator or iterator only once. Pass a DataLoader "
            "or a list of batches."
        )
    return data


def optional_module(name: str, needed_by: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"{needed_by} needs {name.partition('.')[0]}. Install it, or paralleltrain[{extra}]."
        ) from error


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    if isinstance(value, str) and value.lower() in options:
        return value.lower()
    error = ValueError if isinstance(value, str) else TypeError
    raise error(f"{name} takes one of {', '.join(map(repr, options))}, not {value!r}.")


def member(modes: type[enum.Enum], name: str, value: Any) -> enum.Enum:
    if isinstance(value, modes):
        return value
    return modes(choice(name, value, [mode.value for mode in modes]))


def model(value: Any, advice: str = "") -> nn.Module:
    if not isinstance(value, nn.Module):
        got = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise TypeError(
            f"The model must be an instance of torch.nn.Module, not {got}. {advice}".strip()
        )
    return value


def has_values(module: nn.Module) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_meta:
            raise ValueError(
                f"{name} is on the meta device and has no values. Load or initialise it first."
            )


def function(name: str, value: Any, form: str) -> Any:
    if isinstance(value, type):
        raise TypeError(
            f"{name} takes a function {form}, not the class {value.__name__}. "
            f"Pass an instance, as in {name}({value.__name__}())."
        )
    if not callable(value):
        raise TypeError(f"{name} takes a function {form}, not a {type(value).__name__}.")
    return signature(name, value, form)


def signature(name: str, value: Any, form: str) -> Any:
    """Refuse a callable that cannot be called as `form`, such as "f(model, batch)"."""
    try:
        inspect.signature(value, follow_wrapped=False).bind(*re.findall(r"\w+", form)[1:])
    except TypeError as error:
        raise TypeError(f"{name} is called as {form}, which this one refuses: {error}.") from None
    except ValueError:  # Many built-in functions have no signature.
        pass
    return value


def describe(value: Any) -> str:
    """A short account of a value's form, for error messages."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"a {type(value).__name__} of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a mapping with keys {list(value)[:10]}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)} items"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence for the end of an error message, or nothing if no known word is close."""
    spellings = {each.lower(): each for each in known}
    close = difflib.get_close_matches(word[:200].lower(), spellings, 1, cutoff)
    return f" Did you mean {spellings[close[0]]}?" if close else ""


def check_batches(data: Any, name: str = "data") -> None:
    """Refuse what can be iterated, but does not yield batches."""
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        fix = "Wrap it: DataLoader(dataset, batch_size=64), or batch_size=None if it holds batches."
    elif isinstance(data, torch.Tensor | np.ndarray | Mapping):
        fix = "Pass a DataLoader, or a list of batches such as [(inputs, targets)] or [inputs]."
    elif hasattr(data, "train_dataloader") and not hasattr(data, "__iter__"):
        fix = "Call its setup('fit'), and pass its train_dataloader() or val_dataloader()."
    elif isinstance(data, str | bytes) or not (
        hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    ):
        fix = "Pass a DataLoader, a list or a generator." + " Call the function." * callable(data)
    else:
        return
    raise TypeError(f"{name} must be an iterable of batches, not {describe(data)}. {fix}")
