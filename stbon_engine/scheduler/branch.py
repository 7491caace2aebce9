"""A branch while it is being sampled."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from stbon_engine.errors import GenerationError
from stbon_engine.prompting import PreparedPrompt
from stbon_engine.strategies import Branch


class LiveBranch(Branch):
    """Its last token has been sampled, but has not yet been through the model."""

    def __init__(
        self, index: int, prompt: PreparedPrompt, eos_ids: Collection[int], limit: int
    ) -> None:
        super().__init__(index)
        self.node = len(prompt.token_ids) - 1
        """The node whose logits gave the last token."""
        self.matcher = prompt.matcher.copy() if prompt.matcher else None
        self._writer = prompt.new_text()
        self._eos_ids, self._limit = eos_ids, limit

    def push(self, token: int, logprob: float, certainty: float) -> None:
        if not math.isfinite(logprob):
            raise GenerationError(
                f"The model gave non-finite logits for token {len(self.tokens) + 1}. "
                "Its weights may be damaged, or may overflow in this dtype."
            )
        forced = self._writer.forced_token(at_eos=token in self._eos_ids)
        token = token if forced is None else forced
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.certainties.append(certainty)
        stopped = token in self._eos_ids
        if not stopped:
            self._writer.push(token)
            if self.matcher:
                self.matcher.consume(token)
            stopped = self._writer.stopped or (self.matcher is not None and self.matcher.finished)
        if stopped or len(self.tokens) == self._limit:
            self._writer.finish()
            self.finish_reason = "stop" if stopped or self._writer.stopped else "length"
        self.text = self._writer.text
        self.text_lengths.append(len(self.text))

    def allowed_after(self, guessed: Sequence[int]) -> NDArray[np.int32] | None:
        """The grammar's bitmask after these tokens. None with no grammar, or if it bars them."""
        matcher, taken = self.matcher, 0
        if matcher is None:
            return None
        try:
            for token in guessed:
                if matcher.finished or token in self._eos_ids or not matcher.accepts(token):
                    return None
                matcher.consume(token)
                taken += 1
            return None if matcher.finished else matcher.allowed()
        finally:
            if taken:
                matcher.rollback(taken)
