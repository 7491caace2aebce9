"""Lay the weights out for the device. Each matrix replaces its source, so none is held twice."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from stbon_engine import private
from stbon_engine.model.compressed import CompressedLayer
from stbon_engine.model.experts import Int8Experts, is_stack_of_experts
from stbon_engine.model.fusion import MergedLinear
from stbon_engine.model.int8 import Int8Linear
from stbon_engine.model.linears import HalfStoredLinear, PackedLinear, best_linear

logger = logging.getLogger("stbon")

MakeLinear = Callable[[Tensor, Tensor | None], nn.Module]


def pack_weights(model: PreTrainedModel, layers: nn.ModuleList, *, int8: bool) -> None:
    _replace_linears(layers, Int8Linear if int8 else best_linear)
    _pack_head(model)
    if int8 and (left := _large_floats(layers)):
        logger.warning("int8 leaves %d weights as they are, such as %r.", len(left), left[0])


def _large_floats(layers: nn.ModuleList) -> list[str]:
    """Norms, routers and short convolutions are too small to matter."""
    rounded = sum(vars(module).get("stored_bytes", 0) for module in layers.modules())
    least = rounded / len(layers) / 10
    return [name for name, weight in layers.named_parameters() if weight.numel() > least]


def weight_bytes(model: PreTrainedModel) -> int:
    """Packed weights are not parameters, so their modules state their size."""
    packed = sum(vars(module).get("stored_bytes", 0) for module in model.modules())
    return model.get_memory_footprint() + packed


def release_checkpoint(model: PreTrainedModel) -> None:
    """The unpacked weights may be views of a memory map, and would keep all of it resident."""
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter:  # A quantized one may have other views of its data.
            parameter.data = parameter.data.clone()


def _replace_linears(parent: nn.Module, make: MakeLinear) -> None:
    for name, child in list(parent.named_children()):
        parts: list[Any] = list(child) if isinstance(child, MergedLinear) else [child]
        has_bias = {getattr(part, "bias", None) is not None for part in parts}
        if all(type(part) in (nn.Linear, Conv1D) for part in parts) and len(has_bias) == 1:
            weights = [part.weight.T if type(part) is Conv1D else part.weight for part in parts]
            weight = torch.cat(weights) if len(parts) > 1 else weights[0].detach()
            bias = torch.cat([part.bias for part in parts]) if True in has_bias else None
            setattr(parent, name, make(weight, bias))
        elif make is Int8Linear and is_stack_of_experts(child):
            setattr(parent, name, Int8Experts(child))
        elif not isinstance(child, CompressedLayer):
            _replace_linears(child, make)


class PackedEmbedding(nn.Embedding):
    """Reads its rows out of the packed output layer that it is tied to, or a float16 copy."""

    blocks: Tensor  # [vocabulary / block, width / lane, block, lane]

    def forward(self, input: Tensor) -> Tensor:
        return _packed_rows(self.blocks, input).to(self.weight.dtype)


def _packed_rows(blocks: Tensor, tokens: Tensor) -> Tensor:
    block = blocks.shape[2]
    return blocks[tokens // block, :, tokens % block].flatten(-2)


def _pack_head(model: PreTrainedModel) -> None:
    head: Any = model.get_output_embeddings()
    embedding: Any = model.get_input_embeddings()
    if type(head) is not nn.Linear:
        return
    packed = best_linear(weight := head.weight.detach(), head.bias)
    if not isinstance(packed, PackedLinear | HalfStoredLinear):
        return
    if head.weight is getattr(embedding, "weight", None):
        # FBGEMM's layout cannot be read, but what it saves pays for a float16 copy.
        halved = isinstance(packed, HalfStoredLinear)
        blocks = weight.half()[:, None, None] if halved else _view_blocks(packed.weight, weight)
        if blocks is None or not isinstance(embedding, nn.Embedding):
            return
        # A subclass, such as Gemma's scaled embedding, reaches our lookup through super().
        own = () if type(embedding) is nn.Embedding else (type(embedding),)
        embedding.__class__ = type("PackedEmbedding", (*own, PackedEmbedding), {})
        del embedding.weight
        vars(embedding).update(weight=packed.weight, blocks=blocks)  # `weight` keeps a view alive.
        vars(embedding)["stored_bytes"] = blocks.nbytes if halved else 0
    model.set_output_embeddings(packed)


def _view_blocks(packed: Tensor, weight: Tensor) -> Tensor | None:
    """The packed memory as a plain tensor, if its layout is one that gives the rows back."""
    (rows, width), lane = weight.shape, 4 // weight.itemsize
    values = private.onednn_memory(packed)
    tokens = torch.cat((torch.arange(min(rows, 128)), torch.linspace(0, rows - 1, 128).long()))
    for block in (64, 48, 32, 24, 16, 8):
        count = -(-rows // block)
        if len(values) % (count * block * lane) == 0:
            blocks = values.view(count, -1, block, lane)[:, : width // lane]
            if torch.equal(_packed_rows(blocks, tokens), weight[tokens]):
                return blocks
    return None
