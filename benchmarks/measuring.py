"""Time contenders in turns, measure the bandwidth floor, and print tables."""

import itertools
import logging
import math
import platform
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TypeVar
from unittest.mock import patch

import torch
import transformers
from transformers import PreTrainedModel

Item = TypeVar("Item")


@dataclass(frozen=True)
class Run:
    """One answer, or the sum of several."""

    tokens: float
    """Delivered to the user. For N whole samples, their mean length."""
    seconds: float
    first_token: float
    """Seconds until the user has any text."""
    prefill: float = math.nan
    """Seconds until the first token is sampled, where that is known."""

    @property
    def ms_per_token(self) -> float:
        return 1000 * self.seconds / self.tokens

    @property
    def decode_ms_per_token(self) -> float:
        return 1000 * (self.seconds - self.prefill) / self.tokens


Contender = Callable[[str, int, int], Run]
"""Answers a prompt, given the most tokens and a seed."""


def total(runs: Sequence[Run]) -> Run:
    return Run(*(sum(column) for column in zip(*(vars(run).values() for run in runs), strict=True)))


def in_turns(
    contenders: Mapping[str, Contender], prompts: Sequence[str], max_tokens: int
) -> dict[str, Run]:
    """Everyone answers a prompt before anyone gets the next, so slow spells hit all alike."""
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    names = list(contenders)
    for seed, prompt in enumerate(prompts):
        for name in names[:: -1 if seed % 2 else 1]:
            runs[name].append(run := contenders[name](prompt, max_tokens, seed))
            print(f"  {name}: {run.tokens:.0f} tokens in {run.seconds:.2f} s", file=sys.stderr)
    return {name: total(runs[name]) for name in names}


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(work: Callable[[], object], device: torch.device) -> float:
    start = clock(device)
    work()
    return clock(device) - start


def timed(stream: Iterable[Item]) -> tuple[list[Item], float, float]:
    """A lazy stream's items, and the seconds until its first and its last."""
    start = time.perf_counter()
    arrivals = [(item, time.perf_counter() - start) for item in stream]
    return [item for item, _ in arrivals], arrivals[0][1], arrivals[-1][1]


def bandwidth(device: torch.device, size: int = 2**30) -> float:
    """Bytes a second: the best of several plain reads of a buffer far larger than any cache."""
    buffer = torch.rand(size // 4 * (8 if device.type == "cuda" else 1), device=device)
    halves = buffer.chunk(2)
    reads: list[Callable[[], object]] = [buffer.sum, lambda: torch.dot(*halves)] * 10
    return buffer.nbytes / min(seconds(read, device) for read in reads)


def step_bytes(model: PreTrainedModel) -> int:
    """The weights that one step reads. An untied embedding is only looked up."""
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    return sum(p.nbytes for p in model.parameters() if p is head or p is not embedding)


@contextmanager
def no_fallbacks() -> Iterator[None]:
    """Exit with an error if the engine warned: the figures would be of another path."""
    warnings = BufferingHandler(capacity=sys.maxsize)
    warnings.setLevel(logging.WARNING)
    handlers, logger = [warnings, logging.StreamHandler()], logging.getLogger("stbon")
    with patch.object(logger, "handlers", logger.handlers + handlers):
        yield
    if warnings.buffer:
        raise SystemExit(f"The engine fell back or retried: {warnings.buffer[0].getMessage()}")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
        name = f"{names[0] if names else platform.machine()}, {torch.get_num_threads()} threads"
    return f"{name}; torch {torch.__version__}, transformers {transformers.__version__}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, so that it can go into the docs as it is."""
    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
