"""Reshapes a conversation for templates that refuse or drop some kinds of turn."""

import hashlib
from itertools import groupby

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
    """Let the user speak first, and nobody twice in a row."""
    turns = merged(turns, "user", "assistant")
    first = int(turns[0]["role"] == "system")
    if first == len(turns) or turns[first]["role"] != "user":
        turns.insert(first, {"role": "user", "content": ""})
    return turns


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
