"""Turns a request into its tokens, its grammar and the readers of its reply."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from stbon_engine.base import Prompt
from stbon_engine.errors import ContextWindowError, ModelLoadError, PromptError
from stbon_engine.options import RequestOptions
from stbon_engine.parsing import BranchText, ReplyParser
from stbon_engine.parsing.branch_text import ThinkingBudget
from stbon_engine.parsing.detokenizer import Detokenizer
from stbon_engine.parsing.formats import (
    SMOLLM2,
    THINK,
    CallFormat,
    ReplyFormat,
    ThinkingFormat,
)
from stbon_engine.parsing.marker_parser import MarkerParser
from stbon_engine.parsing.reply_parser import CallableTools
from stbon_engine.parsing.template_parser import ResponseTemplate, TemplateParser
from stbon_engine.prompting import instructions, limits
from stbon_engine.prompting.compiler import GrammarCompiler
from stbon_engine.prompting.matcher import Matcher
from stbon_engine.prompting.messages import Turn, read_messages
from stbon_engine.prompting.renderer import PLAIN_STOPS, Renderer
from stbon_engine.prompting.schemas import AnswerForm, read_form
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


class _Rendered(NamedTuple):
    tokens: list[int]
    form: AnswerForm
    as_is: bool
    """It is a string with no template around it."""
    begun: str = ""
    """The text of the last message, if the reply continues it."""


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
        return len(self._render(prompt, options).tokens)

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
        tokens, form, as_is, begun = self._render(prompt, options)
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
        calls = self._call_format(form)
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
        if template and not (matcher or calls) and (form.tools or not (as_is or self._own_calls)):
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

    def _render(self, prompt: Prompt, options: RequestOptions) -> _Rendered:
        form, switches = read_form(options), options.template_options or {}
        self._check_size(prompt, switches)
        if isinstance(prompt, str):
            needs_turns = self._renderer.has_template or form.tools or form.schema is not None
            if options.raw or not needs_turns:
                return _Rendered(self._renderer.text(prompt, raw=options.raw), form, as_is=True)
            prompt = [{"role": "user", "content": prompt}]
        turns = read_messages(prompt)
        # JSON and forced calls are whole replies, so they start a turn of their own.
        may_continue = options.continue_final_message and form.schema is None and not form.must_call
        last, begun = turns[-1], ""
        if may_continue and last["role"] == "assistant" and "tool_calls" not in last:
            begun = last["content"]
            if not begun and len(turns) > 1:
                turns = turns[:-1]
        calls = self._call_format(form) if form.tools else self._own_calls
        if form.must_call and calls is not self._own_calls:
            form = instructions.without_stuck_tools(turns, form)
        turns, tools = self._with_tools(turns, form, calls)
        if form.schema is not None:
            turns = instructions.with_schema(turns, form.schema, in_agent=bool(form.tools))
        tokens = self._renderer.chat(turns, tools, switches, continued=bool(begun))
        return _Rendered(tokens, form, as_is=False, begun=begun)

    def _with_tools(
        self, turns: list[Turn], form: AnswerForm, calls: CallFormat | None
    ) -> tuple[list[Turn], list[dict[str, Any]]]:
        """The turns with whatever the template would leave out, and the tools to hand it."""
        traits, own = self._renderer.traits, self._renderer.own
        shows_calls = traits.shows_calls if form.tools else traits.shows_calls_without_tools
        if calls is not traits.calls or not (calls or shows_calls):
            return instructions.with_tools_as_text(turns, form, own), []
        if calls and not shows_calls:
            turns = instructions.with_calls_as_text(turns, calls, own)
            if traits.shows_calls or not traits.shows_results:
                turns = instructions.with_results_as_text(turns)
        if calls and form.tools and not traits.shows_tools:
            return instructions.with_tool_list(turns, form, calls, own), []
        return turns, form.tools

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

    @property
    def _own_calls(self) -> CallFormat | None:
        return self._renderer.traits.calls

    def _call_format(self, form: AnswerForm) -> CallFormat | None:
        """None if there are no tools, or if the tokenizer's response template reads the calls."""
        if not form.tools:
            return None
        traits, template = self._renderer.traits, self._response_template
        # A response template can read its format, but gives no grammar to force it with.
        unforced = not form.must_call and form.schema is None
        readable = traits.shows_tools and traits.shows_calls and template and template.parses_calls
        return traits.calls or (None if readable and unforced else SMOLLM2)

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
        return known if known and self._own_calls else shipped or known


def _ends_with(text: str, marker: str) -> bool:
    return text.rstrip().endswith(marker.rstrip())
