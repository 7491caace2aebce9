"""Checks tools and JSON Schemas, and narrows a schema to what is worth generating."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from stbon_engine.errors import OptionError, SchemaError
from stbon_engine.options import RequestOptions
from stbon_engine.prompting import limits

Schema = dict[str, Any]

_MAX_NAME_LENGTH = 128
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_HOLDERS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_ENFORCED_FORMATS = (
    *("date", "date-time", "duration", "time"),
    *("email", "hostname", "ipv4", "ipv6", "uri", "uuid"),
)


@dataclass(frozen=True)
class AnswerForm:
    """What a request asks of its answer's form, checked."""

    tools: list[dict[str, Any]]
    """The tools that the model is shown."""
    callable: dict[str, Schema]
    """The parameters of each tool that it may call."""
    must_call: bool
    parallel: bool
    schema: Schema | None


def read_form(options: RequestOptions) -> AnswerForm:
    if len(options.tools or ()) > limits.MAX_TOOLS:
        raise SchemaError(f"There are more tools than the limit of {limits.MAX_TOOLS}.")
    tools = [_read_tool(tool) for tool in _checked(options.tools or [], "The list of tools")]
    by_name = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    if len(by_name) < len(tools):
        names = [tool["function"]["name"] for tool in tools]
        raise SchemaError(f"Two tools are named {max(names, key=names.count)!r}.")
    choice, parallel = options.tool_choice, options.parallel_tool_calls
    if choice == "none":
        tools, by_name = [], {}
    elif choice == "required" and not tools:
        raise OptionError("tool_choice='required' needs at least one tool.")
    elif choice not in ("auto", "required"):
        if choice not in by_name:
            raise OptionError(
                f"tool_choice={choice!r:.60} must be 'auto', 'none', 'required' or the name of "
                f"a tool: {list(by_name)}."
            )
        by_name, parallel = {choice: by_name[choice]}, False
    schema = _checked(options.response_schema, "response_schema")
    return AnswerForm(tools, by_name, choice not in ("auto", "none"), parallel, schema)


def narrowed(schema: Schema) -> Schema:
    """A copy that admits no unlisted keys, which small models add without end.

    Whatever fits the copy fits the original.
    """
    schema = json.loads(json.dumps(schema))
    nodes = list(subschemas(schema))
    # Closing one side of an intersection would forbid the keys of the other.
    closable = not any(_intersects(node) for node in nodes)
    for node in nodes:
        if node.get("format") not in _ENFORCED_FORMATS:
            node.pop("format", None)  # In JSON Schema, an unknown format is only a remark.
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if closable and _lists_its_keys(node, is_root=node is schema):
            node.setdefault("additionalProperties", False)
    return schema


def _checked(value: Any, label: str) -> Any:
    try:
        limits.measure(value, limits.MAX_SCHEMA_CHARACTERS)
        return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except limits.TooLargeError:
        problem = f"is longer than the limit of {limits.MAX_SCHEMA_CHARACTERS:,} characters."
    except limits.TooDeepError:
        problem = f"is nested deeper than the limit of {limits.MAX_DEPTH} levels."
    except (TypeError, ValueError) as error:
        problem = f"is not JSON: {error}"
    raise SchemaError(f"{label} {problem}")


def _read_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function")
    if not isinstance(function, dict):
        raise SchemaError('A tool must be {"type": "function", "function": {"name", ...}}.')
    name = function.get("name")
    if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
        raise SchemaError(
            f"A tool's name must be 1 to {_MAX_NAME_LENGTH} printable characters: {name!r:.60}."
        )
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(parameters, dict) or parameters.setdefault("type", "object") != "object":
        raise SchemaError(f"The parameters of tool {name!r} must be the schema of an object.")
    description = str(function.get("description") or "")
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def subschemas(node: Any) -> Iterator[Schema]:
    if isinstance(node, list):
        for item in node:
            yield from subschemas(item)
    elif isinstance(node, dict):
        yield node
        for keyword in _SCHEMA_HOLDERS:
            yield from subschemas(node.get(keyword))
        for keyword in _SCHEMA_MAPS:
            if isinstance(node.get(keyword), dict):
                yield from subschemas(list(node[keyword].values()))


def _intersects(node: Schema) -> bool:
    parts = sum(keyword in node for keyword in ("$ref", "allOf", "anyOf", "oneOf", "enum", "const"))
    parts += any(keyword in node for keyword in ("properties", "required", "items"))
    all_of = node.get("allOf")
    # Closed objects can seem disjoint where the open ones overlap, which oneOf forbids.
    overlaps = "oneOf" in node and "discriminator" not in node
    return parts > 1 or overlaps or (isinstance(all_of, list) and len(all_of) > 1)


def _lists_its_keys(node: Schema, is_root: bool) -> bool:
    properties, required = node.get("properties"), node.get("required", [])
    return (
        isinstance(properties, dict)
        and (is_root or bool(properties))
        and not node.keys() & {"patternProperties", "minProperties"}
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )
