"""Measure how much memory a piece of work takes beyond what was held when it began."""

import ctypes
import gc
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_STATUS = Path("/proc/self/status")


@dataclass
class Peak:
    bytes: int = 0


def can_measure(device: torch.device) -> bool:
    if device.type == "cpu":
        return _STATUS.exists() and hasattr(ctypes.CDLL(None), "malloc_trim")
    return device.type == "cuda"


def share_one_heap() -> None:
    """Call it before loading an engine, for exact peaks on a CPU.

    glibc gives each new thread a heap of its own, whose free end stays resident. Up to 64 MiB of
    a peak can hide there.
    """
    if can_measure(torch.device("cpu")):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Peak]:
    """The allocator's peak on CUDA, and the process's resident peak on Linux with glibc.

    On a CPU it slows allocation while it lasts, so do not time the same work.
    """
    if not can_measure(device):
        raise NotImplementedError("Peak memory can be measured only on CUDA, and on Linux's CPU.")
    peak = Peak()
    # An engine frees a request's cache just after it hands over the result. Counted as held at
    # the start, that cache would hide as much of the peak.
    time.sleep(0.2)
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - before
        return
    # Freed blocks go straight back to the system, so the peak counts only what is in use.
    libc = ctypes.CDLL(None)
    _keep_freed_blocks(libc, below=2**16)
    try:
        libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _status_bytes("VmRSS")
        yield peak
        peak.bytes = max(_status_bytes("VmHWM") - before, 0)
    finally:
        _keep_freed_blocks(libc, below=2**25)  # Where glibc's own threshold settles.


def _keep_freed_blocks(libc: ctypes.CDLL, below: int) -> None:
    libc.mallopt(_M_MMAP_THRESHOLD, below)
    libc.mallopt(_M_TRIM_THRESHOLD, 2 * below)


def _status_bytes(name: str) -> int:
    (kilobytes,) = re.findall(rf"{name}:\s+(\d+)", _STATUS.read_text())
    return int(kilobytes) * 1024
