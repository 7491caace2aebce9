"""The ways in which models mark their thinking and their tool calls.

Each is described once, as data. The writer, the grammar and the parser all derive from it.
"""

import re
from dataclasses import dataclass, replace

NAME, ARGUMENTS, ID, INDEX, KEY, VALUE = "$name", "$arguments", "$id", "$index", "$key", "$value"
"""The fields of a spelling. All else in it is literal."""
_FIELD = re.compile(r"(\$[a-z]+)")

CALL_ID_LENGTH = 9
"""Mistral's templates refuse ids of any other length."""
FIELD_PATTERNS = {ID: f"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}", INDEX: "[0-9]{1,4}"}


def pieces(spelling: str) -> list[str]:
    """A spelling's literals and fields, in order."""
    return [piece for piece in _FIELD.split(spelling) if piece]


@dataclass(frozen=True)
class ThinkingFormat:
    open: str
    close: str
    resume: str = ""
    """What follows `close`, where thinking is a message of its own."""
    answer_header: tuple[str, ...] = ()
    """What opens the answer's message: a marker, the name of its channel and another marker."""


@dataclass(frozen=True)
class Notation:
    """How values are written, where it is not as JSON."""

    quote: str
    escapes: bool
    """Strings have backslash escapes, and may be in double quotes too."""
    bare_keys: bool
    comma: str
    colon: str


PYTHON = Notation("'", escapes=True, bare_keys=False, comma=", ", colon=": ")
_GEMMA = Notation('<|"|>', escapes=False, bare_keys=True, comma=",", colon=":")
PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
"""Templates print values with `str`, so models have learned both spellings."""


@dataclass(frozen=True)
class KeyedArguments:
    """Arguments that are written one by one, not as a JSON object."""

    entry: str
    text_entry: str = ""
    """The entry of a string, if strings are written as they are, with no quotes."""
    separator: str = ""
    notation: Notation | None = None
    sorted_keys: bool = False


@dataclass(frozen=True)
class CallFormat:
    """A block of calls is `open`, `before`, the calls, `after` and `close`."""

    open: str
    """With no such marker, calls can only start the answer."""
    spellings: tuple[str, ...]
    """Each way to write one call. The first is the one that is written into prompts."""
    close: str = ""
    before: str = ""
    after: str = ""
    separator: str | None = None
    """Between the calls of a block. With None, each call has a block of its own."""
    keyed: KeyedArguments | None = None
    optional_token: str = ""
    """A special token that may precede the calls."""

    @property
    def leads(self) -> bool:
        return not self.open


THINK = ThinkingFormat("<think>", "</think>")
THINKING_FORMATS = (
    ThinkingFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        resume="<|start|>assistant",
        answer_header=("<|channel|>", "final", "<|message|>"),
    ),
    ThinkingFormat("<|channel>thought\n", "<channel|>"),
    ThinkingFormat("<seed:think>", "</seed:think>"),
    THINK,
    ThinkingFormat("[THINK]", "[/THINK]"),
)


def _tagged(entry: str, notation: Notation | None = None) -> KeyedArguments:
    return KeyedArguments(entry, text_entry=entry, notation=notation)


def _json_list(open: str, close: str = "", *spellings: str) -> CallFormat:
    return CallFormat(open, (_JSON_CALL, *spellings), close, "[", "]", separator=", ")


def _dsml(block: str) -> CallFormat:
    entry = _wide('<|DSML|parameter name="$key" string="false">$value</|DSML|parameter>\n')
    return CallFormat(
        _wide(f"<|DSML|{block}>"),
        (_wide('<|DSML|invoke name="$name">\n$arguments</|DSML|invoke>'),),
        _wide(f"</|DSML|{block}>"),
        before="\n",
        after="\n",
        separator="\n",
        keyed=KeyedArguments(entry, text_entry=entry.replace("false", "true")),
    )


def _deepseek(call: str, separator: str) -> CallFormat:
    def marked(text: str) -> str:
        return _wide(text).replace("_", "\N{LOWER ONE EIGHTH BLOCK}")

    return CallFormat(
        marked("<|tool_calls_begin|>"),
        (marked(f"<|tool_call_begin|>{call}<|tool_call_end|>"),),
        marked("<|tool_calls_end|>"),
        separator=separator,
    )


def _wide(text: str) -> str:
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}")


_JSON_CALL = '{"name": "$name", "arguments": $arguments}'
_XML_CALL = "<function=$name>\n$arguments</function>"

HERMES = CallFormat("<tool_call>", (_JSON_CALL,), "</tool_call>", before="\n", after="\n")
SMOLLM2 = _json_list("<tool_call>", "</tool_call>")
"""Also what a model is asked for when it has no format of its own."""
_QWEN_XML = replace(
    HERMES, spellings=(_XML_CALL,), keyed=_tagged("<parameter=$key>\n$value\n</parameter>\n")
)
CALL_FORMATS = {
    "Hermes": HERMES,
    "Qwen XML": _QWEN_XML,
    "Seed": replace(
        _QWEN_XML,
        open="<seed:tool_call>",
        close="</seed:tool_call>",
        keyed=_tagged("<parameter=$key>$value</parameter>\n", PYTHON),
    ),
    "GLM 4.5": CallFormat(
        "<tool_call>",
        ("$name\n$arguments",),
        "</tool_call>",
        keyed=_tagged("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"),
    ),
    "GLM 4.7": CallFormat(
        "<tool_call>",
        ("$name$arguments",),
        "</tool_call>",
        keyed=_tagged("<arg_key>$key</arg_key><arg_value>$value</arg_value>"),
    ),
    "DeepSeek V3": _deepseek("function<|tool_sep|>$name\n```json\n$arguments\n```", "\n"),
    "DeepSeek V3.1": _deepseek("$name<|tool_sep|>$arguments", ""),
    "DeepSeek V3.2": _dsml("function_calls"),
    "DeepSeek V4": _dsml("tool_calls"),
    "Kimi": CallFormat(
        "<|tool_calls_section_begin|>",
        (
            "<|tool_call_begin|>functions.$name:$index"
            "<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        ),
        "<|tool_calls_section_end|>",
        separator="",
    ),
    "LFM": replace(
        _json_list("<|tool_call_start|>", "<|tool_call_end|>"),
        spellings=("$name($arguments)",),
        keyed=KeyedArguments("$key=$value", separator=", ", notation=PYTHON),
    ),
    "Gemma 4": CallFormat(
        "<|tool_call>",
        ("call:$name{$arguments}",),
        "<tool_call|>",
        keyed=KeyedArguments("$key:$value", separator=",", notation=_GEMMA, sorted_keys=True),
    ),
    # gpt-oss's template puts the recipient before the channel, and its guide puts it after.
    "Harmony": CallFormat(
        "",
        (
            " to=functions.$name<|channel|>commentary json<|message|>$arguments",
            " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>$arguments",
            "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
            "<|channel|>commentary to=functions.$name json<|message|>$arguments",
        ),
    ),
    "Granite 3": _json_list("<|tool_call|>"),
    "Mistral list": _json_list("[TOOL_CALLS]", "", _JSON_CALL[:-1] + ', "id": "$id"}'),
    "Mistral named": CallFormat(
        "[TOOL_CALLS]", ("$name[ARGS]$arguments", "$name[CALL_ID]$id[ARGS]$arguments")
    ),
    "Llama 3": CallFormat(
        "",
        ('{"name": "$name", "parameters": $arguments}',),
        separator="; ",
        optional_token="<|python_tag|>",
    ),
    "SmolLM2": SMOLLM2,
}


@dataclass(frozen=True)
class ReplyFormat:
    """What to expect in one request's reply."""

    thinking: ThinkingFormat = THINK
    starts_thinking: bool = False
    """The prompt has already opened the thinking block."""
    starts_answering: bool = False
    """The prompt has already begun the answer."""
    calls: CallFormat | None = None
    json_answer: bool = False
    trim_start: bool = False

    @property
    def markers(self) -> str:
        """Every marker, joined. The special tokens among them must reach the parser."""
        thinking, calls = self.thinking, self.calls
        markers = [thinking.open, thinking.close, thinking.resume, *thinking.answer_header]
        if calls:
            markers += [calls.open, calls.close, *calls.spellings]
        if calls and (keyed := calls.keyed):
            markers += [keyed.entry, keyed.notation.quote if keyed.notation else ""]
        return " ".join(markers)


def settled_length(text: str, *markers: str) -> int:
    """The length of `text` without the ending that may yet grow into one of the markers."""
    length = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), length)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, length)
        if start >= 0:
            length = start
    return length
