"""Tells from a message's first characters what kind of message it is."""

from typing import Literal

from stbon_engine.parsing.formats import ThinkingFormat

_MAX_HEADER_LENGTH = 256

Opening = Literal["undecided", "thinking", "resume", "header", "other"]


def read_opening(text: str, thinking: ThinkingFormat) -> tuple[Opening, int]:
    """What `text` opens with, and that marker's length. The text has no leading whitespace."""
    if text.startswith(thinking.open):
        return "thinking", len(thinking.open)
    if thinking.resume and text.startswith(thinking.resume):
        return "resume", len(thinking.resume)
    if thinking.open.startswith(text) or thinking.resume.startswith(text):
        return "undecided", 0
    if thinking.answer_header and text.startswith(thinking.answer_header[0]):
        # Whatever channel the header names, it is no part of the answer.
        last = thinking.answer_header[-1]
        if (end := text.find(last, 0, _MAX_HEADER_LENGTH)) >= 0:
            return "header", end + len(last)
        if len(text) < _MAX_HEADER_LENGTH:
            return "undecided", 0
    return "other", 0
