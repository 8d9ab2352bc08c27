"""Tables in host memory. The driver's own tensors move there, so that there is no second copy."""

import torch

from paralleltrain.config.tables import Table
from paralleltrain.driver.embeddings.manager import TableManager
from paralleltrain.embeddings.access import SHORTAGE_ADVICE, Access, Spec, sizes_in_words
from paralleltrain.embeddings.journal import Journal
from paralleltrain.launch.pool import Pool
from paralleltrain.serialization.tensors import tensor_bytes
from paralleltrain.system.resources import require_memory
from paralleltrain.system.shared_memory import Block, SharedFile


class HostTableManager(TableManager):
    _file: SharedFile

    def start(self, pool: Pool) -> None:
        super().start(pool)
        self._file, self._is_mirrored = pool.file, pool.placement.listening is not None
        #: By the address of the tensor that lies in it.
        self._blocks: dict[int, Block] = {}
        self._journals: list[tuple[Block, Journal] | None] = []

    def access(self, is_for_training: bool) -> Access:
        return Access(
            self._specs,
            self._cache_rows,
            is_for_training,
            blocks=[[self._blocks[each.data_ptr()] for each in parts] for parts in self._parts],
            journals=[each and each[0] for each in self._journals],
        )

    def commit(self, committed: int, is_cut_short: bool) -> None:
        for journal, parts in zip(self._journals, self._parts, strict=True):
            if journal is not None:
                journal[1].undo_after(committed, parts)
        super().commit(committed, is_cut_short)
        self._note_copies(are_stale=is_cut_short)

    def close(self) -> None:
        super().close()
        self._blocks, self._journals = {}, []

    @property
    def _cache_rows(self) -> int | None:
        assert self._job.table_placement is not None
        return self._job.table_placement.vocab_cache_size

    def _publish(self) -> None:
        addresses = (each.data_ptr() for parts in self._parts for each in parts)
        self._blocks = {each: self._blocks[each] for each in addresses}
        self._journals = [self._new_journal(each) if each.update else None for each in self._specs]
        self._note_copies(are_stale=True)

    def _note_copies(self, are_stale: bool) -> None:
        for block in self._blocks.values() if are_stale else ():
            self._file.note_rewritten(block)
        if self._is_mirrored or self._cache_rows:
            self._checksums = self._read_checksums()

    def _parts_of(self, table: Table) -> list[torch.Tensor]:
        """Any that are not in shared memory move there."""
        parts = table.parts(lambda _, value: self._allocate(table.spec)[1].fill_(value))
        for part in parts:
            if not self._is_shared(part):
                block, shared = self._allocate(table.spec)
                self._file.write(block.offset, tensor_bytes(part).data)
                part.data = shared
        return [each.detach() for each in parts]

    def _is_shared(self, tensor: torch.Tensor) -> bool:
        block = self._blocks.get(tensor.data_ptr())
        return block is not None and self._file.is_retained(block) and tensor.is_contiguous()

    def _allocate(self, spec: Spec) -> tuple[Block, torch.Tensor]:
        require_memory(spec.part_bytes, f"Each part of {sizes_in_words([spec])}", SHORTAGE_ADVICE)
        block = self._file.allocate(spec.part_bytes)
        tensor = spec.part_in(self._file.map_retained(block))
        self._blocks[tensor.data_ptr()] = block
        return block, tensor

    def _new_journal(self, spec: Spec) -> tuple[Block, Journal]:
        block = self._file.allocate(Journal.size(spec), is_sparse=True)
        journal = Journal(self._file.map_retained(block), spec)
        journal.clear()
        return block, journal
