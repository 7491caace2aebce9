"""A branch while it is being sampled."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from stbon_engine.errors import GenerationError
from stbon_engine.prompting import PreparedPrompt
from stbon_engine.strategies import Branch


class NonFiniteLogitsError(GenerationError):
    """The model gave no distribution to draw from."""


class LiveBranch(Branch):
    def __init__(
        self, index: int, prompt: PreparedPrompt, eos_ids: Collection[int], limit: int
    ) -> None:
        super().__init__(index)
        self.is_running = True
        """Whether it takes more tokens: it has not ended, and its strategy has not paused it."""
        self.has_lost = False
        self.matcher = prompt.matcher.copy() if prompt.matcher else None
        self._writer = prompt.new_text()
        self._eos_ids, self._limit = eos_ids, limit

    def push(self, token: int, logprob: float, certainty: float) -> None:
        if not math.isfinite(logprob):
            raise NonFiniteLogitsError(
                f"The model gave non-finite logits for token {len(self.tokens) + 1}. "
                "Its weights may be damaged, or may overflow in this dtype."
            )
        forced = self._writer.forced_token(at_eos=token in self._eos_ids)
        token = token if forced is None else forced
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.certainties.append(certainty)
        writer, stopped = self._writer, token in self._eos_ids
        if not stopped:
            writer.push(token)
            if self.matcher:
                self.matcher.consume(token)
            stopped = writer.stopped or (self.matcher is not None and self.matcher.finished)
        if ends := stopped or len(self.tokens) == self._limit:
            writer.finish()
        self.text = writer.text
        self.text_lengths.append(len(self.text))
        if ends:  # Last, since a strategy's thread may read a branch once it has ended.
            self.is_running = False
            self.finish_reason = "stop" if stopped or writer.stopped else "length"

    def allowed_after(self, drafted: Sequence[int]) -> NDArray[np.int32] | None:
        """The grammar's bitmask after these tokens. None with no grammar, or if it bars them."""
        matcher, taken = self.matcher, 0
        if matcher is None:
            return None
        try:
            for token in drafted:
                if matcher.finished or token in self._eos_ids or not matcher.accepts(token):
                    return None
                matcher.consume(token)
                taken += 1
            return None if matcher.finished else matcher.allowed()
        finally:
            if taken:
                matcher.rollback(taken)
