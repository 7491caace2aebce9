"""What differs between a CPU, a CUDA GPU and Apple's MPS."""

import math
import mmap
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from stbon_engine import private
from stbon_engine.errors import OptionError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0]
        raise OptionError(f"device={name!r} cannot be used: {reason}") from error


def choose_dtype(name: str, stored: object, device: torch.device) -> torch.dtype:
    """Half-precision weights stay so where the device is fast at it. Nothing is rounded down."""
    if name != "auto":
        return getattr(torch, name)
    if stored is not torch.bfloat16 and stored is not torch.float16:
        return torch.float32
    if device.type == "cpu":
        return torch.bfloat16 if _cpu_has_bfloat16() else torch.float32
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return stored


def _cpu_has_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    is_native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return is_native and private.onednn_takes_bfloat16()


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    free = psutil.virtual_memory().available
    # In a container, the machine's free memory is not ours to use.
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU and MPS allocators raise plain RuntimeErrors.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError)
        and any(words in str(error) for words in ("can't allocate memory", "out of memory"))
    )


def returnable_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, its pages take memory once they are written, and go back when it is freed.

    malloc would keep them, and a cache that grows would leave a trail.
    """
    if device.type != "cpu" or 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    try:
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(error.strerror) from error
    if hasattr(mmap, "MADV_NOHUGEPAGE"):  # One written slot would take 2 MiB for each head.
        with suppress(OSError):  # The kernel has no huge pages.
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def upload(array: NDArray[Any], device: torch.device, into: Tensor | None = None) -> Tensor:
    """Copy to the device. On CUDA this does not wait for the work that is queued there."""
    tensor = torch.from_numpy(array)
    if queued := device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=queued) if into is None else into.copy_(tensor, queued)


def download(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """Start a copy to the host. On CUDA, reading it does not wait for work that is queued later."""
    if not tensor.is_cuda:
        return tensor.to("cpu", copy=True).numpy
    copy, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record()

    def read() -> NDArray[Any]:
        done.synchronize()
        return copy.numpy()

    return read
