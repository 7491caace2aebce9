"""Tokens to text, one token at a time and in whole characters."""

from collections.abc import Container, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_REPLACEMENT = "\ufffd"
_MAX_UNDECODABLE = 16


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, hidden: Container[int], anchor: Sequence[int], mid_text: bool
    ) -> None:
        """SentencePiece drops the space before a text's first word. `anchor`, the tokens of any
        short word, goes first wherever the text continues another, so that the space is kept."""
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._anchor = list(anchor)
        self._restart(self._anchor if mid_text else [])

    def _restart(self, context: list[int]) -> None:
        self._context = context
        self._pending: list[int] = []
        self._stream = DecodeStream(ids=context, skip_special_tokens=False)

    @property
    def mid_character(self) -> bool:
        return bool(self._pending)

    def push(self, token: int) -> str:
        """The characters that this token completes."""
        if token in self._hidden or self._tokenizer.id_to_token(token) is None:
            return ""
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:
            # DecodeStream raises a plain Exception when a stray byte spoils what it has sent.
            return self._flush()
        if text is not None:
            self._pending, self._context = [], self._anchor
            return text
        # DecodeStream decodes a run of invalid bytes again at every step, however long it gets.
        long_run = len(self._pending) % _MAX_UNDECODABLE == 0
        if long_run and self._pending_text().endswith(_REPLACEMENT * (_MAX_UNDECODABLE // 4)):
            return self._flush()
        return ""

    def finish(self) -> str:
        """What is still held, without the character that was cut short."""
        return self._flush().rstrip(_REPLACEMENT)

    def _pending_text(self) -> str:
        known = len(self._tokenizer.decode(self._context, skip_special_tokens=False))
        tokens = self._context + self._pending
        return self._tokenizer.decode(tokens, skip_special_tokens=False)[known:]

    def _flush(self) -> str:
        text = self._pending_text()
        self._restart(self._anchor)
        return text
