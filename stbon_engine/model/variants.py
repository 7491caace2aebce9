"""Attention that needs a little help to run on a flat step: latent, tuned and LongRoPE."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


class Absorbed(nn.Module):
    """DeepSeek's latent attention, with the expansion moved to the queries and the outputs.

    The cache then holds one small head, where the expanded keys would be tens of times larger.
    """

    def __init__(self, block: Any) -> None:
        super().__init__()
        weight = block.kv_b_proj.weight.unflatten(
            0, (-1, block.qk_nope_head_dim + block.v_head_dim)
        )
        to_keys, to_values = weight.split([block.qk_nope_head_dim, block.v_head_dim], dim=1)
        self.to_latent = nn.Buffer(to_keys.contiguous())
        self.from_latent = nn.Buffer(to_values.mT.contiguous())

    @staticmethod
    def expand_kv(latent: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        return torch.cat((latent, rotated), dim=-1), F.pad(latent, (0, rotated.shape[-1]))

    def query(self, query: Tensor, positions: Tensor) -> Tensor:
        plain = self.to_latent.shape[1]
        return torch.cat((query[..., :plain] @ self.to_latent, query[..., plain:]), dim=-1)

    def output(self, output: Tensor) -> Tensor:
        latent = output[..., : self.from_latent.shape[1]].transpose(1, 2)
        return (latent @ self.from_latent).transpose(1, 2)


class Tuned(nn.Module):
    """Llama 4 sharpens queries by their position, which its own code takes from the cache."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self._floor, self._scale = block.floor_scale, block.attn_scale

    def query(self, query: Tensor, positions: Tensor) -> Tensor:
        scales = torch.log1p(torch.floor((positions.float() + 1) / self._floor)) * self._scale + 1
        return (query * scales[:, None]).to(query.dtype)

    def output(self, output: Tensor) -> Tensor:
        return output


class SwitchedRotary(nn.Module):
    """LongRoPE rotates every position differently once a sequence is long. Such a sequence's rows
    come as `~position`, since a step may hold both kinds."""

    def __init__(self, rotary: Any, switch: int) -> None:
        super().__init__()
        self.short, self.long = copy.deepcopy(rotary), copy.deepcopy(rotary)
        for own, length in ((self.short, switch), (self.long, switch + 1)):
            frequencies, _ = ROPE_INIT_FUNCTIONS["longrope"](rotary.config, seq_len=length)
            own.rope_type, own.inv_freq = "default", frequencies.to(rotary.inv_freq)

    def forward(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(self.long(x, ~position_ids), self.short(x, position_ids), strict=True)
        return tuple(long.where(position_ids[..., None] < 0, short) for long, short in pairs)


def install_variants(model: PreTrainedModel, rope_switch: int | None) -> None:
    module: Any
    for name, module in list(model.named_modules()):
        if hasattr(module, "expand_kv") and type(getattr(module, "kv_b_proj", 0)) is nn.Linear:
            module.stbon_variant, module.expand_kv = Absorbed(module), Absorbed.expand_kv
            del module.kv_b_proj
        elif getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            module.stbon_variant, module.attn_temperature_tuning = Tuned(module), False
        elif getattr(module, "rope_type", None) == "longrope" and rope_switch:
            model.set_submodule(name, SwitchedRotary(module, rope_switch))
        elif getattr(module, "rope_type", None) == "dynamic":
            # Dynamic RoPE changes only past the context window, and its check waits for the device.
            module.rope_type = "default"
