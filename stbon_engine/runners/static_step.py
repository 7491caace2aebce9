"""A step padded to a fixed number of rows, which reads all its inputs from one table."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stbon_engine.attention import triton_kernels as kernels
from stbon_engine.attention.spec import AttentionSpec
from stbon_engine.attention.tiles import choose_tile
from stbon_engine.devices import upload
from stbon_engine.model.decoder import Decoder
from stbon_engine.runners.fast import FlatStep


@dataclass
class TableAttention:
    table: Tensor
    windows: Sequence[int | None]

    def __call__(self, spec: AttentionSpec, query: Tensor, key_value: Tensor) -> Tensor:
        return kernels.attend(
            query,
            key_value,
            self.table,
            spec.index_tensor,
            self.windows.index(spec.window),
            len(self.windows),
            spec.scale,
            spec.softcap or 0.0,
        )


class StaticStep:
    """`run` has fixed shapes and never waits for the device, so it can be captured."""

    def __init__(self, decoder: Decoder, rows: int, hidden: Tensor | None) -> None:
        self._decoder, self.hidden = decoder, hidden
        self._windows = tuple(dict.fromkeys(spec.window for spec in decoder.specs))
        self._tile = min(
            choose_tile(s.heads // s.kv_heads, s.head_size, decoder.dtype, decoder.device).rows
            for s in decoder.specs
        )
        fields = kernels.MASKS.value + len(self._windows) + len(decoder.specs)
        self.table = torch.zeros(fields, rows, dtype=torch.long, device=decoder.device)
        self._masks: Tensor | None = None

    def load(self, flat: FlatStep) -> None:
        """Describe a step's rows in the table."""
        masks = [place.mask(window) for place in flat.placements for window in self._windows]
        # Held until the next load, since the table has only its address.
        self._masks = upload(np.concatenate(masks, axis=None), self.table.device)
        address = self._masks.data_ptr()

        table = np.zeros(self.table.shape, np.int64)
        table[kernels.TOKEN, : len(flat.tokens)] = flat.tokens
        table[kernels.POSITION, : len(flat.positions)] = flat.positions
        table[kernels.PICK, : len(flat.hidden_rows)] = flat.hidden_rows
        stores, start = kernels.MASKS.value + len(self._windows), 0
        for placement in flat.placements:
            count, width = placement.visible.shape
            own = table[:, start : (start := start + count)]
            own[kernels.SLOT.value] = placement.slots
            own[kernels.CAPACITY.value] = placement.store.capacity
            own[kernels.WIDTH.value] = width
            for first in range(0, count, self._tile):
                own[kernels.SPAN.value, first] = min(count - first, self._tile)
            for field in range(kernels.MASKS.value, stores):
                own[field] = np.arange(address, address := address + count * width, width)
            own[stores:] = placement.store.addresses[:, None]
        upload(table, self.table.device, into=self.table)

    def run(self) -> Tensor:
        table, hidden = self.table, self.hidden
        picks = None if hidden is None else table[kernels.PICK, : hidden.shape[1]]
        attention = TableAttention(table, self._windows)
        return self._decoder.states(
            table[kernels.TOKEN], table[kernels.POSITION], attention, picks, hidden
        )
