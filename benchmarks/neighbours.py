"""How one call fares beside heavy ones, and what the heaviest take in memory. On a tiny model."""

import statistics
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

from benchmarks import measuring
from benchmarks.shapes import random_model
from stbon_engine import Engine, RequestOptions
from stbon_engine.memory import peak_memory, share_one_heap
from stbon_engine.stream import OutputStream

_ENUM = {"enum": [f"item{index:05d}" for index in range(6850)]}
_LOADS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "a 30,000-token prompt": [(" word" * 30_000, {})],
    "an 89,000-character enum schema": [("Pick one.", {"response_schema": _ENUM})],
    "two `best_of=256` calls": [(text, {"best_of": 256, "strategy": "vote"}) for text in "AB"],
    "a reward function that takes 0.5 s": [
        ("Hi", {"strategy": "reward", "max_tokens": 4, "reward": lambda *_: time.sleep(0.5) or 0})  # type: ignore[func-returns-value]
    ],
}


def start(engine: Engine, prompt: str, **options: Any) -> OutputStream:
    engine.start(stream := OutputStream(streamed=False), prompt, RequestOptions(**options))
    return stream


def lateness(engine: Engine) -> Iterator[list[str]]:
    def short_call() -> float:
        return measuring.seconds(lambda: engine.generate("Hello", max_tokens=5), engine.device)

    def timed_forward(batch: Any, real: Any = engine.runner.forward) -> Any:
        steps.append(time.perf_counter())
        return real(batch)

    alone = statistics.median(short_call() for _ in range(9))
    for name, calls in _LOADS.items():
        steps: list[float] = []
        with patch.object(engine.runner, "forward", timed_forward):
            streams = [start(engine, prompt, **options) for prompt, options in calls]
            while len(steps) < (4 if "reward" in name else 30):
                time.sleep(0.005)
            time.sleep(0.02)
            step = statistics.median(end - begin for begin, end in pairwise(steps[-6:]))
            late = short_call() - alone
        for stream in streams:
            stream.cancel()
        short_call()
        yield [
            f"A 5-token call ({1000 * alone:.0f} ms alone) beside {name}",
            f"{1000 * late:.0f} ms late: {late / step:.1f} of its {1000 * step:.0f} ms steps",
        ]


def memory(engine: Engine) -> Iterator[list[str]]:
    def wide() -> object:
        return engine.batch([f"Question {n}?" for n in range(256)], max_tokens=30)

    def long() -> object:
        return engine.generate(" word" * 2**17, max_tokens=30, raw=True)

    def watched(batch: Any, real: Any = engine.runner.forward) -> Any:
        held.append(engine_cache.used_bytes)
        return real(batch)

    engine_cache = engine.runner.cache
    works: dict[str, Callable[[], object]] = {
        "256 best-of-10 calls at once": wide,
        "A prompt of 131,072 tokens": long,
    }
    for name, work in works.items():
        held: list[int] = []
        with patch.object(engine.runner, "forward", watched), peak_memory(engine.device) as peak:
            work()
        yield [
            name,
            f"a peak of {peak.bytes / 2**20:.0f} MiB, {max(held) / 2**20:.0f} of them cache",
        ]


def main() -> None:
    share_one_heap()
    device = torch.device("cpu")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model, _ = random_model("toy", device, torch.float32, vocab_size=len(tokenizer))
    with (
        measuring.no_fallbacks(),
        Engine(model=model, tokenizer=tokenizer, prefix_cache_bytes=0) as engine,
    ):
        measuring.print_table(
            f"2 layers of width 64, with SmolLM2's vocabulary; {measuring.hardware(device)}",
            ["Work", "Result"],
            (row for rows in (lateness, memory) for row in rows(engine)),
        )


if __name__ == "__main__":
    main()
