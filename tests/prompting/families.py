"""Small tokenizers and chat templates that behave as each family of models does."""

from functools import cache

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from stbon_engine.options import RequestOptions
from stbon_engine.prompting import Prompter
from stbon_engine.results import Chunk
from tests.schemas import INTEGER, STRING, record

TOOLS_LINE = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"


def chatml(call, prompt_end=""):
    return (
        TOOLS_LINE + "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ '\n' if m.content or not loop.first }}" + call + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}" + prompt_end + "{% endif %}"
    )


def mistral(calls):
    """Drops the system text unless the user speaks last, and is strict about ids and order."""
    return (
        "{{ bos_token }}" + TOOLS_LINE + "{% set turn = namespace(is_users=true) %}"
        "{% for m in messages %}"
        "{% if m.role == 'user' or (m.role == 'assistant' and not m.tool_calls) %}"
        "{{ raise_exception('Order') if (m.role == 'user') != turn.is_users }}"
        "{% set turn.is_users = not turn.is_users %}{% endif %}"
        "{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
        "{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}"
        "{{ raise_exception('Id') if m.tool_call_id | length != 9 }}"
        "[RESULT]{{ m.tool_call_id }} {{ m.content }}"
        "{% elif m.tool_calls %}" + calls + "</s>"
        "{% elif m.role == 'assistant' %}{{ m.content or raise_exception('Empty') }}</s>"
        "{% endif %}{% endfor %}"
    )


HERMES_CALL = "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
XML_CALL = (
    "<tool_call><invoke={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</invoke></tool_call>"
)
XML_RESPONSE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "content": {},
        "tool_calls": {
            "open_pattern": r"<tool_call><invoke=(?P<name>\w+)>",
            "close_pattern": r"</invoke>\s*</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>\w+)>(?P<value>.*?)</parameter>"},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
LLAMA = (
    TOOLS_LINE + "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}"
    "{% if m.tool_calls %}{{ raise_exception('One call') if m.tool_calls | length > 1 }}"
    "{% set f = m.tool_calls[0].function %}"
    "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
)
NO_SYSTEM = (
    "{{ bos_token }}{% for m in messages %}{% if m.role in ['user', 'assistant'] %}"
    "[{{ m.role }}]{{ m.content }}</s>{% else %}OTHERWISE{% endif %}{% endfor %}[assistant]"
)
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
NO_THINKING = "{{ '<think></think>' if enable_thinking is false }}"


def byte_level(template=None, plain=(), special=(), response=None):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.response_template = response
    return tokenizer


def sentencepiece(template=None):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += [chr(code) for code in range(33, 127)]
    merges = [("▁", letter) for letter in "abcdefghijklmnopqrstuvwxyz"]
    pieces += ["".join(pair) for pair in merges]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(["[INST]", "[/INST]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=template,
    )


TOKENIZERS = {
    "smollm2": byte_level,
    "qwen": lambda: byte_level(chatml(HERMES_CALL, NO_THINKING), plain=TAGS),
    "spelled": lambda: byte_level(chatml(HERMES_CALL, NO_THINKING)),
    "thinker": lambda: byte_level(chatml(HERMES_CALL, "<think>\n"), special=TAGS),
    "llama": lambda: byte_level(LLAMA, special=["<|python_tag|>"]),
    "xml": lambda: byte_level(chatml(XML_CALL), special=TAGS, response=XML_RESPONSE),
    "mistral": lambda: sentencepiece(
        mistral("[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}")
    ),
    "mistral_named": lambda: sentencepiece(
        mistral(
            "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
            "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
        )
    ),
    "refuses_system": lambda: sentencepiece(
        NO_SYSTEM.replace("OTHERWISE", "{{ raise_exception('No such role') }}")
    ),
    "drops_system": lambda: sentencepiece(NO_SYSTEM.replace("OTHERWISE", "")),
    "reads_parts": lambda: sentencepiece(
        "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    ),
    "base": sentencepiece,
}


def tool(name, parameters):
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool("add", record(a=INTEGER, b=INTEGER)), tool("say", record(text=STRING))]
CALLS = [("add", {"a": 1, "b": 2}), ("say", {"text": 'é }"</tool_call>'})]
_ADD, _SAY = '{"a": 1, "b": 2}', '{"text": "é }\\"</tool_call>"}'
_PAIR = [f'{{"name": "add", "arguments": {_ADD}}}', f'{{"name": "say", "arguments": {_SAY}}}']
_HERMES = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _PAIR)
WRITTEN_CALLS = {
    "smollm2": f"<tool_call>[{', '.join(_PAIR)}]</tool_call>",
    "qwen": _HERMES,
    "spelled": _HERMES,
    "llama": "; ".join(_PAIR).replace('"arguments"', '"parameters"'),
    "mistral": f"[TOOL_CALLS][{', '.join(_PAIR)}]",
    "mistral_named": f"[TOOL_CALLS]add[ARGS]{_ADD}[TOOL_CALLS]say[CALL_ID]abc123XYZ[ARGS]{_SAY}",
}
"""`CALLS` as each family writes them."""


def history(calls=CALLS):
    made = [
        {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go on."},
        {"role": "assistant", "content": "", "tool_calls": made},
        *(
            {"role": "tool", "tool_call_id": c["id"], "content": f"R{n}!"}
            for n, c in enumerate(made)
        ),
    ]


class Family:
    def __init__(self, tokenizer):
        self.tokenizer, self.eos = tokenizer, tokenizer.eos_token_id
        self.prompter = Prompter(
            tokenizer,
            context_window=4096,
            eos_ids=frozenset([self.eos]),
            vocab_size=len(tokenizer) + 7,
        )

    def prepare(self, prompt="Hi", **options):
        return self.prompter.prepare(prompt, RequestOptions(**options))

    def rendered(self, prompt="Hi", **options):
        return self.tokenizer.decode(self.prepare(prompt, **options).token_ids)

    def tokens(self, text):
        """The tokens of text that follows the end of a turn."""
        return self.prompter.encode(self.tokenizer.eos_token + text)[1:]

    def allows(self, prepared, text):
        """Whether the grammar takes this text as a whole reply, in any tokens."""
        matcher, rest = prepared.matcher.copy(), self.tokens(text)
        while rest:
            if not matcher.accepts(rest[0]):
                # Forced text has one spelling, which need not be the tokenizer's.
                forced = matcher.forced()[:1] or allowed_tokens(matcher)
                fits = [t for t in forced if self.spell(rest).startswith(self.spell([t]))]
                if not (fits := [t for t in fits if self.spell([t])]):
                    return False
                token = max(fits, key=lambda t: len(self.spell([t])))
                rest = [token, *self.tokens(self.spell(rest)[len(self.spell([token])) :])]
            matcher.consume(rest.pop(0))
        return matcher.accepts(self.eos)

    def spell(self, tokens):
        backend = self.tokenizer.backend_tokenizer
        return backend.decode([self.eos, *tokens], False)[len(self.tokenizer.eos_token) :]


@cache
def family(name):
    return Family(TOKENIZERS[name]())


def allowed_tokens(matcher):
    return np.flatnonzero(np.unpackbits(matcher.allowed().view(np.uint8), bitorder="little"))


def branch_text(prepared, tokens):
    text = prepared.new_text()
    for token in tokens:
        text.push(token)
    text.finish()
    return text


def parse(prepared, *pieces):
    parser = prepared.parser.fresh()
    chunks = [*map(parser.feed, pieces), parser.finish()]
    return Chunk(
        "".join(chunk.text for chunk in chunks),
        "".join(chunk.reasoning for chunk in chunks),
        [call for chunk in chunks for call in chunk.tool_calls],
        [call for chunk in chunks for call in chunk.invalid_tool_calls],
    )


def read(prepared, tokens):
    return parse(prepared, branch_text(prepared, tokens).text)


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]
