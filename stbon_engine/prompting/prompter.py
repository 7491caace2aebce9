"""Turns a request into its tokens, its grammar and the readers of its reply."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stbon_engine.base import Prompt
from stbon_engine.errors import ContextWindowError, ModelLoadError
from stbon_engine.options import RequestOptions
from stbon_engine.parsing import BranchText, ReplyParser
from stbon_engine.parsing.branch_text import ThinkingBudget
from stbon_engine.parsing.detokenizer import Detokenizer
from stbon_engine.parsing.formats import (
    THINK,
    ReplyFormat,
    ThinkingFormat,
)
from stbon_engine.parsing.marker_parser import MarkerParser
from stbon_engine.parsing.reply_parser import CallableTools
from stbon_engine.parsing.template_parser import ResponseTemplate, TemplateParser
from stbon_engine.prompting.compiler import GrammarCompiler
from stbon_engine.prompting.composer import Composed, Composer
from stbon_engine.prompting.matcher import Matcher
from stbon_engine.prompting.renderer import PLAIN_STOPS, Renderer
from stbon_engine.prompting.thinking import (
    DEFAULT_THINKING_TOKENS,
    closing_text,
    find_thinking,
    thinking_tokens,
)

_PROMPT_END_TOKENS = 32


@dataclass(frozen=True)
class PreparedPrompt:
    token_ids: list[int]
    matcher: Matcher | None
    """The start state of the reply's grammar, to be copied for each branch."""
    new_text: Callable[[], BranchText]
    parser: ReplyParser


class Prompter:
    """Safe from any thread. `vocab_size` is the width of the logits."""

    def __init__(
        self, tokenizer: Any, *, context_window: int, eos_ids: frozenset[int], vocab_size: int
    ) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ModelLoadError(
                f"{type(tokenizer).__name__} is not supported: the tokenizer must be one of the "
                "`tokenizers` library, as loaded from a tokenizer.json."
            )
        self._tokenizer = tokenizer
        self._context_window = context_window
        self._eos_ids = eos_ids
        self._renderer = Renderer(tokenizer)
        self._composer = Composer(self._renderer, context_window)
        self._compiler = GrammarCompiler(tokenizer, eos_ids, vocab_size)
        self._added = tokenizer.added_tokens_decoder
        self._anchor = self.encode("a")

    @property
    def thinks(self) -> bool:
        return self._thinking is not None

    def encode(self, text: str) -> list[int]:
        return self._renderer.encode(text)

    def count_tokens(self, prompt: Prompt, options: RequestOptions) -> int:
        return len(self._compose(prompt, options).tokens)

    def with_room_to_think(self, options: RequestOptions) -> RequestOptions:
        """Unless `max_tokens` is given, a model's thinking comes on top of the default."""
        if "max_tokens" in options.model_fields_set or not self._thinking:
            return options
        greeting = [{"role": "user", "content": "Hello"}]
        tokens = self._renderer.chat(greeting, [], options.template_options or {})
        if not options.raw and _ends_with(self._end_of(tokens), self._thinking.close):
            return options
        budget = options.thinking_budget
        room = DEFAULT_THINKING_TOKENS if budget is None else budget
        return options.model_copy(update={"max_tokens": options.max_tokens + room})

    def prepare(self, prompt: Prompt, options: RequestOptions) -> PreparedPrompt:
        tokens, form, calls, as_is, begun = self._compose(prompt, options)
        if len(tokens) >= self._context_window:
            raise ContextWindowError(
                f"The prompt has {len(tokens)} tokens, which leaves no room for an answer in the "
                f"model's context window of {self._context_window} tokens."
            )
        plain_chat = not as_is and not self._renderer.has_template
        prompt_end, thinking = self._end_of(tokens), self._thinking or THINK
        starts_thinking = _ends_with(prompt_end, thinking.open) or (
            begun.lstrip().startswith(thinking.open) and thinking.close not in begun
        )
        starts_answering = bool(begun) and not starts_thinking
        reply = ReplyFormat(
            thinking=thinking,
            starts_thinking=starts_thinking,
            starts_answering=starts_answering,
            calls=None if calls and calls.leads and starts_answering else calls,
            json_answer=form.schema is not None,
            trim_start=plain_chat and not begun,
        )
        matcher = None
        budget: ThinkingBudget | None = self._budget(reply, options, len(tokens))
        if reply.calls or reply.json_answer:
            has_thought = starts_answering or _ends_with(prompt_end, thinking.close)
            may_think = bool(self._thinking) and not has_thought
            matcher = self._compiler.matcher(form, reply, may_think)
            # The closing must never be forced where the grammar knows of no block to close.
            budget = budget if may_think or starts_thinking else None

        tools = CallableTools(form.callable, form.parallel)
        parser: ReplyParser = MarkerParser(reply, tools)
        markers, template = reply.markers, self._response_template
        is_free = not (matcher or calls)
        if template and is_free and (form.tools or not (as_is or self._renderer.traits.calls)):
            parser = TemplateParser(reply, tools, template, template.prefill(prompt_end))
            markers = template.markers
        stops = (options.stop or []) + (PLAIN_STOPS if plain_chat else [])
        hidden = {
            index
            for index, token in self._added.items()
            if token.special and token.content not in markers and token.content not in stops
        }
        mid_text = bool(begun) or (as_is and bool(prompt) and not reply.json_answer)
        backend = self._tokenizer.backend_tokenizer

        def new_text() -> BranchText:
            detokenizer = Detokenizer(backend, hidden, self._anchor, mid_text)
            return BranchText(detokenizer, stops, reply, budget)

        return PreparedPrompt(tokens, matcher, new_text, parser)

    def _end_of(self, tokens: list[int]) -> str:
        return self._tokenizer.backend_tokenizer.decode(tokens[-_PROMPT_END_TOKENS:], False)

    def _budget(
        self, reply: ReplyFormat, options: RequestOptions, prompt_length: int
    ) -> ThinkingBudget:
        closing = self.encode(closing_text(reply.thinking, may_call=bool(reply.calls)))
        limit = min(options.max_tokens, self._context_window - prompt_length)
        return ThinkingBudget(
            thinking_tokens(options.thinking_budget, limit, len(closing)), closing
        )

    def _compose(self, prompt: Prompt, options: RequestOptions) -> Composed:
        return self._composer.compose(prompt, options, self._response_template)

    @cached_property
    def _response_template(self) -> ResponseTemplate | None:
        if not self._tokenizer.response_template:
            return None
        eos_texts = [self._added[i].content for i in self._eos_ids if i in self._added]
        return ResponseTemplate(self._tokenizer.response_template, eos_texts)

    @cached_property
    def _thinking(self) -> ThinkingFormat | None:
        """The markers of the model's thinking, if it is a model that thinks."""
        added = [token.content for token in self._added.values()]
        known = find_thinking(f"{self._tokenizer.chat_template} {added}")
        shipped = self._response_template.thinking if self._response_template else None
        return known if known and self._renderer.traits.calls else shipped or known


def _ends_with(text: str, marker: str) -> bool:
    return text.rstrip().endswith(marker.rstrip())
