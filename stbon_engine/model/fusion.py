"""Blocks that do the work of transformers' commonest ones in fewer operations.

A small step is bound by the number of operations, on a CPU and a GPU alike. A block of any family
is fused if it has the parts, and gives the same output on random input.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stbon_engine.attention.spec import Attention, AttentionSpec
from stbon_engine.model.equivalence import is_equivalent


def fuse_blocks(layers: nn.ModuleList) -> None:
    for layer in layers:
        for name, block in layer.named_children():
            setattr(layer, name, _fused(block))


def _fused(block: nn.Module) -> nn.Module:
    candidates = RMSNorm, GatedMLP, RotaryAttention, partial(RotaryAttention, rotates=False)
    return next((fuse(block) for fuse in candidates if is_equivalent(fuse, block)), block)


class MergedLinear(nn.ModuleList):
    """Linears that read one input. Where the weights are ours, they become one matrix."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self], dim=-1)


class Block(nn.Module):
    """Reaches its parts without nn.Module's slow attribute lookup."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        vars(self)[name] = value


class RMSNorm(Block):
    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.weight, self.epsilon = norm.weight, norm.variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x, self.weight.shape, self.weight, self.epsilon)


class GatedMLP(Block):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.gate_up = MergedLinear([mlp.gate_proj, mlp.up_proj])
        self.activation, self.down = mlp.act_fn, mlp.down_proj

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        return self.down(self.activation(gate).mul_(up))


class RotaryAttention(Block):
    """One projection for queries, keys and values, and one rotation for the first two."""

    def __init__(self, block: Any, rotates: bool = True) -> None:
        super().__init__()
        self.spec: AttentionSpec = block.stbon_spec
        self.rotates = rotates
        self.qkv = getattr(block, "qkv_proj", None) or MergedLinear(
            [block.q_proj, block.k_proj, block.v_proj]
        )
        self.output = block.o_proj
        self.has_norms = hasattr(block, "q_norm")
        if self.has_norms:
            self.query_norm, self.key_norm = _fused(block.q_norm), _fused(block.k_norm)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None,
        stbon_attention: Attention,
        **_: Any,
    ) -> tuple[Tensor, None]:
        spec = self.spec
        keys, values = spec.heads, spec.heads + spec.kv_heads
        qkv = self.qkv(hidden_states).view(-1, values + spec.kv_heads, spec.head_size)
        if self.has_norms:
            qkv[:, :keys] = self.query_norm(qkv[:, :keys])
            qkv[:, keys:values] = self.key_norm(qkv[:, keys:values])

        if self.rotates and position_embeddings is not None:
            cos, sin = position_embeddings
            rotary = cos.shape[-1]
            turned = qkv[:, :values, :rotary]
            low, high = turned.chunk(2, dim=-1)
            quarter_turn = torch.cat((-high, low), dim=-1)
            turned.mul_(cos.view(-1, 1, rotary)).addcmul_(quarter_turn, sin.view(-1, 1, rotary))

        query, key_value = qkv.tensor_split((keys,), dim=1)
        return self.output(stbon_attention(spec, query, key_value)), None
