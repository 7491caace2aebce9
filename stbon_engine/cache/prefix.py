"""A radix tree of the tokens whose keys and values are in the pools, for prompts to share."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stbon_engine.cache.pool import BlockPool
from stbon_engine.cache.tables import BlockTable, Slots, blocks_of

Tokens = NDArray[np.int64]
_SHORTEST_REUSE = 16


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


class PrefixCache:
    """Sequences hold their own references, so any entry can be evicted at any time."""

    def __init__(self, pools: Sequence[BlockPool], ending_bytes: int) -> None:
        self._pools, self._ending_bytes = pools, ending_bytes
        self._root = _Node(np.zeros(0, np.int64), [], None)
        # A node is always more recent than its children, so the least recent one is a leaf.
        self._by_use: OrderedDict[_Node, None] = OrderedDict()
        self._endings = 0

    @property
    def idle_bytes(self) -> int:
        """The blocks that only this cache holds."""
        return sum((pool.taken - pool.used) * pool.block_bytes for pool in self._pools)

    @property
    def nbytes(self) -> int:
        return self.idle_bytes + self._endings * self._ending_bytes

    def known(self, tokens: Tokens) -> int:
        return self._walk(tokens)[1]

    def reuse(
        self, tables: Sequence[BlockTable], prompt: Tokens, held: int, *, hidden: bool
    ) -> tuple[int, Ending | None]:
        """Extend tables that hold `held` tokens as far as the prompt is known. Gives their new
        length, which is the whole prompt's only together with its ending."""
        path, length, is_at_node = self._walk(prompt)
        ending = path[-1].ending if is_at_node and length == len(prompt) else None
        if ending is None or ending.states is None or (hidden and not ending.has_hidden):
            ending, length = None, min(length, len(prompt) - 1)
        if length < max(held + 1, _SHORTEST_REUSE):
            return held, None
        for kind, table in enumerate(tables):
            table.adopt(np.concatenate([node.slots[kind] for node in path])[held:length])
        self._touch(path)
        return length, ending

    def insert(
        self, tables: Sequence[BlockTable], tokens: Tokens, ending: Ending | None = None
    ) -> None:
        path, known, is_at_node = self._walk(tokens)
        if len(tokens) < _SHORTEST_REUSE or any(table.start > known for table in tables):
            return
        if path and not is_at_node:
            before = sum(len(node.tokens) for node in path[:-1])
            path[-1] = self._split(path[-1], known - before)
        if known < len(tokens):
            slots = [table.between(known, len(tokens)) for table in tables]
            path.append(self._add(tokens[known:].copy(), slots, path[-1] if path else self._root))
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
        return True

    def _walk(self, tokens: Tokens) -> tuple[list[_Node], int, bool]:
        """The nodes that match, the tokens that match, and whether the last node matches whole."""
        path, node, length = [], self._root, 0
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
            pool.keep(blocks_of(own))
        return node

    def _split(self, node: _Node, at: int) -> _Node:
        """Gives the first half. The node stays, with its place in the order, as the second."""
        assert node.parent is not None
        whole = node.slots
        head = self._add(node.tokens[:at].copy(), [own[:at].copy() for own in whole], node.parent)
        node.tokens, node.slots, node.parent = node.tokens[at:], [own[at:] for own in whole], head
        head.children[int(node.tokens[0])] = node
        for pool, own in zip(self._pools, node.slots, strict=True):
            pool.keep(blocks_of(own))
        self._forget(whole)
        return head

    def _forget(self, slots: list[Slots]) -> None:
        for pool, own in zip(self._pools, slots, strict=True):
            pool.forget(blocks_of(own))

    def _touch(self, path: list[_Node]) -> None:
        for node in reversed(path):
            self._by_use[node] = None
            self._by_use.move_to_end(node)
