"""What one sequence holds of each kind of cache."""

import copy
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stbon_engine.cache.pool import BlockPool
from stbon_engine.cache.storage import Buffer

BLOCK_SIZE = 16
"""The most slots in a block."""
_MOST_BLOCK_BYTES = 2**21
Slots = NDArray[np.int32]


class Table(ABC):
    """A sequence takes blocks before a step, when that may still be refused, and then appends."""

    def __init__(self, pool: BlockPool) -> None:
        self.pool = pool
        self.blocks: list[int] = []

    def blocks_for(self, tokens: int) -> int:
        """The most that a sequence of this length holds between steps."""
        return -(-tokens // self.pool.block_size)

    @abstractmethod
    def blocks_needed(self, count: int) -> int:
        """How many more it must take before it can append `count` tokens."""

    def take(self, count: int) -> None:
        self.blocks += self.pool.allocate(count)

    @abstractmethod
    def append(self, count: int) -> None: ...

    def accept(self, count: int, path: Sequence[int]) -> None:
        """Of the last `count` tokens, which are a drafted tree, keep these."""
        raise NotImplementedError(f"A {type(self).__name__} cannot take back a draft.")

    def fork(self) -> Self:
        """The two share all that they hold, and copy nothing."""
        twin = copy.copy(self)
        twin.blocks = self.blocks.copy()
        self.pool.share(self.blocks)
        return twin

    def free(self) -> None:
        self.pool.release(self.blocks)
        self.blocks = []


class BlockTable(Table):
    """Full attention: the slot of each token's keys and values, by position.

    Only the sequence that took a block writes to it. The table names slots and not just blocks, so
    a fork or a prefix can end within a block, and an accepted draft token stays where it was put.
    """

    window: int | None = None

    def __init__(self, pool: BlockPool) -> None:
        super().__init__(pool)
        self.slots = array("i")
        self.start = 0
        """The position of the first of `slots`."""
        self._spare: list[int] = []  # The next to be used is the last.

    def blocks_needed(self, count: int) -> int:
        missing = count - len(self._spare)
        return -(-missing // self.pool.block_size) if missing > 0 else 0

    def take(self, count: int) -> None:
        new = self.pool.allocate(count, after=self.blocks[-1] if self.blocks else -1)
        self.blocks += new
        size = self.pool.block_size
        self._spare[:0] = [
            slot
            for block in reversed(new)
            for slot in reversed(range(block * size, (block + 1) * size))
        ]

    def append(self, count: int) -> None:
        if count == 1:
            self.slots.append(self._spare.pop())
        elif count:
            self.slots.extend(self._spare[: -count - 1 : -1])
            del self._spare[-count:]

    def accept(self, count: int, path: Sequence[int]) -> None:
        tree, users = self.slots[-count:], self.pool.users
        self.slots[-count:] = array("i", [tree[row] for row in path])
        # In a shared block, a fork may have accepted the token.
        self._spare += [
            slot
            for row, slot in reversed(list(enumerate(tree)))
            if row not in path and users[slot // self.pool.block_size] == 1
        ]

    def fork(self) -> Self:
        twin = super().fork()
        twin.slots, twin._spare = self.slots[:], []
        return twin

    def adopt(self, slots: Slots) -> None:
        """Go on with tokens that another sequence has computed."""
        self.pool.share(blocks := self.pool.blocks_of(slots))
        self.blocks += blocks
        self.slots.frombytes(slots.tobytes())

    def between(self, start: int, stop: int) -> Slots:
        return np.array(self.slots[start - self.start : stop - self.start], np.int32)


class SlidingTable(BlockTable):
    """Sliding-window attention: blocks that have left the window are let go."""

    window: int

    def __init__(self, pool: BlockPool, window: int) -> None:
        super().__init__(pool)
        self.window = window
        self._most = window + max(window // 8, BLOCK_SIZE)

    def blocks_for(self, tokens: int) -> int:
        return super().blocks_for(min(tokens, self._most))

    def blocks_needed(self, count: int) -> int:
        self._slide()
        return super().blocks_needed(count)

    def adopt(self, slots: Slots) -> None:
        super().adopt(slots)
        self._slide()

    def _slide(self) -> None:
        if len(self.slots) >= self._most:
            gone = len(self.slots) - self.window
            del self.slots[:gone]
            self.start += gone
            before, self.blocks = (
                self.blocks,
                self.pool.blocks_of(np.append(self.slots, self._spare)),
            )
            self.pool.share(self.blocks)
            self.pool.release(before)


class StateTable(Table):
    """A state of fixed size that each step replaces, in a block of one slot.

    A step reads `source` and writes `target`. They differ while a fork or the prefix cache shares
    the state, so no copy is ever made.
    """

    source: int | None = None
    """None at the first step, which starts from zeros."""
    target: int | None = None

    def blocks_for(self, tokens: int) -> int:
        return 1

    def blocks_needed(self, count: int) -> int:
        # The last source was held until now, so that nobody wrote it while its step read it.
        if len(self.blocks) > 1 and self.target is not None:
            stale = self.blocks.index(self.target)
            self.pool.release(self.blocks[:stale])
            del self.blocks[:stale]
        return int(count > 0 and (not self.blocks or self.pool.is_shared(self.blocks[-1])))

    def append(self, count: int) -> None:
        if count:
            self.source, self.target = self.target, self.blocks[-1]

    def adopt(self, block: int) -> None:
        """Go on from a state that another sequence has computed."""
        self.pool.share([block])
        self.free()
        self.blocks, self.target = [block], block


@dataclass(slots=True, eq=False)
class SequenceCache:
    tables: list[Table]
    """One for each kind of layer."""
    prompt_length: int
    is_long: bool = False
    """Whether its keys have LongRoPE's rotation for long sequences."""
    sums: StateTable | None = None
    """Its hidden states, summed, for as long as a strategy needs them."""


def paged_pool(buffers: Sequence[Buffer]) -> BlockPool:
    """Each branch leaves its last block half empty, so large tokens get small blocks."""
    fitting = _MOST_BLOCK_BYTES // sum(buffer.slot_bytes for buffer in buffers)
    return BlockPool(min(max(fitting // 4 * 4, 4), BLOCK_SIZE), buffers)
