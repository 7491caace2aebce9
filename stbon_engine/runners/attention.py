"""The interface of our attention, and its hook into transformers."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "stbon"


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
