"""A mixture's experts with int8 weights."""

from typing import Any

import torch
from torch import Tensor, nn

from stbon_engine import private
from stbon_engine.model.int8 import Int8Linear


def is_stack_of_experts(module: nn.Module) -> bool:
    """Whether it has the layout that transformers' experts share."""
    return hasattr(module, "is_transposed") and not getattr(module, "has_post_expert_norm", True)


class Int8Experts(nn.Module):
    """Each expert that has rows runs in turn, so the routing is read on the host."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.rest = private.with_own_tensors(experts)
        self.up = self._take("gate_up_proj" if experts.has_gate else "up_proj")
        self.down = self._take("down_proj")

    def _take(self, name: str) -> nn.ModuleList:
        weights = getattr(self.rest, name).detach()
        delattr(self.rest, name)
        biases: Any = [None] * len(weights)
        if self.rest.has_bias:
            biases = getattr(self.rest, f"{name}_bias").detach().clone()
        return nn.ModuleList(
            Int8Linear(weight.T if self.rest.is_transposed else weight, bias)
            for weight, bias in zip(weights, biases, strict=True)
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen, shares = top_k_index.flatten(), top_k_weights.flatten()
        output = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert, picks in enumerate(chosen.argsort().split(chosen.bincount().tolist())):
            if len(picks):
                rows = picks // top_k_index.shape[-1]
                inner = private.activate_experts(self.rest, self.up[expert](hidden_states[rows]))
                output.index_add_(0, rows, self.down[expert](inner).float() * shares[picks, None])
        return output.to(hidden_states.dtype)
