"""Compiles grammars for one tokenizer, and keeps the recent ones."""

import re
import threading
from collections import OrderedDict
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.hf import from_tokenizer

from stbon_engine.errors import GenerationError, SchemaError
from stbon_engine.parsing.formats import ReplyFormat
from stbon_engine.prompting.grammar import GrammarWriter
from stbon_engine.prompting.lark import json_rule
from stbon_engine.prompting.matcher import Matcher
from stbon_engine.prompting.schemas import AnswerForm, narrowed

_CACHED_GRAMMARS = 32
_NOISE = re.compile(r"^at \S+ |failed to compile JSON schema: |\n( +\d+ \||<non-verbose)(?s:.*)")


class GrammarCompiler:
    def __init__(self, tokenizer: Any, eos_ids: frozenset[int], vocab_size: int) -> None:
        self._tokenizer, self._eos_ids, self._vocab_size = tokenizer, eos_ids, vocab_size
        self._lock = threading.Lock()
        self._vocabulary: tuple[LLTokenizer, dict[str, int]] | None = None
        self._cache: OrderedDict[str, Matcher] = OrderedDict()

    def matcher(self, form: AnswerForm, reply: ReplyFormat, may_think: bool) -> Matcher:
        vocabulary, special = self._load_vocabulary()
        try:
            grammar = GrammarWriter(form, reply, may_think, special).write()
        except (AttributeError, LookupError, TypeError, RecursionError) as error:
            # A malformed schema can raise any of these, and llguidance names its fault better.
            raise self._blame(form, vocabulary) or SchemaError(
                f"The schemas cannot be enforced in this model's format of calls: {error!r:.200}"
            ) from None
        with self._lock:
            if grammar in self._cache:
                self._cache.move_to_end(grammar)
                return self._cache[grammar].copy()
        try:
            matcher = self._compile(grammar, vocabulary)
        except SchemaError as error:
            raise self._blame(form, vocabulary) or SchemaError(
                f"The schemas cannot be enforced together: {error}"
            ) from None
        with self._lock:
            self._cache[grammar] = matcher
            if len(self._cache) > _CACHED_GRAMMARS:
                self._cache.popitem(last=False)
            return matcher.copy()

    def _compile(self, grammar: str, vocabulary: LLTokenizer) -> Matcher:
        limits = LLParserLimits(verbose_errors=False)
        inner = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        matcher = Matcher(inner, self._vocab_size, self._eos_ids)
        try:
            # Every copy starts with this mask, and with the lexer states that it took.
            matcher.allowed()
        except GenerationError:
            cause = _NOISE.sub("", inner.get_error()).replace("NoExtensionBias", "no value fits it")
            raise SchemaError(f"{cause:.500}") from None
        return matcher

    def _blame(self, form: AnswerForm, vocabulary: LLTokenizer) -> SchemaError | None:
        """Find the schema that fails on its own."""
        schemas = {f"The schema of tool {name!r}": schema for name, schema in form.callable.items()}
        if form.schema is not None:
            schemas["response_schema"] = form.schema
        for label, schema in schemas.items():
            try:
                self._compile(f"start: {json_rule(narrowed(schema))}", vocabulary)
            except SchemaError as error:
                return SchemaError(f"{label} cannot be enforced: {error}")
        return None

    def _load_vocabulary(self) -> tuple[LLTokenizer, dict[str, int]]:
        with self._lock:
            if self._vocabulary is None:
                size = max(self._vocab_size, max(self._tokenizer.get_vocab().values()) + 1)
                try:
                    vocabulary = from_tokenizer(
                        self._tokenizer, size, sorted(self._eos_ids) or None
                    )
                except ValueError as error:
                    raise SchemaError(
                        f"Tools and schemas do not work with this model's tokenizer: {error}"
                    ) from error
                added = self._tokenizer.added_tokens_decoder.items()
                special = {t.content: i for i, t in added if vocabulary.is_special_token(i)}
                self._vocabulary = vocabulary, special
            return self._vocabulary
