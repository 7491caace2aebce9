"""Attention on torch's own operations. A step is cut into parts, merged by their log-sum-exps.

The cuts depend on positions, never on where slots lie, so neither does the rounding.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from stbon_engine.attention.dense import DensePart
from stbon_engine.attention.metadata import AttentionMetadata, Indexes
from stbon_engine.attention.sparse import SparsePart
from stbon_engine.attention.spec import AttentionSpec
from stbon_engine.cache.tables import Slots
from stbon_engine.devices import upload

_MOST_DECODE_ROWS = 32
_MOST_SPARSE_ROWS = 5
"""From more rows on, a long context that they share is faster as a dense product."""
_MOST_SPARSE_SLOTS = 2**17
_SCATTERED_ENDS = 64
"""A context's ends, the template and the newest tokens, seldom lie in one run with the rest."""
_LONG_CONTEXT = 768
_SHARED_SLOTS = 1024
_MOST_SCORES = 2**22
_WIDTH_GRAIN = 256


class EagerAttention:
    def __init__(self, metadata: Mapping[int | None, AttentionMetadata]) -> None:
        """`metadata` has an entry for each sliding window."""
        self._metadata = metadata
        self._plans: dict[int | None, _Plan] = {}

    def __call__(self, spec: AttentionSpec, query: Tensor, key_value: Tensor) -> Tensor:
        if (plan := self._plans.get(spec.window)) is None:
            plan = self._plans[spec.window] = _Plan(self._metadata[spec.window], spec)
        spec.cache.tensor.index_copy_(1, plan.written, key_value.transpose(0, 1))
        merged = bool(plan.later) or spec.sinks is not None
        if len(plan.first) == 1 and not merged:
            mixed, _ = plan.first[0].attend(spec, query, key_value, merged=False)
            return mixed.reshape(1, len(query), -1)

        output = query.new_empty(query.shape, dtype=torch.float32 if merged else query.dtype)
        logs = output.new_empty(query.shape[:2])
        for part in plan.first:
            output[part.rows], log = part.attend(spec, query, key_value, merged=merged)
            if log is not None:
                logs[part.rows] = log
        for part in plan.later:
            mixed, log = part.attend(spec, query, key_value, merged=True)
            assert log is not None
            before = logs[part.rows]
            output[part.rows].lerp_(mixed.float(), (log - before).sigmoid_()[..., None])
            torch.logaddexp(before, log, out=before)
        if spec.sinks is not None:
            output *= (logs - spec.sinks).sigmoid_()[..., None]
        return output.to(query.dtype).view(1, len(query), -1)


class _Plan:
    """Each row is in one of the `first` parts, and in any number of the `later` ones."""

    def __init__(self, metadata: AttentionMetadata, spec: AttentionSpec) -> None:
        cache = spec.cache.tensor
        self._metadata, self._group = metadata, spec.heads // spec.kv_heads
        self._on_cpu, self._dtype = cache.is_cpu, cache.dtype
        self.written = upload(metadata.written.astype(np.int64), cache.device)
        self.first: list[DensePart | SparsePart] = []
        self.later: list[DensePart] = []
        self._has_sparse = cache.is_cpu and cache.dtype == torch.float32
        self._sparse_rows: dict[int, Slots] = {}
        self._sparse_slots = 0
        for rows in self._blocks():
            self._add(rows)
        self._add_sparse_parts()

    def _blocks(self) -> Iterator[slice]:
        """A prompt's chunk, or some of one request's branches and drafts."""
        requests, sequences = self._metadata.shared.group, self._metadata.own.group
        for start, stop in pairwise([*np.unique(requests).tolist(), len(requests)]):
            size = stop - start if sequences[stop - 1] == start else _MOST_DECODE_ROWS
            yield from (slice(at, min(at + size, stop)) for at in range(start, stop, size))

    def _add(self, rows: slice) -> None:
        shared, own, count = self._metadata.shared, self._metadata.own, rows.stop - rows.start
        prompt = np.arange(shared.start[rows.start], shared.stop[rows.start])
        columns = np.append(prompt, np.arange(own.start[rows].min(), own.stop[rows].max()))
        common = len(prompt) or (len(columns) if own.group[rows.stop - 1] <= rows.start else 0)
        is_prefill = count > _MOST_DECODE_ROWS
        is_sparse = self._has_sparse and not is_prefill
        is_light = count <= _MOST_SPARSE_ROWS and self._sparse_slots < _MOST_SPARSE_SLOTS
        if common >= _LONG_CONTEXT and not is_prefill and not (is_sparse and is_light):
            middle = slice(_SCATTERED_ENDS, common - _SCATTERED_ENDS)
            self.later += self._dense(rows, columns[middle], _SHARED_SLOTS)
            columns = np.delete(columns, middle)
        if is_sparse:
            slots = self._metadata.slots[columns]
            for row, seen in enumerate(self._metadata.visible(rows, columns), start=rows.start):
                self._sparse_rows[row] = slots[seen]
                self._sparse_slots += len(self._sparse_rows[row])
        else:
            grains = min(max(_MOST_SCORES // (count * self._group * _WIDTH_GRAIN), 1), 32)
            first, *later = self._dense(rows, columns, grains * _WIDTH_GRAIN)
            self.first.append(first)
            self.later += later

    def _dense(self, rows: slice, columns: Indexes, most: int) -> Iterator[DensePart]:
        is_prefill = rows.stop - rows.start > _MOST_DECODE_ROWS
        # A CPU's fused bfloat16 kernel is twice as slow as oneDNN's products. But oneDNN copies its
        # inputs and keeps code for each shape, which pays only for a long prompt.
        uses_onednn = (
            self._on_cpu
            and self._dtype == torch.bfloat16
            and is_prefill
            and len(columns) >= _LONG_CONTEXT
        )
        common = self._metadata.common(rows)
        # A long context's mask, and any padding, cover only its end.
        unmasked = columns.searchsorted(common.stop) // _WIDTH_GRAIN * _WIDTH_GRAIN
        end = unmasked if len(columns) > unmasked >= _LONG_CONTEXT and is_prefill else 0
        cuts = {*range(0, end, most), *range(end, len(columns), most)} - {0}
        for piece in np.split(columns, sorted(cuts)):
            slots, visible = self._metadata.slots[piece], None
            padding = -len(piece) % _WIDTH_GRAIN if uses_onednn else 0
            if padding or piece[0] < common.start or piece[-1] >= common.stop:
                visible = np.pad(self._metadata.visible(rows, piece), ((0, 0), (0, padding)))
                slots = np.pad(slots, (0, padding), "edge")
            yield DensePart(rows, slots, visible, fused=self._on_cpu and not uses_onednn)

    def _add_sparse_parts(self) -> None:
        """Rows of like length go together, since each is padded to its part's longest."""
        lists, parts, longest = self._sparse_rows, defaultdict(list), 0
        for row in sorted(lists, key=lambda row: -len(lists[row])):
            if not longest or len(lists[row]) < 0.8 * longest - 32:
                longest = len(lists[row])
            parts[longest].append(row)
        for rows in map(sorted, parts.values()):
            self.first.append(SparsePart(rows, [lists[row] for row in rows]))
