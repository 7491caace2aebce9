"""LlamaIndex's messages to the engine's, and the engine's answers to LlamaIndex's."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    CompletionResponse,
    ContentBlock,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
)
from pydantic_core import to_jsonable_python

from stbon_engine.errors import GenerationError, PromptError
from stbon_engine.results import Chunk, Result, ToolCall
from stbon_integrations.translation import tool_call_entry

_ROLES = {"developer": "system", "function": "tool", "chatbot": "assistant", "model": "assistant"}
_READABLE_BLOCKS = {"text", "thinking", "tool_call", "cache"}


def to_engine_messages(messages: Sequence[ChatMessage]) -> list[dict[str, Any]]:
    turns = []
    tool_names: dict[str | None, str] = {}
    for message in messages:
        for block in message.blocks:
            if block.block_type not in _READABLE_BLOCKS:
                raise PromptError(
                    f"Only text can be read, but a message has a {block.block_type} block."
                )
        role = _ROLES.get(message.role.value, message.role.value)
        turn: dict[str, Any] = {"role": role, "content": message.content or ""}
        thoughts = [b.content or "" for b in message.blocks if isinstance(b, ThinkingBlock)]
        if reasoning := "".join(thoughts):
            turn["reasoning_content"] = reasoning
        if calls := tool_calls_of(message):
            turn["tool_calls"] = calls
            tool_names |= {call["id"]: call["function"]["name"] for call in calls}
        if role == "tool":
            # An agent's results carry an id but no name, and some templates print the name.
            turn["tool_call_id"] = call_id = message.additional_kwargs.get("tool_call_id")
            if name := message.additional_kwargs.get("name") or tool_names.get(call_id):
                turn["name"] = name
        turns.append(turn)
    return turns


def tool_calls_of(message: ChatMessage) -> list[dict[str, Any]]:
    """A message's calls, from its blocks or else from its OpenAI-style `tool_calls`."""
    calls = [
        (block.tool_call_id, block.tool_name, block.tool_kwargs)
        for block in message.blocks
        if isinstance(block, ToolCallBlock)
    ] or [
        (call.get("id"), call["function"]["name"], call["function"].get("arguments"))
        for call in to_jsonable_python(message.additional_kwargs.get("tool_calls") or [])
    ]
    return [tool_call_entry(id_, name, _arguments(name, given)) for id_, name, given in calls]


def _arguments(name: str, given: Any) -> Any:
    try:
        return json.loads(given) if given and isinstance(given, str) else given or {}
    except ValueError as error:
        raise PromptError(f"The arguments of a call to {name} are not JSON: {error}") from None


@dataclass
class Reply:
    """One answer so far. Each streamed response holds all of it, as LlamaIndex requires."""

    report: Callable[[Result], dict[str, Any]]
    must_call: bool
    text: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def add(self, chunk: Chunk) -> ChatResponse:
        self.text += chunk.text
        self.reasoning += chunk.reasoning
        self.calls += chunk.tool_calls
        response = self._response(chunk.result)
        response.delta = chunk.text
        if chunk.reasoning:
            response.additional_kwargs["thinking_delta"] = chunk.reasoning
        return response

    def whole(self, result: Result) -> ChatResponse:
        self.text, self.reasoning, self.calls = result.text, result.reasoning, result.tool_calls
        return self._response(result)

    def _response(self, result: Result | None) -> ChatResponse:
        if result and self.must_call and not self.calls:
            # A streaming program would pass a blank object off as the answer.
            raise GenerationError(
                "The required tool call was cut off by max_tokens or the context window."
            )
        blocks: list[ContentBlock] = []
        extras: dict[str, Any] = {}
        if self.reasoning:
            blocks.append(ThinkingBlock(content=self.reasoning))
        if self.text or not self.calls:
            blocks.append(TextBlock(text=self.text))
        if self.calls:
            blocks += [
                ToolCallBlock(tool_call_id=c.id, tool_name=c.name, tool_kwargs=c.arguments)
                for c in self.calls
            ]
            # The streaming structured program looks for calls only here.
            extras["tool_calls"] = [tool_call_entry(c.id, c.name, c.arguments) for c in self.calls]
        if result and result.invalid_tool_calls:
            extras["invalid_tool_calls"] = [asdict(call) for call in result.invalid_tool_calls]
        message = ChatMessage(role="assistant", blocks=blocks, additional_kwargs=extras)
        return ChatResponse(message=message, raw=self.report(result) if result else None)


def to_completion(response: ChatResponse) -> CompletionResponse:
    message = response.message
    extras = response.additional_kwargs | message.additional_kwargs
    if isinstance(message.blocks[0], ThinkingBlock):
        extras["thinking"] = message.blocks[0].content
    return CompletionResponse(
        text=message.content or "", delta=response.delta, raw=response.raw, additional_kwargs=extras
    )
