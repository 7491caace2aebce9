"""stbon for LangChain: `ChatSTBoN` for messages, tools and agents; `STBoNLLM` for strings."""

from stbon_integrations.langchain.chat import ChatSTBoN
from stbon_integrations.langchain.llm import STBoNLLM

__all__ = ["ChatSTBoN", "STBoNLLM"]
