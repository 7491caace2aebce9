"""The interface of our attention, and its hook into transformers."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from stbon_engine.cache.storage import Buffer

IMPLEMENTATION = "stbon"


@dataclass
class AttentionSpec:
    """One attention layer of a model."""

    cache: Buffer
    """[key heads + value heads, slots, head size]"""
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None = None
    """For each head, in float32, the score of a key that has no value."""


class Attention(Protocol):
    """The attention of one step. It reaches each layer as the keyword `stbon_attention`."""

    def __call__(self, spec: AttentionSpec, query: Tensor, key_value: Tensor) -> Tensor:
        """Store the rows' keys and values, then attend.

        [rows, heads, size] and [rows, key heads + value heads, size] give [1, rows, heads * size].
        """


def _transformers_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    spec: Any = module.stbon_spec
    variant: Any = getattr(module, "stbon_variant", None)
    if variant is not None:
        query = variant.query(query, kwargs["stbon_positions"])
    key_value = torch.cat((key[0].transpose(0, 1), value[0].transpose(0, 1)), dim=1)
    output = kwargs["stbon_attention"](spec, query[0].transpose(0, 1), key_value)
    output = output.unflatten(-1, (spec.heads, spec.head_size))
    return output if variant is None else variant.output(output), None


AttentionInterface.register(IMPLEMENTATION, _transformers_attention)
