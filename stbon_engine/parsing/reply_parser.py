"""What every parser of replies shares: its interface, and how it gathers a chunk."""

import secrets
import string
from abc import ABC, abstractmethod
from typing import Any, Self

from stbon_engine.parsing.formats import CALL_ID_LENGTH, ReplyFormat
from stbon_engine.results import Chunk, InvalidToolCall, ToolCall

CUT_OFF = "The call was cut off before its end."


class TrimmedText:
    """Streamed text whose outer whitespace is held back, so that it can still be dropped."""

    def __init__(self, trim_start: bool) -> None:
        self.trim_start = trim_start
        self.started = False
        self._ready = ""
        self._space = ""

    def add(self, text: str) -> None:
        words = text.rstrip()
        if words:
            ready, self._space = self._space + words, ""
            self._ready += ready.lstrip() if self.trim_start and not self.started else ready
            self.started = True
        self._space += text[len(words) :]

    def keep_end(self) -> None:
        if self.started or not self.trim_start:
            self._ready += self._space
        self._space = ""

    def take(self) -> str:
        ready, self._ready = self._ready, ""
        return ready


class ReplyParser(ABC):
    """Splits a reply into reasoning, answer and tool calls, however its text is cut up."""

    def __init__(self, reply: ReplyFormat) -> None:
        self._reply = reply
        self._text = TrimmedText(reply.trim_start)
        self._reasoning = TrimmedText(trim_start=True)
        self._calls: list[ToolCall] = []
        self._invalid: list[InvalidToolCall] = []
        self._has_called = False

    @abstractmethod
    def fresh(self) -> Self:
        """A parser for the same request, in the start state."""

    @abstractmethod
    def _read(self, text: str) -> None: ...

    @abstractmethod
    def _read_end(self) -> None: ...

    def feed(self, text: str) -> Chunk:
        self._read(text)
        return self._take()

    def finish(self) -> Chunk:
        self._read_end()
        if not self._has_called:
            self._text.keep_end()
        return self._take()

    def _add_call(self, name: Any, arguments: Any, text: str) -> None:
        if not isinstance(name, str):
            self._add_invalid(None, text, "The call names no tool.")
        elif name not in self._reply.tool_names:
            self._add_invalid(name, text, f"There is no tool named {name!r}.")
        elif not isinstance(arguments, dict):
            self._add_invalid(name, text, "The arguments are not a JSON object.")
        else:
            self._accept_call(name, arguments, text)

    def _accept_call(self, name: str, arguments: dict[str, Any], text: str) -> None:
        self._has_called = True
        self._calls.append(ToolCall(_new_id(), name, arguments))

    def _add_invalid(self, name: str | None, text: str, error: str) -> None:
        self._has_called = True
        self._invalid.append(InvalidToolCall(_new_id(), name, text, error))

    def _take(self) -> Chunk:
        chunk = Chunk(self._text.take(), self._reasoning.take(), self._calls, self._invalid)
        self._calls, self._invalid = [], []
        return chunk


def _new_id() -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(secrets.choice(alphabet) for _ in range(CALL_ID_LENGTH))
