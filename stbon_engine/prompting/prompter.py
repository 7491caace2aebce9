from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stbon_engine.base import Prompt
from stbon_engine.errors import ContextWindowError
from stbon_engine.options import RequestOptions
from stbon_engine.parsing import BranchText, ReplyParser
from stbon_engine.prompting.matcher import Matcher


@dataclass(frozen=True)
class PreparedPrompt:
    token_ids: list[int]
    matcher: Matcher | None
    new_text: Callable[[], BranchText]
    parser: ReplyParser


class Prompter:
    def __init__(
        self, tokenizer: Any, *, context_window: int, eos_ids: frozenset[int], vocab_size: int
    ) -> None:
        self._tokenizer, self._context_window = tokenizer, context_window

    def prepare(self, prompt: Prompt, options: RequestOptions) -> PreparedPrompt:
        ids = self._render(prompt, options)
        if len(ids) >= self._context_window:
            raise ContextWindowError(
                f"The prompt has {len(ids)} tokens and the context window {self._context_window}."
            )
        backend = self._tokenizer.backend_tokenizer
        return PreparedPrompt(
            ids, None, lambda: BranchText(backend, options.stop or []), ReplyParser()
        )

    def count_tokens(self, prompt: Prompt, options: RequestOptions) -> int:
        return len(self._render(prompt, options))

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _render(self, prompt: Prompt, options: RequestOptions) -> list[int]:
        if isinstance(prompt, str):
            if options.raw or not self._tokenizer.chat_template:
                return self._tokenizer.encode(prompt)
            prompt = [{"role": "user", "content": prompt}]
        return self._tokenizer.apply_chat_template(
            list(prompt), add_generation_prompt=True, return_dict=False
        )
