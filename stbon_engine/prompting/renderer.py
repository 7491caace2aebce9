"""Text and conversations to tokens, through the model's chat template."""

import inspect
import re
import secrets
from functools import cached_property
from typing import Any

from transformers.utils.chat_template_utils import mark_control_tokens

from stbon_engine.errors import OptionError, PromptError
from stbon_engine.prompting import turns as reshape
from stbon_engine.prompting.messages import Turn, map_strings, well_formed
from stbon_engine.prompting.template_traits import TemplateTraits, probe

_TEXT_TEMPLATE = "{{ messages[0].content }}"
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n"
    "{% endfor %}Assistant:"
)
PLAIN_STOPS = [gap + role for gap in ("\n\n", "\n") for role in ("User:", "Assistant:", "System:")]
"""A model with no template has no token that ends its turn. It starts the next turn instead."""


class Renderer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.has_template = bool(tokenizer.chat_template)
        self._template = None if self.has_template else _PLAIN_TEMPLATE
        self._secret = secrets.token_hex(16)
        bare, wrapped = self.encode("a"), tokenizer.encode("a")
        self._bos: list[int] = wrapped[: wrapped.index(bare[0])] if bare else []

    @cached_property
    def traits(self) -> TemplateTraits:
        return probe(
            lambda turns, tools: self._tokenizer.apply_chat_template(
                turns, tools, chat_template=self._template, tokenize=False
            ),
            self._tokenizer.added_tokens_encoder,
        )

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(well_formed(text), add_special_tokens=False, verbose=False)

    def text(self, text: str, *, raw: bool) -> list[int]:
        """A string with no template around it. Only a raw one may hold control tokens."""
        if raw:
            return self._with_bos(self.encode(text))
        turn = {"role": "user", "content": well_formed(text)}
        return self._with_bos(self._apply([turn], None, _TEXT_TEMPLATE, {}))

    def own(self, text: str) -> str:
        """Let the control tokens in this package's own text pass where a caller's become text.

        A secret breaks them up, and `chat` takes it out again once the template has run.
        """
        return self._added_tokens.sub(lambda token: self._secret.join(token[0]), text)

    def chat(
        self,
        turns: list[Turn],
        tools: list[dict[str, Any]],
        switches: dict[str, Any],
        continued: bool = False,
    ) -> list[int]:
        if clashes := sorted(switches.keys() & self._reserved_names):
            raise OptionError(
                f"template_options takes switches of the chat template, and cannot set {clashes}."
            )
        switches = map_strings(switches, well_formed)
        template = self._template
        if any(self._secret in turn["content"] for turn in turns):
            source = self._tokenizer.get_chat_template(template, tools or None).removesuffix("\n")
            template = f"{{% filter replace('{self._secret}', '') %}}\n{source}{{% endfilter %}}"
        tokens = self._apply(self._fitted(turns), tools or None, template, switches, continued)
        return tokens if self.has_template else self._with_bos(tokens)

    def _fitted(self, turns: list[Turn]) -> list[Turn]:
        traits = self.traits
        turns = reshape.with_short_ids(turns)
        if traits.must_alternate or not traits.shows_lone_results:
            turns = reshape.lone_results_as_user(turns) if traits.shows_calls else turns
        if not traits.has_parallel_calls:
            turns = reshape.with_single_calls(turns)
        if not traits.has_late_system:
            turns = reshape.system_as_user(reshape.merged(turns, "system"), start=1)
        has_results = any(turn["role"] == "tool" for turn in turns)
        if not traits.has_system or (has_results and not traits.keeps_system_after_results):
            turns = reshape.system_as_user(turns, start=0)
        if traits.must_alternate:
            turns = reshape.alternating(turns)
        if traits.needs_user:
            turns = reshape.with_user(turns)
        if not traits.has_text_before_calls:
            turns = reshape.text_as_reasoning(turns)
        if traits.needs_text_arguments:
            turns = reshape.with_text_arguments(turns)
        return reshape.with_content_parts(turns) if traits.needs_content_parts else turns

    def _apply(
        self,
        turns: list[Turn],
        tools: Any,
        template: str | None,
        switches: dict[str, Any],
        continued: bool = False,
    ) -> list[int]:
        # transformers sanitizes values only, and argument and property names are keys.
        turns, tools, switches = map_strings([turns, tools, switches], self._mark, keys_only=True)
        try:
            return self._tokenizer.apply_chat_template(
                turns,
                tools,
                chat_template=template,
                add_generation_prompt=not continued,
                continue_final_message=continued,
                sanitize_control_tokens=True,
                return_dict=False,
                **switches,
            )
        except Exception as error:
            raise PromptError(f"The model's chat template refused the prompt: {error}") from error

    def _mark(self, key: str) -> str:
        return mark_control_tokens(key, self._added_tokens)

    def _with_bos(self, tokens: list[int]) -> list[int]:
        if tokens[: len(self._bos)] != self._bos:
            tokens = self._bos + tokens
        if tokens:
            return tokens
        for start in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if start is not None:
                return [start]
        raise PromptError("The prompt is empty, and the tokenizer has no token to start from.")

    @cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        tokens = [token.content for token in self._tokenizer.added_tokens_decoder.values()]
        tokens = sorted((token for token in tokens if not token.isspace()), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    @cached_property
    def _reserved_names(self) -> set[str]:
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {
            "self",
            "messages",
            "conversations",
            *arguments,
            *self._tokenizer.special_tokens_map,
        }
