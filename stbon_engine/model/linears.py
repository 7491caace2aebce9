"""Linears whose weights are laid out for a CPU's kernels."""

import functools

import torch
from torch import Tensor, nn

from stbon_engine import private
from stbon_engine.model.fusion import Block

_FBGEMM_BLOCK = 512


def best_linear(weight: Tensor, bias: Tensor | None) -> nn.Module:
    if weight.is_cpu and weight.dtype == torch.float32 and _has_fbgemm() and _fits_half(weight):
        return HalfStoredLinear(weight, bias)
    if weight.is_cpu and _has_onednn(weight.dtype):
        return PackedLinear(weight, bias)
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias, requires_grad=False)
    return linear


class PackedLinear(Block):
    """oneDNN's blocked layout, which a CPU reads at its full memory bandwidth."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = private.onednn_pack(weight)
        self.bias, self.stored_bytes = bias, weight.nbytes

    def forward(self, x: Tensor) -> Tensor:
        return private.onednn_linear(x, self.weight, self.bias)


class HalfStoredLinear(Block):
    """A float32 product that reads half the bytes: FBGEMM widens float16 weights in registers."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight.new_empty(0)  # Models read their precision from it.
        outputs, inputs = weight.shape
        self.stored_bytes = 2 * outputs * (inputs + -inputs % _FBGEMM_BLOCK)
        own_bias = None if bias is None else bias.detach().clone()  # Not a view of the checkpoint.
        self._multiply = private.fbgemm_half_product(weight, own_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x)


def _fits_half(weight: Tensor) -> bool:
    """Whether float16 holds it to within float32's own rounding, as it does a half checkpoint's."""
    lost = weight.half().float().sub_(weight).norm()
    return bool(lost <= torch.finfo(torch.float32).eps * weight.norm())


@functools.cache
def _has_onednn(dtype: torch.dtype) -> bool:
    return _works(PackedLinear, dtype)


@functools.cache
def _has_fbgemm() -> bool:
    vectorized = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return vectorized and _works(HalfStoredLinear, torch.float32)


def _works(kind: type[PackedLinear | HalfStoredLinear], dtype: torch.dtype) -> bool:
    """The operators are private and depend on the processor, so try them."""
    weight = (torch.arange(64 * 32).view(64, 32) % 7).to(dtype)
    try:
        return torch.equal(kind(weight, None)(torch.eye(32, dtype=dtype)), weight.T)
    except (RuntimeError, AttributeError):
        return False
