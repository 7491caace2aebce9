"""A step's metadata as the table that the Triton kernels read. Importing it needs Triton."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from stbon_engine.attention import triton_kernels as kernels
from stbon_engine.attention.metadata import AttentionMetadata, Indexes, Ranges
from stbon_engine.attention.spec import AttentionSpec
from stbon_engine.attention.tiles import choose_tile
from stbon_engine.devices import upload


class TableLayout:
    """The fields of each sliding window's layers, after `first_field` others."""

    def __init__(self, specs: Sequence[AttentionSpec], first_field: int) -> None:
        windows = dict.fromkeys(spec.window for spec in specs)
        self.first_fields = {
            window: first_field + kind * kernels.FIELDS for kind, window in enumerate(windows)
        }
        self.fields = first_field + len(windows) * kernels.FIELDS
        cache = specs[0].cache.tensor
        self._device = cache.device
        self._tile = min(
            choose_tile(spec.heads // spec.kv_heads, spec.head_size, cache.dtype, cache.device).rows
            for spec in specs
        )
        self._slots: dict[int | None, Tensor] = {}

    def fill(self, table: Indexes, metadata: Mapping[int | None, AttentionMetadata]) -> None:
        for window, own in metadata.items():
            fields = table[self.first_fields[window] :, : len(own.skipped)]
            # Held until the next step's, since the table has only its address.
            self._slots[window] = upload(own.slots, self._device)
            fields[kernels.SLOTS.value] = self._slots[window].data_ptr()
            fields[kernels.OWN.value + kernels.SKIPPED.value] = own.skipped
            self._fill_ranges(fields[kernels.SHARED.value :], own.shared)
            self._fill_ranges(fields[kernels.OWN.value :], own.own)

    def _fill_ranges(self, fields: Indexes, ranges: Ranges) -> None:
        fields[kernels.START.value], fields[kernels.STOP.value] = ranges.start, ranges.stop
        rows = np.arange(len(ranges.group))
        tile_first = rows - (rows - ranges.group) % self._tile
        spans = np.bincount(tile_first, minlength=len(rows))
        fields[kernels.SPAN.value] = spans * (ranges.stop > ranges.start)


class TableAttention:
    def __init__(self, table: Tensor, layout: TableLayout) -> None:
        self._table, self._first_fields = table, layout.first_fields

    def __call__(self, spec: AttentionSpec, query: Tensor, key_value: Tensor) -> Tensor:
        return kernels.attend(
            query,
            key_value,
            spec.cache.location,
            self._table,
            self._first_fields[spec.window],
            spec.scale,
            spec.softcap or 0.0,
            spec.sinks,
        )
