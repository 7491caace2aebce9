"""Learns what a chat template can do by rendering small conversations with it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stbon_engine.parsing import formats
from stbon_engine.parsing.formats import CallFormat
from stbon_engine.prompting.messages import Turn
from stbon_engine.prompting.turns import with_content_parts

Render = Callable[[list[Turn], list[dict[str, Any]] | None], str]

_ID = "probe0001"
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "PROBE_TOOL",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    },
}
_CALL = {"id": _ID, "type": "function", "function": {"name": "probe", "arguments": {"key": "ARG"}}}
_SYSTEM: Turn = {"role": "system", "content": "PROBE_SYSTEM"}
_USER: Turn = {"role": "user", "content": "PROBE_USER"}
_ASSISTANT: Turn = {"role": "assistant", "content": "PROBE_ASSISTANT"}
_CALLING: Turn = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Turn = {"role": "tool", "content": "PROBE_RESULT", "tool_call_id": _ID, "name": "probe"}
# How each format writes `_CALL`, without whitespace.
_SIGNATURES = {
    '<tool_call>{"name":"probe","arguments":{"key":"ARG"}}</tool_call>': formats.HERMES,
    '[TOOL_CALLS][{"name":"probe","arguments":{"key":"ARG"}': formats.MISTRAL_LIST,
    '[TOOL_CALLS]probe[ARGS]{"key":"ARG"}': formats.MISTRAL_NAMED,
    f'[TOOL_CALLS]probe[CALL_ID]{_ID}[ARGS]{{"key":"ARG"}}': formats.MISTRAL_NAMED,
    '{"name":"probe","parameters":{"key":"ARG"}}': formats.LLAMA3,
}


@dataclass(frozen=True)
class TemplateTraits:
    needs_content_parts: bool
    has_system: bool
    has_late_system: bool
    keeps_system_after_results: bool
    must_alternate: bool
    shows_tools: bool
    shows_calls_without_tools: bool
    has_parallel_calls: bool
    calls: CallFormat | None
    """The template's format of calls, if it is one that this package knows."""


def probe(render: Render) -> TemplateTraits:
    def attempt(turns: list[Turn], tools: bool = False) -> str:
        try:
            return render(turns, [_TOOL] if tools else None)
        except Exception:
            # A template is a program, and may refuse a conversation with any error.
            return ""

    parts = "PROBE_USER" not in attempt([_USER])
    parts = parts and "PROBE_USER" in attempt(with_content_parts([_USER]))

    def rendered(*turns: Turn, tools: bool = False) -> str:
        return attempt(with_content_parts(list(turns)) if parts else list(turns), tools)

    def shows_calls(text: str) -> bool:
        return "ARG" in text and "PROBE_RESULT" in text

    history = rendered(_USER, _CALLING, _RESULT, tools=True)
    shows_tools = "PROBE_TOOL" in history and shows_calls(history)
    compact = re.sub(r"\s", "", history) if shows_tools else ""
    two_calls = _CALLING | {"tool_calls": [_CALL, _CALL]}
    parallel = rendered(_USER, two_calls, _RESULT, _RESULT, tools=True)
    with_system = rendered(_SYSTEM, _USER, _CALLING, _RESULT, tools=True)
    return TemplateTraits(
        needs_content_parts=parts,
        has_system="PROBE_SYSTEM" in rendered(_SYSTEM, _USER),
        has_late_system="PROBE_SYSTEM" in rendered(_USER, _ASSISTANT, _SYSTEM, _USER),
        keeps_system_after_results="PROBE_SYSTEM" in with_system,
        must_alternate=rendered(_USER, _USER).count("PROBE_USER") < 2,
        shows_tools=shows_tools,
        shows_calls_without_tools=shows_calls(rendered(_USER, _CALLING, _RESULT)),
        has_parallel_calls=parallel.count("ARG") > history.count("ARG"),
        calls=next((calls for text, calls in _SIGNATURES.items() if text in compact), None),
    )
