"""Writes the grammar of a whole reply, thinking and free text included, in llguidance's Lark.

With one grammar from the first token to the last, a rollback is exact across every border.
"""

import json
import re
from collections.abc import Mapping

from stbon_engine.parsing.formats import (
    ARGUMENTS_MARKER,
    CALL_ID_LENGTH,
    ID_MARKER,
    SMOLLM2,
    CallFormat,
    ReplyFormat,
)
from stbon_engine.prompting.schemas import AnswerForm, Schema, narrowed

_PYTHON_TAG = "<|python_tag|>"
# JSON is spaced as json.dumps and chat templates space it. So no answer can run away in
# whitespace, most punctuation can be drafted, and a call reads the same in the next prompt.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def json_rule(schema: Schema) -> str:
    # Many models write non-ASCII text as \u escapes. By default only control characters may be.
    style = {**_SPACING, "json_allow_general_unicode_escapes": True}
    return "%json " + json.dumps(narrowed(schema) | {"x-guidance": style})


class GrammarWriter:
    def __init__(
        self, form: AnswerForm, reply: ReplyFormat, may_think: bool, special: Mapping[str, int]
    ) -> None:
        """`special` has the tokens that llguidance matches by id only, never as text."""
        self._form, self._reply, self._may_think, self._special = form, reply, may_think, special
        self._rules = {"ANY": "/(?s:.*)/", "GAP": r"/[ \n]{1,2}/", "TEXT": "ANY"}

    def write(self) -> str:
        self._rules["start"] = f"{self._thinking()} ({self._answer()})"
        return "".join(f"{name}: {body}\n" for name, body in self._rules.items())

    def _thinking(self) -> str:
        thinking = self._reply.thinking
        if not (self._may_think or self._reply.starts_thinking):
            return ""
        rest = f"{self._text_up_to(thinking.close, 'ANY', 'thought')} GAP?"
        if self._reply.starts_thinking:
            return rest
        self._forbid_text_start(thinking.open)
        opening = f'"\\n"? {self._marker(thinking.open)}'
        if "<[" not in opening:
            # As one lexeme, or the lexer would have read the line break as the start of TEXT.
            self._rules["THINK"], opening = opening, "THINK"
        return f"({opening} {rest})?"

    def _answer(self) -> str:
        form, calls = self._form, self._reply.calls
        if form.schema is not None:
            self._rules["value"] = json_rule(form.schema)
        if calls is None:
            return "value"
        self._rules["call"] = self._call(calls)
        free = form.schema is None
        answer = "TEXT?" if free else "value"
        if calls.layout == "bare":
            self._forbid_text_start("{")
            tag = f"{self._marker(_PYTHON_TAG)}?" if _PYTHON_TAG in self._special else ""
            block = f"{tag} {self._repeated('; ')}"
            return block if form.must_call else f"{block} | {answer}"
        opening, body = self._marker(calls.open), self._block_body(calls)
        after_text = self._text_up_to(calls.open, "TEXT", "lead") if free else opening
        if form.parallel and calls.layout != "list":
            # Text stays possible after a call, so that wanting to speak never forces another.
            more = f"({after_text} {body})* TEXT?" if free else f"(GAP? {opening} {body})* GAP?"
            body = f"{body} {more}"
        if form.must_call:
            return f"{opening} {body}"
        if calls == SMOLLM2:
            body = f"({body} | {self._declined(calls, free)})"
        return f"{after_text} {body} | {answer}"

    def _call(self, calls: CallFormat) -> str:
        for index, (name, parameters) in enumerate(self._form.callable.items()):
            if calls.layout == "named":
                self._rules[f"arguments{index}"] = json_rule(parameters)
                call_id = f"({self._marker(ID_MARKER)} /[A-Za-z0-9]{{{CALL_ID_LENGTH}}}/)?"
                rule = (
                    f"{_quoted(name)} {call_id} {self._marker(ARGUMENTS_MARKER)} arguments{index}"
                )
            else:
                # An $id of its own keeps each "#/..." reference pointing into the parameters.
                arguments = {"$id": "urn:stbon:arguments"} | narrowed(parameters)
                properties = {"name": {"const": name}, calls.arguments_key: arguments}
                call = {"properties": properties, "required": list(properties)}
                rule = json_rule(call | {"type": "object", "additionalProperties": False})
            self._rules[f"call{index}"] = rule
        return " | ".join(f"call{index}" for index in range(len(self._form.callable)))

    def _block_body(self, calls: CallFormat) -> str:
        close = self._marker(calls.close)
        if calls.layout == "object":
            return f'"\\n" call "\\n" {close}'
        if calls.layout == "list":
            return f'{"" if close else "GAP?"} "[" {self._repeated(", ")} "]" {close}'
        return "call"

    def _declined(self, calls: CallFormat, free: bool) -> str:
        """SmolLM2 says "no call" with an empty list. It then owes the user an answer."""
        words = r"/\s{0,2}[^\s<](?s:.*)/"
        self._rules["WORDS"] = f"{words} & ~(ANY {_quoted(calls.open)} ANY)"
        return f'"[" "]" {self._marker(calls.close)} {"WORDS" if free else "GAP? value"}'

    def _repeated(self, separator: str) -> str:
        return f"call ({_quoted(separator)} call)*" if self._form.parallel else "call"

    def _forbid_text_start(self, start: str) -> None:
        self._rules["TEXT"] += rf" & ~(/\s*/ {_quoted(start)} ANY)"

    def _text_up_to(self, marker: str, text: str, name: str) -> str:
        """The parser sees only text, so a marker spelled out counts as much as its token."""
        self._rules[f"{name}[lazy]"] = f"{text} {_quoted(marker)}"
        tokens = self._marker(marker)
        return f"({name} | {text}? {tokens})" if tokens.startswith("<[") else name

    def _marker(self, marker: str) -> str:
        inside = [re.escape(token) for token in self._special if token in marker]
        pieces = re.split(f"({'|'.join(inside)})", marker) if inside else [marker]
        return " ".join(
            f"<[{self._special[piece]}]>" if piece in self._special else _quoted(piece)
            for piece in pieces
            if piece
        )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
