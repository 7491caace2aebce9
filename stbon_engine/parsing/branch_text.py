from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class BranchText:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._stream = DecodeStream(skip_special_tokens=True)
        self._held = ""
        self.text = ""
        self.stopped = False

    def push(self, token: int) -> None:
        held = self._held + (self._stream.step(self._tokenizer, token) or "")
        found = [held.index(stop) for stop in self._stops if stop in held]
        self.stopped = bool(found)
        partial = (i for i in range(len(held)) if any(s.startswith(held[i:]) for s in self._stops))
        end = min(found) if found else next(partial, len(held))
        self.text += held[:end]
        self._held = "" if found else held[end:]

    def finish(self) -> None:
        self.text += self._held
        self._held = ""
