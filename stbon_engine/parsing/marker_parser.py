"""Parses replies in the formats that this package knows."""

import json
import re
from collections.abc import Callable
from typing import Self

import regex

from stbon_engine.parsing.call_scanner import CallScanner
from stbon_engine.parsing.formats import (
    ARGUMENTS_MARKER,
    ID_MARKER,
    CallFormat,
    ReplyFormat,
    settled_length,
)
from stbon_engine.parsing.reply_parser import CUT_OFF, ReplyParser

_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"')
# A JSON answer may well begin with a name, so only the second key tells a bare call from it.
_BARE_CALL = regex.compile(r'\{\s*"name"\s*:\s*"[^"]{1,256}"\s*,\s*"(?:parameters|arguments)"')


class MarkerParser(ReplyParser):
    def __init__(self, reply: ReplyFormat) -> None:
        super().__init__(reply)
        self._held = ""
        self._scanner: CallScanner | None = None
        # A state reads what it can of `_held`, and returns True if the next state must go on.
        self._state: Callable[[], bool] = (
            self._in_thinking if reply.starts_thinking else self._at_start
        )

    def fresh(self) -> Self:
        return type(self)(self._reply)

    def _read(self, text: str) -> None:
        self._held += text
        while self._held and self._state():
            pass

    def _read_end(self) -> None:
        calls = self._reply.calls
        if self._scanner and calls:
            text = self._scanner.unfinished
            # A block may lack its closing marker, but not a whole call.
            if not calls.close.startswith(text) or not (text or self._has_called):
                self._add_invalid(self._guess_name(text), text, CUT_OFF)
        elif self._state == self._in_thinking:
            self._reasoning.add(self._held)
        elif self._is_cut_bare_call():
            self._add_invalid(self._guess_name(self._held), self._held, CUT_OFF)
        else:
            self._text.add(self._held)
        self._held, self._scanner = "", None

    def _cut(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        return text

    def _pass_space(self) -> None:
        self._text.add(self._cut(len(self._held) - len(self._held.lstrip())))

    def _at_start(self) -> bool:
        self._pass_space()
        marker = self._reply.thinking.open
        if self._held.startswith(marker):
            self._cut(len(marker))
            self._state = self._in_thinking
        elif marker.startswith(self._held):
            return False
        else:
            self._state = self._in_answer
        return True

    def _in_thinking(self) -> bool:
        marker = self._reply.thinking.close
        if marker not in self._held:
            self._reasoning.add(self._cut(settled_length(self._held, marker)))
            return False
        reasoning, self._held = self._held.split(marker, 1)
        self._reasoning.add(reasoning)
        self._text.trim_start, self._state = True, self._in_answer
        return True

    def _in_answer(self) -> bool:
        calls = self._reply.calls
        if calls is None:
            self._text.add(self._cut(len(self._held)))
            return False
        if calls.layout == "bare" or self._reply.json_answer:
            return self._in_call_or_answer(calls)
        if calls.open not in self._held:
            self._text.add(self._cut(settled_length(self._held, calls.open)))
            return False
        self._text.add(self._cut(self._held.index(calls.open)))
        return self._open_block(calls)

    def _in_call_or_answer(self, calls: CallFormat) -> bool:
        """Here a call can only come first: later on, a marker is part of the answer."""
        if not self._text.started:
            self._pass_space()
            if calls.layout == "bare":
                match = _BARE_CALL.match(self._held, partial=True)
                opens, may_open = bool(match and not match.partial), bool(match)
            else:
                opens = self._held.startswith(calls.open)
                may_open = calls.open.startswith(self._held)
            if opens:
                return self._open_block(calls)
            if may_open:
                return False
        self._text.add(self._cut(len(self._held)))
        return False

    def _open_block(self, calls: CallFormat) -> bool:
        if calls.layout != "bare":
            self._cut(len(calls.open))
        self._scanner = CallScanner(calls)
        self._text.trim_start, self._state = True, self._in_calls
        return True

    def _in_calls(self) -> bool:
        assert self._scanner
        calls, self._held = self._scanner.scan(self._held)
        for call in calls:
            self._parse_call(call)
        if self._scanner.closed:
            self._scanner, self._state = None, self._in_answer
        return True

    def _parse_call(self, text: str) -> None:
        try:
            if self._has_layout("named"):
                name = self._guess_name(text)
                arguments = json.loads(text[max(text.find("{"), 0) :])
            elif isinstance(call := json.loads(text), dict):
                name = call.get("name")
                arguments = call.get("arguments", call.get("parameters", {}))
            else:
                name = arguments = None
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            self._add_invalid(self._guess_name(text), text, f"The call is not valid JSON: {error}")
        else:
            self._add_call(name, arguments, text)

    def _guess_name(self, text: str) -> str | None:
        if self._has_layout("named"):
            return text.split("{")[0].split(ARGUMENTS_MARKER)[0].split(ID_MARKER)[0].strip() or None
        match = _NAME.search(text)
        return match[1] if match else None

    def _has_layout(self, layout: str) -> bool:
        return self._reply.calls is not None and self._reply.calls.layout == layout

    def _is_cut_bare_call(self) -> bool:
        return self._has_layout("bare") and not self._reply.json_answer and self._held[:1] == "{"
