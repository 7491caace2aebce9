"""Keep finished requests' keys and values for later prompts that begin the same way."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stbon_engine.cache.kv_store import KVStore
from stbon_engine.runners.base import StepOutput

_SHORTEST_REUSE = 16
_MOST_ENTRIES = 256


@dataclass(eq=False)
class Prefix:
    """Tokens that a store holds, from the first position on."""

    tokens: NDArray[np.int64]
    store: KVStore
    endings: dict[int, StepOutput]
    """By length, what the model gave for each prompt that ended within these tokens. With it a
    repeated prompt needs no step, so it cannot round differently from its first time."""

    @cached_property
    def nbytes(self) -> int:
        parts = [part for end in self.endings.values() for part in (end.logits, end.hidden)]
        return self.store.nbytes + sum(part.nbytes for part in parts if part is not None)

    def shared_with(self, tokens: NDArray[np.int64]) -> int:
        length = min(len(self.tokens), len(tokens))
        differences = np.flatnonzero(self.tokens[:length] != tokens[:length])
        return int(differences[0]) if len(differences) else length


class PrefixCache:
    """The least recently used entry is evicted first."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._entries: list[Prefix] = []
        self.nbytes = 0

    def find(
        self, prompt: NDArray[np.int64], running: Iterable[Prefix], *, hidden: bool
    ) -> tuple[Prefix, int] | None:
        """The source of the longest known start of the prompt, and that start's length.

        The length is the whole prompt's only if the source has its ending.
        """

        def usable(source: Prefix) -> int:
            length, ending = source.shared_with(prompt), source.endings.get(len(prompt))
            known = ending is not None and (ending.hidden is not None or not hidden)
            return length if known else min(length, len(prompt) - 1)

        source = max([*running, *self._entries], key=usable, default=None)
        if not self._most_bytes or source is None or (length := usable(source)) < _SHORTEST_REUSE:
            return None
        if source in self._entries and 2 * length >= len(source.tokens):
            self._entries.remove(source)
            self._entries.append(source)
        return source, length

    def add(self, prefix: Prefix) -> None:
        if len(prefix.tokens) >= _SHORTEST_REUSE and prefix.nbytes <= self._most_bytes:
            self._entries = [
                entry
                for entry in self._entries[1 - _MOST_ENTRIES :]
                if entry.shared_with(prefix.tokens) < len(entry.tokens)
            ]
            self._entries.append(prefix)
            self.nbytes = sum(entry.nbytes for entry in self._entries)
            self.shrink_to(self._most_bytes)

    def shrink_to(self, most_bytes: int) -> None:
        while self._entries and self.nbytes > most_bytes:
            self.nbytes -= self._entries.pop(0).nbytes
