"""Whether a fused block computes what the original does, on random input.

Both run in float32 on the CPU, with small random maps in place of their linears. So the check is
quick and tight, whatever the model's size, precision or quantization.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stbon_engine.attention.spec import AttentionSpec
from stbon_engine.model.survey import twin

_ROWS = 8
_RANK = 8
_TOLERANCE = 1e-4

Fuse = Callable[[Any], nn.Module]


def is_equivalent(fuse: Fuse, block: nn.Module) -> bool:
    """A block that `fuse` cannot take, or that cannot take the input, is of another kind."""
    try:
        fuse(block)
        random = torch.Generator().manual_seed(0)
        original, width = _miniature(block, random)
        fused = fuse(original)
        # Small rows show an epsilon, and large ones a clamp.
        x = torch.randn(1, _ROWS, width, generator=random) * torch.logspace(-3, 4, _ROWS)[:, None]
        if spec := getattr(block, "stbon_spec", None):
            return _attends_alike(original, fused, x, spec, random)
        return len(_parameters(block)) == 1 and _agree(fused(x), original(x))
    except Exception:
        return False


def _attends_alike(
    original: nn.Module, fused: nn.Module, x: Tensor, spec: AttentionSpec, random: torch.Generator
) -> bool:
    if _parameters(original)[:2] != _parameters(fused)[:2]:
        return False
    for rotary in (spec.head_size, spec.head_size // 2):
        angles = torch.randn(1, _ROWS, rotary // 2, generator=random).repeat(1, 1, 2)
        arguments = {
            "position_embeddings": (angles.cos(), angles.sin()),
            "position_ids": torch.logspace(7, 0, _ROWS).long()[None],  # Some scale far queries.
            "attention_mask": None,
            "stbon_attention": _mix,
        }
        try:
            expected, _ = original(x, **arguments)
        except RuntimeError:
            return rotary < spec.head_size  # It rotates only whole heads.
        if not _agree(fused(x, **arguments)[0], expected):
            return False
    return True


def _mix(spec: AttentionSpec, query: Tensor, key_value: Tensor) -> Tensor:
    """In attention's place. Unlike a softmax, it hides no change to its inputs."""
    key, value = key_value.repeat_interleave(spec.heads // spec.kv_heads, dim=1).chunk(2, dim=1)
    return (query + 2 * key + 3 * value).flatten(1)[None]


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    close = (ours - theirs).norm(dim=-1) <= _TOLERANCE * theirs.norm(dim=-1)
    return ours.shape == theirs.shape and bool(close.all())


def _parameters(block: nn.Module) -> list[str]:
    return list(inspect.signature(block.forward).parameters)


def _miniature(block: nn.Module, random: torch.Generator) -> tuple[nn.Module, int]:
    """A copy with random weights, and the width of its input."""
    copy: Any = twin(block)
    for name, child in copy.named_children():
        if hasattr(child, "in_features"):
            setattr(copy, name, _RandomMap(child.in_features, child.out_features, random))
    for module in copy.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(torch.randn(old.shape, generator=random), False))
    outer = [getattr(copy, name, None) for name in ("o_proj", "down_proj")]
    return copy, next((last.out_features for last in outer if last), None) or len(copy.weight)


class _RandomMap(nn.Module):
    def __init__(self, inputs: int, outputs: int, random: torch.Generator) -> None:
        super().__init__()
        self.out_features = outputs
        self._first = torch.randn(inputs, _RANK, generator=random) / inputs**0.5
        self._second = torch.randn(_RANK, outputs, generator=random) / _RANK**0.5

    def forward(self, x: Tensor) -> Tensor:
        return x @ self._first @ self._second
