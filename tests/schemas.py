"""Varied JSON Schemas, for the tests and benchmarks of constrained answers."""

import datetime
import enum
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}
SHORT = {"type": "string", "maxLength": 12}


def record(optional=(), **properties):
    required = [key for key in properties if key not in optional]
    return {"type": "object", "properties": properties, "required": required}


def array(items, **limits):
    return {"type": "array", "items": items, **limits}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Address(BaseModel):
    street: str
    postcode: Annotated[str, Field(pattern=r"^[0-9]{5}$")]


class Person(BaseModel):
    name: str
    age: Annotated[int, Field(ge=0, le=120)]
    address: Address | None = None
    colour: Colour = Colour.RED


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


class Tree(BaseModel):
    value: int
    children: Annotated[list["Tree"], Field(max_length=2)] = []


class Backup(BaseModel):
    folder: Path
    day: datetime.date
    sizes: dict[str, int]
    corner: tuple[int, bool]


SCHEMAS = {
    "boolean": BOOLEAN,
    "null": NULL,
    "integer": INTEGER,
    "number": NUMBER,
    "string": STRING,
    "json_mode": {"type": "object"},
    "two_words": {"enum": ["yes", "no"]},
    "mixed_enum": {"enum": [1, "one", None, True, [1, 2], {"a": 1, "b": 2}]},
    "constant": {"const": {"status": "ok", "codes": [200, 204]}},
    "integer_range": INTEGER | {"minimum": -40, "maximum": 55},
    "open_number_range": NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 1},
    "multiple": INTEGER | {"multipleOf": 5, "minimum": 0, "maximum": 500},
    "string_length": STRING | {"minLength": 3, "maxLength": 6},
    "pattern": STRING | {"pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "date": record(day=STRING | {"format": "date"}),
    "uuid": record(id=STRING | {"format": "uuid"}),
    "ipv4": record(host=STRING | {"format": "ipv4"}),
    "flat": record(name=STRING, age=INTEGER, member=BOOLEAN),
    "one_optional": record(["note"], title=SHORT, note=SHORT),
    "all_optional": record(["a", "b", "c"], a=INTEGER, b=BOOLEAN, c=SHORT),
    "nullable_by_type": record(middle={"type": ["string", "null"]}),
    "nullable_by_any_of": record(score={"anyOf": [NUMBER, NULL]}),
    "nested": record(order=record(buyer=record(name=SHORT, vip=BOOLEAN), total=INTEGER)),
    "map": {"type": "object", "additionalProperties": INTEGER},
    "pattern_keys": {
        "type": "object",
        "patternProperties": {"^x_[a-z]{1,4}$": BOOLEAN},
        "additionalProperties": False,
    },
    "required_but_unlisted": {"type": "object", "properties": {"a": NULL}, "required": ["a", "b"]},
    "strings": array(SHORT),
    "bounded_list": array(INTEGER, minItems=2, maxItems=4),
    "empty_list": array(STRING, maxItems=0),
    "matrix": array(array(BOOLEAN, minItems=2, maxItems=2), minItems=2, maxItems=2),
    "records": array(record(id=INTEGER, tag={"enum": ["a", "b"]}), minItems=1, maxItems=3),
    "tuple": {"type": "array", "prefixItems": [SHORT, INTEGER], "items": False, "minItems": 2},
    "any_of_records": {"anyOf": [record(error=SHORT), record(result=INTEGER)]},
    "one_of": {"oneOf": [SHORT, INTEGER]},
    "all_of": {"allOf": [record(a=BOOLEAN), record(b=INTEGER)]},
    "reference": record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"})
    | {"$defs": {"point": record(x=INTEGER, y=INTEGER)}},
    "draft_7": record(size={"$ref": "#/definitions/size"})
    | {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"size": {"enum": ["S", "M", "L"]}},
    },
    "linked_list": record(value=BOOLEAN, next={"anyOf": [{"$ref": "#"}, NULL]}),
    "japanese": record(名前=SHORT, 都市={"enum": ["東京", "大阪", "京都"]}),
    "cyrillic": record(ответ={"enum": ["да", "нет"]}),
    "emoji": record(mood={"enum": ["😀", "😢", "👩‍🔬"]}),
    "accents": record(größe=INTEGER, café=STRING | {"pattern": "^[éèà]{1,3}$"}),
    "escapes": record(**{'say "hi"': {"enum": ["a\\b", "line\nbreak", "tab\t"]}}),
    "keyword_names": record(type=SHORT, format=BOOLEAN, properties=NULL, items=INTEGER),
    "markers": record(tag={"enum": ["<tool_call>", "</tool_call>", "</think>", "<|im_end|>"]}),
    "pydantic_person": Person.model_json_schema(),
    "pydantic_address": Address.model_json_schema(),
    "pydantic_union": Owner.model_json_schema(),
    "pydantic_tree": Tree.model_json_schema(),
    "pydantic_backup": Backup.model_json_schema(),
}
