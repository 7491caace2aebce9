"""Finds and reads the calls of a format, with patterns that derive from its description."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import regex

from stbon_engine.parsing.formats import (
    ARGUMENTS,
    FIELD_PATTERNS,
    KEY,
    NAME,
    PYTHON,
    VALUE,
    CallFormat,
    KeyedArguments,
    Notation,
    pieces,
)
from stbon_engine.parsing.notation import JSON_STRING, read_json, read_value, string_pattern

_UNKNOWN_NAME = r'[^\s"<>(){}\[\]]{1,128}?'


class CallSyntax:
    """Each pattern is whole only once its last character has come, and more text cannot change
    what it matched. So a reply reads the same however it is cut up."""

    def __init__(self, calls: CallFormat, names: tuple[str, ...]) -> None:
        self._keyed = calls.keyed
        self._names = {escaped_name(name, calls): name for name in names}
        known = [regex.escape(name) for name in sorted(self._names, key=len, reverse=True)]
        fields = FIELD_PATTERNS | {NAME: f"(?<name>{'|'.join([*known, _UNKNOWN_NAME])})"}
        fields[ARGUMENTS] = (
            f"(?<arguments>{_entries(calls.keyed) if calls.keyed else '(?&nested)'})"
        )
        call = _any_of([_pattern(spelling, fields) for spelling in calls.spellings])
        brackets = f"(?(DEFINE)(?<nested>{_nested(calls.keyed)}))"
        before, end = _loose(calls.before), _loose(calls.after) + _loose(calls.close)
        if calls.separator is None:
            self.first = _compiled(f"{brackets}{before}(?<call>{call}){end}(?<end>)")
            self.next = self.first
        else:
            # A block with no ending is over when something else than a call follows.
            end = f"{end}(?<end>)" if calls.after or calls.close else r"\s*+(?=[^\s;{])(?<end>)"
            self.first = _compiled(f"{brackets}{before}(?:(?<call>{call})|{end})")
            self.next = _compiled(f"{brackets}(?:{_loose(calls.separator)})?(?<call>{call})|{end}")
        heads = [spelling.partition(ARGUMENTS)[0].rstrip() for spelling in calls.spellings]
        self.head = _compiled(_any_of([_pattern(head, fields) for head in heads]))
        """A call as far as its arguments."""
        fields[NAME] = fields[NAME].removesuffix("?)") + ")"
        named = [head.partition(NAME)[0] + NAME for head in heads]
        self._named = _compiled(r"[\s\[,;]*+" + _any_of([_pattern(text, fields) for text in named]))

    def name(self, call: str) -> str | None:
        """The name in a call that need not be whole."""
        match = self._named.match(call)
        return self._tool(match) if match else None

    def read(self, match: regex.Match[str]) -> tuple[str, dict[str, Any], dict[str, str]]:
        """The name, the arguments, and the text of each that may be a string after all."""
        name, keyed = self._tool(match), self._keyed
        if keyed is None:
            return name, read_json(match["arguments"]), {}
        arguments: dict[str, Any] = {}
        texts: dict[str, str] = {}
        ambiguous = keyed.entry == keyed.text_entry
        marked_texts = set(match.starts("text")) if keyed.text_entry and not ambiguous else ()
        values = zip(match.captures("value"), match.starts("value"), strict=True)
        for key, (text, start) in zip(match.captures("key"), values, strict=True):
            if ambiguous:
                arguments[key] = texts[key] = text
                with suppress(ValueError):
                    if not isinstance(value := read_value(text, PYTHON), str):
                        arguments[key] = value
            elif start in marked_texts:
                arguments[key] = text
            else:
                arguments[key] = read_value(text, keyed.notation or PYTHON)
        return name, arguments, texts

    def _tool(self, match: regex.Match[str]) -> str:
        return self._names.get(match["name"], match["name"])


call_syntax = lru_cache(maxsize=32)(CallSyntax)


def escaped_name(name: str, calls: CallFormat) -> str:
    is_in_json = calls.spellings[0].startswith("{")
    return name.replace("\\", "\\\\").replace('"', '\\"') if is_in_json else name


def _entries(keyed: KeyedArguments) -> str:
    if keyed.text_entry:
        entries = [_tagged_entry(keyed.text_entry, "(?<text>)")]
        if keyed.entry != keyed.text_entry:
            entries.append(_tagged_entry(keyed.entry, ""))
        return f"(?>{_any_of(entries)})*+"
    assert keyed.notation
    value = f"(?<value>(?:{_atom(keyed.notation)}|(?&nested))++)"
    fields = {KEY: r"(?<key>[^=:,(){}]++)", VALUE: value}
    return f"(?:{_pattern(keyed.entry, fields)}(?:{_loose(keyed.separator)})?)*+"


def _nested(keyed: KeyedArguments | None) -> str:
    """Balanced brackets. It follows strings, so that a marker inside one ends nothing."""
    if keyed and keyed.notation:
        return rf"[\[{{](?:{_atom(keyed.notation)}|,|(?&nested))*+[\]}}]"
    return rf'\{{(?:[^{{}}"]++|{JSON_STRING}|(?&nested))*+\}}'


def _atom(notation: Notation) -> str:
    return rf'{string_pattern(notation)}|(?!{regex.escape(notation.quote)})[^",)\[\]{{}}]'


def _tagged_entry(entry: str, mark: str) -> str:
    """A value keeps all its whitespace, but for what the format itself puts around it."""
    head, _, tail = entry.partition(VALUE)
    leading, trailing = head[len(head.rstrip()) :], tail[: len(tail) - len(tail.lstrip())]
    return (
        _pattern(head.rstrip(), {KEY: r'(?<key>[^\n<>"]*+)'})
        + f"(?:{regex.escape(leading)})?+{mark}(?<value>.*?)(?:{regex.escape(trailing)})?"
        + regex.escape(tail.strip())
    )


def _pattern(spelling: str, fields: dict[str, str]) -> str:
    return r"\s*+" + "".join(fields.get(piece) or _spaced(piece) for piece in pieces(spelling))


def _spaced(literal: str) -> str:
    return r"\s*+".join(map(regex.escape, regex.split(r"\s+|(?=</)", literal)))


def _loose(literal: str) -> str:
    return r"\s*+" + _spaced(literal.strip()) if literal.strip() else ""


def _any_of(patterns: list[str]) -> str:
    return f"(?:{'|'.join(patterns)})"


def _compiled(pattern: str) -> regex.Pattern[str]:
    return regex.compile(pattern, regex.DOTALL)
