"""What every parser of replies shares: its interface, and how it gathers a chunk."""

import secrets
import string
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from stbon_engine.parsing.arguments import checked_arguments
from stbon_engine.parsing.formats import CALL_ID_LENGTH, ReplyFormat
from stbon_engine.results import Chunk, InvalidToolCall, ToolCall

CUT_OFF = "The call was cut off before its end."


@dataclass(frozen=True)
class CallableTools:
    schemas: Mapping[str, dict[str, Any]]
    """The parameters of each tool that may be called."""
    parallel: bool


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

    def __init__(self, reply: ReplyFormat, tools: CallableTools) -> None:
        self._reply, self._tools = reply, tools
        self._may_call = True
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

    def _add_call(
        self, name: Any, arguments: Any, text: str, texts: Mapping[str, str] | None
    ) -> None:
        """With `texts`, the arguments are checked, and one that does not fit gives way to its text
        there. None is for a call that a grammar has held to its whole schema."""
        if not isinstance(name, str):
            self._add_invalid(None, text, "The call names no tool.")
        elif name not in self._tools.schemas:
            self._add_invalid(name, text, f"There is no tool named {name!r}.")
        elif not isinstance(arguments, dict):
            self._add_invalid(name, text, "The arguments are not a JSON object.")
        elif not self._may_call:
            self._add_invalid(name, text, "Only one call is allowed: parallel_tool_calls is off.")
        else:
            try:
                if texts is not None:
                    arguments = checked_arguments(arguments, self._tools.schemas[name], texts)
            except ValueError as error:
                self._add_invalid(name, text, str(error))
            else:
                self._has_called, self._may_call = True, self._tools.parallel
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
