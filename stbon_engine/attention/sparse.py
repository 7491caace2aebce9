"""Rows that each read their own slots where they lie: paged attention for a CPU, in float32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stbon_engine import private
from stbon_engine.attention.spec import AttentionSpec
from stbon_engine.cache.tables import Slots


class SparsePart:
    """The scores are a sampled product, and the weighted values an embedding bag."""

    def __init__(self, rows: list[int], lists: Sequence[Slots]) -> None:
        is_run = rows == list(range(rows[0], rows[-1] + 1))
        self.rows: Any = slice(rows[0], rows[-1] + 1) if is_run else torch.tensor(rows)
        self._slots = np.empty((len(rows), max(map(len, lists))), np.int64)
        self._bias = np.zeros(self._slots.shape, np.float32)
        for slots, bias, own in zip(self._slots, self._bias, lists, strict=True):
            # Padding repeats a slot of the row's own: any other could hold a NaN.
            slots[: len(own)], slots[len(own) :], bias[len(own) :] = own, own[-1], -np.inf
        self._is_padded = len(set(map(len, lists))) > 1
        self._layouts: dict[tuple[int, torch.Size], _Layout] = {}

    def attend(
        self, spec: AttentionSpec, query: Tensor, key_value: Tensor, *, merged: bool
    ) -> tuple[Tensor, Tensor | None]:
        """[rows, heads, size], and each query's log-sum-exp."""
        cache, heads, size = spec.cache.tensor, spec.heads, spec.head_size
        keys, values = cache.view(-1, size).chunk(2)
        pattern, scores, places, starts = self._layout(heads, cache.shape)
        query = query[self.rows].transpose(0, 1).reshape(-1, size)
        torch.sparse.sampled_addmm(pattern, query, keys.T, beta=0, alpha=spec.scale, out=pattern)
        if spec.softcap is not None:
            scores = torch.tanh(scores / spec.softcap) * spec.softcap
        if self._is_padded:
            scores = scores + torch.from_numpy(self._bias)
        weights = scores.softmax(-1)
        mixed, *_ = torch.embedding_bag(values, places, starts, per_sample_weights=weights.view(-1))
        logs = (scores.amax(-1) - weights.amax(-1).log()).T if merged else None
        return mixed.view(heads, -1, size).transpose(0, 1), logs

    def _layout(self, heads: int, shape: torch.Size) -> "_Layout":
        if (layout := self._layouts.get((heads, shape))) is None:
            kv_heads, capacity, length = shape[0] // 2, shape[1], self._slots.shape[1]
            first = np.arange(heads) // (heads // kv_heads) * capacity
            places = torch.from_numpy(first[:, None, None] + self._slots)
            starts, scores = torch.arange(0, places.numel() + 1, length), torch.zeros(places.shape)
            pattern = private.sampling_pattern(
                starts, places.view(-1), scores.view(-1), kv_heads * capacity
            )
            layout = _Layout(
                pattern, pattern.values().view(places.shape), places.view(-1), starts[:-1]
            )
            self._layouts[heads, shape] = layout
        return layout


class _Layout(NamedTuple):
    pattern: Tensor
    """A sparse matrix of [heads * rows, key heads * capacity], which each layer fills anew."""
    scores: Tensor
    """Its values, as [heads, rows, slots]."""
    places: Tensor
    starts: Tensor
