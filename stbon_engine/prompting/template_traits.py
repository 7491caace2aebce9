"""Learns what a chat template can do by rendering small conversations with it."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from stbon_engine.parsing.formats import CALL_FORMATS, NAME, CallFormat
from stbon_engine.prompting.call_writer import write_calls
from stbon_engine.prompting.messages import Turn
from stbon_engine.prompting.turns import with_content_parts, with_text_arguments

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
_CALL = {
    "id": _ID,
    "type": "function",
    "function": {"name": "probe", "arguments": {"key": "PROBE_VALUE"}},
}
_SYSTEM: Turn = {"role": "system", "content": "PROBE_SYSTEM"}
_USER: Turn = {"role": "user", "content": "PROBE_USER"}
_ASSISTANT: Turn = {"role": "assistant", "content": "PROBE_ASSISTANT"}
_CALLING: Turn = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Turn = {"role": "tool", "content": "PROBE_RESULT", "tool_call_id": _ID, "name": "probe"}


@dataclass(frozen=True)
class TemplateTraits:
    needs_content_parts: bool
    needs_text_arguments: bool
    has_system: bool
    has_late_system: bool
    keeps_system_after_results: bool
    needs_user: bool
    must_alternate: bool
    shows_tools: bool
    shows_calls: bool
    shows_calls_without_tools: bool
    shows_results: bool
    shows_lone_results: bool
    has_text_before_calls: bool
    has_parallel_calls: bool
    calls: CallFormat | None
    """The model's format of calls, if it is one that this package knows."""


def probe(render: Render, added_tokens: Collection[str]) -> TemplateTraits:
    reshapes: list[Callable[[list[Turn]], list[Turn]]] = []

    def rendered(*turns: Turn, tools: bool = False) -> str:
        conversation = list(turns)
        for reshape in reshapes:
            conversation = reshape(conversation)
        try:
            return render(conversation, [_TOOL] if tools else None)
        except Exception:
            # A template is a program, and may refuse a conversation with any error.
            return ""

    def needs(reshape: Callable[[list[Turn]], list[Turn]], text: str, *turns: Turn) -> bool:
        if text not in rendered(*turns):
            reshapes.append(reshape)
            if text in rendered(*turns):
                return True
            reshapes.pop()
        return False

    def shows_calls(text: str) -> bool:
        return "PROBE_VALUE" in text and "PROBE_RESULT" in text

    parts = needs(with_content_parts, "PROBE_USER", _USER)
    text_arguments = needs(with_text_arguments, "PROBE_VALUE", _USER, _CALLING, _RESULT)
    history = rendered(_USER, _CALLING, _RESULT, tools=True)
    shows_tools = "PROBE_TOOL" in history
    two_calls = _CALLING | {"tool_calls": [_CALL, _CALL]}
    parallel = rendered(_USER, two_calls, _RESULT, _RESULT, tools=True)
    with_system = rendered(_SYSTEM, _USER, _CALLING, _RESULT, tools=True)
    talking = _CALLING | {"content": "PROBE_ASSISTANT", "reasoning_content": "PROBE_THOUGHT"}
    before_result = rendered(_USER, talking, _RESULT, tools=True).partition("PROBE_RESULT")[0]
    if shows_calls(history):
        calls = _format_written(history)
    else:
        calls = _format_asked_for(history, added_tokens) if shows_tools else None
    return TemplateTraits(
        needs_content_parts=parts,
        needs_text_arguments=text_arguments,
        has_system="PROBE_SYSTEM" in rendered(_SYSTEM, _USER),
        has_late_system=all(
            "PROBE_SYSTEM" in rendered(*turns)
            for turns in [(_USER, _ASSISTANT, _SYSTEM, _USER), (_USER, _SYSTEM)]
        ),
        needs_user=not (rendered(_SYSTEM, tools=True) and rendered(_CALLING, _RESULT, tools=True)),
        keeps_system_after_results="PROBE_SYSTEM" in with_system,
        must_alternate=rendered(_USER, _USER).count("PROBE_USER") < 2,
        shows_tools=shows_tools,
        shows_calls=shows_calls(history),
        shows_calls_without_tools=shows_calls(rendered(_USER, _CALLING, _RESULT)),
        shows_results="PROBE_RESULT" in history,
        shows_lone_results="PROBE_RESULT" in rendered(_USER, _RESULT, tools=True),
        has_text_before_calls="PROBE_ASSISTANT" in before_result,
        has_parallel_calls=parallel.count("PROBE_VALUE") > history.count("PROBE_VALUE"),
        calls=calls,
    )


def _format_written(history: str) -> CallFormat | None:
    """The format of the probe's call. Some formats differ in nothing but whitespace."""
    written = [
        (write_calls([_CALL], calls, spelling=spelling), calls)
        for calls in CALL_FORMATS.values()
        for spelling in calls.spellings
    ]
    for form in (str, _compact):
        for text, calls in written:
            if form(text) in form(history):
                return calls
    return None


def _format_asked_for(prompt: str, added_tokens: Collection[str]) -> CallFormat | None:
    """For a template that shows tools and expects calls as text: the format that its prompt
    gives an example of, or else the only one that the vocabulary has a marker of."""
    marked = [calls for calls in CALL_FORMATS.values() if calls.open]
    for calls in marked:
        start = _compact(calls.before + calls.spellings[0].partition(NAME)[0]).removesuffix('"')
        if start and calls.open + start in _compact(prompt):
            return calls
    known = [calls for calls in marked if calls.open in added_tokens]
    return known[0] if len(known) == 1 else None


def _compact(text: str) -> str:
    """Without what templates of one format differ in: whitespace and the kind of quotes."""
    return re.sub(r"\s", "", text).replace("'", '"')
