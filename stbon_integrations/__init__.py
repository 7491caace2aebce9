"""stbon in other people's frameworks. A framework is imported only when its adapter is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stbon_integrations.langchain import ChatSTBoN, STBoNLLM

__all__ = ["ChatSTBoN", "STBoNLLM"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("stbon_integrations.langchain"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
