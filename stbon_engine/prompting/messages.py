"""Checks a conversation, and brings it into the one shape that the renderer reads."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from stbon_engine.errors import PromptError

Turn = dict[str, Any]
"""A checked message: its content is a string, and a tool result has its call's id and name."""

_ROLES = ("system", "user", "assistant", "tool")


def well_formed(text: str) -> str:
    """Replace lone surrogates, which text from PDFs often has and no tokenizer takes."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def map_strings(value: Any, change: Callable[[str], str], *, keys_only: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {
            map_strings(key, change): map_strings(item, change, keys_only=keys_only)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [map_strings(item, change, keys_only=keys_only) for item in value]
    return change(value) if isinstance(value, str) and not keys_only else value


def read_messages(prompt: Any) -> list[Turn]:
    if not isinstance(prompt, list | tuple):
        raise PromptError(f"A prompt is a string or a list of messages, not {_kind(prompt)}.")
    if not prompt:
        raise PromptError("The list of messages is empty.")
    turns: list[Turn] = []
    unanswered: dict[str, str] = {}
    for index, message in enumerate(prompt):
        try:
            turn = _read_message(map_strings(message, well_formed), index, unanswered)
        except PromptError as error:
            raise PromptError(f"Message {index}: {error}") from None
        if calls := turn.get("tool_calls"):
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
        turns.append(turn)
    return turns


def _read_message(message: Any, index: int, unanswered: dict[str, str]) -> Turn:
    if not isinstance(message, dict):
        raise PromptError(f"it must be a dict with a role and content, not {_kind(message)}.")
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in _ROLES:
        raise PromptError(f"its role is {role!r:.60}, and must be one of {', '.join(_ROLES)}.")
    if message.get("content") is None and role in ("system", "user"):
        raise PromptError("it has no content.")
    turn = {"role": role, "content": _read_content(message.get("content"))}
    if role == "assistant":
        if reasoning := _read_content(message.get("reasoning_content")):
            turn["reasoning_content"] = reasoning
        if calls := message.get("tool_calls"):
            if not isinstance(calls, list):
                raise PromptError(f"its tool_calls must be a list, not {_kind(calls)}.")
            turn["tool_calls"] = [_read_call(c, f"call_{index}_{n}") for n, c in enumerate(calls)]
    elif role == "tool":
        call_id = str(message.get("tool_call_id") or next(iter(unanswered), f"call_{index}"))
        called = unanswered.pop(call_id, "tool")
        turn |= {"tool_call_id": call_id, "name": str(message.get("name") or called)}
    return turn


def _read_content(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise PromptError(f"its content must be a string or a list of parts, not {_kind(content)}.")
    return "\n".join(_read_part(part) for part in content)


def _read_part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if kind != "text":
        raise PromptError(f"it has a part of type {kind!r:.60}, and only text is supported.")
    if not isinstance(part.get("text"), str):
        raise PromptError('a text part needs a string under "text".')
    return part["text"]


def _read_call(call: Any, default_id: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise PromptError('a tool call must be {"id", "function": {"name", "arguments"}}.')
    name, arguments = function["name"], function.get("arguments") or {}
    try:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        arguments = map_strings(json.loads(text), well_formed)
    except (TypeError, ValueError, RecursionError) as error:
        raise PromptError(f"the arguments for {name!r:.60} are not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise PromptError(f"the arguments for {name!r:.60} must be a JSON object.")
    return {
        "id": str(call.get("id") or default_id),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _kind(value: Any) -> str:
    return type(value).__name__
