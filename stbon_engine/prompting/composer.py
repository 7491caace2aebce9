"""Decides what the model reads: the turns of a prompt, and what its options add to them."""

from typing import Any, NamedTuple

from stbon_engine.base import Prompt
from stbon_engine.errors import ContextWindowError, PromptError
from stbon_engine.options import RequestOptions
from stbon_engine.parsing.formats import (
    SMOLLM2,
    CallFormat,
)
from stbon_engine.parsing.template_parser import ResponseTemplate
from stbon_engine.prompting import instructions, limits
from stbon_engine.prompting.messages import Turn, read_messages
from stbon_engine.prompting.renderer import Renderer
from stbon_engine.prompting.schemas import AnswerForm, read_form


class Composed(NamedTuple):
    tokens: list[int]
    form: AnswerForm
    calls: CallFormat | None
    """The format in which the model was asked to call."""
    as_is: bool
    """It is a string with no template around it."""
    begun: str = ""
    """The text of the last message, if the reply continues it."""


class Composer:
    def __init__(self, renderer: Renderer, context_window: int) -> None:
        self._renderer, self._context_window = renderer, context_window

    def compose(
        self, prompt: Prompt, options: RequestOptions, template: ResponseTemplate | None
    ) -> Composed:
        form, switches = read_form(options), options.template_options or {}
        self._check_size(prompt, switches)
        calls = self._call_format(form, template)
        if isinstance(prompt, str):
            needs_turns = self._renderer.has_template or form.tools or form.schema is not None
            if options.raw or not needs_turns:
                return Composed(
                    self._renderer.text(prompt, raw=options.raw), form, calls, as_is=True
                )
            prompt = [{"role": "user", "content": prompt}]
        turns = read_messages(prompt)
        # JSON and forced calls are whole replies, so they start a turn of their own.
        may_continue = options.continue_final_message and form.schema is None and not form.must_call
        last, begun = turns[-1], ""
        if may_continue and last["role"] == "assistant" and "tool_calls" not in last:
            begun = last["content"]
            if not begun and len(turns) > 1:
                turns = turns[:-1]
        own_calls = self._renderer.traits.calls
        if form.must_call and own_calls is None:
            form = instructions.without_stuck_tools(turns, form)
        turns, tools = self._with_tools(turns, form, calls if form.tools else own_calls)
        if form.schema is not None:
            turns = instructions.with_schema(turns, form.schema, in_agent=bool(form.tools))
        tokens = self._renderer.chat(turns, tools, switches, continued=bool(begun))
        return Composed(tokens, form, calls, as_is=False, begun=begun)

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

    def _call_format(
        self, form: AnswerForm, template: ResponseTemplate | None
    ) -> CallFormat | None:
        """None if there are no tools, or if the tokenizer's response template reads the calls."""
        if not form.tools:
            return None
        traits = self._renderer.traits
        # A response template can read its format, but gives no grammar to force it with.
        unforced = not form.must_call and form.schema is None
        readable = traits.shows_tools and traits.shows_calls and template and template.parses_calls
        return traits.calls or (None if readable and unforced else SMOLLM2)
