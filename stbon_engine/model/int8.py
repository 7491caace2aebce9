"""Linears with int8 weights, on the best of torch's kernels that the device has."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stbon_engine import private
from stbon_engine.model.fusion import Block

Product = Callable[[Tensor], Tensor]
_LIMIT = 127


class Int8Linear(Block):
    """Weights are rounded to int8, with one scale for each output."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight = weight.new_empty(0)  # Models read their precision from it.
        weight = weight.float()
        scale = _step_size(weight)
        rounded = (weight / scale).round_().to(torch.int8).contiguous()
        self._product = _best_kernel(weight.device)(rounded, scale.flatten())
        self.bias, self.stored_bytes = bias, rounded.nbytes + scale.nbytes

    def forward(self, x: Tensor) -> Tensor:
        output = self._product(x.flatten(0, -2)).to(x.dtype).view(*x.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def _best_kernel(device: torch.device) -> Callable[[Tensor, Tensor], Product]:
    if device.type == "cuda":
        return _integer_product
    return _onednn_product if device.type == "cpu" and _onednn_is_exact() else _widening_product


def _in_two_bytes(product: Product) -> Product:
    """A row of activations has outliers that one byte cannot span, so it goes in as two rows: its
    rounding and the remainder. The weights are still read once, and only they lose precision."""

    def of_floats(rows: Tensor) -> Tensor:
        rows = rows.float()
        step = _step_size(rows)
        scaled = rows / step
        coarse = scaled.round()
        fine = scaled.sub_(coarse).mul_(2 * _LIMIT).round_()
        high, low = product(torch.cat((coarse, fine))).chunk(2)
        return high.add(low, alpha=0.5 / _LIMIT).mul_(step)

    return of_floats


def _step_size(rows: Tensor) -> Tensor:
    return rows.abs().amax(dim=-1, keepdim=True).clamp_min_(1e-20).div_(_LIMIT)


def _onednn_product(weight: Tensor, scale: Tensor) -> Product:
    multiply = private.onednn_int8_product(weight, scale)
    # Signed input takes oneDNN's reference kernel, which is hundreds of times slower.
    return _in_two_bytes(lambda rows: multiply(rows.add_(128).to(torch.uint8)))


def _integer_product(weight: Tensor, scale: Tensor) -> Product:
    def product(rows: Tensor) -> Tensor:
        padded = F.pad(rows.to(torch.int8), (0, 0, 0, 16))  # CUDA needs more than 16 rows.
        return private.int8_by_int8(padded, weight)[: len(rows)] * scale

    return _in_two_bytes(product)


def _widening_product(weight: Tensor, scale: Tensor) -> Product:
    """For a device with no integer products, where torch's own would be a plain loop."""
    padding = 0, -weight.shape[1] % 32  # The kernel reads whole aligned vectors, unchecked.
    weight, ones = F.pad(weight, padding), torch.ones_like(scale, dtype=torch.bfloat16)

    def product(rows: Tensor) -> Tensor:
        # Only its bfloat16 form is vectorized on every processor.
        return private.floats_by_int8(F.pad(rows.bfloat16(), padding), weight, ones) * scale

    return product


@functools.cache
def _onednn_is_exact() -> bool:
    """Processors without VNNI saturate on large products."""
    weight = torch.full((64, 64), _LIMIT, dtype=torch.int8)
    try:
        product = _onednn_product(weight, torch.ones(64))(weight.float())
    except (RuntimeError, AttributeError):
        return False
    return torch.allclose(product, torch.tensor(64.0 * _LIMIT**2))
