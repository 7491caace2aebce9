"""Attention over the KV stores of a step's requests, and its hook into transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from stbon_engine.devices import upload
from stbon_engine.runners.kv_store import Placement

IMPLEMENTATION = "stbon"
_MOST_FOLDED_ROWS = 64


@dataclass
class Site:
    """One attention layer of a model."""

    index: int
    index_tensor: Tensor
    """The index again. Compiled code reads this one, so one compilation serves every layer."""
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    softcap: float | None


class Attention(Protocol):
    """The attention of one step. It reaches each layer as the keyword `stbon_attention`."""

    def __call__(self, site: Site, query: Tensor, key_value: Tensor) -> Tensor:
        """Store the rows' keys and values, then attend.

        [rows, heads, size] and [rows, key heads + value heads, size] give [1, rows, heads * size].
        """


def _transformers_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    site: Any = module.stbon_site
    key_value = torch.cat((key[0].transpose(0, 1), value[0].transpose(0, 1)), dim=1)
    output = kwargs["stbon_attention"](site, query[0].transpose(0, 1), key_value)
    return output.unflatten(-1, (site.heads, site.head_size)), None


AttentionInterface.register(IMPLEMENTATION, _transformers_attention)


class EagerAttention:
    """One call of torch's fused attention for each request. A shared key is read once."""

    def __init__(self, placements: Sequence[Placement], device: torch.device) -> None:
        self._requests = [_RequestAttention(placement, device) for placement in placements]
        self._sizes = [len(placement.slots) for placement in placements]

    def __call__(self, site: Site, query: Tensor, key_value: Tensor) -> Tensor:
        if len(self._requests) == 1:
            return self._requests[0](site, query, key_value)
        shares = zip(
            self._requests, query.split(self._sizes), key_value.split(self._sizes), strict=True
        )
        return torch.cat([attend(site, *share) for attend, *share in shares], dim=1)


class _RequestAttention:
    def __init__(self, placement: Placement, device: torch.device) -> None:
        self._placement = placement
        self._layers = placement.store.layers
        self._rows, self._width = placement.visible.shape
        self._slots = upload(placement.slots, device)
        self._biases: dict[tuple[int | None, int], Tensor] = {}

    def __call__(self, site: Site, query: Tensor, key_value: Tensor) -> Tensor:
        rows, heads, size = self._rows, site.kv_heads, site.head_size
        group = site.heads // heads
        layer = self._layers[site.index]
        layer.index_copy_(1, self._slots, key_value.transpose(0, 1))
        # Views cost as much as arithmetic at this size, so each is made in one call.
        head_stride = layer.stride(0)
        shape, strides = (heads, 1, self._width, size), (head_stride, 0, size, 1)
        keys = layer.as_strided(shape, strides)
        values = layer.as_strided(shape, strides, heads * head_stride)

        if rows == 1:
            # On a CPU, half-precision attention takes a slow path for a lone query: ask twice.
            query = query.view(heads, 1, group, size)
            asked = query.expand(heads, 1, 2, size) if group == 1 else query
            output = self._attend(site, asked, keys, values, repeats=1)
            return (output[:, :, 0] if group == 1 else output).reshape(1, 1, -1)
        query = query.view(rows, heads, group, size).permute(1, 2, 0, 3)
        if group == 1:
            output = self._attend(site, query, keys, values, repeats=1)
        elif rows <= _MOST_FOLDED_ROWS:
            # A group's heads become more queries, so the group reads its keys once.
            folded = query.reshape(heads, 1, group * rows, size)
            output = self._attend(site, folded, keys, values, repeats=group)
            output = output.view(heads, group, rows, size)
        else:
            keys, values = keys.expand(-1, group, -1, -1), values.expand(-1, group, -1, -1)
            output = self._attend(site, query, keys, values, repeats=1)
        return output.permute(2, 0, 1, 3).reshape(1, rows, -1)

    def _attend(
        self, site: Site, query: Tensor, keys: Tensor, values: Tensor, *, repeats: int
    ) -> Tensor:
        bias = self._biases.get((site.window, repeats))
        if bias is None:
            hidden = upload(~np.tile(self._placement.mask(site.window), (repeats, 1)), query.device)
            bias = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            self._biases[site.window, repeats] = bias
        if site.softcap is None:
            return F.scaled_dot_product_attention(query, keys, values, bias, scale=site.scale)
        scores = torch.tanh((query @ keys.mT).float() * (site.scale / site.softcap)) * site.softcap
        return (scores + bias).softmax(-1).to(values.dtype) @ values
