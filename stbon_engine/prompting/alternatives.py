"""Takes a schema apart, for the formats whose values llguidance cannot follow as JSON."""

import json
from functools import reduce
from typing import Any
from urllib.parse import unquote

from stbon_engine.prompting.schemas import Schema, subschemas

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_TYPE_NAMES = dict(zip((str, float, bool, type(None), list, dict), _TYPES, strict=True))
_TYPE_NAMES[int] = "integer"


def alternatives(node: Any, root: Schema) -> list[Schema]:
    """A schema as choices that have one type each. Together they admit at least what it does."""
    if isinstance(node, bool):
        return [{"type": kind} for kind in _TYPES if node]
    node = dict(node)
    if "$ref" in node:
        return alternatives(_joined(_referred(node.pop("$ref"), root), node), root)
    if "allOf" in node:
        parts = [alternatives(part, root) for part in node.pop("allOf")]
        # Of an intersection with a union, the union alone admits no less.
        if unions := [part for part in parts if len(part) != 1]:
            return min(unions, key=len)
        return alternatives(reduce(_joined, [part[0] for part in parts], node), root)
    for keyword in ("anyOf", "oneOf"):
        if keyword in node:
            choices = node.pop(keyword)
            return [one for part in choices for one in alternatives(_joined(node, part), root)]
    if "const" in node:
        node["enum"] = [node.pop("const")]
    kinds = node.get("type", _TYPES)
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if unknown := set(kinds) - set(_TYPE_NAMES.values()):
        raise LookupError(f"unknown types {unknown}")
    if "enum" in node:
        typed = [(_TYPE_NAMES[type(value)], value) for value in node["enum"]]
        fits = {*kinds, *(["integer"] if "number" in kinds else [])}
        return [{"type": kind, "enum": [value]} for kind, value in typed if kind in fits]
    return [node | {"type": kind} for kind in kinds]


def standalone(node: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, with all that its references point to."""
    if not any("$ref" in part for part in subschemas(node)):
        return node
    whole = json.loads(json.dumps(node | {"$defs": {"root": root}}))
    for part in subschemas(whole):
        part.pop("$id", None)
        if str(part.get("$ref")).startswith("#"):
            part["$ref"] = "#/$defs/root" + part["$ref"][1:]
    return whole


def _referred(reference: str, root: Schema) -> Any:
    start, *path = unquote(reference).split("/")
    if start != "#":
        raise LookupError(reference)
    node: Any = root
    for step in path:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node[int(key)] if isinstance(node, list) else node[key]
    return node


def _joined(one: Any, other: Any) -> Any:
    if isinstance(one, bool) or isinstance(other, bool):
        return False if False in (one, other) else other if one is True else one
    joined = one | other
    if "properties" in one and "properties" in other:
        joined["properties"] = one["properties"] | other["properties"]
    if "required" in one and "required" in other:
        joined["required"] = list(dict.fromkeys(one["required"] + other["required"]))
    return joined
