"""The LLM that users build: its metadata and its tool calling."""

from collections.abc import Sequence
from typing import Any, Self

from llama_index.core.base.llms.types import ChatMessage, ChatResponse, LLMMetadata
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection
from llama_index.core.program import function_program
from llama_index.core.tools import BaseTool, FunctionTool
from pydantic import Field, SerializationInfo, SerializerFunctionWrapHandler, model_serializer

from stbon_engine import DecodingOptions
from stbon_engine.errors import GenerationError
from stbon_integrations.adapter import ADAPTER_CONFIG
from stbon_integrations.describing import identity
from stbon_integrations.llama_index.base import LlamaIndexAdapter
from stbon_integrations.llama_index.messages import tool_calls_of
from stbon_integrations.llama_index.structured import StructuredOutput
from stbon_integrations.translation import tool_choice_option

# LlamaIndex packs prompts by tiktoken's count, and knows nothing of the chat template.
_PACKED_SHARE = 0.75
# It also keeps `num_output` free, which must not crowd the prompt out of a small window.
_ANSWER_SHARE = 0.125


class STBoNLLM(LlamaIndexAdapter, StructuredOutput, FunctionCallingLLM):
    """Best-of-N answers from a local model: `STBoNLLM(model_id=...)`.

    Decoding options go on the constructor or on a call; loading options on the constructor.
    """

    model_config = ADAPTER_CONFIG

    context_window: int | None = Field(default=None, gt=0)
    """The size that LlamaIndex packs prompts to. By default, 3/4 of the model's own window."""

    @classmethod
    def class_name(cls) -> str:
        return "STBoNLLM"

    @model_serializer(mode="wrap")
    def custom_model_dump(
        self, handler: SerializerFunctionWrapHandler, info: SerializationInfo
    ) -> dict[str, Any]:
        """The ingestion cache keys on this, and would confuse two engines or two functions."""
        data = super().custom_model_dump(handler, info)
        functions = {name: identity(value) for name, value in data.items() if callable(value)}
        objects = self._source_objects | functions
        return data | {"objects": objects} if objects else data

    @classmethod
    def from_dict(cls, data: dict[str, Any], **kwargs: Any) -> Self:
        return super().from_dict({k: v for k, v in data.items() if k != "objects"}, **kwargs)

    @property
    def metadata(self) -> LLMMetadata:
        window = self.context_window or int(self.get_context_window() * _PACKED_SHARE)
        return LLMMetadata(
            context_window=window,
            num_output=min(
                self.max_tokens or DecodingOptions().max_tokens, int(window * _ANSWER_SHARE)
            ),
            is_chat_model=not self._wraps_text,
            is_function_calling_model=True,
            model_name=self.model_name,
        )

    def to_payload(self) -> dict[str, Any]:
        """What callbacks are told of the model. Unlike `metadata`, it reads no file."""
        return {"class_name": self.class_name(), **self._describe({})}

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        calls = tool_calls_of(response.message)
        if not calls and (invalid := response.message.additional_kwargs.get("invalid_tool_calls")):
            # Told of no call, an agent would end with an empty answer.
            raise GenerationError(f"The model made an invalid tool call. {invalid[0]['error']}")
        if not calls and error_on_no_tool_call:
            raise ValueError("Expected a tool call, but the model made none.")
        return [
            ToolSelection(
                tool_id=call["id"],
                tool_name=call["function"]["name"],
                tool_kwargs=call["function"]["arguments"],
            )
            for call in calls
        ]

    def _prepare_chat_with_tools(
        self,
        tools: Sequence[BaseTool],
        user_msg: str | ChatMessage | None = None,
        chat_history: list[ChatMessage] | None = None,
        verbose: bool = False,
        allow_parallel_tool_calls: bool = False,
        tool_required: bool = False,
        tool_choice: str | dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        messages = list(chat_history or [])
        if user_msg is not None:
            messages.append(ChatMessage(user_msg) if isinstance(user_msg, str) else user_msg)
        required = tool_required or any(map(_is_program_output, tools))
        return {
            "messages": messages,
            "tools": [_tool_schema(tool) for tool in tools] or None,
            "tool_choice": tool_choice_option(tool_choice or required),
            "parallel_tool_calls": allow_parallel_tool_calls,
            **kwargs,
        }


def _tool_schema(tool: BaseTool) -> dict[str, Any]:
    schema = tool.metadata.to_openai_tool(skip_length_check=True)
    # Agents look a tool up by its own name, not by the one made fit for OpenAI.
    schema["function"]["name"] = tool.metadata.get_name()
    return schema


def _is_program_output(tool: BaseTool) -> bool:
    """A structured program needs its call, but does not pass `tool_required` when it streams."""
    function = tool.real_fn if isinstance(tool, FunctionTool) else None
    return getattr(function, "__module__", None) == function_program.__name__
