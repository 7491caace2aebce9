"""The words that this package adds to a conversation, where its template has none of its own.

A turn is worded the same whatever follows it, so an agent's next prompt extends its last one.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

from stbon_engine.parsing.formats import SMOLLM2, CallFormat
from stbon_engine.prompting.call_writer import write_calls
from stbon_engine.prompting.messages import Turn
from stbon_engine.prompting.schemas import AnswerForm, Schema
from stbon_engine.prompting.turns import result_text

# SmolLM2 was never trained to read a result or to chat with tools at hand, so both are spelled out.
_TOOLS = """\
You are a helpful assistant who can call functions. These are the available tools:
<tools>{tools}</tools>

"""
_MAY_CALL = """\
When a function can do what the user asks, reply with only the calls, in this format:
{example}

When the user greets you or chats, or no function fits, reply {manner}, without a call.
When you have been given the results of your calls, tell the user the answer {manner}."""
_MUST_CALL = "Reply with only the calls, in this format:\n{example}"
_OWN_FORMAT = "You have these tools:\n{tools}\n\nA call of a tool is written so:\n{example}"
_EXAMPLE = {
    "id": "",
    "function": {"name": "function_name", "arguments": {"argument_name": "value"}},
}
# Any mention of calls or further steps here makes a small model repeat its last call.
_MAY_ANSWER = "If you now know the answer to my question, write it {manner}."
# After several results, it would otherwise report only one of them.
_MAY_ANSWER_ALL = "If you now know the answer to my question, write every part of it {manner}."
_CALL_NEXT = "Now call the function that comes after {name}."
_JSON_MODE = "Give your answer as one JSON object, and nothing else."
_JSON_SCHEMA = "Give your answer as JSON that follows this schema, and nothing else:\n{schema}"

Own = Callable[[str], str]
"""Marks text as the format's own, whose control tokens are meant as such."""


def with_tools_as_text(turns: list[Turn], form: AnswerForm, own: Own) -> list[Turn]:
    """Write the tools, calls and results into ordinary turns, for a model with no format."""
    manner = "in plain words" if form.schema is None else "as JSON"

    def request(results: list[Turn]) -> str:
        if form.must_call:
            return _CALL_NEXT.format(name=results[-1]["name"])
        return (_MAY_ANSWER_ALL if results[1:] else _MAY_ANSWER).format(manner=manner)

    turns = with_results_as_text(with_calls_as_text(turns, SMOLLM2, own), request)
    if not form.tools:
        return turns
    text = (_TOOLS + (_MUST_CALL if form.must_call else _MAY_CALL)).format(
        tools=_json(form.tools), example=write_calls([_EXAMPLE], SMOLLM2, own), manner=manner
    )
    return _with_system_text(turns, text)


def with_tool_list(turns: list[Turn], form: AnswerForm, calls: CallFormat, own: Own) -> list[Turn]:
    """For a template that knows how calls are written, but leaves the tools to the system text."""
    tools = "\n".join(_json(tool["function"]) for tool in form.tools)
    example = write_calls([_EXAMPLE], calls, own)
    return _with_system_text(turns, _OWN_FORMAT.format(tools=tools, example=example))


def with_calls_as_text(turns: list[Turn], calls: CallFormat, own: Own) -> list[Turn]:
    written = []
    for turn in map(dict, turns):
        if made := turn.pop("tool_calls", None):
            turn = _extended(turn, write_calls(made, calls, own), separator="\n")
        written.append(turn)
    return written


def with_results_as_text(
    turns: list[Turn], request: Callable[[list[Turn]], str] | None = None
) -> list[Turn]:
    written: list[Turn] = []
    for is_result, group in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        run = list(group)
        if is_result:
            turn = {"role": "user", "content": "\n\n".join(map(result_text, run))}
            run = [_extended(turn, request(run)) if request else turn]
        written += run
    return written


def without_stuck_tools(turns: list[Turn], form: AnswerForm) -> AnswerForm:
    """A model that must call, and was never trained to read a result, can repeat one call for
    ever. So a tool is withdrawn once the same call has given the same result twice."""
    since_user = list(takewhile(lambda turn: turn["role"] != "user", reversed(turns)))
    calls: dict[str, Any] = {}
    exchanges: list[tuple[Any, str]] = []
    stuck: set[str] = set()
    for turn in reversed(since_user):
        calls |= {call["id"]: call["function"] for call in turn.get("tool_calls", [])}
        if call := calls.get(turn.get("tool_call_id", "")):
            if (call, turn["content"]) in exchanges:
                stuck.add(call["name"])
            exchanges.append((call, turn["content"]))
    left = {name: schema for name, schema in form.callable.items() if name not in stuck}
    return replace(form, callable=left) if left else form


def with_schema(turns: list[Turn], schema: Schema, in_agent: bool) -> list[Turn]:
    """Show the schema after the question, or to an agent in the one turn that stays in place."""
    is_json_mode = schema == {"type": "object"}
    text = _JSON_MODE if is_json_mode else _JSON_SCHEMA.format(schema=_json(schema))
    if in_agent or turns[-1]["role"] != "user":
        return _with_system_text(turns, text)
    return [*turns[:-1], _extended(turns[-1], text)]


def _with_system_text(turns: list[Turn], text: str) -> list[Turn]:
    if turns[0]["role"] == "system":
        return [_extended(turns[0], text), *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _extended(turn: Turn, text: str, separator: str = "\n\n") -> Turn:
    return turn | {"content": turn["content"] + separator + text if turn["content"] else text}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
