"""The grammar of arguments that are written one by one, or in another notation than JSON.

It holds them to their keys, types, choices and bounds. The parser checks the rest of the schema.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from stbon_engine.parsing.formats import KEY, PYTHON_CONSTANTS, VALUE, KeyedArguments, Notation
from stbon_engine.parsing.notation import AFTER_STRING, write_value
from stbon_engine.prompting.alternatives import alternatives, standalone
from stbon_engine.prompting.lark import Rules, either, json_rule, quoted
from stbon_engine.prompting.schemas import Schema

_ANY_KEY = r"/[\w.\-]{1,64}/"
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_ESCAPE = r"""\\(['"\\nrt]|u[0-9a-fA-F]{4})"""

Entry = Callable[[str | None, Any], str]
"""The rule of a key, or of any key, with a value of this schema."""


class KeyedGrammar:
    def __init__(self, rules: Rules, keyed: KeyedArguments, parameters: Schema) -> None:
        self._rules, self._keyed, self._root = rules, keyed, parameters
        self._values: dict[str, str] = {}

    def write(self) -> str:
        objects = [
            node for node in alternatives(self._root, self._root) if node["type"] == "object"
        ]
        separator = self._keyed.separator
        return either([self._members(node, self._argument, separator) for node in objects or [{}]])

    def _members(self, node: Schema, entry: Entry, separator: str) -> str:
        properties, comma = node.get("properties", {}), self._rules.literal(separator)
        required = node.get("required", [])
        others = node.get("additionalProperties", not properties)
        if others is not False or "patternProperties" in node or set(required) - set(properties):
            one = self._rules.add(entry(None, True if properties else others or True))
            return f"({one} ({comma} {one})*)?"
        # Built from the last key back: the members from a key on, as the first ones or as later.
        first = later = '""'
        for key in reversed(sorted(properties) if self._keyed.sorted_keys else list(properties)):
            if not alternatives(properties[key], self._root):
                continue
            one, optional = self._rules.add(entry(key, properties[key])), key not in required
            first = self._rules.add(f"{one} {later}" + (f" | {first}" if optional else ""))
            later = self._rules.add(f"({comma} {one}){'?' * optional} {later}")
        return first

    def _argument(self, key: str | None, schema: Any) -> str:
        keyed = self._keyed
        if not keyed.text_entry:
            return self._entry(keyed.entry, key, self._value(schema))
        nodes = alternatives(schema, self._root)
        choices = [self._text_entry(key, node) for node in nodes if node["type"] == "string"]
        if others := [self._typed(node) for node in nodes if node["type"] != "string"]:
            choices.append(self._entry(keyed.entry, key, either(others)))
        return either(choices)

    def _entry(self, spelling: str, key: str | None, value: str) -> str:
        head, _, tail = spelling.partition(VALUE)
        return f"{self._head(head, key)} {value} {self._rules.literal(tail)}"

    def _head(self, head: str, key: str | None) -> str:
        if key is None:
            return f" {_ANY_KEY} ".join(map(self._rules.literal, head.split(KEY)))
        return self._rules.literal(head.replace(KEY, key))

    def _text_entry(self, key: str | None, node: Schema) -> str:
        head, _, tail = self._keyed.text_entry.partition(VALUE)
        if "enum" in node:
            choices = [self._rules.literal(value + tail) for value in node["enum"]]
            return f"{self._head(head, key)} {either(choices)}"
        leading, end, trailing = tail.partition(tail.strip())
        text = self._rules.text_up_to(end, self._text(node, then=leading))
        return f"{self._head(head, key)} {text} {self._rules.literal(trailing)}"

    def _text(self, node: Schema, then: str = "") -> str:
        if not node.keys() & {"minLength", "maxLength"}:
            return "ANY"
        text = f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/"
        return self._rules.add(f"{text} {quoted(then)}" if then else text, "SIZED")

    def _value(self, schema: Any) -> str:
        """Named before it is written, since a schema may hold itself."""
        identity = json.dumps(schema)
        if identity not in self._values:
            name = self._rules.reserve()
            self._values[identity] = name
            choices = [self._typed(node) for node in alternatives(schema, self._root)]
            self._rules[name] = either(choices) if choices else self._value(True)
        return self._values[identity]

    def _typed(self, node: Schema) -> str:
        kind, notation = node["type"], self._keyed.notation
        if "enum" in node or kind in _CONSTANTS:
            values = node["enum"] if "enum" in node else _CONSTANTS[kind]
            return either([choice for value in values for choice in self._spellings(value)])
        if notation is None or kind in ("integer", "number"):
            return self._json(node)
        if kind == "string":
            return self._string(node, notation)
        if kind == "array":
            return self._array(node, notation)
        members = self._members(node, partial(self._member, notation), notation.comma)
        return f'"{{" {members} "}}"'

    def _json(self, node: Schema) -> str:
        return self._rules.add(json_rule(standalone(node, self._root)))

    def _spellings(self, value: Any) -> list[str]:
        notation, text = self._keyed.notation, json.dumps(value)
        texts = [write_value(value, notation)]
        if text in PYTHON_CONSTANTS:
            texts = [text, PYTHON_CONSTANTS[text]]
        elif notation and notation.escapes:
            texts.append(repr(value))
        return [self._rules.literal(text) for text in texts]

    def _string(self, node: Schema, notation: Notation) -> str:
        quote = notation.quote
        if not notation.escapes:
            return f"{self._rules.literal(quote)} {self._rules.text_up_to(quote, self._text(node))}"
        if node.keys() & {"minLength", "maxLength", "pattern", "format"}:
            return self._json(node)
        character = rf"[^{quote}\\]|{quote}+[^{quote}\\{AFTER_STRING}]|{quote}*{_ESCAPE}"
        return either([self._json(node), f"/{quote}({character})*{quote}+/"])

    def _array(self, node: Schema, notation: Notation) -> str:
        items = node.get("items", True)
        item = self._value(True if "prefixItems" in node or isinstance(items, list) else items)
        least, most = node.get("minItems", 0), node.get("maxItems")
        if most == 0:
            return '"[" "]"'
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        later = "" if most == 1 else f"({quoted(notation.comma)} {item}){more}"
        return f'"[" ({item} {later}){"" if least else "?"} "]"'

    def _member(self, notation: Notation, key: str | None, schema: Any) -> str:
        if notation.bare_keys:
            return self._entry(KEY + notation.colon + VALUE, key, self._value(schema))
        name = self._typed({"type": "string"} | ({} if key is None else {"enum": [key]}))
        return f"{name} {quoted(notation.colon)} {self._value(schema)}"
