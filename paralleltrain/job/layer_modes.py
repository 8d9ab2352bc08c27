"""Which layers train in training mode."""

from collections.abc import Iterator, Sequence

from torch import nn
from torch.optim import Optimizer

from paralleltrain.optim.groups import parameters_in


def enter_training_mode(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """As `model.train()`, but for layers that the user has put in evaluation mode on purpose.

    Those are the ones in evaluation mode within a model in training mode. A pretrained network is
    the exception, as `from_pretrained` leaves it so, and whatever is built around it does not.
    """
    if not model.training:
        model.train()
        return
    for parent, network in list(_evaluating_within(model)):
        if _is_from(parent, "peft", "PeftModel", "BaseTuner"):
            # PEFT adds its layers in training mode, so only the user can have switched those.
            added = [m for m in network.modules() if _is_from(m, "peft", "BaseTunerLayer")]
            if not added or any(each.training for each in added):
                network.train()
        elif _is_from(network, "transformers", "PreTrainedModel"):
            trained = {id(each) for each in parameters_in(*optimizers) if each.requires_grad}
            if not trained.isdisjoint(map(id, network.parameters())):
                frozen = [each for each in network.modules() if _is_frozen_norm(each, trained)]
                network.train()
                for each in frozen:
                    each.eval()


def _evaluating_within(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The outermost modules in evaluation mode, each after its parent."""
    for child in module.children():
        yield from _evaluating_within(child) if child.training else [(module, child)]


def _is_from(module: nn.Module, package: str, *names: str) -> bool:
    return any(
        each.__name__ in names and each.__module__.startswith(f"{package}.")
        for each in type(module).__mro__
    )


def _is_frozen_norm(module: nn.Module, trained: set[int]) -> bool:
    if module.training or not getattr(module, "track_running_stats", False):
        return False
    weights = set(map(id, module.parameters()))
    return bool(weights) and trained.isdisjoint(weights)
