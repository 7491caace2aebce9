"""A LlamaIndex query engine in which both the embeddings and the answers are local.

Run: python examples/llama_index_rag.py [MODEL_ID]
"""

import sys

from llama_index.core import Document, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from transformers import pipeline

from stbon_engine.options import DEFAULT_MODEL
from stbon_integrations.llama_index import STBoNLLM

NOTES = [
    "The library opens at nine in the morning and closes at six.",
    "The Wi-Fi password for guests is bluebird.",
    "Bicycles can be parked behind the east building.",
]


class MiniLMEmbedding(BaseEmbedding):
    """The mean of MiniLM's token vectors. Any LlamaIndex embedding class can take its place."""

    def __init__(self) -> None:
        super().__init__(model_name="sentence-transformers/all-MiniLM-L6-v2")
        self._encoder = pipeline("feature-extraction", self.model_name)

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._encoder(text, truncation=True, return_tensors=True)[0].mean(0).tolist()

    def _get_query_embedding(self, query: str) -> list[float]:
        return self._get_text_embedding(query)

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return self._get_text_embedding(query)


def main(model_id: str = DEFAULT_MODEL) -> None:
    documents = [Document(text=note) for note in NOTES]
    index = VectorStoreIndex.from_documents(documents, embed_model=MiniLMEmbedding())
    llm = STBoNLLM(model_id=model_id, max_tokens=48, seed=0)
    response = index.as_query_engine(llm=llm, similarity_top_k=1).query(
        "What is the Wi-Fi password for guests?"
    )
    print(f"Source: {response.source_nodes[0].get_content()}")
    print(f"Answer: {response}")


if __name__ == "__main__":
    main(*sys.argv[1:])
