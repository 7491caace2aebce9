"""The chat model."""

import json
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any, Literal
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LanguageModelInput, ModelProfile
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult, LLMResult
from langchain_core.runnables import Runnable, RunnableParallel, RunnablePassthrough
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool

from stbon_engine.errors import ModelLoadError, OptionError
from stbon_integrations.adapter import ADAPTER_CONFIG
from stbon_integrations.batching import run_blocking, run_together
from stbon_integrations.langchain.base import LangChainAdapter
from stbon_integrations.langchain.structured import StructuredAnswerParser, response_schema


class ChatSTBoN(LangChainAdapter, BaseChatModel):
    """Best-of-N chat on a local model: `ChatSTBoN(model_id=...)`.

    Decoding options go on the constructor or on a call; loading options on the constructor.
    """

    model_config = ADAPTER_CONFIG

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: str | bool | dict[str, Any] | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """`tool_choice` is "auto", "none", "any" (or "required", or True) or a tool's name."""
        kwargs["tools"] = [convert_to_openai_tool(tool, strict=strict) for tool in tools]
        if tool_choice is not None:
            kwargs["tool_choice"] = tool_choice
        return self.bind(**kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        method: Literal["json_schema", "function_calling", "json_mode"] = "json_schema",
        include_raw: bool = False,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Decoding is held to the schema, except that "json_mode" allows any JSON object."""
        if schema is not None:
            traced = {"kwargs": {"method": method, "strict": strict}, "schema": schema}
            kwargs["ls_structured_output_format"] = traced
        model: Runnable[LanguageModelInput, AIMessage]
        if method == "json_mode":
            model = self.bind(response_format={"type": "json_object"}, **kwargs)
        elif schema is None:
            raise OptionError(f"method={method!r} needs a schema.")
        elif method == "json_schema":
            model = self.bind(response_schema=response_schema(schema), **kwargs)
        elif method == "function_calling":
            model = self.bind_tools(
                [schema], tool_choice="any", strict=strict, parallel_tool_calls=False, **kwargs
            )
        else:
            raise OptionError(f"method={method!r}: use json_schema, function_calling or json_mode.")
        parser = StructuredAnswerParser(target=schema, from_tool_call=method == "function_calling")
        if not include_raw:
            return model | parser
        parse = RunnablePassthrough.assign(
            parsed=itemgetter("raw") | parser, parsing_error=lambda _: None
        )
        give_up = RunnablePassthrough.assign(parsed=lambda _: None)
        return RunnableParallel(raw=model) | parse.with_fallbacks(
            [give_up], exception_key="parsing_error"
        )

    def generate(self, messages: list[list[BaseMessage]], *args: Any, **kwargs: Any) -> LLMResult:
        """As `agenerate`. LangChain's own would answer the inputs one after another."""
        if len(messages) <= 1:
            return super().generate(messages, *args, **kwargs)
        return run_blocking(partial(self.agenerate, messages, *args, **kwargs))

    async def agenerate(
        self,
        messages: list[list[BaseMessage]],
        *args: Any,
        run_id: UUID | None = None,
        **kwargs: Any,
    ) -> LLMResult:
        """As a batch. LangChain's own could overfill the queue, and goes on after a failure."""
        answer = super().agenerate
        if len(messages) <= 1:
            return await answer(messages, *args, run_id=run_id, **kwargs)
        results: list[LLMResult] = await run_together(
            [
                partial(answer, [chat], *args, run_id=None if index else run_id, **kwargs)
                for index, chat in enumerate(messages)
            ]
        )
        return LLMResult(
            generations=[result.generations[0] for result in results],
            llm_output={},
            run=[run for result in results for run in result.run or ()],
        )

    def _resolve_model_profile(self) -> ModelProfile:
        profile = ModelProfile(
            text_inputs=True,
            text_outputs=True,
            image_inputs=False,
            audio_inputs=False,
            video_inputs=False,
            tool_calling=True,
            tool_choice=True,
            structured_output=True,
        )
        with suppress(ModelLoadError):  # The first call reports it.
            profile["max_input_tokens"] = self.get_context_window()
        return profile

    def _get_invocation_params(
        self, stop: list[str] | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        return {"_type": self._llm_type, **self._describe(self._call_options(stop, kwargs))}

    def _get_llm_string(self, stop: list[str] | None = None, **kwargs: Any) -> str:
        return json.dumps([self._get_invocation_params(stop, **kwargs), self.output_version])

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        return ChatResult(generations=[self._answer(*self._chat_request(messages, stop, kwargs))])

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        generation = await self._aanswer(*self._chat_request(messages, stop, kwargs))
        return ChatResult(generations=[generation])

    # BaseChatModel sends each chunk of these two to the callbacks itself.
    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        return self._pieces(*self._chat_request(messages, stop, kwargs))

    def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        return self._apieces(*self._chat_request(messages, stop, kwargs))
