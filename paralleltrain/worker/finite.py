"""Keeping one worker's infinities and NaNs from the others."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from paralleltrain.compat.modules import own_buffers
from paralleltrain.compat.tensor_internals import norm_of_each, sparse_parts, write_count
from paralleltrain.errors import NotFiniteError
from paralleltrain.job.job import Job
from paralleltrain.metrics.late import later, now, read_later
from paralleltrain.serialization.pickling import SHARED_BUFFER_BYTES
from paralleltrain.serialization.tensors import count_not_finite, has_finite_sum, is_dense
from paralleltrain.state.model_state import Key

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ADVICE = (
    "Nothing was shared from this step. Lower the learning rate, clip gradients, or look for a bad "
    "batch; a train_step may also skip optimizer.step()."
)


class Verdict(NamedTuple):
    """Of a check that the device makes in its own time."""

    #: A boolean on the device.
    has_failed: torch.Tensor
    #: What is wrong, or None. It is `Late`.
    message: Any

    def check(self) -> None:
        """This waits for the device to get there."""
        if (message := now(self.message)) is not None:
            raise NotFiniteError(f"{message} {_ADVICE}")


#: What to say if a tensor fails, and the name to say that of.
_Suspect = tuple[str, str, torch.Tensor]
_PARAMETER, _BUFFER = "The parameter {} is no longer finite.", "The buffer {} is no longer finite."
_GRADIENT = "The gradient of {} is not finite."


class FiniteCheck:
    """Values that were not finite from the start, such as a mask's, are let be.

    A buffer may hold infinities on purpose, unless it is a running mean or variance.
    """

    def __init__(self, weights: Mapping[Key, torch.Tensor], job: Job) -> None:
        self._weights = weights
        self._names = job.parameter_names()
        self._tables = [
            (path, own_buffers(module))
            for prefix, root in job.named_roots().items()
            for path, module in root.named_modules(prefix="" if prefix == "model" else prefix)
            if own_buffers(module)
        ]
        #: Each buffer's NaNs at the start, and whether it had no infinity either.
        buffers = dict(self._float_buffers())
        self._buffers = dict.fromkeys(buffers, (0, True))
        for name, each in () if _are_finite(buffers.values()) else buffers.items():
            if not has_finite_sum(each):
                self._buffers[name] = int(each.isnan().sum()), False
        self._versions: dict[str, tuple[int, int]] = {}
        are_finite = _are_finite(weights.values())
        self._allowed = {k: 0 if are_finite else count_not_finite(w) for k, w in weights.items()}

    def check_weights(self, flat_buffers: Iterable[torch.Tensor]) -> None:
        """`flat_buffers` hold the weights, and are quicker to read than each of them."""
        if _are_finite(flat_buffers):
            return
        for key, weight in self._weights.items():
            if count_not_finite(weight) > self._allowed[key]:
                raise NotFiniteError(f"{_PARAMETER.format(self._names[id(weight)])} {_ADVICE}")

    def check_buffers(self, flat_buffers: Iterable[torch.Tensor] | None = None) -> None:
        """Without `flat_buffers`, a large one is read only if torch has written to it."""
        if flat_buffers is not None and _are_finite(flat_buffers):
            return
        for name, each in self._written_buffers():
            if count_not_finite(each):
                nans, was_finite = self._buffers.get(name, (0, False))
                if _is_statistic(name, was_finite) or int(each.isnan().sum()) > nans:
                    raise NotFiniteError(f"{_BUFFER.format(name)} {_ADVICE}")

    def watch_weights(self, weights: Mapping[Key, torch.Tensor]) -> Verdict | None:
        """Like `check_buffers` and then `check_weights`, without a wait."""
        suspects, flags = [], []
        for key, each in weights.items():
            if allowed := self._allowed[key]:
                failed = each.isfinite().logical_not().sum() > allowed
                flags.append((_PARAMETER, self._names[id(each)], failed))
            else:
                suspects.append((_PARAMETER, self._names[id(each)], each))
        return self._watch([], suspects, flags)

    def watch_gradients(self, weights: Iterable[torch.Tensor]) -> Verdict | None:
        """Like `check_gradients` and then `check_buffers`, without a wait."""
        pairs = ((self._names[id(each)], each.grad) for each in weights)
        return self._watch([(_GRADIENT, n, each) for n, each in pairs if each is not None], [], [])

    def _watch(
        self, first: list[_Suspect], last: list[_Suspect], counted: list[_Suspect]
    ) -> Verdict | None:
        """`counted` have flags in place of their values. Buffers come between the others."""
        others: list[_Suspect] = []
        for name, each in self._written_buffers():
            nans, was_finite = self._buffers.get(name, (0, False))
            if nans:
                counted.append((_BUFFER, name, each.isnan().sum() > nans))
            else:
                (first if _is_statistic(name, was_finite) else others).append((_BUFFER, name, each))
        finite, flags = first + last, [each[2].reshape(1) for each in counted]
        if others:
            flags.insert(0, _largest([each[2] for each in others]).isnan())
        if finite:
            flags.insert(0, _largest([each[2] for each in finite]).isfinite().logical_not())
        if not flags:
            return None
        device = next((each.device for each in flags if not each.is_cpu), flags[0].device)
        joined = torch.cat([each.to(device) for each in flags])
        words = [each[:2] for each in (*finite, *others, *counted)]  # Not the gradients.
        return Verdict(joined.any(), later(_first_failure, words, read_later(joined)))

    def _written_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, each in self._float_buffers():
            if each.nbytes >= SHARED_BUFFER_BYTES:
                if self._versions.get(name) == (version := (id(each), write_count(each))):
                    continue
                self._versions[name] = version
            yield name, each

    def _float_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        for path, table in self._tables:
            for name, each in table.items():
                is_float = each is not None and each.dtype in _FLOATS
                if is_float and type(each) is torch.Tensor and is_dense(each):
                    yield f"{path}.{name}".lstrip("."), each

    def check_gradients(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            gradient = weight.grad
            if gradient is not None and (gradient.is_sparse or not has_finite_sum(gradient)):
                self.check_gradient(weight, gradient)

    def check_gradient(self, weight: torch.Tensor, gradient: torch.Tensor) -> None:
        if count_not_finite(sparse_parts(gradient)[1] if gradient.is_sparse else gradient):
            raise NotFiniteError(f"{_GRADIENT.format(self._names[id(weight)])} {_ADVICE}")


def _is_statistic(name: str, was_finite: bool) -> bool:
    return was_finite and name.endswith(("_mean", "_var"))


def _first_failure(words: list[tuple[str, str]], flags: list[bool]) -> str | None:
    if True not in flags:
        return None
    text, name = words[flags.index(True)]
    return text.format(name)


def _are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """With one wait for all that lie on a device. False may also mean that a sum overflows."""
    on_device = []
    for each in tensors:
        if not each.is_cpu and type(each) in (torch.Tensor, torch.nn.Parameter):
            on_device.append(each)
        elif not has_finite_sum(each):
            return False
    return not on_device or bool(_largest(on_device).isfinite().all())


@torch.no_grad()
def _largest(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each one's largest magnitude, or NaN if it has one, by a few kernels for them all."""
    device = next((each.device for each in tensors if not each.is_cpu), tensors[0].device)
    kinds: dict[Any, dict[int, torch.Tensor]] = defaultdict(dict)
    found = {}
    for place, each in enumerate(tensors):
        each = sparse_parts(each)[1] if each.is_sparse else each
        if each.numel() and (each.dtype in _FLOATS or each.is_complex()):
            kinds[each.dtype, each.device][place] = each
        else:
            found[place] = torch.zeros((), device=device)
    for (_, home), members in kinds.items():
        norms = norm_of_each(list(members.values()), math.inf)
        moved = norms if home == device else [each.to(device) for each in norms]
        found.update(zip(members, moved, strict=True))
    return torch.stack([found[place] for place in range(len(tensors))])
