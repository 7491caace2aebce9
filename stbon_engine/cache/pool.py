"""Reference-counted blocks of slots."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

from stbon_engine.cache.storage import Buffer

_FREE = b"\x01"
_SHORTEST_RUN = 64
_LEAST_BYTES = 2**25
_LEAST_CPU_BYTES = 2**30
_DOUBLED_BYTES = 2**30
_WORTH_RETURNING = 2**28


class BlockPool:
    """A block is free once no sequence uses it and the prefix cache does not keep it.

    A pool with no buffers only counts, for a cache whose memory is elsewhere.
    """

    def __init__(self, block_size: int, buffers: Sequence[Buffer], slot_bytes: int = 0) -> None:
        self.block_size, self.buffers = block_size, buffers
        self.block_bytes = block_size * (slot_bytes + sum(each.slot_bytes for each in buffers))
        self.users: list[int] = []
        self._keepers: list[int] = []
        self._free = bytearray()
        self.taken = 0
        """Blocks that are used or kept."""
        self.used = 0
        self._on_cpu = all(buffer.tensor.is_cpu for buffer in buffers)

    @property
    def capacity(self) -> int:
        return len(self._free)

    @property
    def held_bytes(self) -> int:
        """A CPU's pages take memory only once they are written."""
        return (len(self.users) if self._on_cpu else self.capacity) * self.block_bytes

    def allocate(self, count: int, after: int = -1) -> list[int]:
        """The lowest free blocks, so that the pool can shrink. There must be enough of them.

        A prompt's are one run if they can be, which a CPU reads in place.
        """
        free, start = self._free, -1
        if count * self.block_size >= _SHORTEST_RUN:
            run = _FREE * count
            start = after + 1 if free.startswith(run, after + 1) else free.find(run)
        blocks = []
        for _ in range(count):
            blocks.append(start := free.index(_FREE, max(start, 0)))
            free[start] = 0
        if (unseen := start + 1 - len(self.users)) > 0:
            self.users += [0] * unseen
            self._keepers += [0] * unseen
        self.taken += count
        self.share(blocks)
        return blocks

    def share(self, blocks: Iterable[int]) -> None:
        users = self.users
        for block in blocks:
            self.used += not users[block]
            users[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        users = self.users
        for block in blocks:
            users[block] -= 1
            if not users[block]:
                self.used -= 1
                self._free_if_unwanted(block)

    def blocks_of(self, slots: NDArray[np.generic]) -> list[int]:
        return np.unique(slots.astype(np.int64) // self.block_size).tolist()

    def is_shared(self, block: int) -> bool:
        return self.users[block] + self._keepers[block] > 1

    def keep(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._keepers[block] += 1

    def forget(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._keepers[block] -= 1
            self._free_if_unwanted(block)

    def grow(self, count: int, budget: int) -> None:
        """Make room for `count` more blocks, and for some to spare if the memory is there."""
        needed = self.taken + count
        # Growing by single blocks would copy the pool at every step.
        roomy = min(self._with_room(needed), max(budget // self.block_bytes, needed + needed // 16))
        if roomy > needed:
            with suppress(MemoryError, torch.OutOfMemoryError):
                self._resize(roomy)
                return
        self._resize(needed)

    def trim(self) -> None:
        """Give memory back, if that is half of it or more."""
        end = self._free.rfind(0) + 1
        blocks = min(self._with_room(end), self.capacity) if end else 0
        if self.held_bytes > 2 * (end if self._on_cpu else blocks) * self.block_bytes:
            del self.users[end:], self._keepers[end:]
            self._resize(blocks)

    def _free_if_unwanted(self, block: int) -> None:
        if not (self.users[block] or self._keepers[block]):
            self._free[block] = 1
            self.taken -= 1

    def _with_room(self, blocks: int) -> int:
        """Growth copies the pool, so it must be rare. On a CPU, spare room is only addresses."""
        if not self.buffers:
            return 2 * blocks
        if self._on_cpu:
            return max(4 * blocks, _LEAST_CPU_BYTES // self.block_bytes)
        spare = blocks if blocks * self.block_bytes < _DOUBLED_BYTES else blocks // 2
        return max(blocks + spare, _LEAST_BYTES // self.block_bytes)

    def _resize(self, blocks: int) -> None:
        is_large = self.capacity * self.block_bytes > _WORTH_RETURNING
        del self._free[blocks:]
        written = (self._free.rfind(0) + 1) * self.block_size
        for buffer in self.buffers:  # One by one, so that the pool is never held twice.
            buffer.resize(blocks * self.block_size, keep=written)
        self._free += _FREE * (blocks - self.capacity)
        if is_large and not self._on_cpu:
            torch.cuda.empty_cache()  # No later tensor has the old ones' size.
