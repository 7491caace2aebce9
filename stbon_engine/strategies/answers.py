"""Finds the final answer in a sample, in a form that equal answers share."""

import json
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from stbon_engine.results import Chunk
from stbon_engine.strategies.similarity import words

_SHORT_ANSWER_WORDS = 8
_NUMBER = re.compile(
    r"(?:(?<![\w)])(?P<minus>[-\u2212])[$€£]?|(?<![A-Za-z\d_.]))"
    r"(?P<value>(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,60})(?:\.\d{1,60})?|\.\d{1,60})"
    r"(?:/(?P<divisor>[1-9]\d{0,30}))?(?![\d_]|\.\d)"
)
_LABEL = re.compile(
    r"(?:\banswer\b\**(?: is\b|:)|^####(?= *[-$\d][\d,.]*\s*\Z))[:*\s]*", re.I | re.M
)
# A bare "A" or "I" before a word is an article or a pronoun.
_LEADING_LETTER = re.compile(
    r"[\s*]*(?:(?i:option|choice) )?(?:\(([A-Ja-j])\)|([A-J])\**(?:[).:,](?!\w)|[ \t]*$))", re.M
)
_BRACKETED_LETTER = re.compile(r"\(([A-J])\)|\b(?i:option|choice) ([A-J])\b")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")
_FENCE = re.compile(r"\A```(?:json)?|```\Z")


def final_number(text: str) -> str | None:
    """The number given as the answer, or else the last one, as an exact fraction."""
    stated = _numbers((boxed(text) or _stated(text) or "").rpartition("=")[2])
    return stated[0] if stated else next(reversed(_numbers(text)), None)


def boxed(text: str) -> str | None:
    r"""The contents of the last \boxed{}, without its spacing and styling."""
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"[{}]", rest if found else ""):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            inside = re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", rest[: brace.start()])
            inside = re.sub(r"\s|\\(?:left|right)\b|\\[,!; $]", "", inside).rstrip(".")
            inside = re.sub(r"\\[dt]frac", r"\\frac", inside)
            inside = re.sub(r"^(-?)\\frac\{(\d+)\}\{(\d+)\}$", r"\1\2/\3", inside)
            return _numbers(inside)[0] if _NUMBER.fullmatch(inside) else inside or None
    return None


def option_letter(text: str) -> str | None:
    """The option given as the answer, or the only one that the text names."""
    if letter := _leading_letter(boxed(text) or _stated(text) or "") or _leading_letter(text):
        return letter
    named = {"".join(groups) for groups in _BRACKETED_LETTER.findall(text)}
    return named.pop() if len(named) == 1 else None


def canonical_json(text: str) -> str | None:
    """An object or an array, whatever its spacing, key order and code fence."""
    try:
        value = json.loads(_FENCE.sub("", text.strip()), parse_float=_plain_float)
    except (ValueError, RecursionError):
        return None
    return _dump(value) if isinstance(value, dict | list) else None


def any_answer(text: str) -> str | None:
    """The answer in whichever form the text gives it. Open-ended text has none."""
    if answer := canonical_json(text):
        return answer
    if inside := boxed(text):
        return _leading_letter(inside) or inside
    if stated := _stated(text):
        return _phrase(stated)
    if letter := _leading_letter(text):
        return letter
    if len(words(text)) <= _SHORT_ANSWER_WORDS:
        return _phrase(text)
    last_sentence = _SENTENCE_END.split(text.strip())[-1]
    return option_letter(last_sentence) or final_number(last_sentence)


def tool_calls(reply: Chunk) -> str | None:
    """The calls, whatever their order and ids."""
    return (
        "\n".join(sorted(_dump([call.name, call.arguments]) for call in reply.tool_calls)) or None
    )


EXTRACTORS: dict[str, Callable[[str], str | None]] = {
    "auto": any_answer,
    "number": final_number,
    "boxed": boxed,
    "letter": option_letter,
    "json": canonical_json,
    "none": lambda text: None,
}


def _stated(text: str) -> str | None:
    """The rest of the sentence after the last "answer is" or "Answer:"."""
    *before, rest = _LABEL.split(text)
    return (_SENTENCE_END.split(rest, maxsplit=1)[0] or None) if before else None


def _phrase(text: str) -> str | None:
    """Its letter, else its numbers without their units, else its words."""
    numbers = " ".join(_numbers(text.rpartition("=")[2]))
    return option_letter(text) or numbers or " ".join(words(text)) or text.strip() or None


def _leading_letter(text: str) -> str | None:
    found = _LEADING_LETTER.match(text)
    letter = (found[1] or found[2]).upper() if found else None
    starts_a_list = letter == "A" and re.search(r"^\(?[Bb][).]", text, re.M)
    return None if starts_a_list else letter


def _numbers(text: str) -> list[str]:
    return [
        str(
            Fraction(found["value"].replace(",", ""))
            / int(found["divisor"] or 1)
            * (-1 if found["minus"] else 1)
        )
        for found in _NUMBER.finditer(text)
    ]


def _plain_float(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def _dump(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)
