"""What the adapters of every framework share: their fields, their engine and their reports."""

import asyncio
import threading
import weakref
from collections.abc import Mapping
from functools import cache
from os import PathLike, fspath
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from stbon_engine import Engine, shared_engine
from stbon_engine.base import BaseEngine
from stbon_engine.errors import OptionError
from stbon_engine.model import loading
from stbon_engine.options import (
    DecodingOptions,
    LoadingOptions,
    Penalty,
    RequestOptions,
    Temperature,
    TopK,
    TopP,
    option_error,
    parse_options,
)
from stbon_engine.results import Result
from stbon_integrations.describing import identity, to_json

# pydantic takes a setting from the last base that has it, so each final class names these again.
ADAPTER_CONFIG = ConfigDict(
    extra="forbid", arbitrary_types_allowed=True, hide_input_in_errors=True, allow_inf_nan=False
)

_object_engines: weakref.WeakValueDictionary[str, Engine] = weakref.WeakValueDictionary()
_object_engines_lock = threading.Lock()


class Adapter(DecodingOptions, LoadingOptions):
    """Every decoding and loading option as a field, and one of `model_id`, `model` or `engine`."""

    model_config = ADAPTER_CONFIG

    model_id: str | None = None
    """A hub id or a folder. The weights load on the first call."""
    model: Any = Field(default=None, exclude=True, repr=False)
    """A transformers model that is already loaded. It needs `tokenizer`."""
    tokenizer: Any = Field(default=None, exclude=True, repr=False)
    engine: BaseEngine | None = Field(default=None, exclude=True, repr=False)
    trace_detail: Literal["auto", "full", "summary"] = "auto"
    """A summary has no features or branches. "auto" gives it to calls with tools, since agents
    store every turn."""

    # None leaves one to the checkpoint, and still does after a trip through JSON.
    temperature: Temperature | None = None  # type: ignore[assignment]
    top_k: TopK | None = None  # type: ignore[assignment]
    top_p: TopP | None = None  # type: ignore[assignment]
    repetition_penalty: Penalty | None = None  # type: ignore[assignment]

    max_tokens: int | None = Field(  # type: ignore[assignment]
        default=None, ge=1, validation_alias=AliasChoices("max_tokens", "max_new_tokens")
    )

    _held_engines: dict[str, BaseEngine] = PrivateAttr(default_factory=dict)

    def __init__(self, **fields: Any) -> None:
        if isinstance(fields.get("model"), str | PathLike) and "model_id" not in fields:
            fields["model_id"] = fields.pop("model")
        if isinstance(fields.get("model_id"), PathLike):
            fields["model_id"] = fspath(fields["model_id"])
        if sum(fields.get(name) is not None for name in ("model_id", "model", "engine")) != 1:
            raise OptionError("Give exactly one of model_id, model (with tokenizer) and engine.")
        if (fields.get("model") is None) != (fields.get("tokenizer") is None):
            raise OptionError("model and tokenizer must be given together.")
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise option_error(error) from None
        if self.engine is not None and (unused := self._loading.model_dump(exclude_defaults=True)):
            raise OptionError(f"The engine is already loaded, so {', '.join(unused)} cannot apply.")

    def model_post_init(self, context: Any, /) -> None:
        # Without this, pydantic's hook for private attributes would hide the framework's hook.
        super().model_post_init(context)

    @property
    def model_name(self) -> str:
        source = self.model if self.engine is None else self.engine
        name = getattr(source, "model_id", None) or getattr(source, "name_or_path", None)
        return self.model_id or name or type(source).__name__

    def get_engine(self) -> BaseEngine:
        """The engine, shared with equal adapters. The first call loads the weights."""
        if self.engine is not None:
            return self.engine
        if self.model_id is not None:
            # Held, or two adapters used in turns would each unload the other's model.
            shared = self._held_engines["by id"] = shared_engine(self.model_id, self._loading)
            return shared
        key = f"{identity(self.model)} {identity(self.tokenizer)} {self._loading.model_dump_json()}"
        with _object_engines_lock:
            engine = _object_engines.get(key)
            if engine is None or engine.closed:
                engine = Engine(model=self.model, tokenizer=self.tokenizer, **dict(self._loading))
            _object_engines[key] = self._held_engines[key] = engine
        return engine

    async def aget_engine(self) -> BaseEngine:
        return await asyncio.to_thread(self.get_engine)

    def get_context_window(self) -> int:
        """The model's own context window. It loads no weights."""
        if self.engine is not None:
            return self.engine.context_window
        if self.model_id is None:
            return loading.context_window(self.model.config)
        return _stated_window(self.model_id, self._loading.model_dump_json(), self.token)

    def encode(self, text: str) -> list[int]:
        """The model's own tokens for plain text."""
        return self.get_engine().encode(text)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        """Copy the settings and share the weights."""
        memo = {} if memo is None else memo
        for shared in (self.engine, self.model, self.tokenizer, self._held_engines):
            memo[id(shared)] = shared
        return super().__deepcopy__(memo)

    # LlamaIndex's own pair deletes what it cannot pickle, from the live object too.
    def __getstate__(self) -> dict[str, Any]:
        state = BaseModel.__getstate__(self)
        state["__dict__"] = {**state["__dict__"], "token": None}
        state["__pydantic_private__"] = {**state["__pydantic_private__"], "_held_engines": {}}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        BaseModel.__setstate__(self, state)

    @property
    def _loading(self) -> LoadingOptions:
        return parse_options(LoadingOptions, self._given(LoadingOptions))

    def _given(self, kind: type[BaseModel]) -> dict[str, Any]:
        given = self.model_fields_set & {*kind.model_fields}
        return {name: value for name in given if (value := getattr(self, name)) is not None}

    def _options(self, call: Mapping[str, Any]) -> dict[str, Any]:
        """The engine's options for a call. A bad one is refused before any weights load."""
        parsed = parse_options(RequestOptions, self._given(DecodingOptions), call)
        return {name: getattr(parsed, name) for name in parsed.model_fields_set}

    def _describe(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Everything that decides a call's answer, as JSON, for cache keys and traces."""
        settings = {name: getattr(self, name) for name in DecodingOptions.model_fields}
        settings |= {"model_name": self.model_name, "trace_detail": self.trace_detail}
        settings |= self._loading.model_dump() | dict(options)
        settings |= self._source_objects
        return {
            name: identity(value) if callable(value) else to_json(value)
            for name, value in sorted(settings.items())
        }

    @property
    def _source_objects(self) -> dict[str, str]:
        """What tells apart two adapters that have no `model_id`."""
        sources = {name: getattr(self, name) for name in ("engine", "model", "tokenizer")}
        return {f"{name}_object": identity(own) for name, own in sources.items() if own is not None}

    def _report(self, result: Result, options: Mapping[str, Any]) -> dict[str, Any]:
        """A result's metadata, as JSON."""
        usage, trace = to_json(result.usage), to_json(result.trace)
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        if self.trace_detail == "summary" or (self.trace_detail == "auto" and options.get("tools")):
            del trace["features"], trace["branches"]
        return {
            "model_name": self.model_name,
            "finish_reason": result.finish_reason,
            "usage": usage,
            "trace": trace,
        }


@cache
def _stated_window(model_id: str, loading_json: str, token: Any) -> int:
    options = LoadingOptions.model_validate_json(loading_json).model_copy(update={"token": token})
    with loading.load_errors(model_id):
        return loading.context_window(loading.load_config(model_id, options))
