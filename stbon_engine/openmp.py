"""Keep one team of OpenMP threads alive at a time.

Each thread that runs torch on the CPU gets its own team. Once GNU OpenMP has more threads than
cores, idle ones included, they sleep between operations instead of spinning. That slows our steps,
and the user's own torch code, such as an embedding model, by about a tenth.
"""

import ctypes
import functools
import os
import sys

_SOFT_PAUSE = 1


def release_team() -> None:
    """End the calling thread's team. Its next parallel operation starts a new one."""
    if runtime := _gnu_runtime():
        runtime.omp_pause_resource_all(_SOFT_PAUSE)


@functools.cache
def _gnu_runtime() -> ctypes.CDLL | None:
    if sys.platform != "linux":
        return None
    try:
        runtime = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    return runtime if hasattr(runtime, "omp_pause_resource_all") else None


if sys.platform == "linux":
    # A child would inherit the team without its threads, and wait for them for ever.
    os.register_at_fork(before=release_team)
