"""Best-of-N answers from a local Hugging Face model."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stbon_engine.base import BaseEngine
from stbon_engine.errors import (
    CapacityError,
    ContextWindowError,
    EngineClosedError,
    GenerationCancelledError,
    GenerationError,
    ModelLoadError,
    OptionError,
    PromptError,
    SchemaError,
    STBoNError,
)
from stbon_engine.options import DecodingOptions, LoadingOptions, RequestOptions
from stbon_engine.results import Chunk, InvalidToolCall, Result, ToolCall, Trace, Usage

if TYPE_CHECKING:
    from stbon_engine.engine import Engine, shared_engine

__all__ = [
    "BaseEngine",
    "CapacityError",
    "Chunk",
    "ContextWindowError",
    "DecodingOptions",
    "Engine",
    "EngineClosedError",
    "GenerationCancelledError",
    "GenerationError",
    "InvalidToolCall",
    "LoadingOptions",
    "ModelLoadError",
    "OptionError",
    "PromptError",
    "RequestOptions",
    "Result",
    "STBoNError",
    "SchemaError",
    "ToolCall",
    "Trace",
    "Usage",
    "shared_engine",
]


def __getattr__(name: str) -> Any:
    # torch and transformers take seconds to import, and `stbon --help` needs neither.
    if name in ("Engine", "shared_engine"):
        return getattr(import_module("stbon_engine.engine"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
