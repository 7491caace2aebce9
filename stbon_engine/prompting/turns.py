"""Reshapes a conversation for templates that refuse or drop some kinds of turn."""

import hashlib
import json
from itertools import groupby
from typing import Any

from stbon_engine.parsing.formats import CALL_ID_LENGTH
from stbon_engine.prompting.messages import Turn


def merged(turns: list[Turn], *roles: str) -> list[Turn]:
    """Join neighbouring turns that have the same one of these roles."""
    result: list[Turn] = []
    for role, group in groupby(turns, key=lambda turn: turn["role"]):
        run = list(group)
        if role in roles and not any("tool_calls" in turn for turn in run[:-1]):
            contents = [turn["content"] for turn in run if turn["content"]]
            run = [run[-1] | {"content": "\n\n".join(contents)}]
        result += run
    return result


def system_as_user(turns: list[Turn], start: int) -> list[Turn]:
    """Fold the system turns from index `start` on into the user's."""
    if all(turn["role"] != "system" for turn in turns[start:]):
        return turns
    rest = [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns[start:]]
    return merged(turns[:start] + rest, "user")


def alternating(turns: list[Turn]) -> list[Turn]:
    """Let the user speak first, and nobody twice in a row. Calls and results are not speech."""
    result: list[Turn] = []
    is_users_turn = True
    for turn in merged(turns, "user", "assistant"):
        if turn["role"] != "system":
            if is_users_turn and turn["role"] != "user":
                result.append({"role": "user", "content": ""})
            elif not is_users_turn and turn["role"] == "user":
                # Mistral's templates refuse an assistant turn that is empty.
                result.append({"role": "assistant", "content": "OK."})
            is_users_turn = turn["role"] == "assistant" and "tool_calls" not in turn
        result.append(turn)
    return with_user(result)


def with_user(turns: list[Turn]) -> list[Turn]:
    """A trimmed history can have lost its question."""
    if any(turn["role"] == "user" for turn in turns):
        return turns
    first = int(turns[0]["role"] == "system")
    return [*turns[:first], {"role": "user", "content": ""}, *turns[first:]]


def result_text(result: Turn) -> str:
    return f"Result of {result['name']}: {result['content']}"


def lone_results_as_user(turns: list[Turn]) -> list[Turn]:
    """A trimmed history can hold a result without its call."""
    result: list[Turn] = []
    follows_call = False
    for turn in turns:
        if turn["role"] != "tool":
            follows_call = "tool_calls" in turn
        elif not follows_call:
            turn = {"role": "user", "content": result_text(turn)}
        result.append(turn)
    return result


def text_as_reasoning(turns: list[Turn]) -> list[Turn]:
    """Move the text that came with calls to the one place where the template takes it."""
    result = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            texts = filter(None, [turn.get("reasoning_content"), turn["content"]])
            turn = turn | {"content": "", "reasoning_content": "\n\n".join(texts)}
        result.append(turn)
    return result


def with_text_arguments(turns: list[Turn]) -> list[Turn]:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        turn | {"tool_calls": list(map(as_text, turn["tool_calls"]))}
        if "tool_calls" in turn
        else turn
        for turn in turns
    ]


def with_single_calls(turns: list[Turn]) -> list[Turn]:
    """Give each of a turn's parallel calls a turn of its own, followed by its result."""
    result: list[Turn] = []
    waiting: list[Turn] = []
    for turn in turns:
        if turn["role"] == "tool":
            ids = [call["tool_calls"][0]["id"] for call in waiting]
            if turn["tool_call_id"] in ids:
                result.append(waiting.pop(ids.index(turn["tool_call_id"])))
            result.append(turn)
            continue
        result += waiting
        calls = turn.get("tool_calls", [])
        waiting = [turn | {"tool_calls": [call]} for call in calls]
        for later in waiting[1:]:
            later["content"] = ""
            later.pop("reasoning_content", None)
        if not calls:
            result.append(turn)
    return result + waiting


def with_content_parts(turns: list[Turn]) -> list[Turn]:
    return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]


def with_short_ids(turns: list[Turn]) -> list[Turn]:
    """Bring call ids into the one form that every template takes."""
    result = []
    for turn in turns:
        if "tool_calls" in turn:
            calls = [call | {"id": _short_id(call["id"])} for call in turn["tool_calls"]]
            turn = turn | {"tool_calls": calls}
        elif "tool_call_id" in turn:
            turn = turn | {"tool_call_id": _short_id(turn["tool_call_id"])}
        result.append(turn)
    return result


def _short_id(call_id: str) -> str:
    if len(call_id) == CALL_ID_LENGTH and call_id.isascii() and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:CALL_ID_LENGTH]
