"""Parses replies in the formats that this package knows."""

from collections.abc import Callable
from typing import Self

import regex

from stbon_engine.parsing.call_syntax import call_syntax
from stbon_engine.parsing.formats import CallFormat, ReplyFormat, settled_length
from stbon_engine.parsing.opening import read_opening
from stbon_engine.parsing.reply_parser import CUT_OFF, CallableTools, ReplyParser


class MarkerParser(ReplyParser):
    def __init__(self, reply: ReplyFormat, tools: CallableTools) -> None:
        super().__init__(reply, tools)
        self._held = ""
        self._is_first_call = True
        if reply.calls:
            self._syntax = call_syntax(reply.calls, tuple(tools.schemas))
        # A state reads what it can of `_held`, and returns True if the next state must go on.
        self._state: Callable[[], bool] = self._at_start
        if reply.starts_thinking:
            self._state = self._in_thinking
        elif reply.starts_answering:
            self._state = self._in_answer

    def fresh(self) -> Self:
        return type(self)(self._reply, self._tools)

    def _read(self, text: str) -> None:
        self._held += text
        while self._held and self._state():
            pass

    def _read_end(self) -> None:
        calls, thinking = self._reply.calls, self._reply.thinking
        while calls and self._state == self._in_calls:
            self._end_block(calls)
        if self._state == self._in_thinking:
            self._reasoning.add(self._held)
        elif self._state != self._at_start:
            self._text.add(self._held)
        elif calls and self._is_cut_call(calls):
            self._add_invalid(self._syntax.name(self._held), self._held, CUT_OFF)
        elif not thinking.resume:
            # Where every message has a header, what is held here is one that was cut off.
            self._text.add(self._held)
        self._held = ""

    def _is_cut_call(self, calls: CallFormat) -> bool:
        if not calls.leads or not self._held or self._reply.json_answer:
            return False
        return bool(self._syntax.head.match(self._held, partial=True))

    def _cut(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        return text

    def _at_start(self) -> bool:
        """Where thinking can open, and a call that must come before all text."""
        self._text.add(self._cut(len(self._held) - len(self._held.lstrip())))
        calls = self._reply.calls
        if calls and calls.leads and (head := self._syntax.head.match(self._held, partial=True)):
            return not head.partial and self._open_block(calls)
        if calls and calls.open and self._reply.json_answer:
            if self._held.startswith(calls.open):
                return self._open_block(calls)
            if calls.open.startswith(self._held):
                return False
        opening, length = read_opening(self._held, self._reply.thinking)
        self._cut(length)
        if opening == "thinking":
            self._state = self._in_thinking
        elif opening in ("header", "other"):
            self._state = self._in_answer
        return opening != "undecided"

    def _in_thinking(self) -> bool:
        found = self._read_up_to(self._reply.thinking.close, self._reasoning.add)
        if found:
            self._text.trim_start, self._state = True, self._at_start
        return found

    def _in_answer(self) -> bool:
        calls, thinking = self._reply.calls, self._reply.thinking
        # Inside a JSON answer, a marker is part of the answer.
        if not self._reply.json_answer:
            if calls and calls.open:
                return self._read_up_to(calls.open, self._text.add) and self._open_block()
            if thinking.resume and not calls:
                if found := self._read_up_to(thinking.close, self._text.add):
                    self._state = self._at_start
                return found
        self._text.add(self._cut(len(self._held)))
        return False

    def _read_up_to(self, marker: str, add: Callable[[str], None]) -> bool:
        text, found, rest = self._held.partition(marker)
        if found:
            self._held = rest
        add(text if found else self._cut(settled_length(text, marker)))
        return bool(found)

    def _open_block(self, unread: CallFormat | None = None) -> bool:
        self._cut(len(unread.open) if unread else 0)
        self._is_first_call, self._text.trim_start, self._state = True, True, self._in_calls
        return True

    def _in_calls(self) -> bool:
        pattern = self._syntax.first if self._is_first_call else self._syntax.next
        if not (match := pattern.match(self._held)):
            return False
        self._cut(match.end())
        self._is_first_call = False
        if match["call"] is not None:
            self._read_call(match)
        if match["end"] is not None:
            self._close_block()
        return True

    def _close_block(self) -> None:
        self._state = self._at_start if self._reply.json_answer else self._in_answer

    def _read_call(self, match: regex.Match[str]) -> None:
        text = match["call"].strip()
        try:
            name, arguments, texts = self._syntax.read(match)
        except ValueError as error:
            self._add_invalid(self._syntax.name(text), text, f"The call is malformed: {error}")
        else:
            assert self._reply.calls
            # A grammar holds a JSON object to all of its schema, and other notations to most.
            self._add_call(name, arguments, text, texts if self._reply.calls.keyed else None)

    def _end_block(self, calls: CallFormat) -> None:
        """No call matched what is left of the block. Read on after its end, if it has one."""
        held = self._cut(len(self._held))
        text, closed, rest = held.partition(calls.close) if calls.close else (held, "", "")
        text = text.strip().lstrip(",; ")
        self._close_block()
        if closed:
            self._add_invalid(self._syntax.name(text), text, "The call is malformed.")
            self._read(rest)
        elif self._is_first_call or not (calls.after + calls.close).strip().startswith(text):
            self._add_invalid(self._syntax.name(text), held.strip().lstrip(",; "), CUT_OFF)
