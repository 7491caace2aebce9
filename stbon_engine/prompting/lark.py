"""The pieces of a grammar in llguidance's Lark that every part of a reply is built from."""

import json
import re
from collections.abc import Mapping

from stbon_engine.prompting.schemas import Schema

# JSON is spaced as json.dumps and chat templates space it. So no answer can run away in
# whitespace, most punctuation can be drafted, and a call reads the same in the next prompt.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def json_rule(schema: Schema) -> str:
    # Many models write non-ASCII text as \u escapes. By default only control characters may be.
    style = {**_SPACING, "json_allow_general_unicode_escapes": True}
    return "%json " + json.dumps(schema | {"x-guidance": style})


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(choices: list[str]) -> str:
    return f"({' | '.join(dict.fromkeys(choices))})"


class Rules:
    def __init__(self, special: Mapping[str, int]) -> None:
        """`special` has the tokens that llguidance matches by id only, never as text."""
        self.special = special
        self._rules = {"ANY": "/(?s:.*)/"}
        self._names: dict[tuple[str, str], str] = {}

    def __setitem__(self, name: str, body: str) -> None:
        self._rules[name] = body

    def __str__(self) -> str:
        return "".join(f"{name}: {body}\n" for name, body in self._rules.items())

    def add(self, body: str, kind: str = "rule", attribute: str = "") -> str:
        """The name of a rule with this body. A `kind` in capitals makes it one lexeme."""
        if (kind, body) not in self._names:
            name = self._names[kind, body] = f"{kind}{len(self._names)}"
            self._rules[name + attribute] = body
        return self._names[kind, body]

    def reserve(self) -> str:
        """The name of a rule whose body is set later."""
        name = f"reserved{len(self._rules)}"
        self._rules[name] = ""
        return name

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self.special[piece]}]>" if piece in self.special else quoted(piece)
            for piece in self._split(text)
        )

    def text_up_to(self, marker: str, text: str) -> str:
        """The parser sees only text, so a marker spelled out counts as much as its token."""
        spelled = self.add(f"{text} {quoted(marker)}", "spelled", "[lazy]")
        first, *rest = self._split(marker)
        if first in self.special:
            return f"({spelled} | {text}? {self.literal(marker)})"
        if not rest:
            return spelled
        lead = self.add(f"{text} {quoted(first)}", "LEAD")
        return f"({spelled} | {lead} {self.literal(''.join(rest))})"

    def _split(self, text: str) -> list[str]:
        inside = [re.escape(token) for token in self.special if token in text]
        pieces = re.split(f"({'|'.join(inside)})", text) if inside else [text]
        return [piece for piece in pieces if piece]
