"""The host's time for a step, with the layers cut out. It needs Triton, but no GPU.

The step is the GPU's own, block tables and overlap included. The sampler and the hidden-state sums
run on the CPU at toy size, and are timed apart too, since on a GPU each is one graph's launch.
"""

import gc
import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from benchmarks import measuring
from benchmarks.shapes import random_model, random_prompt
from stbon_engine import Engine, LoadingOptions, RequestOptions
from stbon_engine.loop import StepLoop
from stbon_engine.model.decoder import Decoder
from stbon_engine.runners.base import Runner
from stbon_engine.runners.fast import FastRunner
from stbon_engine.runners.graphed import GraphedRunner
from stbon_engine.scheduler.limits import StepLimits
from stbon_engine.stream import OutputStream

LOADS = [(1, "st-bon"), (1, "vote"), (32, "st-bon"), (128, "st-bon"), (32, "vote")]


class WithoutLayers(GraphedRunner):
    """Its sampler and sums are not padded to a graph's rows, which would cost only a GPU."""

    def __init__(self, decoder: Decoder, vocab_size: int, most_rows: int) -> None:
        states, steps = 4 * torch.randn(decoder.levels, 2048, decoder.width), itertools.count()

        def run(*given: Any) -> None:
            out, first = given[-1], 37 * next(steps) % 1536
            out.copy_(states[:, first : first + out.shape[1]])

        decoder.run = run  # type: ignore[method-assign, assignment]
        self.tensor_seconds = 0.0
        super().__init__(decoder, vocab_size, self._timed, most_rows, compiled=False)
        self.draw = self._timed(partial(Runner.draw, self))  # type: ignore[method-assign]
        self.features = self._timed(partial(Runner.features, self))  # type: ignore[method-assign]

    def _timed(self, work: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def timed(*given: Any) -> Tensor:
            start = time.thread_time()
            output = work(*given)
            self.tensor_seconds += time.thread_time() - start
            return output

        return timed


def measure(engine: Engine, calls: int, strategy: str, draft: bool) -> tuple[float, float, float]:
    """Rows a step, and its milliseconds with and without the tensor work."""
    limits, real = StepLimits.of(LoadingOptions(), "cuda"), cast(FastRunner, engine.runner)
    with torch.inference_mode():
        runner = WithoutLayers(real.decoder, real.vocab_size, limits.most_rows)
        loop = StepLoop(runner, limits)
        streams = [OutputStream(streamed=False) for _ in range(calls)]
        for seed, stream in enumerate(streams):
            settings = {"strategy": strategy, "max_tokens": 150, "seed": seed, "draft": draft}
            options = RequestOptions.model_validate(settings)
            loop.queues.submit(engine.request(stream, random_prompt(100, seed), options))
        gc.collect()  # The set-up's garbage would be collected on the clock.
        steps, start = 0, time.process_time()
        while loop.queues.busy:
            if loop.step():
                steps += 1
            elif loop.queues.busy:
                loop.wake.wait()
                loop.wake.clear()
        seconds = time.process_time() - start
    rows = sum(stream.result().usage.sampled_tokens for stream in streams)
    return rows / steps, 1000 * seconds / steps, 1000 * (seconds - runner.tensor_seconds) / steps


def main() -> None:
    torch.set_num_threads(1)
    device = torch.device("cpu")
    model, tokenizer = random_model("deep toy", device, torch.float32)

    def row(calls: int, strategy: str) -> list[object]:
        runs = [measure(engine, calls, strategy, draft=False) for _ in range(3)]
        rows, whole, host = sorted(runs, key=lambda run: run[1])[1]
        drafting = measure(engine, calls, strategy, draft=True)[2]
        return [calls, strategy, f"{rows:.0f}", *(f"{ms:.2f}" for ms in (whole, host, drafting))]

    with Engine(model=model, tokenizer=tokenizer) as engine:
        measuring.print_table(
            f"32 layers of width 64; 100 tokens in and 150 out; {measuring.hardware(device)}",
            [
                "Calls",
                "Strategy",
                "Rows a step",
                "ms a step",
                "Less the tensor work",
                "With `draft`",
            ],
            (row(*load) for load in LOADS),
        )


if __name__ == "__main__":
    main()
