"""Turns a request into its tokens, its grammar and the readers of its reply."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stbon_engine.base import Prompt
from stbon_engine.errors import ContextWindowError, ModelLoadError, PromptError
from stbon_engine.options import RequestOptions
from stbon_engine.parsing import BranchText, ReplyParser
from stbon_engine.parsing.detokenizer import Detokenizer
from stbon_engine.parsing.formats import (
    SMOLLM2,
    THINK,
    THINKING_FORMATS,
    CallFormat,
    ReplyFormat,
    ThinkingFormat,
)
from stbon_engine.parsing.marker_parser import MarkerParser
from stbon_engine.parsing.template_parser import ResponseTemplate, TemplateParser
from stbon_engine.prompting import instructions, limits
from stbon_engine.prompting.compiler import GrammarCompiler
from stbon_engine.prompting.matcher import Matcher
from stbon_engine.prompting.messages import read_messages
from stbon_engine.prompting.renderer import PLAIN_STOPS, Renderer
from stbon_engine.prompting.schemas import AnswerForm, read_form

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
        self._compiler = GrammarCompiler(tokenizer, eos_ids, vocab_size)
        self._added = tokenizer.added_tokens_decoder
        self._anchor = self.encode("a")

    def encode(self, text: str) -> list[int]:
        return self._renderer.encode(text)

    def count_tokens(self, prompt: Prompt, options: RequestOptions) -> int:
        return len(self._render(prompt, options, read_form(options)))

    def prepare(self, prompt: Prompt, options: RequestOptions) -> PreparedPrompt:
        form = read_form(options)
        tokens = self._render(prompt, options, form)
        if len(tokens) >= self._context_window:
            raise ContextWindowError(
                f"The prompt has {len(tokens)} tokens, which leaves no room for an answer in the "
                f"model's context window of {self._context_window} tokens."
            )
        as_is = self._is_sent_as_is(prompt, options, form)
        plain_chat = not as_is and not self._renderer.has_template
        backend = self._tokenizer.backend_tokenizer
        prompt_end = backend.decode(tokens[-_PROMPT_END_TOKENS:], skip_special_tokens=False)
        thinking = self._thinking or THINK
        reply = ReplyFormat(
            thinking=thinking,
            starts_thinking=prompt_end.rstrip().endswith(thinking.open.rstrip()),
            calls=self._call_format(form),
            tool_names=frozenset(form.callable),
            parallel_calls=form.parallel,
            json_answer=form.schema is not None,
            trim_start=plain_chat,
        )
        matcher = None
        if reply.calls or reply.json_answer:
            has_thought = prompt_end.rstrip().endswith(thinking.close.rstrip())
            matcher = self._compiler.matcher(form, reply, bool(self._thinking) and not has_thought)

        parser: ReplyParser = MarkerParser(reply)
        markers, template = reply.markers, self._response_template
        if template and not matcher and (form.tools or not (as_is or self._renderer.traits.calls)):
            parser = TemplateParser(reply, template, form.tools, template.prefill(prompt_end))
            markers = template.markers
        stops = (options.stop or []) + (PLAIN_STOPS if plain_chat else [])
        hidden = {
            index
            for index, token in self._added.items()
            if token.special and token.content not in markers and token.content not in stops
        }
        mid_text = as_is and bool(prompt) and not reply.json_answer

        def new_text() -> BranchText:
            return BranchText(Detokenizer(backend, hidden, self._anchor, mid_text), stops, reply)

        return PreparedPrompt(tokens, matcher, new_text, parser)

    def _render(self, prompt: Prompt, options: RequestOptions, form: AnswerForm) -> list[int]:
        switches = options.template_options or {}
        self._check_size(prompt, switches)
        if isinstance(prompt, str):
            if self._is_sent_as_is(prompt, options, form):
                return self._renderer.text(prompt, raw=options.raw)
            prompt = [{"role": "user", "content": prompt}]
        turns, tools = read_messages(prompt), form.tools
        if tools:
            as_text = self._call_format(form) == SMOLLM2
        else:
            as_text = not self._renderer.traits.shows_calls_without_tools
        if as_text:
            turns, tools = instructions.with_tools_as_text(turns, form), []
        if form.schema is not None:
            turns = instructions.with_schema(turns, form.schema, in_agent=bool(form.tools))
        return self._renderer.chat(turns, tools, switches)

    def _check_size(self, prompt: Prompt, switches: dict[str, Any]) -> None:
        limit = limits.prompt_limit(self._context_window)
        try:
            limits.measure(switches, limit - limits.measure(prompt, limit))
        except limits.TooLargeError:
            raise ContextWindowError(
                f"The prompt is longer than the limit of {limit:,} characters. The model's "
                f"context window is {self._context_window} tokens."
            ) from None
        except limits.TooDeepError:
            raise PromptError(
                f"The prompt is nested deeper than the limit of {limits.MAX_DEPTH} levels."
            ) from None

    def _is_sent_as_is(self, prompt: Prompt, options: RequestOptions, form: AnswerForm) -> bool:
        needs_turns = self._renderer.has_template or form.tools or form.schema is not None
        return isinstance(prompt, str) and (options.raw or not needs_turns)

    def _call_format(self, form: AnswerForm) -> CallFormat | None:
        """None if there are no tools, or if the tokenizer's response template reads the calls."""
        if not form.tools:
            return None
        traits, template = self._renderer.traits, self._response_template
        # A response template can read its format, but gives no grammar to force it with.
        unforced = not form.must_call and form.schema is None
        if traits.shows_tools and template and template.parses_calls and unforced:
            return traits.calls
        return traits.calls or SMOLLM2

    @cached_property
    def _response_template(self) -> ResponseTemplate | None:
        if not self._tokenizer.response_template:
            return None
        eos_texts = [self._added[i].content for i in self._eos_ids if i in self._added]
        return ResponseTemplate(self._tokenizer.response_template, eos_texts)

    @cached_property
    def _thinking(self) -> ThinkingFormat | None:
        """The markers of the model's thinking, if it is a model that thinks."""
        if self._response_template and self._response_template.thinking:
            return self._response_template.thinking
        known = str(self._tokenizer.chat_template) + str([t.content for t in self._added.values()])
        return next((f for f in THINKING_FORMATS if f.open in known or f.close in known), None)
