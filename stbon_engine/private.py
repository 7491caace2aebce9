"""Every private or unstable interface of torch and transformers that the engine calls.

pyproject.toml caps both versions. To raise a cap, check this file and run the tests. The check at
load compares all of it with plain transformers.
"""

import ctypes
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

Module = TypeVar("Module", bound=nn.Module)


def onednn_takes_bfloat16() -> bool:
    """It also does so where it has to emulate it."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def cpu_attention(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """`scaled_dot_product_attention`, with each query's log-sum-exp."""
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    return attend(query, keys, values, attn_mask=bias, scale=scale)


def sampling_pattern(starts: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    """A CSR matrix for `sampled_addmm`, whose CPU kernel takes columns in any order, and twice."""
    _spend_beta_warning()
    shape = len(starts) - 1, width
    return torch.sparse_csr_tensor(starts, columns, values, shape, check_invariants=False)


@functools.cache
def _spend_beta_warning() -> None:
    with warnings.catch_warnings(action="ignore"):  # torch gives it once in a process.
        torch.ones(1, 1).to_sparse_csr()


def onednn_pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)


def onednn_linear(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")


def onednn_memory(packed: Tensor) -> Tensor:
    """A flat view of a packed weight. It does not keep the weight alive."""
    memory = ctypes.c_char * torch.ops.mkldnn._nbytes(packed)
    return torch.frombuffer(
        memory.from_address(torch.ops.mkldnn.data_ptr(packed)), dtype=packed.dtype
    )


def fbgemm_half_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
    multiply = torch.ops.quantized.linear_dynamic_fp16.default
    return lambda x: multiply(x, packed)


def onednn_int8_product(weight: Tensor, scale: Tensor) -> Callable[[Tensor], Tensor]:
    """Takes unsigned bytes whose zero is 128, and gives float32."""
    packed = torch.ops.onednn.qlinear_prepack(weight, [16, weight.shape[1]])
    zero_points = torch.zeros_like(scale, dtype=torch.long)
    multiply = torch.ops.onednn.qlinear_pointwise.default
    return lambda rows: multiply(
        rows, 1.0, 128, packed, scale, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


def int8_by_int8(rows: Tensor, weight: Tensor) -> Tensor:
    return torch._int_mm(rows, weight.T)


def floats_by_int8(rows: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return torch._weight_int8pack_mm(rows, weight, scale)


def more_recompilations() -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=32)


def takes_registered_attention(model: PreTrainedModel) -> bool:
    return model._supports_attention_backend or model._can_set_attn_implementation()


def set_attention(config: PreTrainedConfig, name: str) -> None:
    """The model's public setter would also change a vision tower, and skips some models."""
    config._attn_implementation = name


def optional_file(model_id: str, name: str, **hub: Any) -> str | None:
    """A model that is gated or out of reach has none, and the load that follows says why."""
    return cached_file(
        model_id,
        name,
        _raise_exceptions_for_gated_repo=False,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **hub,
    )


def activate_experts(experts: Any, projected: Tensor) -> Tensor:
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def plain_tensors(tensor: Any) -> list[Tensor]:
    """The tensors that hold its data. A quantized one may only wrap them."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor.data]
    names, _ = tensor.__tensor_flatten__()
    return [part for name in names for part in plain_tensors(getattr(tensor, name))]


def drop_pre_hook(module: nn.Module, handle: RemovableHandle) -> None:
    """From a copy of the module that the handle belongs to."""
    del module._forward_pre_hooks[handle.id]


def with_own_tensors(module: Module) -> Module:
    """A shallow copy whose parameters and buffers can be replaced."""
    new = with_children(module)
    vars(new).update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
    return new


def with_children(module: Module, **children: nn.Module) -> Module:
    """A shallow copy in which these children are replaced."""
    new = object.__new__(type(module))
    vars(new).update(vars(module), _modules=module._modules | children)
    return new


def names_in_forward(kind: type[nn.Module]) -> set[str]:
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    return set(code.co_names) if code else set()


def forward_with_names(kind: type[nn.Module], names: Mapping[str, Any]) -> Callable[..., Any]:
    """The class's forward, undecorated, with these in place of its module's globals."""
    forward = inspect.unwrap(kind.forward)
    scope = {**forward.__globals__, **names}
    del scope["__name__"]  # torch.compile would look the names up in that module.
    return types.FunctionType(
        forward.__code__, scope, None, forward.__defaults__, forward.__closure__
    )
