"""The engine and `generate`, each as LangChain and LlamaIndex users call it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from langchain_huggingface import HuggingFacePipeline
from llama_index.llms.huggingface import HuggingFaceLLM
from transformers import pipeline

from benchmarks.contenders import SAMPLING, Transformers
from benchmarks.measuring import Contender, Run, timed
from stbon_engine import Engine
from stbon_integrations import langchain, llama_index

Stream = Callable[[str, int, int], Iterable[str]]


def through_frameworks(engine: Engine, peer: Transformers) -> dict[str, Contender]:
    ours = langchain.STBoNLLM(engine=engine), llama_index.STBoNLLM(engine=engine)
    parts: Any = {"model": peer.model, "tokenizer": peer.tokenizer}
    generator = pipeline("text-generation", device=engine.device, **parts)
    theirs = (
        HuggingFacePipeline(pipeline=generator),
        HuggingFaceLLM(generate_kwargs=SAMPLING, context_window=engine.context_window, **parts),
    )

    def our_langchain(prompt: str, max_tokens: int, seed: int) -> Iterable[str]:
        return ours[0].stream(prompt, max_tokens=max_tokens, seed=seed)

    def our_llama_index(prompt: str, max_tokens: int, seed: int) -> Iterable[str]:
        for response in ours[1].stream_complete(prompt, max_tokens=max_tokens, seed=seed):
            yield response.delta or ""

    def their_langchain(prompt: str, max_tokens: int, seed: int) -> Iterable[str]:
        settings = {**SAMPLING, "max_new_tokens": max_tokens}
        return theirs[0].stream(peer.render(prompt), pipeline_kwargs=settings)

    def their_llama_index(prompt: str, max_tokens: int, seed: int) -> Iterable[str]:
        theirs[1].max_new_tokens = max_tokens
        for response in theirs[1].stream_complete(peer.render(prompt), formatted=True):
            yield response.delta or ""

    def contender(stream: Stream) -> Contender:
        def answer(prompt: str, max_tokens: int, seed: int) -> Run:
            torch.manual_seed(seed)
            pieces, first, end = timed(stream(prompt, max_tokens, seed))
            # The text lacks its end token.
            return Run(min(len(engine.encode("".join(pieces))) + 1, max_tokens), end, first)

        return answer

    return {
        "langchain": contender(our_langchain),
        "llama-index": contender(our_llama_index),
        "HuggingFacePipeline": contender(their_langchain),
        "HuggingFaceLLM": contender(their_llama_index),
    }
