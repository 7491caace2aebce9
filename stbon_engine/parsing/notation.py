"""Reads and writes values in the notations that are JSON but for their spelling."""

import json
from functools import cache
from typing import Any, NoReturn

import regex

from stbon_engine.parsing.formats import PYTHON_CONSTANTS, Notation

JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
AFTER_STRING = r",:)\]}"
"""Templates leave apostrophes unescaped, so a quote ends its string only before one of these."""
_JSON_CONSTANTS = {python: name for name, python in PYTHON_CONSTANTS.items()}
_ESCAPED = {"\\'": "'", '"': '\\"'}


def string_pattern(notation: Notation) -> str:
    quote = regex.escape(notation.quote)
    if not notation.escapes:
        return f"(?>{quote}.*?{quote})"
    return rf"{JSON_STRING}|{quote}(?:[^{quote}\\]++|\\.|{quote}(?=[^{AFTER_STRING}]))*+{quote}"


def read_json(text: str) -> Any:
    """Raises ValueError if it is not JSON."""
    try:
        return json.loads(text, strict=False, parse_constant=_refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_value(text: str, notation: Notation) -> Any:
    """Raises ValueError if it is no value in this notation."""

    def as_json(token: regex.Match[str]) -> str:
        if token["key"]:
            return json.dumps(token["key"])
        if token["constant"]:
            return _JSON_CONSTANTS[token["constant"]]
        if not token[0].startswith(notation.quote):
            return token[0]
        inside = token[0][len(notation.quote) : -len(notation.quote)]
        if not notation.escapes:
            return json.dumps(inside)
        return '"' + regex.sub(r'(?s)\\.|"', lambda m: _ESCAPED.get(m[0], m[0]), inside) + '"'

    return read_json(_tokens(notation).sub(as_json, text.strip()))


def write_value(value: Any, notation: Notation | None) -> str:
    if notation is None:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, dict):
        entries = (
            (key if notation.bare_keys else write_value(key, notation))
            + notation.colon
            + write_value(item, notation)
            for key, item in value.items()
        )
        return "{" + notation.comma.join(entries) + "}"
    if isinstance(value, list):
        return "[" + notation.comma.join(write_value(item, notation) for item in value) + "]"
    if isinstance(value, str) and not notation.escapes:
        return notation.quote + value + notation.quote
    text = write_value(value, None)
    return text if notation.bare_keys else PYTHON_CONSTANTS.get(text, text)


@cache
def _tokens(notation: Notation) -> regex.Pattern[str]:
    key = r"(?<=[{,])[^:,{}\[\]<]++(?=:)" if notation.bare_keys else "(?!)"
    constant = "|".join(_JSON_CONSTANTS)
    return regex.compile(f"(?s){string_pattern(notation)}|(?<key>{key})|(?<constant>{constant})")


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number")
