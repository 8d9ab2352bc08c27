"""What the user asked to have trained, and the checks that it can be."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paralleltrain import checks
from paralleltrain.embeddings.placements import TablePlacement
from paralleltrain.engine import pickling
from paralleltrain.engine.finite import count_not_finite
from paralleltrain.engine.resources import require_memory
from paralleltrain.engine.sparse.ids import tables_in
from paralleltrain.engine.splitting import Splitter
from paralleltrain.engine.state import parameters_in
from paralleltrain.errors import NotPicklableError
from paralleltrain.transport.wire import is_dense

# What a worker holds after importing torch and taking a step, less the code that workers share.
_PROCESS_BYTES = 200_000_000


@dataclass(frozen=True)
class Job:
    """The model and the user's functions, which travel together so that they stay connected."""

    model: nn.Module
    loss: Callable[..., Any] | None = None
    train_step: Callable[..., Any] | None = None
    eval_step: Callable[..., Any] | None = None
    predict_step: Callable[..., Any] | None = None
    batch_weight: Callable[..., Any] | None = None
    precision: str = "fp32"
    max_grad_norm: float | None = None
    table_placement: TablePlacement | None = None
    row_averaging: str = "all"
    #: Under full_batch, what splits each batch among the workers.
    splitter: Splitter | None = None
    #: The built-in step's, under fp16. Checkpoints number scalers in order, so it comes last.
    scaler: torch.amp.GradScaler | None = None

    @property
    def device(self) -> torch.device:
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        return next((each.device for each in tensors), torch.device("cpu"))

    def modules(self) -> list[nn.Module]:
        return list(self.named_roots().values())

    def named_roots(self) -> dict[str, nn.Module]:
        """The model, and the loss if it may have state of its own, as checkpoints name them."""
        roots = {"model": self.model, "loss": self.loss}
        return {name: root for name, root in roots.items() if isinstance(root, nn.Module)}

    def parameters(self) -> list[nn.Parameter]:
        return list(nn.ModuleList(self.modules()).parameters())

    def placed_tables(self) -> dict[str, nn.Parameter]:
        return tables_in(self.named_roots()) if self.table_placement else {}

    def frozen_addresses(self) -> set[int]:
        """Where the storages of the parameters without gradients begin."""
        frozen = (each for each in self.parameters() if not each.requires_grad and is_dense(each))
        return {each.untyped_storage().data_ptr() for each in frozen if type(each) is nn.Parameter}

    def parameter_names(self) -> dict[int, str]:
        """By the parameter's id."""
        return {
            id(parameter): name
            for prefix, root in (("loss", self.loss), ("", self.model))
            if isinstance(root, nn.Module)
            for name, parameter in root.named_parameters(prefix)
        }

    @contextlib.contextmanager
    def naming_what_fails_to_pickle(self, **others: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            suspects = {
                f"model.{f'{path}.' if path else ''}{name}": value
                for path, module in self.model.named_modules()
                for name, value in vars(module).items()
                if name != "_modules"
            }
            suspects |= {each.name: getattr(self, each.name) for each in fields(self)} | others
            culprit = next((n for n, value in suspects.items() if not _pickles(value)), "model")
            raise NotPicklableError(
                f"{culprit} cannot be pickled, so it cannot be sent to the workers ({error}). "
                "Remove what it holds or refers to, such as a lock, an open file or a generator, "
                "or create that on first use, or leave it out in __getstate__."
            ) from error


def optimizers_in(optimizer: Any) -> list[Optimizer]:
    """The one optimizer, or those of a dict."""
    return list(optimizer.values()) if isinstance(optimizer, Mapping) else [optimizer]


def check_model(job: Job) -> None:
    for root in job.modules():
        checks.has_values(root)
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            if tensor.requires_grad and not is_dense(tensor):
                raise ValueError(f"{name} is not a dense tensor. Make it dense, or freeze it.")
            if tensor.requires_grad and tensor.dtype is torch.float16 and job.scaler is not None:
                raise ValueError(
                    f"{name} is float16, in which a scaled gradient cannot be unscaled. Keep "
                    "trained weights in float32: precision('fp16') casts them as it computes."
                )


def check_optimizers(job: Job, optimizer: Any) -> None:
    own = {id(parameter) for parameter in job.parameters()}
    for each in optimizers_in(optimizer):
        if isinstance(each, torch.optim.LBFGS):
            raise ValueError(
                "LBFGS keeps a history of one replica's own steps, which averaging makes wrong. "
                "Use another optimizer."
            )
        held = parameters_in(each)
        if foreign := sum(id(parameter) not in own for parameter in held):
            raise ValueError(
                f"{foreign} of the {len(held)} parameters in the {type(each).__name__} optimizer "
                "do not belong to the model. Create the optimizer from this model's "
                "parameters(), after any change to its layers, or put all modules that it "
                "trains in one nn.ModuleDict."
            )


def check_own_step(job: Job, batches_per_step: int) -> None:
    """Refuse what a train_step, which calls backward itself, would leave undone."""
    if job.train_step is None:
        return
    if batches_per_step > 1:
        raise ValueError(
            "accumulate needs the built-in step, as a train_step updates the weights itself after "
            "each batch. Use loss(f), or give the train_step larger batches to go through in parts."
        )
    if job.precision == "fp16" and not pickling.contents_of(job).scalers:
        raise ValueError(
            "precision('fp16') needs loss scaling, and a train_step calls backward itself. Use a "
            "torch.amp.GradScaler in it, or precision('bf16'), which needs none."
        )


def check_finite(job: Job, optimizer: Any) -> None:
    """Sync rules subtract weights from weights, which only works for finite ones."""
    names, placed = job.parameter_names(), set(map(id, job.placed_tables().values()))
    for each in optimizers_in(optimizer):
        held = parameters_in(each)
        for parameter in (p for p in held if not nn.parameter.is_lazy(p) and id(p) not in placed):
            if parameter.requires_grad and count_not_finite(parameter):
                raise ValueError(
                    f"{names[id(parameter)]} holds values that are not finite, which only plain "
                    "averaging can train. Use large finite ones, or freeze it."
                )


def check_memory(
    job: Job, optimizer: Any, cpu_workers: int, workers: int, rule_copies: int
) -> None:
    """Refuse a job that would certainly get a worker killed for lack of memory.

    Args:
        rule_copies: The copies of the weights that a sync rule keeps for each worker.
    """

    placed = set(map(id, job.placed_tables().values()))

    def size(tensor: torch.Tensor) -> int:
        has_size = (
            is_dense(tensor) and not nn.parameter.is_lazy(tensor) and id(tensor) not in placed
        )
        return tensor.numel() * tensor.element_size() if has_size else 0

    parameters = job.parameters()
    trained = sum(size(parameter) for parameter in parameters if parameter.requires_grad)
    moments = sum(
        size(parameter) * (2 if "betas" in group else bool(group.get("momentum")))
        for each in optimizers_in(optimizer)
        for group in each.param_groups
        for parameter in group["params"]
        if parameter.requires_grad
    )
    shipped = sum(map(size, (*parameters, *job.model.buffers())))
    # A replica each, two staged copies and the caller's moments; gradients where they are local.
    tables = {n: each for n, each in tables_in(job.named_roots()).items() if size(each)}
    dense = trained - sum(size(each) for each in tables.values() if each.requires_grad)
    state = (trained + moments) * (workers + 2) + moments + dense * cpu_workers
    state += 3 * workers * rule_copies * dense  # The worker's own, and two staged.
    needed, purpose = (
        shipped + state + workers * _PROCESS_BYTES,
        f"Training this model on {workers} worker(s)",
    )
    if 2 * sum(map(size, tables.values())) <= shipped:
        return require_memory(needed, purpose)
    name, largest = max(tables.items(), key=lambda each: size(each[1]))
    require_memory(
        needed,
        f"{purpose}, each with a replica of {name} ({len(largest):,} x {largest.shape[1]:,}),",
        "Keep one copy of it, with table_placement(embeddings.HostDeviceMix()).",
    )


def _pickles(value: Any) -> bool:
    try:
        pickling.fingerprint(value)
    except Exception:
        return False
    return True
