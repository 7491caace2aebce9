"""A radix tree of the tokens whose keys and values are in the pools, for prompts to share."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stbon_engine.cache.pool import BlockPool
from stbon_engine.cache.tables import BlockTable, SequenceCache, Slots, StateTable

Tokens = NDArray[np.int64]
_SHORTEST_REUSE = 16
_QUESTION = 64
"""A long prompt keeps a state this far from its end, for another question on the same context."""


@dataclass(eq=False)
class Ending:
    """What the layers gave for a prompt's last token.

    With it a repeated prompt needs no row, so it cannot round differently from its first time.
    """

    has_hidden: bool
    states: Any = None
    """The runner fills it in."""


@dataclass(eq=False)
class _Node:
    tokens: Tokens
    slots: list[Slots]
    """For each pool."""
    parent: "_Node | None"
    children: dict[int, "_Node"] = field(default_factory=dict)
    ending: Ending | None = None
    state: int | None = None
    """The block of the recurrent state after these tokens, where one was kept."""


class Reuse(NamedTuple):
    length: int
    """How many of the prompt's tokens the sequence now holds. With all of them comes the ending."""
    ending: Ending | None = None
    must_wait: bool = False
    """A state further on is being computed in this very step."""
    best_stop: int | None = None
    """Where a state would be worth keeping, if the next chunk ended there."""


class PrefixCache:
    """Sequences hold their own references, so any entry can be evicted at any time."""

    def __init__(
        self, pools: Sequence[BlockPool], states: BlockPool | None, ending_bytes: int
    ) -> None:
        """`pools` are those of the attention layers, and `states` that of any recurrent ones."""
        self._pools, self._states, self._ending_bytes = pools, states, ending_bytes
        self._roots = [_Node(np.zeros(0, np.int64), [], None) for _ in ("short", "long")]
        # A node is always more recent than its children, so the least recent one is a leaf.
        self._by_use: OrderedDict[_Node, None] = OrderedDict()
        self._endings = 0
        self.unwritten: set[int] = set()
        """The states that the step being scheduled will write."""

    @property
    def idle_bytes(self) -> int:
        """The blocks that only this cache holds."""
        pools = filter(None, (*self._pools, self._states))
        return sum((pool.taken - pool.used) * pool.block_bytes for pool in pools)

    @property
    def nbytes(self) -> int:
        return self.idle_bytes + self._endings * self._ending_bytes

    def known(self, tokens: Tokens) -> int:
        return max(self._walk(root, tokens)[1] for root in self._roots)

    def reuse(self, cache: SequenceCache, prompt: Tokens, held: int, *, hidden: bool) -> Reuse:
        """Extend a sequence that holds `held` tokens as far as the prompt is known."""
        path, known, is_at_node = self._walk(self._roots[cache.is_long], prompt)
        ending = path[-1].ending if is_at_node and known == len(prompt) else None
        if ending is None or ending.states is None or (hidden and not ending.has_hidden):
            ending, known = None, min(known, len(prompt) - 1)
        length, state, best_stop = known, None, None
        if self._states:  # A recurrent state cannot be cut back, so reuse ends where one was kept.
            ends = accumulate(len(node.tokens) for node in path)
            kept = [(end, node.state) for end, node in zip(ends, path, strict=True) if end <= known]
            length, state = max([(0, None), *(pair for pair in kept if pair[1] is not None)])
            if length > held and state in self.unwritten:
                return Reuse(held, must_wait=True)
            stops = [known, len(prompt) - _QUESTION] if len(prompt) >= 4 * _QUESTION else []
            best_stop = min(
                (at for at in stops if at >= max(held, length) + _QUESTION // 2), default=None
            )
        if length < max(held + 1, _SHORTEST_REUSE):
            return Reuse(held, best_stop=best_stop)
        for kind, table in enumerate(cache.tables):
            if isinstance(table, BlockTable):
                table.adopt(np.concatenate([node.slots[kind] for node in path])[held:length])
            elif isinstance(table, StateTable) and state is not None:
                table.adopt(state)
        self._touch(path)
        return Reuse(length, ending if length == len(prompt) else None, best_stop=best_stop)

    def insert(self, cache: SequenceCache, tokens: Tokens, ending: Ending | None = None) -> None:
        """`tokens` are all that the sequence holds."""
        root = self._roots[cache.is_long]
        path, known, is_at_node = self._walk(root, tokens)
        tables = [table for table in cache.tables if isinstance(table, BlockTable)]
        if len(tokens) < _SHORTEST_REUSE or any(table.start > known for table in tables):
            return
        if path and not is_at_node:
            before = sum(len(node.tokens) for node in path[:-1])
            path[-1] = self._split(path[-1], known - before)
        if known < len(tokens):
            slots = [table.between(known, len(tokens)) for table in tables]
            path.append(self._add(tokens[known:].copy(), slots, path[-1] if path else root))
        last = cache.tables[-1]
        if isinstance(last, StateTable) and last.target is not None and path[-1].state is None:
            path[-1].state = last.target
            last.pool.keep([last.target])
            self.unwritten.add(last.target)
        if ending:
            self._endings += path[-1].ending is None
            path[-1].ending = ending
        self._touch(path)

    def evict(self) -> bool:
        """Drop the least recently used entry, if there is one."""
        if not self._by_use:
            return False
        node, _ = self._by_use.popitem(last=False)
        assert node.parent is not None
        del node.parent.children[int(node.tokens[0])]
        self._endings -= node.ending is not None
        self._forget(node.slots)
        if self._states and node.state is not None:
            self._states.forget([node.state])
        return True

    def _walk(self, root: _Node, tokens: Tokens) -> tuple[list[_Node], int, bool]:
        """The nodes that match, the tokens that match, and whether the last node matches whole."""
        path, node, length = [], root, 0
        while length < len(tokens) and (child := node.children.get(int(tokens[length]))):
            path.append(node := child)
            ours = tokens[length : length + len(node.tokens)]
            same = ours == node.tokens[: len(ours)]
            matched = len(ours) if same.all() else int(same.argmin())
            length += matched
            if matched < len(node.tokens):
                return path, length, False
        return path, length, bool(path)

    def _add(self, tokens: Tokens, slots: list[Slots], parent: _Node) -> _Node:
        node = parent.children[int(tokens[0])] = _Node(tokens, slots, parent)
        for pool, own in zip(self._pools, slots, strict=True):
            pool.keep(pool.blocks_of(own))
        return node

    def _split(self, node: _Node, at: int) -> _Node:
        """Gives the first half. The node stays, with its place in the order, as the second."""
        assert node.parent is not None
        whole = node.slots
        head = self._add(node.tokens[:at].copy(), [own[:at].copy() for own in whole], node.parent)
        node.tokens, node.slots, node.parent = node.tokens[at:], [own[at:] for own in whole], head
        head.children[int(node.tokens[0])] = node
        for pool, own in zip(self._pools, node.slots, strict=True):
            pool.keep(pool.blocks_of(own))
        self._forget(whole)
        return head

    def _forget(self, slots: list[Slots]) -> None:
        for pool, own in zip(self._pools, slots, strict=True):
            pool.forget(pool.blocks_of(own))

    def _touch(self, path: list[_Node]) -> None:
        for node in reversed(path):
            self._by_use[node] = None
            self._by_use.move_to_end(node)
