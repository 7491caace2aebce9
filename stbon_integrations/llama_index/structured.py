"""Structured output, decoded straight to the schema so that it streams field by field."""

from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, closing, suppress
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, ChatResponse
from llama_index.core.instrumentation import get_dispatcher
from llama_index.core.instrumentation.events.llm import (
    LLMStructuredPredictEndEvent,
    LLMStructuredPredictStartEvent,
)
from llama_index.core.llms import LLM
from llama_index.core.program.utils import FlexibleModel, create_flexible_model
from llama_index.core.prompts import PromptTemplate
from llama_index.core.types import Model, PydanticProgramMode
from pydantic_core import from_json

from stbon_engine.errors import GenerationError

dispatcher = get_dispatcher(__name__)

LLMOptions = dict[str, Any] | None


class StructuredOutput(LLM):
    """A `pydantic_program_mode` other than the default runs LlamaIndex's program of that name."""

    def structured_predict(
        self,
        output_cls: type[Model],
        prompt: PromptTemplate,
        llm_kwargs: LLMOptions = None,
        **prompt_args: Any,
    ) -> Model:
        if self.pydantic_program_mode != PydanticProgramMode.DEFAULT:
            return super().structured_predict(output_cls, prompt, llm_kwargs, **prompt_args)
        _announce(output_cls, prompt, prompt_args)
        messages, options = self._schema_request(output_cls, prompt, llm_kwargs, prompt_args)
        return _conclude(_whole(output_cls, self.chat(messages, **options)))

    async def astructured_predict(
        self,
        output_cls: type[Model],
        prompt: PromptTemplate,
        llm_kwargs: LLMOptions = None,
        **prompt_args: Any,
    ) -> Model:
        if self.pydantic_program_mode != PydanticProgramMode.DEFAULT:
            return await super().astructured_predict(output_cls, prompt, llm_kwargs, **prompt_args)
        _announce(output_cls, prompt, prompt_args)
        messages, options = self._schema_request(output_cls, prompt, llm_kwargs, prompt_args)
        return _conclude(_whole(output_cls, await self.achat(messages, **options)))

    def _structured_stream_call(
        self,
        output_cls: type[Model],
        prompt: PromptTemplate,
        llm_kwargs: LLMOptions = None,
        **prompt_args: Any,
    ) -> Generator[Any]:
        if self.pydantic_program_mode != PydanticProgramMode.DEFAULT:
            yield from super()._structured_stream_call(
                output_cls, prompt, llm_kwargs, **prompt_args
            )
            return
        messages, options = self._schema_request(output_cls, prompt, llm_kwargs, prompt_args)
        partial_cls = create_flexible_model(output_cls)
        with closing(self.stream_chat(messages, **options)) as stream:
            for response in stream:
                yield from _so_far(output_cls, partial_cls, response)

    async def _structured_astream_call(
        self,
        output_cls: type[Model],
        prompt: PromptTemplate,
        llm_kwargs: LLMOptions = None,
        **prompt_args: Any,
    ) -> AsyncGenerator[Any]:
        if self.pydantic_program_mode != PydanticProgramMode.DEFAULT:
            return await super()._structured_astream_call(
                output_cls, prompt, llm_kwargs, **prompt_args
            )
        messages, options = self._schema_request(output_cls, prompt, llm_kwargs, prompt_args)
        partial_cls = create_flexible_model(output_cls)

        async def outputs() -> AsyncGenerator[Any]:
            async with aclosing(await self.astream_chat(messages, **options)) as stream:
                async for response in stream:
                    for output in _so_far(output_cls, partial_cls, response):
                        yield output

        return outputs()

    def _schema_request(
        self,
        output_cls: type[Model],
        prompt: PromptTemplate,
        llm_kwargs: LLMOptions,
        prompt_args: dict[str, Any],
    ) -> tuple[list[ChatMessage], dict[str, Any]]:
        messages = self._extend_messages(prompt.format_messages(llm=self, **prompt_args))
        return messages, {**(llm_kwargs or {}), "response_schema": output_cls.model_json_schema()}


def _announce(output_cls: type[Model], prompt: PromptTemplate, prompt_args: dict[str, Any]) -> None:
    dispatcher.event(
        LLMStructuredPredictStartEvent(
            output_cls=output_cls, template=prompt, template_args=prompt_args
        )
    )


def _conclude(output: Model) -> Model:
    dispatcher.event(LLMStructuredPredictEndEvent(output=output))
    return output


def _whole(output_cls: type[Model], response: ChatResponse) -> Model:
    if response.raw and response.raw["finish_reason"] == "length":
        raise GenerationError(
            f"The {output_cls.__name__} was cut off by max_tokens or the context window after "
            f"{response.raw['usage']['completion_tokens']} tokens."
        )
    return output_cls.model_validate_json(response.message.content or "")


def _so_far(
    output_cls: type[Model], partial_cls: type[FlexibleModel], response: ChatResponse
) -> list[Model | FlexibleModel]:
    """The validated object for the last response; before that, the fields written so far."""
    if response.raw:
        return [_whole(output_cls, response)]
    with suppress(ValueError):
        fields = from_json(response.message.content or "", allow_partial="trailing-strings")
        return [partial_cls.model_validate(fields)]
    return []
