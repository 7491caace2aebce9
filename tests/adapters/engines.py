"""Real engines that tests can watch, and tiny real models that say what a test needs."""

import json
import threading

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

from stbon_engine import Engine
from stbon_engine.base import BaseEngine

CHATML = (
    "{# A template that names <think> is that of a model that thinks. #}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NO_SYSTEM_ROLE = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}"
    "{% endif %}" + CHATML
)
WRITES_BOS = "{{ bos_token }}" + CHATML


def byte_tokenizer(template=CHATML):
    """One token a byte, and no pad token. Like Llama's, it adds BOS unless told not to."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>", "<|eot|>"])
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", chat_template=template
    )


def scripted_model(tokenizer, script="", start=1, window=8192):
    """A GPT-2 whose position embeddings spell `script` from position `start` on, then EOS."""
    eos_ids = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|eot|>"])
    config = GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=window,
        n_embd=64,
        n_layer=1,
        n_head=1,
        tie_word_embeddings=False,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=eos_ids,
    )
    model = GPT2LMHeadModel(config).eval().requires_grad_(False)
    codes = torch.randn(len(tokenizer), 64, generator=torch.Generator().manual_seed(0)).sign()
    said = torch.full((window,), eos_ids[0])
    ids = tokenizer.encode(script, add_special_tokens=False)[: max(window - start, 0)]
    said[start - 1 : start - 1 + len(ids)] = torch.tensor(ids)
    model.transformer.wpe.weight.copy_(10 * codes[said])
    model.lm_head.weight.copy_(codes)
    return model


class WatchedEngine(BaseEngine):
    """Passes requests on to a real engine and keeps them. It offers nothing but the interface."""

    def __init__(self, inner):
        self.inner = inner
        self.prompts, self.options, self.generations, self.results = [], [], [], []

    @property
    def context_window(self):
        return self.inner.context_window

    def encode(self, text):
        return self.inner.encode(text)

    def count_tokens(self, prompt, **options):
        return self.inner.count_tokens(prompt, **options)

    def start(self, generation, prompt, options):
        self.prompts.append(prompt)
        self.options.append(options)
        self.generations.append(generation)
        put = generation.put

        def keep(event):
            if getattr(event, "result", None):
                self.results.append(event.result)
            put(event)

        generation.put = keep
        self.pass_on(generation, prompt, options)

    def pass_on(self, generation, prompt, options):
        self.inner.start(generation, prompt, options)

    def close(self):
        self.inner.close()


class ScriptedEngine(WatchedEngine):
    """Gives each request a real engine whose model says the next script. The last one repeats."""

    def __init__(self, *scripts, template=CHATML, window=8192):
        self.tokenizer, self.scripts, self.engines = byte_tokenizer(template), scripts, {}
        self.loading = threading.Lock()
        super().__init__(self._load("", 1, window))

    def _load(self, script, start, window):
        with self.loading:
            if (script, start) not in self.engines:
                model = scripted_model(self.tokenizer, script, start, window)
                self.engines[script, start] = Engine(model=model, tokenizer=self.tokenizer)
        return self.engines[script, start]

    def pass_on(self, generation, prompt, options):
        script = self.scripts[min(len(self.prompts), len(self.scripts)) - 1]
        start = self.inner.count_tokens(prompt, **dict(options))
        self._load(script, start, self.context_window).start(generation, prompt, options)

    def last_prompt(self):
        """The text that the model read for the last finished request."""
        return self.tokenizer.decode(self.results[-1].prompt_token_ids)

    def close(self):
        # A dropped engine stops itself, without the slow full collection in `Engine.close`.
        self.inner = None
        self.engines.clear()


def calls(*pairs):
    """Tool calls in SmolLM2's format, which a template that ignores tools gets."""
    return f"<tool_call>{json.dumps([{'name': n, 'arguments': a} for n, a in pairs])}</tool_call>"


class GatedEngine(WatchedEngine):
    """Starts nothing until `count` requests are waiting together."""

    def __init__(self, inner, count):
        super().__init__(inner)
        self.count, self.waiting, self.lock = count, [], threading.Lock()

    def pass_on(self, *request):
        with self.lock:
            self.waiting.append(request)
            if len(self.waiting) == self.count:
                for waiting in self.waiting:
                    self.inner.start(*waiting)
