"""What the chat model and the string model share: engine calls, batches and token counts."""

from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager
from functools import partial
from typing import Any

from langchain_core.exceptions import ContextOverflowError
from langchain_core.language_models import BaseLanguageModel, LangSmithParams, LanguageModelInput
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk
from langchain_core.runnables import RunnableConfig, get_config_list
from langchain_core.utils.function_calling import convert_to_openai_tool

from stbon_engine.base import Prompt
from stbon_engine.errors import ContextWindowError
from stbon_engine.results import Chunk, Result
from stbon_integrations.adapter import ADAPTER_CONFIG, Adapter
from stbon_integrations.batching import run_blocking, run_together
from stbon_integrations.langchain.messages import (
    closing_chunks,
    text_chunks,
    to_engine_messages,
    to_message,
)
from stbon_integrations.langchain.structured import response_schema
from stbon_integrations.translation import as_prompt, tool_choice_option


class ContextWindowOverflowError(ContextWindowError, ContextOverflowError):
    """The engine's error, under the name that LangChain's middleware catches too."""


class LangChainAdapter(Adapter, BaseLanguageModel[Any]):
    model_config = ADAPTER_CONFIG

    streaming: bool = False
    """Send each piece of text to the callbacks during `invoke` too."""

    def batch(
        self,
        inputs: list[LanguageModelInput],
        config: RunnableConfig | list[RunnableConfig] | None = None,
        **kwargs: Any,
    ) -> list[Any]:
        """As `abatch`. LangChain's own would run only as many as its thread pool has threads."""
        return run_blocking(partial(self.abatch, inputs, config, **kwargs))

    async def abatch(
        self,
        inputs: list[LanguageModelInput],
        config: RunnableConfig | list[RunnableConfig] | None = None,
        *,
        return_exceptions: bool = False,
        **kwargs: Any,
    ) -> list[Any]:
        """Answer the inputs together, each as a run of its own. `progress=True` shows a bar."""
        if isinstance(inputs, str):
            raise TypeError("batch takes a list of inputs, not one string.")
        progress = bool(kwargs.pop("progress", False))
        configs = get_config_list(config, len(inputs))
        return await run_together(
            [partial(self.ainvoke, *call, **kwargs) for call in zip(inputs, configs, strict=True)],
            return_exceptions=return_exceptions,
            progress=progress,
            limit=configs[0].get("max_concurrency") if configs else None,
        )

    def get_token_ids(self, text: str) -> list[int]:
        return (self.custom_get_token_ids or self.encode)(text)

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None
    ) -> int:
        """The length of the prompt as the model reads it, template and tools included."""
        if not messages:
            return 0
        prompt, options = self._chat_request(messages, None, {"tools": tools})
        return self.get_engine().count_tokens(prompt, **options)

    @property
    def _llm_type(self) -> str:
        return "stbon"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return self._describe({})

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        if "max_new_tokens" in kwargs:
            kwargs["max_tokens"] = kwargs["max_new_tokens"]
        params = super()._get_ls_params(stop=stop or self.stop, **kwargs)
        params["ls_provider"] = "stbon"
        return params

    def _call_options(self, stop: list[str] | None, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """LangChain's names and forms for a call's options, as the engine's."""
        call = dict(kwargs)
        call.pop("stream", None)
        if stop is not None:
            call["stop"] = stop
        if tools := call.pop("tools", None):
            call["tools"] = [convert_to_openai_tool(tool) for tool in tools]
        if "tool_choice" in call:
            call["tool_choice"] = tool_choice_option(call["tool_choice"])
        if call.get("parallel_tool_calls", True) is None:
            del call["parallel_tool_calls"]
        if (response_format := call.pop("response_format", None)) is not None:
            call["response_schema"] = response_schema(response_format)
        return self._options(call)

    def _chat_request(
        self, messages: list[BaseMessage], stop: list[str] | None, kwargs: Mapping[str, Any]
    ) -> tuple[Prompt, dict[str, Any]]:
        options = self._call_options(stop, kwargs)
        return as_prompt(to_engine_messages(messages), options), options

    def _answer(self, prompt: Prompt, options: dict[str, Any]) -> ChatGeneration:
        with _overflow_for_langchain():
            return self._generation(self.get_engine().generate(prompt, **options), options)

    async def _aanswer(self, prompt: Prompt, options: dict[str, Any]) -> ChatGeneration:
        engine = await self.aget_engine()
        with _overflow_for_langchain():
            return self._generation(await engine.agenerate(prompt, **options), options)

    def _pieces(self, prompt: Prompt, options: dict[str, Any]) -> Generator[ChatGenerationChunk]:
        stream = self.get_engine().stream(prompt, **options)
        with _overflow_for_langchain(), closing(stream):
            for chunk in stream:
                yield from self._generation_chunks(chunk, options)

    async def _apieces(
        self, prompt: Prompt, options: dict[str, Any]
    ) -> AsyncGenerator[ChatGenerationChunk]:
        engine = await self.aget_engine()
        with _overflow_for_langchain():
            async with aclosing(engine.astream(prompt, **options)) as stream:
                async for chunk in stream:
                    for piece in self._generation_chunks(chunk, options):
                        yield piece

    def _generation(self, result: Result, options: dict[str, Any]) -> ChatGeneration:
        return ChatGeneration(message=to_message(result, self._report(result, options)))

    def _generation_chunks(
        self, chunk: Chunk, options: dict[str, Any]
    ) -> list[ChatGenerationChunk]:
        messages = list(text_chunks(chunk))
        if chunk.result:
            messages += closing_chunks(chunk.result, self._report(chunk.result, options))
        return [ChatGenerationChunk(message=message) for message in messages]


@contextmanager
def _overflow_for_langchain() -> Iterator[None]:
    try:
        yield
    except ContextWindowError as error:
        raise ContextWindowOverflowError(*error.args) from None
