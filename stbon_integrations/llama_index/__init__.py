"""stbon for LlamaIndex."""

from stbon_integrations.llama_index.llm import STBoNLLM

__all__ = ["STBoNLLM"]
