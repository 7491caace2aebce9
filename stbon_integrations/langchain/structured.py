"""Structured output: LangChain's schemas as JSON Schema, and answers as their objects."""

import json
from contextlib import suppress
from typing import Any, cast

from langchain_core.exceptions import OutputParserException
from langchain_core.output_parsers import BaseCumulativeTransformOutputParser
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.utils.function_calling import convert_to_json_schema
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import BaseModel, TypeAdapter
from pydantic_core import from_json

from stbon_engine.errors import OptionError


def response_schema(form: Any) -> dict[str, Any] | None:
    """The JSON Schema for a class, a JSON Schema, or OpenAI's `response_format` or tool."""
    if isinstance(form, type) and issubclass(form, BaseModel):
        return form.model_json_schema()  # LangChain's conversion cuts recursive models short.
    if isinstance(form, type) and hasattr(form, "__dataclass_fields__"):
        return TypeAdapter(form).json_schema()
    match form:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"json_schema": {"schema": schema}} | {"name": str(), "schema": schema}:
            return schema
        case {"type": "function"} | {"name": str()} | type():
            return convert_to_json_schema(form)
        case dict():
            return form
    raise OptionError(f"A response format is a class or a JSON Schema, not {form!r:.60}.")


class StructuredAnswerParser(BaseCumulativeTransformOutputParser[Any]):
    """LangChain's own parsers complete cut-off JSON, which passes half an answer off as whole."""

    target: Any
    """A pydantic class gives its instances. Anything else gives plain JSON values."""
    from_tool_call: bool

    def parse_result(self, result: list[Generation], *, partial: bool = False) -> Any:
        message = cast(ChatGeneration, result[0]).message
        finish_reason = message.response_metadata.get("finish_reason")
        text = str(message.text)
        if finish_reason == "length":
            raise OutputParserException(
                "The answer was cut off by max_tokens or the context window.", llm_output=text
            )
        if self.from_tool_call:
            calls = getattr(message, "tool_calls", None)
            text = json.dumps(calls[0]["args"]) if calls else ""
        if partial and finish_reason is None:
            with suppress(ValueError):
                return self.parse(json.dumps(from_json(text, allow_partial="trailing-strings")))
            return None
        return self.parse(text)

    def parse(self, text: str) -> Any:
        try:
            if not is_basemodel_subclass(self.target):
                return json.loads(text)
            if issubclass(self.target, BaseModel):
                return self.target.model_validate_json(text)
            return self.target.parse_raw(text)  # pydantic 1
        except ValueError as error:
            raise OutputParserException(
                f"The answer does not fit the schema: {error}", llm_output=text
            ) from error
