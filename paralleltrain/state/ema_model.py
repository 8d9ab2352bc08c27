"""`wrapper.ema_model`: a copy of the user's model that has the moving averages for weights."""

from typing import Any

import torch
from torch import nn

from paralleltrain.compat.modules import own_buffers, own_parameters
from paralleltrain.compat.tensor_internals import write_count
from paralleltrain.job.job import Job
from paralleltrain.serialization.copying import copy_model
from paralleltrain.serialization.pickling import SHARED_BUFFER_BYTES
from paralleltrain.serialization.tensors import is_dense
from paralleltrain.state.model_state import can_overwrite


class EmaModel:
    """It is made when it is first asked for. Its trained weights are the averages themselves."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._copy: nn.Module | None = None
        self._form: list[Any] = []
        #: For each large tensor of the model, its address and version when it was last copied.
        self._versions: dict[tuple[str, str], tuple[int, int]] = {}
        #: Training or a checkpoint has changed the model since the last `refresh`.
        self.is_stale = True
        #: The copy's averaged tensors, each with its average and its version as we left it.
        self._shown: list[tuple[torch.Tensor, torch.Tensor, int]] = []

    @torch.no_grad()
    def get(self) -> nn.Module:
        average, model = self._job.ema, self._job.model
        assert average is not None
        self.take_writes()
        average.follow(model)
        if not average.begun.item():  # It follows whatever the user loads before training.
            for each, (table, key) in average.pairs(model):
                each.copy_(table[key])
            self.is_stale = True
        if self._copy is None or self._form != _form_of(model):
            self._copy, self._form, self._versions = copy_model(model).eval(), _form_of(model), {}
            for each in self._copy.parameters():
                each.grad, each.requires_grad = None, False
            self.is_stale = True
        self.refresh()
        return self._copy

    @torch.no_grad()
    def refresh(self) -> None:
        """For a user who holds on to it. One with other layers than the model stays as it is."""
        average, model = self._job.ema, self._job.model
        if not self.is_stale or self._copy is None or self._form != _form_of(model):
            return
        assert average is not None
        self.is_stale, averages = False, average.by_source(model)
        shown: list[tuple[Any, torch.Tensor]] = []
        for (path, module), twin in zip(model.named_modules(), self._copy.modules(), strict=True):
            for own in (own_parameters, own_buffers):
                for key, source in own(module).items():
                    if source is not None and not nn.parameter.is_lazy(source):
                        self._take(own(twin), (path, key), source, averages.get(id(source)))
                        if id(source) in averages:
                            shown.append((own(twin)[key], averages[id(source)]))
        self._shown = [(each, behind, write_count(each)) for each, behind in shown]

    def take_writes(self) -> None:
        """Have the averages go on from what the user has loaded into the copy."""
        if self.is_stale or all(write_count(each) == count for each, _, count in self._shown):
            return
        assert self._job.ema is not None
        with torch.no_grad():
            for each, behind, count in self._shown:
                if each is not behind and write_count(each) != count:
                    behind.copy_(each)
            self._job.ema.begun.fill_(1)
        self._shown = [(each, behind, write_count(each)) for each, behind, _ in self._shown]

    def _take(
        self, table: dict[str, Any], name: tuple[str, str], source: torch.Tensor, average: Any
    ) -> None:
        key, is_parameter = name[1], isinstance(source, nn.Parameter)
        if average is not None and is_parameter and average.dtype is source.dtype:
            table[key] = average
            return
        if average is None and is_dense(source) and source.nbytes >= SHARED_BUFFER_BYTES:
            version = source.data_ptr(), write_count(source)
            if self._versions.get(name) == version:
                return
            self._versions[name] = version
        value, current = (source if average is None else average).detach(), table[key]
        if is_dense(source) and can_overwrite(current, source):
            current.copy_(value)
        else:
            value = value.to(source.dtype, copy=True)
            table[key] = nn.Parameter(value, False) if is_parameter else value


def _form_of(model: nn.Module) -> list[Any]:
    layers = model.named_modules()
    return [(path, type(m), [*own_parameters(m), *own_buffers(m)]) for path, m in layers]
