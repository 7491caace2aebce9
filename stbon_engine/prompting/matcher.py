"""One branch's place in the grammar of its reply."""

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from stbon_engine.errors import GenerationError

_WORD_BITS = 32


class Matcher:
    def __init__(self, inner: LLMatcher, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._inner = inner
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._mask: NDArray[np.int32] | None = None
        # llguidance does not count an EOS that follows a finished grammar, so it is never sent one.
        self._eos_count = 0

    @property
    def finished(self) -> bool:
        """The grammar admits nothing more, so the branch ends without an EOS."""
        return self._eos_count > 0 or self._inner.is_stopped()

    def copy(self) -> "Matcher":
        twin = Matcher(self._inner.deep_copy(), self._vocab_size, self._eos_ids)
        twin._mask, twin._eos_count = self._mask, self._eos_count
        return twin

    def allowed(self) -> NDArray[np.int32]:
        """Token t may come next if bit t % 32 of word t // 32 is set. Copies share the array."""
        if self._mask is None:
            words, spare_bits = -(-self._vocab_size // _WORD_BITS), -self._vocab_size % _WORD_BITS
            mask = np.frombuffer(self._inner.compute_bitmask(), np.uint32, words).copy()
            self._check()
            mask[-1] &= np.uint32(0xFFFFFFFF >> spare_bits)
            self._mask = mask.view(np.int32)
        return self._mask

    def accepts(self, token: int) -> bool:
        # From the mask, which can be stricter than the grammar: it spells forced text one way.
        if self._eos_count or not 0 <= token < self._vocab_size:
            return False
        return bool(int(self.allowed()[token // _WORD_BITS]) >> token % _WORD_BITS & 1)

    def consume(self, token: int) -> None:
        if token in self._eos_ids:
            if not self._inner.is_accepting():
                raise GenerationError("The answer ended before its grammar allowed it to.")
            self._eos_count += 1
            return
        self._mask = None
        self._inner.consume_token(token)
        self._check()

    def rollback(self, n_tokens: int) -> None:
        eos_count = min(n_tokens, self._eos_count)
        self._eos_count -= eos_count
        if n_tokens > eos_count:
            self._mask = None
            self._inner.rollback(n_tokens - eos_count)
            self._check()

    def forced(self) -> list[int]:
        """The tokens that the grammar leaves no choice about, to be used as drafts."""
        tokens = [] if self.finished else self._inner.compute_ff_tokens()
        self._check()
        return tokens

    def _check(self) -> None:
        if self._inner.is_error():
            raise GenerationError(f"The grammar failed: {self._inner.get_error():.500}")
