"""Where the best and the latest weights are kept."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import nn

from paralleltrain import checks
from paralleltrain.checkpoint import locations
from paralleltrain.checkpoint import weights as stored
from paralleltrain.errors import CheckpointError
from paralleltrain.system import urls


class ModelSaver(ABC):
    """Keeps two sets of weights, named "best" and "latest". Subclass it for another store."""

    @abstractmethod
    def save(self, name: str, weights: Mapping[str, Any], epoch: int, score: float) -> None:
        """Keep a `state_dict`. It is a copy, which nothing changes later."""

    @abstractmethod
    def load(self, name: str) -> Mapping[str, Any] | None:
        """What was saved last under this name, if anything was."""

    def load_best(self, model: nn.Module) -> nn.Module:
        """Copy the best weights into `model`, and return it."""
        return self._load_into(model, "best")

    def load_latest(self, model: nn.Module) -> nn.Module:
        """Copy the weights that `save_last_model(True)` keeps into `model`, and return it."""
        return self._load_into(model, "latest")

    def _load_into(self, model: nn.Module, name: str) -> nn.Module:
        checks.model(model, f"load_{name} takes the model to load into.")
        weights = self.load(name)
        if weights is None:
            when = "an epoch has been scored" if name == "best" else "save_last_model(True) is set"
            raise CheckpointError(f"{self!r} has no {name} model. One is saved once {when}.")
        stored.refuse(f"The {name} model of {self!r}", stored.differences(weights, model))
        stored.load_into(model, weights)
        return model


class InMemoryModelSaver(ModelSaver):
    """Keeps the weights in this process's memory. It is the default."""

    def __init__(self) -> None:
        self._saved: dict[str, Mapping[str, Any]] = {}

    def __repr__(self) -> str:
        return "InMemoryModelSaver()"

    def save(self, name: str, weights: Mapping[str, Any], epoch: int, score: float) -> None:
        self._saved[name] = weights

    def load(self, name: str) -> Mapping[str, Any] | None:
        return self._saved.get(name)


class LocalFileModelSaver(ModelSaver):
    """Writes `best_model.safetensors` and `latest_model.safetensors`, each in one step.

    Despite its name, it also takes a URL, such as "s3://bucket/models".
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = urls.folder_or_url("directory", directory)

    def __repr__(self) -> str:
        return f"LocalFileModelSaver({str(self._directory)!r})"

    def save(self, name: str, weights: Mapping[str, Any], epoch: int, score: float) -> None:
        with locations.writing(self._path(name)) as file:
            stored.save(file, weights, epoch=epoch, score=score)

    def load(self, name: str) -> Mapping[str, Any] | None:
        if not locations.exists(self._path(name)):
            return None
        with locations.reading(self._path(name)) as file:
            return stored.load(file)

    def _path(self, name: str) -> urls.Location:
        return self._directory / f"{name}_model.safetensors"
