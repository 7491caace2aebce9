"""Compile the attention kernels for GPUs that need not be present, and print what they use.

Triton chooses its interpreter at import, so this runs in a process of its own.
"""

import json
import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from stbon_engine.attention import tiles, triton_states
from stbon_engine.attention import triton_kernels as kernels

CAPABILITIES = {
    75: [torch.float16],
    80: [torch.bfloat16],
    90: [torch.bfloat16, torch.float32],
    120: [torch.bfloat16],
}
# Heads, key heads, head size and soft cap, as in Qwen2.5-0.5B, Llama-3-8B and Gemma-2-2B.
SHAPES = [(14, 2, 64, 0.0), (32, 8, 128, 0.0), (8, 4, 256, 50.0)]
ROWS = 64


def compile_attention(capability, dtype, heads, kv_heads, size, softcap):
    compiled = []

    def compile_in_place_of_a_launch(kernel, grid):
        return lambda *args, **kwargs: compiled.append(kernel.warmup(*args, grid=grid, **kwargs))

    triton.JITFunction.__getitem__ = compile_in_place_of_a_launch
    tiles._generation = lambda _: capability // 10
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, warp_size=32),
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
        )
    )
    qkv = torch.zeros(ROWS, heads + 2 * kv_heads, size, dtype=dtype)
    table, location = torch.zeros(kernels.FIELDS, ROWS, dtype=torch.long), torch.tensor([0, 0])
    kernels.attend(
        *qkv.tensor_split((heads,), dim=1), location, table, 0, 0.1, softcap, torch.zeros(heads)
    )
    if size == 128:  # As Qwen3.5's linear attention.
        heads, gates = torch.zeros(ROWS, 16, size), torch.zeros(ROWS, 16)
        triton_states._scan(location, table, heads, heads, heads, gates, gates)
        triton_states._store(location, table, triton_states._load(location, table, 18432, dtype))
    return {
        "shared": max(kernel.metadata.shared for kernel in compiled),
        "spilled": max(map(spilled_bytes, compiled)),
    }


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


if __name__ == "__main__":
    usage = {
        f"{capability} {dtype} {shape}": compile_attention(capability, dtype, *shape)
        for capability, dtypes in CAPABILITIES.items()
        for dtype in dtypes
        for shape in SHAPES
    }
    print(json.dumps(usage, indent=1))
