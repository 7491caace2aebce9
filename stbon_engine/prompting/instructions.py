"""The words that this package adds to a conversation, for tools and for JSON answers.

A turn is worded the same whatever follows it, so an agent's next prompt extends its last one.
"""

import json
from itertools import groupby
from typing import Any

from stbon_engine.parsing.formats import SMOLLM2
from stbon_engine.prompting.messages import Turn
from stbon_engine.prompting.schemas import AnswerForm, Schema

# The tags and the list of calls are those that SmolLM2 was trained on. It was never trained to
# read a result or to chat with tools at hand, so both are spelled out.
_TOOLS = """\
You are a helpful assistant who can call functions. These are the available tools:
<tools>{tools}</tools>

When a function can do what the user asks, reply with only the calls, in this format:
<tool_call>[{{"name": "function_name", "arguments": {{"argument_name": "value"}}}}]</tool_call>

When the user greets you or chats, or no function fits, reply {manner}, without a call.
When you have been given the results of your calls, tell the user the answer {manner}."""
_RESULT = "Result of {name}: {content}"
# Any mention of calls or further steps here makes a small model repeat its last call.
_ANSWER_NOW = "Write the answer to my question {manner}."
_JSON_MODE = "Give your answer as one JSON object, and nothing else."
_JSON_SCHEMA = "Give your answer as JSON that follows this schema, and nothing else:\n{schema}"


def with_tools_as_text(turns: list[Turn], form: AnswerForm) -> list[Turn]:
    """Write the tools, calls and results into ordinary turns, for a template that has none."""
    manner = "in plain words" if form.schema is None else "as JSON"
    written: list[Turn] = []
    for is_result, group in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        if is_result:
            request = _ANSWER_NOW.format(manner=manner)
            results = [_RESULT.format_map(turn) for turn in group]
            written.append({"role": "user", "content": "\n\n".join([*results, request])})
        else:
            written.extend(_with_calls_as_text(turn) for turn in group)
    if not form.tools:
        return written
    return _with_system_text(written, _TOOLS.format(tools=_json(form.tools), manner=manner))


def with_schema(turns: list[Turn], schema: Schema, in_agent: bool) -> list[Turn]:
    """Show the schema after the question, or to an agent in the one turn that stays in place."""
    is_json_mode = schema == {"type": "object"}
    text = _JSON_MODE if is_json_mode else _JSON_SCHEMA.format(schema=_json(schema))
    if in_agent or turns[-1]["role"] != "user":
        return _with_system_text(turns, text)
    return [*turns[:-1], _extended(turns[-1], text)]


def _with_calls_as_text(turn: Turn) -> Turn:
    if "tool_calls" not in turn:
        return turn
    turn = dict(turn)
    calls = _json([call["function"] for call in turn.pop("tool_calls")])
    return _extended(turn, SMOLLM2.open + calls + SMOLLM2.close, separator="\n")


def _with_system_text(turns: list[Turn], text: str) -> list[Turn]:
    if turns[0]["role"] == "system":
        return [_extended(turns[0], text), *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _extended(turn: Turn, text: str, separator: str = "\n\n") -> Turn:
    return turn | {"content": turn["content"] + separator + text if turn["content"] else text}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
