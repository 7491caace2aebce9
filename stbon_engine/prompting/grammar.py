"""Writes the grammar of a whole reply, thinking and free text included.

With one grammar from the first token to the last, a rollback is exact across every border.
"""

import json
from collections.abc import Mapping

from stbon_engine.parsing.formats import (
    ARGUMENTS,
    FIELD_PATTERNS,
    NAME,
    SMOLLM2,
    CallFormat,
    ReplyFormat,
    pieces,
)
from stbon_engine.prompting.keyed_grammar import KeyedGrammar
from stbon_engine.prompting.lark import Rules, either, json_rule, quoted
from stbon_engine.prompting.schemas import AnswerForm, Schema, narrowed


class GrammarWriter:
    def __init__(
        self, form: AnswerForm, reply: ReplyFormat, may_think: bool, special: Mapping[str, int]
    ) -> None:
        self._form, self._reply, self._may_think = form, reply, may_think
        self._rules = Rules(special)
        self._literal = self._rules.literal
        self._barred_starts: list[str] = []

    def write(self) -> str:
        self._rules["GAP"] = r"/[ \n]{1,2}/"
        self._rules["start"] = f"{self._thinking()} ({self._answer()})"
        barred = (rf" & ~(/\s*/ {quoted(start)} ANY)" for start in self._barred_starts)
        self._rules["TEXT"] = "ANY" + "".join(barred)
        return str(self._rules)

    def _thinking(self) -> str:
        thinking = self._reply.thinking
        if not (self._may_think or self._reply.starts_thinking):
            return ""
        # Or the parser would take for thinking what this grammar takes for the answer.
        self._barred_starts.append(thinking.open)
        rest = self._rules.text_up_to(thinking.close, "ANY")
        rest += f" {self._literal(thinking.resume) or 'GAP?'}"
        if self._reply.starts_thinking:
            return rest
        opening = f'"\\n"? {self._literal(thinking.open)}'
        if "<[" not in opening:
            # As one lexeme, or the lexer would have read the line break as the start of TEXT.
            opening = self._rules.add(opening, "THINK")
        return f"({opening} {rest})?"

    def _answer(self) -> str:
        form, calls = self._form, self._reply.calls
        free = form.schema is None
        if form.schema is not None:
            self._rules["value"] = json_rule(narrowed(form.schema))
        header = self._literal("".join(self._reply.thinking.answer_header))
        answer = f"{header} {'TEXT?' if free else 'value'}"
        if calls is None:
            return answer
        self._rules["call"] = either(
            [rule for tool in form.callable.items() for rule in self._call(calls, *tool)]
        )
        body = self._block_body(calls)
        if calls.leads:
            if not header:
                self._barred_starts += [spelling[0] for spelling in calls.spellings]
            if calls.optional_token in self._rules.special:
                body = f"{self._literal(calls.optional_token)}? {body}"
            return body if form.must_call else f"{body} | {answer}"
        opening = self._literal(calls.open)
        after_text = self._rules.text_up_to(calls.open, "TEXT") if free else opening
        if form.parallel and calls.separator is None:
            # Text stays possible after a call, so that wanting to speak never forces another.
            more = f"({after_text} {body})* TEXT?" if free else f"(GAP? {opening} {body})* GAP?"
            body = f"{body} {more}"
        if form.must_call:
            return f"{opening} {body}"
        if calls == SMOLLM2:
            body = f"({body} | {self._declined(calls, free)})"
        return f"{after_text} {body} | {answer}"

    def _call(self, calls: CallFormat, name: str, parameters: Schema) -> list[str]:
        parameters = narrowed(parameters)
        if calls.spellings[0].startswith("{"):
            return [self._json_call(spelling, name, parameters) for spelling in calls.spellings]
        fields = {field: f"/{pattern}/" for field, pattern in FIELD_PATTERNS.items()}
        fields[NAME] = quoted(name)
        fields[ARGUMENTS] = self._rules.add(
            KeyedGrammar(self._rules, calls.keyed, parameters).write()
            if calls.keyed
            else json_rule(parameters)
        )
        return [
            " ".join(fields.get(piece) or self._literal(piece) for piece in pieces(spelling))
            for spelling in calls.spellings
        ]

    def _json_call(self, spelling: str, name: str, parameters: Schema) -> str:
        """As one schema, so that the lexer reads it as it would a JSON answer in its place."""
        fields: dict[str, Schema] = {
            field: {"type": "string", "pattern": f"^{pattern}$"}
            for field, pattern in FIELD_PATTERNS.items()
        }
        # An $id of its own keeps each "#/..." reference pointing into the parameters.
        fields |= {NAME: {"const": name}, ARGUMENTS: {"$id": "urn:stbon:arguments"} | parameters}
        shape = json.loads(spelling.replace(ARGUMENTS, quoted(ARGUMENTS)))
        properties = {key: fields[field] for key, field in shape.items()}
        call = {"type": "object", "properties": properties, "required": list(properties)}
        return self._rules.add(json_rule(call | {"additionalProperties": False}))

    def _block_body(self, calls: CallFormat) -> str:
        repeated = "call"
        if self._form.parallel and calls.separator is not None:
            repeated = f"call ({self._literal(calls.separator)} call)*"
        gap = "GAP?" if calls.before and not calls.close else ""
        before, after, close = map(self._literal, (calls.before, calls.after, calls.close))
        return f"{gap} {before} {repeated} {after} {close}"

    def _declined(self, calls: CallFormat, free: bool) -> str:
        """SmolLM2 says "no call" with an empty list. It then owes the user an answer."""
        words = r"/\s{0,2}[^\s<](?s:.*)/"
        self._rules["WORDS"] = f"{words} & ~(ANY {quoted(calls.open)} ANY)"
        return f'"[" "]" {self._literal(calls.close)} {"WORDS" if free else "GAP? value"}'
