"""Keep finished requests' keys and values for later prompts that begin the same way."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stbon_engine.runners.kv_store import KVStore

_SHORTEST_REUSE = 16
_MOST_ENTRIES = 256


@dataclass(eq=False)
class Prefix:
    """Tokens that a store holds, from the first position on."""

    tokens: NDArray[np.int64]
    store: KVStore

    def shared_with(self, tokens: NDArray[np.int64]) -> int:
        length = min(len(self.tokens), len(tokens))
        differences = np.flatnonzero(self.tokens[:length] != tokens[:length])
        return int(differences[0]) if len(differences) else length


class PrefixCache:
    """The least recently used entry is evicted first."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._entries: list[Prefix] = []

    @property
    def nbytes(self) -> int:
        return sum(entry.store.nbytes for entry in self._entries)

    def fill(self, store: KVStore, prompt: NDArray[np.int64], running: Iterable[Prefix]) -> int:
        """Copy the longest known start of the prompt into `store`, and return its length."""
        sources = [*running, *self._entries] if self._most_bytes else []
        # The last token always runs: its logits give the answer's first token.
        lengths = [source.shared_with(prompt[:-1]) for source in sources]
        length = max(lengths, default=0)
        if length < _SHORTEST_REUSE:
            return 0
        source = sources[lengths.index(length)]
        store.copy_prefix(source.store, length)
        if source in self._entries and 2 * length >= len(source.tokens):
            self._entries.remove(source)
            self._entries.append(source)
        return length

    def add(self, prefix: Prefix) -> None:
        if len(prefix.tokens) >= _SHORTEST_REUSE and prefix.store.nbytes <= self._most_bytes:
            self._entries = [
                entry
                for entry in self._entries[1 - _MOST_ENTRIES :]
                if entry.shared_with(prefix.tokens) < len(entry.tokens)
            ]
            self._entries.append(prefix)
            self.shrink_to(self._most_bytes)

    def shrink_to(self, most_bytes: int) -> None:
        while self._entries and self.nbytes > most_bytes:
            del self._entries[0]
