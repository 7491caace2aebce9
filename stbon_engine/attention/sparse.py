"""Rows that each read their own slots where they lie: paged attention for a CPU, in float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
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
        self._patterns: dict[tuple[int, torch.Size], tuple[Tensor, Tensor]] = {}

    def attend(
        self, spec: AttentionSpec, query: Tensor, key_value: Tensor, *, merged: bool
    ) -> tuple[Tensor, Tensor | None]:
        """[rows, heads, size], and each query's log-sum-exp."""
        cache, heads, size = spec.cache.tensor, spec.heads, spec.head_size
        keys, values = cache.view(2, -1, size)
        pattern, places = self._pattern(heads, cache.shape)
        query = query[self.rows].transpose(0, 1).reshape(-1, size)
        scores = torch.sparse.sampled_addmm(pattern, query, keys.T, alpha=spec.scale).values()
        if spec.softcap is not None:
            scores = torch.tanh(scores / spec.softcap) * spec.softcap + pattern.values()
        scores = scores.view(places.shape)
        weights = scores.softmax(-1)
        mixed = F.embedding_bag(places, values, mode="sum", per_sample_weights=weights)
        logs = (scores.amax(-1) - weights.amax(-1).log()).view(heads, -1).T if merged else None
        return mixed.view(heads, -1, size).transpose(0, 1), logs

    def _pattern(self, heads: int, shape: torch.Size) -> tuple[Tensor, Tensor]:
        if (heads, shape) not in self._patterns:
            kv_heads, capacity, length = shape[0] // 2, shape[1], self._slots.shape[1]
            first = np.arange(heads) // (heads // kv_heads) * capacity
            places = torch.from_numpy(first[:, None, None] + self._slots).view(-1, length)
            starts = torch.arange(0, places.numel() + 1, length)
            bias = torch.from_numpy(np.tile(self._bias.ravel(), heads))
            pattern = private.sampling_pattern(starts, places.view(-1), bias, kv_heads * capacity)
            self._patterns[heads, shape] = pattern, places
        return self._patterns[heads, shape]
