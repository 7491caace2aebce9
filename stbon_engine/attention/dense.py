"""A run of rows against one list of slots, as a product of matrices."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stbon_engine import private
from stbon_engine.attention.spec import AttentionSpec
from stbon_engine.cache.tables import Slots
from stbon_engine.devices import upload

_UNFUSED_ROWS = 64


class DensePart:
    """The query heads of a group become more queries of their key head, so its keys are read once.

    They never share the keys through a stride of 0, which some CUDA kernels get wrong.
    """

    def __init__(
        self, rows: slice, slots: Slots, visible: NDArray[np.bool_] | None, *, fused: bool
    ) -> None:
        self.rows: Any = rows
        self._slots, self._visible, self._fused = slots, visible, fused
        self._is_run = bool((np.diff(slots) == 1).all())
        self._places: dict[torch.Size, Tensor] = {}
        self._biases: dict[int, Tensor] = {}

    def attend(
        self, spec: AttentionSpec, query: Tensor, key_value: Tensor, *, merged: bool
    ) -> tuple[Tensor, Tensor | None]:
        """[rows, heads, size], and each query's log-sum-exp."""
        heads, size = spec.kv_heads, spec.head_size
        query = query[self.rows].unflatten(1, (heads, -1)).transpose(0, 1)
        _, rows, group, _ = query.shape
        keys, values = self._read(spec.cache.tensor).chunk(2)
        bias = self._bias(group, query)
        if self._fused and spec.softcap is None:
            folded = query.reshape(1, heads, -1, size)
            mixed, logs = private.cpu_attention(folded, keys[None], values[None], bias, spec.scale)
        else:
            own_keys = key_value[self.rows, :heads].transpose(0, 1)[:, :, None]
            own = torch.linalg.vecdot(query, own_keys) * spec.scale
            blocks = [
                _unfused(
                    spec,
                    query[:, start : start + _UNFUSED_ROWS].flatten(1, 2),
                    own[:, start : start + _UNFUSED_ROWS].reshape(heads, -1, 1),
                    None if bias is None else bias[group * start : group * (start + _UNFUSED_ROWS)],
                    keys,
                    values,
                )
                for start in range(0, rows, _UNFUSED_ROWS)
            ]
            mixed, logs = (torch.cat(parts, dim=1) for parts in zip(*blocks, strict=True))
        mixed = mixed.reshape(heads, rows, -1).transpose(0, 1).reshape(rows, -1, size)
        return mixed, logs.reshape(heads, rows, group).transpose(0, 1).flatten(
            1
        ) if merged else None

    def _read(self, cache: Tensor) -> Tensor:
        heads, capacity, size = cache.shape
        if self._is_run:
            return cache.narrow(1, self._slots[0], len(self._slots))
        if cache.shape not in self._places:
            places = np.arange(heads)[:, None] * capacity + self._slots
            self._places[cache.shape] = upload(places.ravel(), cache.device)
        return cache.view(-1, size).index_select(0, self._places[cache.shape]).view(heads, -1, size)

    def _bias(self, group: int, like: Tensor) -> Tensor | None:
        if self._visible is not None and group not in self._biases:
            unseen = upload(~self._visible.repeat(group, axis=0), like.device)
            # Finite, so a row that sees none of these slots gets a weight of zero, and no NaN.
            lowest = torch.finfo(like.dtype).min / 2
            self._biases[group] = like.new_zeros(unseen.shape).masked_fill_(unseen, lowest)
        return self._biases.get(group)


def _unfused(
    spec: AttentionSpec,
    query: Tensor,
    own: Tensor,
    bias: Tensor | None,
    keys: Tensor,
    values: Tensor,
) -> tuple[Tensor, Tensor]:
    if spec.softcap is None:
        # Some models' scores share a term in the thousands, which would leave bfloat16 no digits.
        # Each query's score for itself is subtracted while the sums are still in float32.
        scores = torch.baddbmm(
            -own if bias is None else bias - own, query, keys.mT, alpha=spec.scale
        )
    else:
        scores = torch.tanh((query @ keys.mT).float() * (spec.scale / spec.softcap)) * spec.softcap
        scores, own = scores if bias is None else scores + bias, torch.zeros_like(own)
    weights = scores.softmax(-1)
    logs = own[..., 0].float() + scores.amax(-1).float() - weights.amax(-1).float().log()
    return weights.to(values.dtype) @ values, logs
