"""Short chat templates that write thinking and calls as the newer families' own templates do.

They are the oracle for the formats: no text here comes from the package's description of one.
"""

import re
from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.prompting.families import TOOLS_LINE, Family

THINK = "<think>{{ m.reasoning_content }}</think>"
NAME, JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
TEXT_OR_JSON = "{{ v if v is string else v | tojson }}"
NEWLINE = "{{ '\n' }}"


def each_call(call, separator=""):
    between = "{{ '" + separator + "' if not loop.last }}"
    return "{% for c in m.tool_calls %}" + call + between + "{% endfor %}"


def each_argument(entry, separator=""):
    between = "{{ '" + separator + "' if not loop.last }}"
    return "{% for k, v in c.function.arguments.items() %}" + entry + between + "{% endfor %}"


def chat(calls, thinking=THINK, tools=TOOLS_LINE, answer=""):
    source = (
        tools + "{% for m in messages %}<|turn|>{{ m.role }}"
        "{% if m.reasoning_content %}" + thinking + "{% endif %}"
        "{% if m.role == 'assistant' and not m.tool_calls %}" + answer + "{% endif %}"
        "{{ m.content }}{% if m.tool_calls %}" + calls + "{% endif %}<|eos|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant{% endif %}"
    )
    return source.replace("⏎", NEWLINE).replace("¦", "\N{FULLWIDTH VERTICAL LINE}")


def xml(tag, value):
    entries = each_argument("<parameter={{ k }}>" + value + "</parameter>⏎")
    return each_call(f"<{tag}>⏎<function={NAME}>⏎{entries}</function>⏎</{tag}>", "\n")


def glm(gap):
    entry = "<arg_key>{{ k }}</arg_key>" + gap + f"<arg_value>{TEXT_OR_JSON}</arg_value>{gap}"
    return chat(each_call(f"<tool_call>{NAME}{gap}{each_argument(entry)}</tool_call>"))


def deepseek(call, separator):
    """Like DeepSeek's, it does not show the tools."""
    calls = each_call(f"<¦tool▁call▁begin¦>{call}<¦tool▁call▁end¦>", separator)
    return chat(f"<¦tool▁calls▁begin¦>{calls}<¦tool▁calls▁end¦>", tools="")


def dsml(block):
    entry = '<¦DSML¦parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
    entries = each_argument(f"{entry}{TEXT_OR_JSON}</¦DSML¦parameter>⏎")
    calls = each_call(f'<¦DSML¦invoke name="{NAME}">⏎{entries}</¦DSML¦invoke>⏎')
    return chat(f"<¦DSML¦{block}>⏎{calls}</¦DSML¦{block}>")


GEMMA_VALUE = (
    '{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}'
    "{{ '{' }}{% for k, x in v | dictsort(true) %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}"
    "{% endfor %}}{% elif v is sequence %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
PYTHON_VALUE = "{{ ([v] | string)[1:-1] }}"
PYTHON_CALL = NAME + "(" + each_argument("{{ k }}=" + PYTHON_VALUE, ", ") + ")"
KIMI_CALL = (
    f"<|tool_call_begin|>functions.{NAME}:" + "{{ loop.index0 }}"
    f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|>"
)
TEMPLATES = {
    "Qwen XML": chat(xml("tool_call", "⏎{{ v | tojson if v is mapping else v }}⏎")).replace(
        "if v is mapping", "if v is iterable and v is not string"
    ),
    "Seed": chat(xml("seed:tool_call", "{{ v }}"), THINK.replace("think>", "seed:think>")),
    "GLM 4.5": glm("⏎"),
    "GLM 4.7": glm(""),
    "DeepSeek V3": deepseek(
        f"function<¦tool▁sep¦>{NAME}⏎```json⏎" + "{{ '' + c.function.arguments }}⏎```", "\n"
    ),
    "DeepSeek V3.1": deepseek(f"{NAME}<¦tool▁sep¦>{JSON}", ""),
    "DeepSeek V3.2": dsml("function_calls"),
    "DeepSeek V4": dsml("tool_calls"),
    "Kimi": chat(f"<|tool_calls_section_begin|>{each_call(KIMI_CALL)}<|tool_calls_section_end|>"),
    "LFM": chat(f"<|tool_call_start|>[{each_call(PYTHON_CALL, ', ')}]<|tool_call_end|>"),
    "Gemma 4": GEMMA_VALUE
    + chat(
        each_call(f"<|tool_call>call:{NAME}" + "{{ show(c.function.arguments) }}<tool_call|>"),
        "<|channel>thought\n{{ m.reasoning_content }}<channel|>",
    ),
    "Harmony": chat(
        "{{ raise_exception('Both') if m.content and m.reasoning_content }}"
        "{% set c = m.tool_calls[0] %}"
        f" to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}" + "{# <|constrain|> #}",
        "<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
    ),
}

_WIDE = "\N{FULLWIDTH VERTICAL LINE}"
_CONTROL = re.compile(rf'<\|[\w"]+\|?>|<\w+\|>|<{_WIDE}[\w▁]+{_WIDE}>|{_WIDE}DSML{_WIDE}')
_TAG = re.compile(r"</?(?:think|tool_call|arg_key|arg_value|seed:\w+)>")


@cache
def imitation(name, special_tags=True):
    """Its tokenizer has single bytes, and the template's markers."""
    template = TEMPLATES[name]
    alphabet = {
        byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))
    }
    backend = Tokenizer(models.BPE(alphabet, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*_CONTROL.findall(template)}))
    tags = sorted({*_TAG.findall(template)})
    backend.add_tokens([AddedToken(tag, special=special_tags, normalized=False) for tag in tags])
    return Family(
        PreTrainedTokenizerFast(
            tokenizer_object=backend, eos_token="<|eos|>", chat_template=template
        )
    )
