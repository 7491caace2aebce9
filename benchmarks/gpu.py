"""Check and time the CUDA path on random weights of real models' shapes. It needs no network.

Each row is printed as it is measured. Rows that would begin too late for the limit are skipped.
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # It runs from a bare checkout too.

from benchmarks import measuring, steering
from benchmarks.contenders import Transformers, all_logits, stbon
from benchmarks.measuring import Contender, Run
from benchmarks.shapes import random_model, random_prompt
from stbon_engine import Engine
from stbon_engine.memory import peak_memory
from stbon_engine.runners.agreement import disagreement
from stbon_engine.runners.capture import Graph

Lines = Iterator[tuple[str, str]]
_SLOWEST_PART_SECONDS = 30


class Bench:
    """One shape. On a CPU every size is cut down, to rehearse."""

    def __init__(self, shape: str, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.cut = 1 if self.on_gpu else 10
        self.model, tokenizer = random_model(shape, device, torch.bfloat16)
        self.peer = Transformers(self.model, tokenizer)
        bandwidth = measuring.bandwidth(device, 2**30 if self.on_gpu else 2**24)
        self.floor = 1000 * measuring.step_bytes(self.model) / bandwidth
        ours, before, start = copy.deepcopy(self.model), self.reserved(), time.perf_counter()
        self.engine = Engine(
            model=ours, tokenizer=tokenizer, take_weights=True, prefix_cache_bytes=0
        )
        self.load_seconds, self.workspace = time.perf_counter() - start, self.reserved() - before
        self.prompt, self.length = random_prompt(100, 0), 300 // self.cut

    def reserved(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self.device) if self.on_gpu else 0

    def rate(self, run: Run) -> str:
        ms = run.ms_per_token
        return f"{1000 / ms:.0f} tokens/s, {ms:.2f} ms each, {self.floor / ms:.0%} of the floor"

    def time(self, contender: Contender) -> Run:
        contender(self.prompt, 4, 0)
        return contender(self.prompt, self.length, 0)

    def start_up(self) -> Lines:
        yield "Floor", f"{self.floor:.2f} ms a token"
        kept = f"{self.workspace / 2**20:.0f} MiB kept for the graphs"
        yield "Load, with its captures and checks", f"{self.load_seconds:.1f} s; {kept}"
        yield "The first call", self.rate(stbon(self.engine)(self.prompt, self.length, 0))
        tokens = self.engine.encode(random_prompt(65, 1))
        with torch.inference_mode():
            expected = self.model(torch.tensor([tokens], device=self.device)).logits[0]
            problem = disagreement(all_logits(self.engine, tokens), expected, expected.dtype)
        if problem:
            raise SystemExit(f"The engine's logits differ from transformers': {problem}.")
        yield "Logits", "they agree with transformers'"

    def alone(self) -> Lines:
        for count, strategy in ((1, "st-bon"), (10, "st-bon"), (50, "st-bon"), (10, "vote")):
            run = self.time(stbon(self.engine, best_of=count, strategy=strategy, draft=False))
            yield f"Alone, {strategy} of {count}, undrafted", self.rate(run)

    def drafted(self) -> Lines:
        answers = steering.recorded()[: None if self.on_gpu else 1]
        for draft in (False, True):
            run = measuring.total([steering.steered(self.engine, a, draft=draft) for a in answers])
            yield f"Best of 10, steered along real answers, {draft=}", self.rate(run)

    def load(self) -> Lines:
        for calls, count in ((8, 10), (32, 10), (128, 10), (128, 1)):
            prompts = [random_prompt(100, seed) for seed in range(max(calls // self.cut, 2))]
            with self.busy_seconds() as busy:
                start = time.perf_counter()
                results = self.engine.batch(prompts, best_of=count, max_tokens=self.length // 2)
                seconds = time.perf_counter() - start
            rate = sum(result.usage.completion_tokens for result in results) / seconds
            share = f", the device busy {busy() / seconds:.0%} of the time" * self.on_gpu
            yield f"{len(prompts)} calls at once, best of {count}", f"{rate:.0f} tokens/s{share}"

    def long_prompts(self) -> Lines:
        size, config = 8192 // self.cut**2, self.model.config
        matrix = torch.randn(size, size, dtype=torch.bfloat16, device=self.device)
        best = min(measuring.seconds(lambda: matrix @ matrix, self.device) for _ in range(10))
        layers = sum(parameter.numel() for parameter in self.model.model.layers.parameters())
        for length in (500 // self.cut, 2000 // self.cut, 8000 // self.cut):
            call, prompt = stbon(self.engine, best_of=1), random_prompt(length, 2)
            seconds = min(call(prompt, 1, 0).seconds for _ in range(2))
            attention = config.num_hidden_layers * config.hidden_size * length
            rate = 2 * length * (layers + attention) / seconds
            share = f"{rate * best / (2 * size**3):.0%} of the matrix rate"
            yield (
                f"A prompt of {length}",
                f"{1000 * seconds:.0f} ms, {rate / 1e12:.0f} TFLOP/s, {share}",
            )

    def memory(self) -> Lines:
        peaks = []
        for contender in (stbon(self.engine, best_of=20), self.peer.samples(20)):
            with peak_memory(self.device) as peak:
                contender(self.prompt, 500 // self.cut, 0)
            peaks.append(peak.bytes / 2**20)
        yield "A call's peak memory, 20 samples", "{:.0f} MiB; `generate` {:.0f}".format(*peaks)

    def peers(self) -> Lines:
        yield "`generate`, one sample", self.rate(self.time(self.peer.samples()))
        yield "Plain ST-BoN, best of 10", self.rate(self.time(self.peer.plain_st_bon(10)))

    def compiled_peer(self) -> Lines:
        contender = self.peer.samples(cache_implementation="static")
        contender(self.prompt, self.length, 0)
        yield (
            "`generate`, one sample, compiled with a static cache",
            self.rate(self.time(contender)),
        )

    @contextmanager
    def busy_seconds(self) -> Iterator[Callable[[], float]]:
        """The device's time within its graphs."""
        events = list[Any]()

        def timed(graph: Graph, table: Any, real: Any = Graph.__call__) -> Any:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            output = real(graph, table)
            end.record()
            events.append((start, end))
            return output

        def total() -> float:
            measuring.clock(self.device)
            return sum(start.elapsed_time(end) for start, end in events) / 1000

        with patch.object(Graph, "__call__", timed):
            yield total


def rows(shapes: list[str], device: torch.device, deadline: float) -> Iterator[list[str]]:
    """Ours come first for every shape, so that a slow peer costs none of them."""
    benches = {}
    for parts in (
        (Bench.start_up, Bench.alone, Bench.drafted, Bench.load, Bench.long_prompts),
        (Bench.memory, Bench.peers),
        (Bench.compiled_peer,),
    ):
        for shape in shapes:
            for part in parts:
                margin = _SLOWEST_PART_SECONDS * (3 if part is Bench.compiled_peer else 1)
                if time.monotonic() + margin > deadline:
                    yield [shape, part.__name__, "skipped for time"]
                    continue
                if shape not in benches:
                    benches[shape] = Bench(shape, device)
                yield from ([shape, *line] for line in part(benches[shape]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at toy size")
    parser.add_argument("--seconds", type=float, default=290, help="the limit for the whole run")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("no CUDA GPU was found; --rehearse runs on the CPU")
    device = torch.device("cpu" if args.rehearse else "cuda")
    # cuDNN's attention compiles for each new length, which would slow `generate` unfairly.
    torch.backends.cuda.enable_cudnn_sdp(False)
    shapes = ["toy"] if args.rehearse else ["Llama-3-8B", "Qwen2.5-0.5B"]
    with measuring.no_fallbacks():
        measuring.print_table(
            f"{measuring.hardware(device)}; bfloat16",
            ["Shape", "Work", "Result"],
            rows(shapes, device, time.monotonic() + args.seconds),
        )


if __name__ == "__main__":
    main()
