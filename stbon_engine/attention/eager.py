"""Attention on torch's own kernels, one request at a time. A shared key is read once."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stbon_engine.attention.spec import AttentionSpec
from stbon_engine.cache.kv_store import Placement
from stbon_engine.devices import upload

_MOST_FOLDED_ROWS = 64
_MOST_BAGGED_QUERIES = 3
_LONG_CONTEXT = 768
_WIDTH_GRAIN = 256


class EagerAttention:
    def __init__(self, placements: Sequence[Placement], device: torch.device) -> None:
        self._requests = [_RequestAttention(placement, device) for placement in placements]
        self._sizes = [len(placement.slots) for placement in placements]

    def __call__(self, spec: AttentionSpec, query: Tensor, key_value: Tensor) -> Tensor:
        if len(self._requests) == 1:
            return self._requests[0](spec, query, key_value)
        shares = zip(
            self._requests, query.split(self._sizes), key_value.split(self._sizes), strict=True
        )
        return torch.cat([attend(spec, *share) for attend, *share in shares], dim=1)


class _RequestAttention:
    def __init__(self, placement: Placement, device: torch.device) -> None:
        self._placement = placement
        self._layers = placement.store.layers
        self._rows, self._width = placement.visible.shape
        self._slots = upload(placement.slots, device)
        self._biases: dict[tuple[int | None, int, int], Tensor] = {}
        self._bags: dict[torch.Size, tuple[Tensor, Tensor]] = {}

    def __call__(self, spec: AttentionSpec, query: Tensor, key_value: Tensor) -> Tensor:
        rows, heads, size = self._rows, spec.kv_heads, spec.head_size
        layer, key_value = self._layers[spec.index], key_value.transpose(0, 1)
        layer.index_copy_(1, self._slots, key_value)
        query = query.view(rows, heads, -1, size).permute(1, 2, 0, 3)  # [heads, group, rows, size]
        # A CPU's fused bfloat16 kernel is twice as slow as oneDNN's products. But oneDNN compiles
        # and keeps code for each shape, which pays only on long contexts and for a lone query.
        unfused = (
            layer.is_cpu
            and layer.dtype == torch.bfloat16
            and (self._width >= _LONG_CONTEXT or rows * spec.heads == heads)
        )
        if unfused and spec.softcap is None:
            output = self._unfused(spec, query, key_value[:heads, None], layer)
        else:
            output = self._fused(spec, query, layer)
        return output.view(query.shape).permute(2, 0, 1, 3).reshape(1, rows, -1)

    def _fused(self, spec: AttentionSpec, query: Tensor, layer: Tensor) -> Tensor:
        heads, group, rows, size = query.shape
        if rows <= _MOST_FOLDED_ROWS:
            # A group's heads become more queries, so the group reads its keys once.
            query = query.reshape(heads, 1, group * rows, size)
        bias = self._bias(spec, query.shape[2] // rows, self._width, query)
        shape, strides = (heads, query.shape[1], self._width, size), (layer.stride(0), 0, size, 1)
        keys = layer.as_strided(shape, strides)
        values = layer.as_strided(shape, strides, heads * strides[0])
        if spec.softcap is None:
            return F.scaled_dot_product_attention(query, keys, values, bias, scale=spec.scale)
        scores = torch.tanh((query @ keys.mT).float() * (spec.scale / spec.softcap)) * spec.softcap
        return (scores + bias).softmax(-1).to(values.dtype) @ values

    def _unfused(
        self, spec: AttentionSpec, query: Tensor, own_keys: Tensor, layer: Tensor
    ) -> Tensor:
        """oneDNN takes only whole buffers, so this reads the store's zeroed spare slots too."""
        heads, _, rows, size = query.shape
        if rows > _MOST_FOLDED_ROWS:  # A prompt's chunk: worth a copy without the slots to come.
            layer = layer[:, : -(-self._width // _WIDTH_GRAIN) * _WIDTH_GRAIN].contiguous()
        keys, values = layer.chunk(2)
        bias = self._bias(spec, 1, layer.shape[1], query)
        # Some models' scores share a term in the thousands, which would leave bfloat16 no digits.
        # Each query's score for itself is subtracted while the sums are still in float32.
        own = torch.linalg.vecdot(query, own_keys).unsqueeze(-1).contiguous()

        def attend(query: Tensor, own: Tensor, bias: Tensor) -> Tensor:
            scores = torch.sub(bias, own, alpha=spec.scale).view(heads, -1, bias.shape[1])
            scores.baddbmm_(query.reshape(heads, -1, size), keys.mT, alpha=spec.scale)
            return self._weighted_sum(scores.softmax(-1), values).view(query.shape)

        if rows <= _MOST_FOLDED_ROWS:
            return attend(query, own, bias)
        blocks = [part.split(_MOST_FOLDED_ROWS, dim=-2) for part in (query, own, bias)]
        return torch.cat(list(map(attend, *blocks)), dim=2)

    def _weighted_sum(self, weights: Tensor, values: Tensor) -> Tensor:
        if weights.shape[1] > _MOST_BAGGED_QUERIES:
            return torch.bmm(weights, values)
        # A weighted sum of rows is an embedding bag, whose kernel runs at memory speed.
        if weights.shape not in self._bags:
            self._bags[weights.shape] = _bags(*weights.shape)
        slots, starts = self._bags[weights.shape]
        table = values.flatten(0, 1)
        return torch.embedding_bag(table, slots, starts, per_sample_weights=weights.view(-1))[0]

    def _bias(self, spec: AttentionSpec, repeats: int, width: int, like: Tensor) -> Tensor:
        key = spec.window, repeats, width
        if key not in self._biases:
            hidden = np.ones((repeats, self._rows, width), bool)
            hidden[..., : self._width] = ~self._placement.mask(spec.window)
            mask = upload(hidden.reshape(-1, width), like.device)
            self._biases[key] = like.new_zeros(mask.shape).masked_fill_(mask, -torch.inf)
        return self._biases[key]


def _bags(heads: int, queries: int, capacity: int) -> tuple[Tensor, Tensor]:
    slots = torch.arange(heads * capacity, dtype=torch.int32).view(heads, 1, capacity)
    slots = slots.expand(heads, queries, capacity).flatten()
    return slots, torch.arange(0, len(slots), capacity, dtype=torch.int32)
