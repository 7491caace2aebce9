"""What a request gives back: chunks while it runs, then a result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    """The prompt tokens that came from the prefix cache."""
    sampled_tokens: int
    """The lengths of all branches, summed."""


@dataclass(frozen=True)
class Trace:
    """How the answer was picked. One plain sequence has no split step and no votes."""

    split_step: int | None
    votes: list[int]
    features: list[list[float]]
    """For each vote, one feature a branch."""
    winner: int
    branches: list[list[int]]
    """Each branch's tokens as far as it got, its EOS included."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class InvalidToolCall:
    """A call that was malformed or cut off."""

    id: str
    name: str | None
    text: str
    error: str


@dataclass(frozen=True)
class Result:
    text: str
    """The answer, without its stop string, thinking block or tool calls."""
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    usage: Usage
    trace: Trace
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    invalid_tool_calls: list[InvalidToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class Chunk:
    """What is new since the last chunk. Joined, the chunks equal the result."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Each call is sent whole, as soon as it closes."""
    invalid_tool_calls: list[InvalidToolCall] = field(default_factory=list)
    result: Result | None = None
    """Set on the last chunk only."""

    @classmethod
    def join(cls, chunks: Sequence["Chunk"]) -> "Chunk":
        return cls(
            text="".join(chunk.text for chunk in chunks),
            reasoning="".join(chunk.reasoning for chunk in chunks),
            tool_calls=[call for chunk in chunks for call in chunk.tool_calls],
            invalid_tool_calls=[call for chunk in chunks for call in chunk.invalid_tool_calls],
        )
