"""Moving the user's weights and their moments into shared memory, for workers to step in place."""

from typing import Any

import torch

from paralleltrain.compat.openmp import on_one_thread
from paralleltrain.compat.tensor_internals import has_other_views
from paralleltrain.launch.pool import Pool
from paralleltrain.state.layout import Entry
from paralleltrain.state.model_state import PARAMETER, Key, only
from paralleltrain.state.shared_weights import SharedWeights, WeightLayout
from paralleltrain.state.train_state import TrainState
from paralleltrain.sync.stepping import slices
from paralleltrain.system.resources import require_memory
from paralleltrain.system.shared_memory import Block


def trained_entries(state: TrainState) -> tuple[tuple[Entry, ...], list[torch.Tensor]]:
    """In the order of the optimizers' groups, with the parameters themselves."""
    keys = {id(each): key for key, each in only(state.model_state.scan(), PARAMETER).items()}
    trained = [each for *_, each in state.model_state.held_parameters() if each.requires_grad]
    return tuple(Entry.of(keys[id(each)], each) for each in trained), trained


class LentWeights:
    """The user's tensors stay the same objects, and only their memory moves.

    One that the user holds another view of keeps its memory, and is copied in and out instead.
    """

    def __init__(self, state: TrainState, pool: Pool) -> None:
        self._state, self._pool = state, pool
        layout, self._weights = self._wanted(), trained_entries(state)[1]
        require_memory(layout.size, "Sharing the weights and their gradients")
        # Sparse, so that the tensors' old memory is freed about as fast as the new is taken.
        self.layout = layout._replace(block=pool.file.allocate(layout.size, is_sparse=True))
        memory = pool.file.map_retained(self.layout.block)
        pool.objects.resident = self.layout.block, memory.ctypes.data
        self._shared = SharedWeights(self.layout, memory)
        #: For each weight, its place and those of its moments.
        self._places = list(zip(*map(self._shared.views, range(1 + layout.moments)), strict=True))
        self._average_places = self._shared.averages()

    def fits(self) -> bool:
        is_same = list(map(id, trained_entries(self._state)[1])) == list(map(id, self._weights))
        return is_same and self._wanted()[1:] == self.layout[1:]

    @torch.no_grad()
    def take_in(self) -> None:
        """Whatever the user has replaced since the last segment."""
        counts = []
        for average, place in self._averages():
            _move_in(average, place)
        for weight, places, (states, names) in self._each():
            state = states.get(weight, {})
            _move_in(weight, places[0])
            has_moments = bool(names) and state.get(names[0]) is not None
            for name, place in zip(names if has_moments else (), places[1:], strict=False):
                _move_in(state[name], place)
            counts.append(int(state.get("step", 1)) if has_moments else 0)
        for places, count, before in zip(self._places, counts, self._counts, strict=True):
            for place in places[1:] if before and not count else ():
                place.zero_()
        self._shared.begin(counts)

    @torch.no_grad()
    def commit(self, half: int) -> None:
        """Finish that half's step for any worker that has not, and bring the optimizers along."""
        for rank in range(self.layout.workers):
            self._shared.step_slice(half, rank)
        counts = self._shared.counts(half)
        self._shared.begin(counts)
        for (weight, places, (states, names)), count in zip(self._each(), counts, strict=True):
            _copy_out(weight, places[0])
            if not count or not names:
                continue
            state = states[weight]
            if len(names) == 2:
                state["step"] = torch.as_tensor(state.get("step", 0.0)).fill_(count)
            for name, place in zip(names, places[1:], strict=False):
                if state.get(name) is None:
                    state[name] = _alias(place)
                _copy_out(state[name], place)
        for average, place in self._averages():
            _copy_out(average, place)
        torch.autograd.graph.increment_version(self._weights)

    def close(self) -> None:
        self._pool.objects.resident = None
        for weight, places in zip(self._weights, self._places, strict=True):
            states = (each.state.get(weight, {}) for each in self._state.optimizers)
            own = [weight, *(each for state in states for each in state.values())]
            addresses = {each.data_ptr() for each in places}
            for each in filter(torch.is_tensor, own):
                if each.data_ptr() in addresses and not has_other_views(each):
                    each.data = each.data.clone()
        for average, place in self._averages():
            if average.data_ptr() == place.data_ptr() and not has_other_views(average):
                average.data = average.data.clone()
        del self._places, self._average_places, self._shared
        self._pool.file.release(self.layout.block)

    @property
    def _counts(self) -> list[int]:
        return self._shared.counts(0)

    def _averages(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each moving average of these weights, with its place."""
        ema = self._state.job.ema
        own = {} if ema is None else ema.tensors
        return [(own[key[2]], at) for key, at in self._average_places.items() if key[2] in own]

    def _average_keys(self) -> tuple[Key | None, ...]:
        state = self._state
        if state.job.ema is None:
            return ()
        keys = {id(each): key for key, each in only(state.model_state.scan(), PARAMETER).items()}
        averages = state.job.ema.by_source(state.job.model)
        return tuple(keys.get(id(averages.get(id(each)))) for each in trained_entries(state)[1])

    def _each(self) -> Any:
        """Each weight with its places, its optimizer's states, and the names of its moments."""
        owners = [
            (optimizer.state, _moments(optimizer, group, self.layout.moments))
            for optimizer in self._state.optimizers
            for group in optimizer.param_groups
            for each in group["params"]
            if each.requires_grad
        ]
        return zip(self._weights, self._places, owners, strict=True)

    def _wanted(self) -> WeightLayout:
        groups = [(each, g) for each in self._state.optimizers for g in each.param_groups]
        return WeightLayout(
            block=Block(0, 0),
            entries=trained_entries(self._state)[0],
            group_sizes=tuple(sum(p.requires_grad for p in g["params"]) for _, g in groups),
            moments=max(len(_moments(*each, 0)) for each in groups),
            workers=self._pool.size,
            averages=self._average_keys(),
        )


def _moments(optimizer: torch.optim.Optimizer, group: dict[str, Any], room: int) -> tuple[str, ...]:
    """SGD keeps its momentum while a schedule has turned that off, if there is `room`."""
    if isinstance(optimizer, torch.optim.SGD):
        return slices.MOMENTS[slices.MOMENTUM if group["momentum"] or room else slices.PLAIN]
    return slices.MOMENTS[slices.ADAM]


def _alias(place: torch.Tensor) -> torch.Tensor:
    """With a storage of its own, so that `has_other_views` counts only the user's."""
    return torch.from_numpy(place.numpy())


def _move_in(tensor: torch.Tensor, place: torch.Tensor) -> None:
    if tensor.data_ptr() != place.data_ptr():
        place.copy_(tensor)
        if not has_other_views(tensor):
            tensor.data = _alias(place)


def _copy_out(tensor: torch.Tensor, place: torch.Tensor) -> None:
    if tensor.data_ptr() != place.data_ptr():
        with on_one_thread():
            tensor.copy_(place)
