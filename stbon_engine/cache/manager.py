"""All of a model's cache behind one interface, within one budget."""

import logging
from collections.abc import Callable, Sequence

from stbon_engine.cache.pool import BlockPool
from stbon_engine.cache.prefix import Ending, PrefixCache, Tokens
from stbon_engine.cache.storage import Buffer
from stbon_engine.cache.tables import BlockTable, SequenceCache, StateTable, Table
from stbon_engine.devices import free_bytes, is_out_of_memory
from stbon_engine.rows import Rows

logger = logging.getLogger("stbon")


class CacheManager:
    def __init__(self, kinds: Sequence[Callable[[], Table]], sums: Buffer) -> None:
        """Each of `kinds` makes an empty table for one kind of layer. A recurrent kind is last."""
        self._kinds = kinds
        self._samples = [make() for make in kinds]
        layer_pools = [table.pool for table in self._samples]
        self.sums = BlockPool(1, [sums])
        self.pools = [*layer_pools, self.sums]
        paged = [table.pool for table in self._samples if isinstance(table, BlockTable)]
        states = [table.pool for table in self._samples if isinstance(table, StateTable)]
        self.shares_prefixes = len(paged) + len(states) == len(kinds)
        self.prefixes = PrefixCache(paged, next(iter(states), None), ending_bytes=sums.slot_bytes)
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

    def new(self, prompt_length: int, *, is_long: bool = False) -> SequenceCache:
        return SequenceCache([make() for make in self._kinds], prompt_length, is_long)

    def fork(self, cache: SequenceCache) -> SequenceCache:
        tables = [table.fork() for table in cache.tables]
        sums = cache.sums and cache.sums.fork()
        return SequenceCache(tables, cache.prompt_length, cache.is_long, sums)

    def free(self, cache: SequenceCache) -> None:
        for table in filter(None, (*cache.tables, cache.sums)):
            table.free()

    def reserve(self, group: Sequence[Rows]) -> bool:
        """Take the blocks that these rows need, or say that the cache is full."""
        for rows in group:
            cache, count = rows.cache, len(rows.tokens)
            if rows.hidden:
                cache.sums = cache.sums or StateTable(self.sums)
                if (needed := cache.sums.blocks_needed(1)) and not self._take(cache.sums, needed):
                    return False
            elif cache.sums:
                cache.sums.free()
                cache.sums = None
            for table in cache.tables:
                if (needed := table.blocks_needed(count)) and not self._take(table, needed):
                    return False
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

    def publish(self, cache: SequenceCache, tokens: Tokens, ending: Ending | None = None) -> None:
        """Offer a sequence's tokens to other prompts, even to those later in the same step."""
        if self.shares_prefixes and self.prefix_budget:
            self.prefixes.insert(cache, tokens, ending)

    def evict_prefixes(self, *, everything: bool = False) -> None:
        while (everything or self.prefixes.nbytes > self.prefix_budget) and self.prefixes.evict():
            pass

    def trim(self) -> None:
        """Give back the memory that a busy spell has left empty."""
        for pool in self.pools:
            self._resize(pool.trim)

    def _take(self, table: Table, count: int) -> bool:
        pool = table.pool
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
        table.take(count)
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
