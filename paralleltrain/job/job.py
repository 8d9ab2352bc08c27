"""What the user asked to have trained."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import nn

from paralleltrain.compat.modules import children_of, own_parameters
from paralleltrain.embeddings.ids import tables_in
from paralleltrain.embeddings.placements import TablePlacement
from paralleltrain.errors import NotPicklableError
from paralleltrain.input.splitting import Splitter
from paralleltrain.job.compiling.compiler import Compiler
from paralleltrain.job.ema import MovingAverage
from paralleltrain.kernels import fast_kernels
from paralleltrain.kernels.channels_last import channels_last_for
from paralleltrain.serialization import pickling
from paralleltrain.serialization.tensors import is_dense

_NOTHING = contextlib.nullcontext()


@dataclass(frozen=True)
class Job:
    """The model and the user's functions, which travel together so that they stay connected."""

    model: nn.Module
    loss: Callable[..., Any] | None = None
    train_step: Callable[..., Any] | None = None
    #: `f(model, batch, context)`, another framework's, gives the built-in step its loss. It may
    #: return None for a batch that it skips. See `steps.LossContext`.
    loss_step: Callable[..., Any] | None = None
    eval_step: Callable[..., Any] | None = None
    predict_step: Callable[..., Any] | None = None
    batch_weight: Callable[..., Any] | None = None
    transform_batch: Callable[..., Any] | None = None
    #: Of the built-in step's outputs: names and functions, by their keys.
    metrics: Mapping[str, Any] = field(default_factory=dict)
    precision: str = "fp32"
    max_grad_norm: float | None = None
    batches_per_step: int = 1
    table_placement: TablePlacement | None = None
    row_averaging: str = "all"
    #: Under full_batch, what splits each batch among the workers.
    splitter: Splitter | None = None
    #: The result must be a plain loop's, so what cannot be split trains in the driver.
    is_exact: bool = False
    #: Convolutions may run in channels-last order, where the user's code cannot tell.
    may_reorder: bool = False
    #: The networks and tensors that the optimizers train beside the model and the loss.
    outside: nn.Module = field(default_factory=nn.Module)
    compiler: Compiler | None = None
    ema: MovingAverage | None = None
    #: The built-in step's, under fp16. Checkpoints number scalers in order, so it comes last.
    scaler: torch.amp.GradScaler | None = None

    @property
    def device(self) -> torch.device:
        tensors = itertools.chain(self.model.parameters(), self.model.buffers())
        return next((each.device for each in tensors), torch.device("cpu"))

    def compiled_step(self, is_split: bool = False) -> contextlib.AbstractContextManager[None]:
        """The context for one training step, which workers share if it `is_split`."""
        if self.compiler is None:
            return _NOTHING
        return self.compiler.step(self.modules(), is_split)

    def fast_kernels(
        self, device: torch.device, weights: Sequence[torch.Tensor] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """For many steps or batches. The other modes keep the bits of torch's own kernels.

        Args:
            weights: Those that decide about matrix products, if not all of its own.
        """
        if not self.is_exact or device.type != "cpu":
            return _NOTHING
        return fast_kernels(self.parameters() if weights is None else weights)

    def fast_layout(self) -> contextlib.AbstractContextManager[Any]:
        """To enter for each batch, around its forward and backward pass."""
        # The compiler chooses its own layout, and would compile anew as this context came and went.
        reorders = self.may_reorder and self.compiler is None
        return channels_last_for(self.modules()) if reorders else _NOTHING

    def modules(self) -> list[nn.Module]:
        return list(self.named_roots().values())

    def named_roots(self) -> dict[str, nn.Module]:
        """The model, and what else has state of its own, as checkpoints name them."""
        roots = {"model": self.model, "loss": self.loss}
        if own_parameters(self.outside) or children_of(self.outside):
            roots["outside"] = self.outside
        roots["ema"] = self.ema
        return {name: root for name, root in roots.items() if isinstance(root, nn.Module)}

    def parameters(self) -> list[nn.Parameter]:
        return list(nn.ModuleList(self.modules()).parameters())

    def adopt(self, trained: Sequence[torch.Tensor]) -> None:
        """Put in `outside` those of them that only the user's functions refer to."""
        if not (foreign := self.lacks(trained)):
            return
        contents = pickling.contents_of(self, strict=False)
        own = set(map(id, nn.ModuleList(self.modules()).modules()))
        for network in (each for each in contents.networks if id(each) not in own):
            if held := foreign.keys() & map(id, network.parameters()):
                name = f"{type(network).__name__}{len(children_of(self.outside))}"
                self.outside.add_module(name, network)
                foreign = {key: each for key, each in foreign.items() if key not in held}
        loose = own_parameters(self.outside)
        for tensor in (each for each in contents.tensors if id(each) in foreign):
            loose[f"tensor{len(loose)}"] = tensor

    def lacks(self, tensors: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Those that are not among its parameters, by their ids."""
        own = set(map(id, self.parameters()))
        return {id(each): each for each in tensors if id(each) not in own}

    def placed_tables(self) -> dict[str, nn.Parameter]:
        return tables_in(self.named_roots()) if self.table_placement else {}

    def dense_gradient_size(self) -> int:
        """In elements, without sparse tables and lazy parameters."""
        tables = set(map(id, tables_in(self.named_roots()).values()))
        trained = (p for p in self.parameters() if p.requires_grad and id(p) not in tables)
        return sum(each.numel() for each in trained if not nn.parameter.is_lazy(each))

    def frozen_addresses(self) -> set[int]:
        """Where the storages of the parameters without gradients begin."""
        frozen = (each for each in self.parameters() if not each.requires_grad and is_dense(each))
        if self.ema is not None:
            moving = set(map(id, self.ema.parameters()))
            frozen = (each for each in frozen if id(each) not in moving)
        return {each.untyped_storage().data_ptr() for each in frozen if type(each) is nn.Parameter}

    def parameter_names(self) -> dict[int, str]:
        """By the parameter's id."""
        return {
            id(parameter): name
            for prefix, root in (("outside", self.outside), ("loss", self.loss), ("", self.model))
            if isinstance(root, nn.Module)
            for name, parameter in root.named_parameters(prefix)
        }

    @contextlib.contextmanager
    def naming_what_fails_to_pickle(self, **others: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            candidates = {
                f"model.{f'{path}.' if path else ''}{name}": value
                for path, module in self.model.named_modules()
                for name, value in vars(module).items()
                if name != "_modules"
            }
            for each in (
                each for each in fields(self) if inspect.isfunction(getattr(self, each.name))
            ):
                used = inspect.getclosurevars(getattr(self, each.name))
                held = {**used.nonlocals, **used.globals}.items()
                candidates |= {f"{each.name}'s variable {name}": v for name, v in held}
            candidates |= {each.name: getattr(self, each.name) for each in fields(self)} | others
            culprit = next((n for n, value in candidates.items() if not _pickles(value)), "model")
            raise NotPicklableError(
                f"{culprit} cannot be pickled, so it cannot be sent to the workers ({error}). "
                "Remove what it holds or refers to, such as a lock, an open file or a generator, "
                "or create that on first use, or leave it out in __getstate__."
            ) from error


@contextlib.contextmanager
def evaluating(*roots: nn.Module) -> Iterator[None]:
    """Put the modules in evaluation mode, and give each layer its own mode back afterwards."""
    modes = {module: module.training for root in roots for module in root.modules()}
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        # Through `train`, which some layers override, and then one by one, as it recurses.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)
        for module, training in modes.items():
            module.training = training


def _pickles(value: Any) -> bool:
    try:
        pickling.fingerprint(value)
    except Exception:
        return False
    return True
