"""Parses replies with transformers' parser, for a tokenizer that ships a response template."""

from collections.abc import Sequence
from typing import Any, Self

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from stbon_engine.parsing.formats import ReplyFormat, ThinkingFormat
from stbon_engine.parsing.reply_parser import CUT_OFF, CallableTools, ReplyParser

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_CALLS_FIELD = "tool_calls"


class ResponseTemplate:
    """A tokenizer's response template, compiled once."""

    def __init__(self, spec: dict[str, Any], eos_texts: Sequence[str]) -> None:
        self.compiled = load_response_template(spec)
        fields = spec["fields"]
        # Without its backslashes, a pattern shows the special tokens that it names.
        self.markers = str(fields).replace("\\", "")
        self.parses_calls = _CALLS_FIELD in fields
        calls = self.compiled.fields.get(_CALLS_FIELD)
        self.call_end = calls.close_re if calls else None
        pattern = self.call_end.pattern.replace("\\", "") if self.call_end else ""
        self.call_eos = next((text for text in eos_texts if text in pattern), "")
        """The EOS that closes a call in this format, if one does. No parser is fed an EOS."""
        self.thinking: ThinkingFormat | None = None
        for name in _REASONING_FIELDS:
            field = self.compiled.fields.get(name)
            if field and field.open_literals and field.close_literals:
                self.thinking = ThinkingFormat(field.open_literals[0], field.close_literals[0])

    def prefill(self, prompt_end: str) -> str:
        """The part of the reply that the chat template has already written."""
        if self.compiled.start_anchor_re.search(prompt_end):
            return self.compiled.truncate_past_last_anchor(prompt_end)
        return ""


class TemplateParser(ReplyParser):
    """Reads transformers' events, not its final message, which can lose the text before a call."""

    def __init__(
        self, reply: ReplyFormat, tools: CallableTools, template: ResponseTemplate, prefill: str
    ) -> None:
        super().__init__(reply, tools)
        self._template, self._prefill = template, prefill
        self._start(prefill)

    def fresh(self) -> Self:
        return type(self)(self._reply, self._tools, self._template, self._prefill)

    def _start(self, prefill: str) -> None:
        tools: list[Any] = [
            {"type": "function", "function": {"name": name, "parameters": schema}}
            for name, schema in self._tools.schemas.items()
        ]
        self._parser = ResponseParser(self._template.compiled, prefix=prefill, tools=tools)
        self._call: str | None = None
        self._handle([e for e in self._parser.initial_events if e["type"] == "region_open"])

    def _read(self, text: str) -> None:
        # A malformed call raises and loses the events of that feed, so each feed is one character.
        for character in text:
            if self._call is not None:
                self._call += character
            try:
                self._handle(self._parser.feed(character), character)
            except Exception as error:
                self._recover(error)

    def _read_end(self) -> None:
        end = self._template.call_end
        if self._call is not None and end and not end.search(self._call):
            if not end.search(self._call + self._template.call_eos):
                self._add_invalid(None, self._call, CUT_OFF)
                return
            self._read(self._template.call_eos)
        try:
            self._handle(self._parser.finalize()[1])
        except Exception as error:
            self._recover(error)

    def _recover(self, error: Exception) -> None:
        call, end = self._call, self._template.call_end
        self._start("")
        if call is not None:
            match = end.search(call) if end else None
            text, rest = (call[: match.start()], call[match.end() :]) if match else (call, "")
            self._add_invalid(None, text, f"The call is malformed: {error}")
            self._read(rest)

    def _handle(self, events: list[dict[str, Any]], last_character: str = "") -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if field == _CALLS_FIELD:
                if kind == "region_open":
                    # The opening pattern may need the call's first character to know its own end.
                    self._call = last_character if event is not events[-1] else ""
                elif kind == "region_close":
                    self._close_call(event["value"])
            elif kind == "region_chunk":
                (self._reasoning if field in _REASONING_FIELDS else self._text).add(event["text"])
            if field == _CALLS_FIELD or field in _REASONING_FIELDS:
                self._text.trim_start = True

    def _close_call(self, value: Any) -> None:
        for call in value if isinstance(value, list) else [value]:
            function = call.get("function", call) if isinstance(call, dict) else None
            if not isinstance(function, dict):
                function = {}
            arguments = function.get("arguments", {})
            self._add_call(function.get("name"), arguments, self._call or "", texts={})
        self._call = None
