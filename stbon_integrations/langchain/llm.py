"""The model that returns a string."""

import hashlib
import json
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Self

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseLLM, LanguageModelInput
from langchain_core.language_models.chat_models import agenerate_from_stream, generate_from_stream
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.prompt_values import ChatPromptValue, PromptValue
from pydantic import PrivateAttr

from stbon_engine.base import Prompt
from stbon_engine.errors import OptionError
from stbon_integrations.adapter import ADAPTER_CONFIG
from stbon_integrations.batching import run_blocking, run_together
from stbon_integrations.langchain.base import LangChainAdapter
from stbon_integrations.langchain.messages import to_engine_messages
from stbon_integrations.translation import as_prompt

_RUN_ARGUMENTS = {"callbacks", "tags", "metadata", "run_name", "run_id"}


class _FlatChat(str):
    """BaseLLM passes only strings along. This one keeps the turns that it was flattened from."""

    turns: list[dict[str, Any]]


class _ChatPrompt(ChatPromptValue):
    def to_string(self) -> str:
        text = _FlatChat(super().to_string())
        text.turns = to_engine_messages(self.messages)
        return text


class STBoNLLM(LangChainAdapter, BaseLLM):
    """Best-of-N text from a local model: `STBoNLLM(model_id=...)`.

    Decoding options go on the constructor or on a call; loading options on the constructor.
    Its generations carry a message, because LangChain's usage callbacks read only those.
    """

    model_config = ADAPTER_CONFIG

    _call_params: dict[str, Any] | None = PrivateAttr(default=None)

    def generate_prompt(self, prompts: list[PromptValue], *args: Any, **kwargs: Any) -> LLMResult:
        return super().generate_prompt(list(map(self._convert_input, prompts)), *args, **kwargs)

    async def agenerate_prompt(
        self, prompts: list[PromptValue], *args: Any, **kwargs: Any
    ) -> LLMResult:
        prompts = list(map(self._convert_input, prompts))
        return await super().agenerate_prompt(prompts, *args, **kwargs)

    def generate(self, prompts: list[str], *args: Any, **kwargs: Any) -> LLMResult:
        return BaseLLM.generate(self._for_call(prompts, kwargs), prompts, *args, **kwargs)

    async def agenerate(self, prompts: list[str], *args: Any, **kwargs: Any) -> LLMResult:
        return await BaseLLM.agenerate(self._for_call(prompts, kwargs), prompts, *args, **kwargs)

    def _for_call(self, prompts: list[str], kwargs: Mapping[str, Any]) -> Self:
        """A copy whose cache key has the call's options and roles. BaseLLM leaves both out."""
        call = {name: value for name, value in kwargs.items() if name not in _RUN_ARGUMENTS}
        params = self._describe(self._call_options(call.pop("stop", None), call))
        turns = [getattr(prompt, "turns", None) for prompt in prompts]
        if any(turns):
            params["turns"] = hashlib.sha256(json.dumps(turns, default=repr).encode()).hexdigest()
        copy = self.model_copy()
        copy._call_params = params
        return copy

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return self._call_params or self._describe({})

    def _convert_input(self, model_input: LanguageModelInput) -> PromptValue:
        prompt = super()._convert_input(model_input)
        if isinstance(prompt, ChatPromptValue):
            return _ChatPrompt(messages=prompt.messages)
        return prompt

    def _request(
        self, prompt: str, stop: list[str] | None, kwargs: Mapping[str, Any]
    ) -> tuple[Prompt, dict[str, Any]]:
        options = self._call_options(stop, kwargs)
        if options.get("tools"):
            raise OptionError("A string cannot hold tool calls. Use ChatSTBoN for tools.")
        if isinstance(prompt, _FlatChat):
            return as_prompt(prompt.turns, options), options
        return prompt, options

    def _generate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        if len(prompts) != 1:
            return run_blocking(partial(self._agenerate, prompts, stop, **kwargs))
        if self.streaming:
            stream = self._stream(prompts[0], stop, run_manager, **kwargs)
            return self._result(generate_from_stream(stream).generations)
        return self._result([self._answer(*self._request(prompts[0], stop, kwargs))])

    async def _agenerate(
        self,
        prompts: list[str],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        if self.streaming and len(prompts) == 1:
            stream = self._astream(prompts[0], stop, run_manager, **kwargs)
            return self._result((await agenerate_from_stream(stream)).generations)
        calls = [partial(self._aanswer, *self._request(text, stop, kwargs)) for text in prompts]
        return self._result(await run_together(calls))

    def _stream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[Any]:
        with closing(self._pieces(*self._request(prompt, stop, kwargs))) as pieces:
            for piece in pieces:
                if run_manager:
                    run_manager.on_llm_new_token(piece.text, chunk=piece)
                yield piece

    async def _astream(
        self,
        prompt: str,
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[Any]:
        async with aclosing(self._apieces(*self._request(prompt, stop, kwargs))) as pieces:
            async for piece in pieces:
                if run_manager:
                    await run_manager.on_llm_new_token(piece.text, chunk=piece)
                yield piece

    def _result(self, generations: list[ChatGeneration]) -> LLMResult:
        usage: Counter[str] = Counter()
        for generation in generations:
            generation.generation_info = generation.message.response_metadata
            usage.update(generation.generation_info["usage"])
        return LLMResult(
            generations=[[generation] for generation in generations],
            llm_output={"model_name": self.model_name, "token_usage": dict(usage)},
        )
