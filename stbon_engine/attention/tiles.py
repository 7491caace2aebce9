"""How much attention one program takes: the most that the compiler keeps in registers."""

from typing import NamedTuple

import torch
import triton


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int


def choose_tile(group: int, head_size: int, dtype: torch.dtype, device: torch.device) -> Tile:
    """Each row brings `group` queries for a key head."""
    size, generation = padded(head_size), _generation(device)
    if dtype == torch.float32 or generation < 8:  # Triton uses no tensor cores for these.
        queries, keys, warps = 64 if size <= 64 else 16, 16, 8
    else:
        # Data-centre cards from Hopper on multiply straight from shared memory.
        queries = 64 if generation in (9, 10) else min(64, 4096 // size)
        keys, warps = 64 if size <= 128 else 32, 4
    return Tile(max(queries // group, 1), keys, warps)


def padded(count: int) -> int:
    """The next length that Triton's matrix product takes."""
    return max(triton.next_power_of_2(count), 16)


def _generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
