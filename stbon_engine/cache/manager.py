"""All of a model's cache behind one interface, within one budget."""

import logging
from collections.abc import Callable, Sequence
from typing import cast

from stbon_engine.cache.pool import BlockPool
from stbon_engine.cache.prefix import Ending, PrefixCache, Tokens
from stbon_engine.cache.storage import Buffer
from stbon_engine.cache.tables import BlockTable, SequenceCache, StateTable, Table
from stbon_engine.devices import free_bytes, is_out_of_memory
from stbon_engine.rows import Rows

logger = logging.getLogger("stbon")


class CacheManager:
    def __init__(self, kinds: Sequence[Callable[[], Table]], sums: Buffer) -> None:
        """Each of `kinds` makes an empty table for one kind of layer."""
        self._kinds = kinds
        self._samples = [make() for make in kinds]
        layer_pools = [table.pool for table in self._samples]
        self.sums = BlockPool(1, [sums])
        self.pools = [*layer_pools, self.sums]
        self.shares_prefixes = all(isinstance(table, BlockTable) for table in self._samples)
        self.prefixes = PrefixCache(layer_pools, ending_bytes=sums.slot_bytes)
        self.budget, self.prefix_budget = free_bytes(sums.tensor.device), 0
        self._is_short = False

    @property
    def used_bytes(self) -> int:
        """What running sequences hold. The prefix cache gives way to them."""
        return sum(pool.used * pool.block_bytes for pool in self.pools)

    def bytes_for(self, tokens: int, *, hidden: bool = False) -> int:
        """What a sequence of this length holds."""
        layers = sum(table.blocks_for(tokens) * table.pool.block_bytes for table in self._samples)
        return layers + hidden * self.sums.block_bytes

    def new(self, prompt_length: int) -> SequenceCache:
        return SequenceCache([make() for make in self._kinds], prompt_length)

    def fork(self, cache: SequenceCache) -> SequenceCache:
        tables = [table.fork() for table in cache.tables]
        return SequenceCache(tables, cache.prompt_length, cache.sums and cache.sums.fork())

    def free(self, cache: SequenceCache) -> None:
        for table in filter(None, (*cache.tables, cache.sums)):
            table.free()

    def reserve(self, group: Sequence[Rows]) -> bool:
        """Take the blocks that these rows need, or say that the cache is full."""
        for rows in group:
            cache, count = rows.cache, len(rows.tokens)
            tables = cache.tables
            if rows.hidden:
                cache.sums = cache.sums or StateTable(self.sums)
                tables = [*tables, cache.sums]
            elif cache.sums:
                cache.sums.free()
                cache.sums = None
            for table in tables:
                if needed := table.blocks_needed(count):
                    if not self._make_room(table.pool, needed):
                        return False
                    table.take(needed)
        return True

    def append(self, group: Sequence[Rows]) -> None:
        """Give reserved rows their slots. They must then be run."""
        for rows in group:
            for table in rows.cache.tables:
                table.append(len(rows.tokens))
            if rows.cache.sums:
                rows.cache.sums.append(1)

    def accept(self, cache: SequenceCache, count: int, path: Sequence[int]) -> None:
        """Of the last `count` rows, which are a drafted tree, keep these. Fork it first."""
        for table in cache.tables:
            table.accept(count, path)

    def known_prefix(self, prompt: Tokens) -> int:
        return self.prefixes.known(prompt)

    def reuse_prefix(
        self, cache: SequenceCache, prompt: Tokens, held: int, *, hidden: bool
    ) -> tuple[int, Ending | None]:
        return self.prefixes.reuse(_paged(cache), prompt, held, hidden=hidden)

    def publish(self, cache: SequenceCache, tokens: Tokens, ending: Ending | None = None) -> None:
        """Offer a sequence's tokens to other prompts, even to those later in the same step."""
        if self.shares_prefixes and self.prefix_budget:
            self.prefixes.insert(_paged(cache), tokens, ending)

    def evict_prefixes(self, *, everything: bool = False) -> None:
        while (everything or self.prefixes.nbytes > self.prefix_budget) and self.prefixes.evict():
            pass

    def trim(self) -> None:
        """Give back the memory that a busy spell has left empty."""
        for pool in self.pools:
            self._resize(pool.trim)

    def _make_room(self, pool: BlockPool, count: int) -> bool:
        spare = self.budget - count * pool.block_bytes
        if sum(each.taken * each.block_bytes for each in self.pools) > spare:
            spare -= self.used_bytes
            if spare < 0:
                return False
            while self.prefixes.idle_bytes > spare:
                self.prefixes.evict()
        if pool.taken + count > pool.capacity and not self._resize(
            lambda: pool.grow(count, self.budget)
        ):
            while pool.taken + count > pool.capacity:
                if not self.prefixes.evict():
                    return False
        return True

    def _resize(self, resize: Callable[[], None]) -> bool:
        try:
            resize()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if not self._is_short:
                logger.warning("The cache stays at its size, for lack of memory. %.300s", error)
            self._is_short = True
            return False
        self._is_short = False
        return True


def _paged(cache: SequenceCache) -> list[BlockTable]:
    return cast(list[BlockTable], cache.tables)
