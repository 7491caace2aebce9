"""The model, the prompts and the peer that the real-model benchmarks share."""

import argparse
import itertools
from functools import cached_property
from typing import Any

from transformers import AutoModelForCausalLM

from benchmarks import measuring
from benchmarks.contenders import Transformers
from stbon_engine import Engine, LoadingOptions
from stbon_engine.devices import choose_dtype
from stbon_engine.evaluation.tasks import read_task
from stbon_engine.memory import share_one_heap
from stbon_engine.model.loading import load_config
from stbon_engine.model.packing import release_checkpoint
from stbon_engine.options import DEFAULT_MODEL

PROMPTS = [
    "A baker makes 14 trays of 12 rolls, sells 97 and packs the rest in bags of 5. How many full "
    "bags are there, and how many rolls are left over? Solve it step by step.",
    "Explain to a new programmer why a hash table lookup is usually fast.",
    "Write a short, polite email that moves a meeting from Tuesday to Thursday.",
    "What should I think about before adopting an older dog?",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--prompts", help="a JSONL or CSV file, as `stbon eval` reads it")
    parser.add_argument("--template", help="makes each prompt from the file's columns")
    parser.add_argument("--skip", type=int, default=0, help="rows of the file to pass over")
    parser.add_argument("--count", type=int, default=4, help="how many prompts to time")
    parser.add_argument("--max-tokens", type=int, default=256)


class Setting:
    def __init__(self, args: argparse.Namespace) -> None:
        share_one_heap()
        self.model_id: str = args.model
        self.max_tokens: int = args.max_tokens
        self.texts = PROMPTS
        if args.prompts:
            task = read_task(args.prompts, template=args.template)
            self.texts = [item.prompt for item in task.items[args.skip :]]
        self.prompts = list(itertools.islice(itertools.cycle(self.texts), args.count))
        # With no prefix cache, nothing that one contender computes can help the next.
        self.engine = self.load(prefix_cache_bytes=0)
        self.device = self.engine.device
        self._stored: Any = load_config(self.model_id, LoadingOptions()).dtype

    def load(self, **options: Any) -> Engine:
        return Engine(self.model_id, **options)

    @cached_property
    def peer(self) -> Transformers:
        """Plain transformers, on the engine's device and at its precision."""
        dtype = choose_dtype("auto", self._stored, self.device)
        model = AutoModelForCausalLM.from_pretrained(
            self.model_id, dtype=dtype, device_map=self.device
        )
        release_checkpoint(model)  # Mapped weights could be paged out between its turns.
        return Transformers(model, self.engine.tokenizer)

    def floor_ms(self) -> float:
        """Weights widened at load count at the checkpoint's size: no more need be read."""
        model = self.peer.model
        share = min(1, (self._stored or model.dtype).itemsize / model.dtype.itemsize)
        return 1000 * share * measuring.step_bytes(model) / measuring.bandwidth(self.device)

    def text_of(self, tokens: int) -> str:
        """Running text of about this many tokens, from the prompts."""
        ids = self.engine.encode("\n\n".join(self.texts[:200]))
        return str(
            self.engine.tokenizer.decode(list(itertools.islice(itertools.cycle(ids), tokens)))
        )

    @property
    def title(self) -> str:
        return f"{self.model_id}, {self.peer.model.dtype}; {measuring.hardware(self.device)}"
