"""One request's keys and values, shared by all its branches and drafts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stbon_engine.devices import returnable_zeros, upload
from stbon_engine.runners.base import ROOT, RequestCache, Rows

Mask = NDArray[np.bool_]
Indexes = NDArray[np.int64]


@dataclass(frozen=True)
class KVLayout:
    shapes: Sequence[tuple[int, int]]
    """Each layer's key-value heads and head size."""
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def token_bytes(self) -> int:
        return sum(2 * heads * size for heads, size in self.shapes) * self.dtype.itemsize


@dataclass
class Placement:
    """Where one request's rows write, and which slots each may read."""

    store: "KVStore"
    slots: Indexes
    visible: Mask  # [rows, slots written so far]

    def mask(self, window: int | None) -> Mask:
        """What each row sees in a layer with this sliding window."""
        width = self.visible.shape[1]
        if window is None or width <= window:
            return self.visible
        positions = self.store.positions
        return self.visible & (positions[:width] > positions[self.slots, None] - window)


class KVStore(RequestCache):
    """A buffer of slots for each layer, with one slot a node.

    A key carries its own position, so slots need no order: a node is a mask over them. A fork
    copies nothing, and a rejected draft's slot is simply written again.
    """

    def __init__(self, layout: KVLayout, prompt_length: int) -> None:
        self._layout = layout
        self._prompt_length = prompt_length
        self.layers: list[Tensor] = []  # Each is [key heads + value heads, capacity, head size].
        self.addresses: Indexes = np.zeros(0, np.int64)
        self.positions: Indexes = np.zeros(0, np.int64)
        self._used: Mask = np.zeros(0, bool)
        self._paths: dict[int, Mask] = {ROOT: np.zeros(0, bool)}
        self._width = 0  # Every slot below this has been written.

    @property
    def capacity(self) -> int:
        return len(self._used)

    @property
    def nbytes(self) -> int:
        return self.capacity * self._layout.token_bytes

    def place(self, rows: Rows[Any]) -> Placement:
        """Give each row a slot."""
        count = len(rows)
        needed = max(int(np.count_nonzero(self._used)) + count, self._prompt_length)
        if needed > self.capacity:
            self._fill_from(self, np.arange(self._width), with_room(needed))
        slots = np.flatnonzero(~self._used)[:count]
        self._used[slots] = True
        self.positions[slots] = rows.positions
        self._width = max(self._width, int(slots[-1]) + 1)

        visible = np.zeros((count, self.capacity), bool)
        if rows.is_prompt:
            visible[:] = self._paths[rows.parents[0]]
            visible[:, slots] = np.tri(count, dtype=bool)
            self._paths[rows.first_node + count - 1] = visible[-1].copy()
        else:
            for row, (parent, slot) in enumerate(zip(rows.parents, slots.tolist(), strict=True)):
                path = self._paths[rows.first_node + row] = visible[row]
                path[:] = self._paths[parent]
                path[slot] = True
        return Placement(self, slots, visible[:, : self._width])

    def keep(
        self, tips: Collection[int], *, ended: Collection[int] = (), shrink: bool = False
    ) -> None:
        self._paths = {tip: self._paths[tip] for tip in (*tips, *ended)}
        self._used = np.logical_or.reduce(list(self._paths.values()))
        if shrink:
            slots = np.flatnonzero(self._used)
            if with_room(len(slots)) < self.capacity:
                self._fill_from(self, slots, with_room(len(slots)))

    def copy_prefix(self, source: "KVStore", length: int) -> None:
        """Begin with the first tokens of `source`, which all its paths must share."""
        slots = np.flatnonzero(source._used)
        slots = slots[np.argsort(source.positions[slots])][:length]
        self._fill_from(source, slots, with_room(self._prompt_length))
        self._paths = {length - 1: self._used.copy()}

    def _fill_from(self, source: "KVStore", slots: Indexes, capacity: int) -> None:
        """Make new buffers that begin with these slots of `source`, which may be this store."""
        count, layout = len(slots), self._layout
        in_order = np.array_equal(slots, np.arange(count))
        taken = slice(count) if in_order else upload(slots, layout.device)
        # One layer at a time, so that the old and the new cache are never both whole.
        for index, (heads, size) in enumerate(layout.shapes):
            # Attention may read a spare slot, with a weight of zero, so none may hold a NaN.
            layer = returnable_zeros((2 * heads, capacity, size), layout.dtype, layout.device)
            if count:
                layer[:, :count] = source.layers[index][:, taken]
            self.layers[index : index + 1] = [layer]

        def moved(values: NDArray[Any]) -> NDArray[Any]:
            padded = np.zeros(capacity, values.dtype)
            padded[:count] = values[slots]
            return padded

        self.addresses = np.array([layer.data_ptr() for layer in self.layers], np.int64)
        self.positions, self._used = moved(source.positions), moved(source._used)
        self._paths = {node: moved(path) for node, path in source._paths.items()}
        self._width = count


def with_room(slots: int) -> int:
    """A capacity with a twelfth to spare: growth stays rare without doubling the memory."""
    return (slots + slots // 12) // 32 * 32 + 32
