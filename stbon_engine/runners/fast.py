"""The fast runner: transformers' model classes over our attention and KV store."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stbon_engine.attention.eager import EagerAttention
from stbon_engine.cache.kv_store import KVLayout, KVStore, Placement
from stbon_engine.devices import upload
from stbon_engine.model.decoder import Decoder
from stbon_engine.runners.base import Rows, Runner, StepOutput

# cuDNN's attention compiles again for each new length.
_without_cudnn = functools.partial(
    sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
)


@dataclass
class FlatStep:
    """The rows of all requests, end to end."""

    tokens: list[int]
    positions: list[int]
    placements: list[Placement]
    hidden_rows: list[int]


class FastRunner(Runner[KVStore]):
    name = "fast"
    chunks_prompts = True
    takes_trees = True

    def __init__(self, decoder: Decoder, vocab_size: int) -> None:
        self.decoder, self.device, self.vocab_size = decoder, decoder.device, vocab_size
        shapes = [(spec.kv_heads, spec.head_size) for spec in decoder.specs]
        self._layout = KVLayout(shapes, decoder.dtype, decoder.device)
        self.token_bytes = self._layout.token_bytes

    def new_cache(self, prompt_length: int) -> KVStore:
        return KVStore(self._layout, prompt_length)

    def step(self, batch: Sequence[Rows[KVStore]]) -> StepOutput:
        flat = FlatStep([], [], [], [])
        output_rows: list[int] = []
        for rows in batch:
            flat.tokens += rows.tokens
            flat.positions += rows.positions
            flat.placements.append(rows.cache.place(rows))
            outputs = range(len(flat.tokens) - rows.outputs, len(flat.tokens))
            output_rows += outputs
            if rows.hidden:
                flat.hidden_rows += outputs
        states, hidden = self.run_layers(flat)
        if not output_rows:
            return StepOutput(None, None)
        if len(output_rows) < len(states):
            states = states[upload(np.array(output_rows), self.device)]
        return StepOutput(self.decoder.logits(states), hidden)

    def run_layers(self, flat: FlatStep) -> tuple[Tensor, Tensor | None]:
        """Every row's final state, and every layer's state of the rows that want them."""
        count, picked = len(flat.tokens), len(flat.hidden_rows)
        inputs = upload(np.array(flat.tokens + flat.positions + flat.hidden_rows), self.device)
        tokens, positions, picks = inputs.split([count, count, picked])
        hidden = self.decoder.new_hidden(picked) if picked else None
        attention = EagerAttention(flat.placements, self.device)
        with _without_cudnn() if self.device.type == "cuda" else nullcontext():
            return self.decoder.states(tokens, positions, attention, picks, hidden), hidden
