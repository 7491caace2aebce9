"""Writes calls as a format spells them, for a template that leaves them out."""

from collections.abc import Callable, Sequence
from typing import Any

from stbon_engine.parsing.call_syntax import escaped_name
from stbon_engine.parsing.formats import (
    ARGUMENTS,
    ID,
    INDEX,
    KEY,
    NAME,
    VALUE,
    CallFormat,
    KeyedArguments,
    pieces,
)
from stbon_engine.parsing.notation import write_value

Call = dict[str, Any]
"""A checked call: {"id", "function": {"name", "arguments"}}."""


def write_calls(
    calls: Sequence[Call],
    layout: CallFormat,
    own: Callable[[str], str] = str,
    spelling: str | None = None,
) -> str:
    """`own` is applied to the format's own text, and never to the caller's."""

    def filled(spelling: str, fields: dict[str, str]) -> str:
        return "".join(fields[p] if p in fields else own(p) for p in pieces(spelling))

    def entry(keyed: KeyedArguments, key: str, value: Any) -> str:
        if keyed.text_entry and isinstance(value, str):
            return filled(keyed.text_entry, {KEY: key, VALUE: value})
        return filled(keyed.entry, {KEY: key, VALUE: write_value(value, keyed.notation)})

    def written(index: int, call: Call) -> str:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if keyed := layout.keyed:
            text = keyed.separator.join(entry(keyed, *item) for item in arguments.items())
        else:
            text = write_value(arguments, None)
        fields = {NAME: escaped_name(name, layout), ARGUMENTS: text}
        return filled(spelling or layout.spellings[0], fields | {ID: call["id"], INDEX: str(index)})

    texts = [written(*call) for call in enumerate(calls)]
    blocks = texts if layout.separator is None else [layout.separator.join(texts)]
    start, end = own(layout.open + layout.before), own(layout.after + layout.close)
    return ("\n" if layout.close else "").join(start + block + end for block in blocks)
