"""Batches of sequences that hold about the same number of frames."""

import heapq
from collections.abc import Iterable, Iterator

import torch
from torch.utils.data import Sampler

from paralleltrain import checks

# Balancing a whole epoch at once would give the same batches in every epoch.
_BATCHES_BALANCED_TOGETHER = 8


class FrameBalancedSampler(Sampler[list[int]]):
    """A DataLoader's `batch_sampler`. Neighbouring batches get nearly equal total lengths.

    Workers take neighbouring batches, so none waits long for another.

    Args:
        lengths: Of each sequence in the data set, in frames or tokens.
        batch_size: Sequences in each batch but the last.
        minimum_batch_size: The last batch is dropped if it has fewer.
        generator: What shuffles; by default torch's global one.
    """

    def __init__(
        self,
        lengths: Iterable[int],
        batch_size: int,
        *,
        minimum_batch_size: int = 1,
        shuffle: bool = True,
        generator: torch.Generator | None = None,
    ) -> None:
        if not isinstance(lengths, Iterable):
            raise TypeError(f"lengths takes a number for each sequence, not {lengths!r}.")
        plain = lengths.tolist() if isinstance(lengths, torch.Tensor) else lengths
        self._lengths = [checks.whole_number("Each of the lengths", each, 0) for each in plain]
        self.batch_size = checks.whole_number("batch_size", batch_size, 1)
        least = checks.whole_number("minimum_batch_size", minimum_batch_size, 1, self.batch_size)
        self._shuffle = checks.flag("shuffle", shuffle)
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(f"generator takes a torch.Generator, not {type(generator).__name__}.")
        if generator is not None and not shuffle:
            raise ValueError("generator has no effect with shuffle=False. Leave one of them out.")
        self.generator = generator
        rest = len(self._lengths) % self.batch_size
        self._count = len(self._lengths) - (rest if rest < least else 0)
        if not self._count:
            raise ValueError(
                f"{len(self._lengths)} sequence(s) make no batch of at least {least}. "
                "Give more, or lower minimum_batch_size."
            )

    def __len__(self) -> int:
        return -(-self._count // self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        order = list(range(len(self._lengths)))
        if self._shuffle:
            order = torch.randperm(len(order), generator=self.generator, device="cpu").tolist()
        whole = len(order) - len(order) % self.batch_size
        window = _BATCHES_BALANCED_TOGETHER * self.batch_size
        for start in range(0, whole, window):
            yield from self._balanced(order[start : min(start + window, whole)])
        if self._count > whole:
            yield order[whole:]

    def _balanced(self, indices: list[int]) -> list[list[int]]:
        """Longest first, each goes to the lightest batch that has room."""
        batches: list[list[int]] = [[] for _ in range(len(indices) // self.batch_size)]
        lightest = [(0, number) for number in range(len(batches))]
        for index in sorted(indices, key=self._lengths.__getitem__, reverse=True):
            frames, number = heapq.heappop(lightest)
            batches[number].append(index)
            if len(batches[number]) < self.batch_size:
                heapq.heappush(lightest, (frames + self._lengths[index], number))
        if not self._shuffle:
            return batches
        # The first holds the longest sequence, which would always go to the same worker.
        order = torch.randperm(len(batches), generator=self.generator, device="cpu")
        return [batches[number] for number in order.tolist()]
