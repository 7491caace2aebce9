"""LangChain's messages to the engine's, and the engine's answers to LangChain's."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    ChatMessage,
    FunctionMessage,
    SystemMessage,
    ToolMessage,
)
from langchain_core.messages.tool import invalid_tool_call, tool_call, tool_call_chunk

from stbon_engine.errors import PromptError
from stbon_engine.results import Chunk, Result
from stbon_integrations.translation import tool_call_entry

_CHAT_ROLES = {"human": "user", "ai": "assistant", "developer": "system"}


def to_engine_messages(messages: Sequence[BaseMessage]) -> list[dict[str, Any]]:
    return [_to_engine_message(message) for message in messages]


def to_message(result: Result, report: dict[str, Any]) -> AIMessage:
    return AIMessage(
        content=result.text,
        additional_kwargs={"reasoning_content": result.reasoning} if result.reasoning else {},
        tool_calls=[tool_call(name=c.name, args=c.arguments, id=c.id) for c in result.tool_calls],
        invalid_tool_calls=[
            invalid_tool_call(name=c.name, args=c.text, id=c.id, error=c.error)
            for c in result.invalid_tool_calls
        ],
        **_metadata(result, report),
    )


def text_chunks(chunk: Chunk) -> Iterator[AIMessageChunk]:
    # LangChain tells blocks apart by their place in a chunk, so each chunk holds one kind.
    if chunk.reasoning:
        yield AIMessageChunk(content="", additional_kwargs={"reasoning_content": chunk.reasoning})
    if chunk.text:
        yield AIMessageChunk(content=chunk.text)


def closing_chunks(result: Result, report: dict[str, Any]) -> Iterator[AIMessageChunk]:
    """The tool calls, then the metadata: on one chunk only, since merging sums and joins it."""
    dump = partial(json.dumps, ensure_ascii=False)
    calls: list[tuple[str, str | None, str]]
    calls = [(c.id, c.name, dump(c.arguments)) for c in result.tool_calls]
    # LangChain completes cut-off JSON and would run the call. In this form it stays invalid.
    calls += [(c.id, c.name, f"{dump(c.text)} ({c.error})") for c in result.invalid_tool_calls]
    blocks_before = bool(result.reasoning) + bool(result.text)
    for index, (call_id, name, args) in enumerate(calls, blocks_before):
        piece = tool_call_chunk(name=name, args=args, id=call_id, index=index)
        yield AIMessageChunk(content="", tool_call_chunks=[piece])
    yield AIMessageChunk(content="", chunk_position="last", **_metadata(result, report))


def _metadata(result: Result, report: dict[str, Any]) -> dict[str, Any]:
    reason, usage = result.finish_reason, result.usage
    return {
        "response_metadata": {
            **report,
            "model_provider": "stbon",
            "normalized_finish_reason": "tool_call" if reason == "tool_calls" else reason,
        },
        "usage_metadata": {
            "input_tokens": usage.prompt_tokens,
            "output_tokens": usage.completion_tokens,
            "total_tokens": report["usage"]["total_tokens"],
            "input_token_details": {"cache_read": usage.cached_tokens},
        },
    }


def _to_engine_message(message: BaseMessage) -> dict[str, Any]:
    if isinstance(message, AIMessage):
        return _assistant_turn(message)
    turn: dict[str, Any] = {"role": "user", "content": _text(message)}
    if isinstance(message, SystemMessage):
        turn["role"] = "system"
    elif isinstance(message, ChatMessage):
        turn["role"] = _CHAT_ROLES.get(message.role, message.role)
    elif isinstance(message, ToolMessage | FunctionMessage):
        turn |= {"role": "tool", "tool_call_id": getattr(message, "tool_call_id", None)}
        if message.name:
            turn["name"] = message.name
    return turn


def _assistant_turn(message: AIMessage) -> dict[str, Any]:
    turn: dict[str, Any] = {"role": "assistant", "content": str(message.text)}
    thoughts = [b.get("reasoning", "") for b in message.content_blocks if b["type"] == "reasoning"]
    if reasoning := "".join(thoughts):
        turn["reasoning_content"] = reasoning
    calls = [tool_call_entry(c["id"], c["name"], c["args"]) for c in message.tool_calls]
    # An agent answers an invalid call with an error result, and a result needs its call.
    calls += [
        tool_call_entry(c["id"], c["name"] or "unknown", {}) for c in message.invalid_tool_calls
    ]
    if calls:
        turn["tool_calls"] = calls
    return turn


def _text(message: BaseMessage) -> str:
    if isinstance(message.content, str):
        return message.content
    texts = []
    for block in message.content_blocks:
        if block["type"] not in ("text", "text-plain") or "text" not in block:
            raise PromptError(f"Only text can be read, but a message has a {block['type']} block.")
        texts.append(str(block.get("text")))
    return "\n".join(texts)
