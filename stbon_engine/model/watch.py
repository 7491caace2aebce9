"""Notice any change that its owner makes to a model object."""

import hashlib
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig

from stbon_engine import private

_LANES = 1021
"""A prime, so that rows or columns that trade places change the sums."""
_WORD = 8


class ModelWatch:
    """torch's version counters miss writes through `.data`, which is how peft merges. So each look
    reads all the weights, as one step of a dense model does."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._seen = model, _fingerprint(model)
        self._lock, self._looked_at = threading.Lock(), 0

    def if_changed(self, react: Callable[[], None]) -> None:
        """Callers that wait together share one look. If `react` fails, the change stays new."""
        asked_at = time.perf_counter_ns()
        with self._lock:
            if self._looked_at > asked_at:
                return
            started = time.perf_counter_ns()
            if (current := _fingerprint(self._model)) != self._seen:
                react()
            self._seen, self._looked_at = current, started


def _fingerprint(model: nn.Module) -> tuple[list[Any], bytes]:
    tensors: dict[int, Tensor] = {}
    configs: dict[int, Any] = {}

    def state(value: Any) -> Any:
        if value is None or isinstance(value, int | str):
            return value
        if isinstance(value, dict):
            return [(key, state(item)) for key, item in value.items()]
        if isinstance(value, list | tuple | set):
            return [state(item) for item in value]
        if isinstance(value, float):
            return repr(value)  # NaN is not equal to itself.
        if isinstance(value, Tensor):
            tensors[id(value)] = value
            return id(value), value.shape, value.stride(), value.dtype
        if isinstance(value, PreTrainedConfig | GenerationConfig) and id(value) not in configs:
            configs[id(value)] = value
            return state(vars(value))
        return id(value)

    # The engine's copy is always in eval mode.
    layout: list[Any] = [(type(m), state(vars(m) | {"training": False})) for m in model.modules()]
    sums: dict[torch.device, list[Tensor]] = {}
    for tensor in tensors.values():
        for part in private.plain_tensors(tensor):
            layout.append((type(part), part.data_ptr()))  # A CUDA graph holds the address.
            if not part.is_meta and part.numel():
                sums.setdefault(part.device, []).extend(_checksum(part))
    digest = hashlib.blake2b()
    for parts in sums.values():
        digest.update(torch.cat(parts).cpu().numpy().data)
    return layout, digest.digest()


def _checksum(tensor: Tensor) -> list[Tensor]:
    """Bytes that any edit changes: the sums of its words by lane, and what is left at both ends."""
    raw = tensor.contiguous().view(-1).view(torch.uint8)
    start = -int(raw.storage_offset()) % _WORD
    stop = start + max(len(raw) - start, 0) // (_WORD * _LANES) * (_WORD * _LANES)
    if start == stop:
        return [raw]
    sums = raw[start:stop].view(torch.int64).view(-1, _LANES).sum(dim=0)
    return [raw[:start], sums.view(torch.uint8), raw[stop:]]
