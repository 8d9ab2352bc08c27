"""What the user asked to have trained, and the checks that it can be."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from paralleltrain.engine import pickling
from paralleltrain.engine.finite import count_not_finite
from paralleltrain.engine.resources import require_memory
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

    def modules(self) -> list[nn.Module]:
        return list(self.named_roots().values())

    def named_roots(self) -> dict[str, nn.Module]:
        """The model, and the loss if it may have state of its own, as checkpoints name them."""
        roots = {"model": self.model, "loss": self.loss}
        return {name: root for name, root in roots.items() if isinstance(root, nn.Module)}

    def parameters(self) -> list[nn.Parameter]:
        return list(nn.ModuleList(self.modules()).parameters())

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
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            if nn.parameter.is_lazy(tensor):
                raise ValueError(
                    f"{name} belongs to a lazy layer that has no shape yet. "
                    "Call the model on one batch first."
                )
            if tensor.is_meta:
                raise ValueError(
                    f"{name} is on the meta device and has no values. Load or initialise it first."
                )
            if tensor.requires_grad and not is_dense(tensor):
                raise ValueError(f"{name} is not a dense tensor. Make it dense, or freeze it.")


def check_optimizers(job: Job, optimizer: Any) -> None:
    own = {id(parameter) for parameter in job.parameters()}
    for each in optimizers_in(optimizer):
        if isinstance(each, torch.optim.LBFGS):
            raise ValueError(
                "LBFGS keeps a history of one replica's own steps, which averaging makes wrong. "
                "Use another optimizer."
            )
        held = [parameter for group in each.param_groups for parameter in group["params"]]
        if foreign := sum(id(parameter) not in own for parameter in held):
            raise ValueError(
                f"{foreign} of the {len(held)} parameters in the {type(each).__name__} optimizer "
                "do not belong to the model. Create the optimizer from this model's "
                "parameters(), after any change to its layers, or put all modules that it "
                "trains in one nn.ModuleDict."
            )


def check_finite(job: Job, optimizer: Any) -> None:
    """Sync rules subtract weights from weights, which only works for finite ones."""
    names = job.parameter_names()
    for each in optimizers_in(optimizer):
        for parameter in (p for group in each.param_groups for p in group["params"]):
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

    def size(tensor: torch.Tensor) -> int:
        return tensor.numel() * tensor.element_size() if is_dense(tensor) else 0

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
    state = (trained + moments) * (workers + 2) + moments + trained * cpu_workers
    state += 3 * workers * rule_copies * trained  # The worker's own, and two staged.
    require_memory(
        shipped + state + workers * _PROCESS_BYTES, f"Training this model on {workers} worker(s)"
    )


def _pickles(value: Any) -> bool:
    try:
        pickling.fingerprint(value)
    except Exception:
        return False
    return True
