"""The ways in which models mark their thinking and their tool calls."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ThinkingFormat:
    open: str
    close: str


@dataclass(frozen=True)
class CallFormat:
    layout: Literal["object", "list", "named", "bare"]
    """What follows `open`: one JSON call, a JSON list of calls, or a name and its arguments.
    Bare calls have no marker: they are the whole answer, and `open` is how they begin."""
    open: str
    close: str = ""
    arguments_key: str = "arguments"


THINK = ThinkingFormat("<think>", "</think>")
THINKING_FORMATS = (
    THINK,
    ThinkingFormat("[THINK]", "[/THINK]"),
    ThinkingFormat("<seed:think>", "</seed:think>"),
)

HERMES = CallFormat("object", "<tool_call>", "</tool_call>")
SMOLLM2 = CallFormat("list", "<tool_call>", "</tool_call>")
MISTRAL_LIST = CallFormat("list", "[TOOL_CALLS]")
MISTRAL_NAMED = CallFormat("named", "[TOOL_CALLS]")
LLAMA3 = CallFormat("bare", '{"name": "', arguments_key="parameters")

ID_MARKER = "[CALL_ID]"
ARGUMENTS_MARKER = "[ARGS]"
CALL_ID_LENGTH = 9
"""Mistral's templates refuse ids of any other length."""


@dataclass(frozen=True)
class ReplyFormat:
    """What to expect in one request's reply."""

    thinking: ThinkingFormat = THINK
    starts_thinking: bool = False
    """The prompt has already opened the thinking block."""
    calls: CallFormat | None = None
    tool_names: frozenset[str] = frozenset()
    parallel_calls: bool = True
    json_answer: bool = False
    trim_start: bool = False

    @property
    def markers(self) -> str:
        """Every marker, joined. The special tokens among them must reach the parser."""
        markers = [self.thinking.open, self.thinking.close]
        if self.calls:
            markers += [self.calls.open, self.calls.close, ID_MARKER, ARGUMENTS_MARKER]
        return " ".join(markers)


def settled_length(text: str, *markers: str) -> int:
    """The length of `text` without the ending that may yet grow into one of the markers."""
    length = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), length)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, length)
        if start >= 0:
            length = start
    return length
