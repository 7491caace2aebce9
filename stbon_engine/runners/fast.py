"""The fast runner: transformers' model classes over our attention and paged cache."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from stbon_engine.attention.eager import EagerAttention
from stbon_engine.attention.metadata import (
    AttentionMetadata,
    Indexes,
    attention_metadata,
    state_metadata,
)
from stbon_engine.attention.recurrent import EagerStates
from stbon_engine.cache.manager import CacheManager
from stbon_engine.cache.pool import BlockPool
from stbon_engine.cache.storage import Buffer
from stbon_engine.cache.tables import BlockTable, SlidingTable, StateTable, Table, paged_pool
from stbon_engine.devices import upload
from stbon_engine.model.decoder import Decoder
from stbon_engine.rows import Rows, StepRows
from stbon_engine.runners.base import ModelOutput, Runner


@dataclass
class FlatStep:
    """The rows of all requests, end to end."""

    tokens: list[int]
    positions: list[int]
    picks: list[int]
    """The row of each output."""
    hidden: bool
    attention: dict[int | None, AttentionMetadata]
    """For each sliding window."""
    states: Indexes | None


class FastRunner(Runner):
    name = "fast"
    chunks_answers = True

    def __init__(self, decoder: Decoder, vocab_size: int) -> None:
        self.decoder = decoder
        self._windows = list(dict.fromkeys(spec.window for spec in decoder.specs))
        kinds: list[Callable[[], Table]] = []
        for window in self._windows:
            pool = paged_pool([s.cache for s in decoder.specs if s.window == window])
            kinds.append(
                partial(SlidingTable, pool, window) if window else partial(BlockTable, pool)
            )
        if states := decoder.recurrence.buffers:
            kinds.append(partial(StateTable, BlockPool(1, states)))
        sums = Buffer(decoder.levels, decoder.width, torch.float32, decoder.device)
        super().__init__(CacheManager(kinds, sums), decoder.device, vocab_size)
        self.is_recurrent, self.rope_switch = bool(states), decoder.rope_switch
        self.takes_drafts = not self.is_recurrent  # Each draft token would need a state of its own.
        self.overlaps = decoder.device.type == "cuda"

    def forward(self, batch: StepRows) -> ModelOutput:
        flat, endings = self._flatten(batch)
        states = self.run_layers(flat)
        for output, rows in endings:
            assert rows.ending is not None
            if rows.tokens:
                rows.ending.states = states[0 if rows.hidden else -1 :, output].clone()
            else:
                levels = min(len(states), len(rows.ending.states))
                states[-levels:, output] = rows.ending.states[-levels:]
        return ModelOutput(states[-1], states if flat.hidden else None)

    def logits(self, states: Tensor) -> Tensor:
        return self.decoder.logits(states)

    def run_layers(self, flat: FlatStep) -> Tensor:
        """The outputs' states, [layers + 1 or 1, outputs, width]."""
        states = self.decoder.new_states(len(flat.picks), hidden=flat.hidden)
        if count := len(flat.tokens):
            inputs = upload(np.array(flat.tokens + flat.positions + flat.picks), self.device)
            tokens, positions, picks = inputs.split([count, count, len(flat.picks)])
            attention, recurrent = EagerAttention(flat.attention), None
            if flat.states is not None:
                recurrent = EagerStates(flat.states, self.decoder.recurrence.widths, self.device)
            self.decoder.run(self.resolved(tokens), positions, attention, recurrent, picks, states)
        return states

    def resolved(self, tokens: Tensor) -> Tensor:
        """With the tokens that the last step drew in their places."""
        if not self.overlaps:
            return tokens
        return tokens.where(tokens >= 0, self.drawn.index_select(0, (~tokens).clamp_min(0)))

    def _flatten(self, batch: StepRows) -> tuple[FlatStep, list[tuple[int, Rows]]]:
        """The step, and the output of each prompt that saves or reads its ending."""
        tokens: list[int] = []
        positions: list[int] = []
        picks: list[int] = []
        endings, hidden = [], False
        for group in batch:
            hidden |= group[0].hidden
            for rows in group:
                if rows.ending:
                    endings.append((len(picks), rows))
                if len(rows.tokens) == rows.outputs == 1:
                    picks.append(len(tokens))
                    positions.append(rows.position)
                else:
                    end = len(tokens) + len(rows.tokens)
                    picks += range(end - rows.outputs, end) if rows.tokens else [0]
                    positions += _positions(rows)
                tokens += rows.tokens
        attention = {
            window: attention_metadata(batch, kind, self._spans(positions, window), window)
            for kind, window in enumerate(self._windows)
        }
        if self.rope_switch:
            longs = [rows.cache.is_long for group in batch for rows in group for _ in rows.tokens]
            positions = [
                ~at if is_long else at for at, is_long in zip(positions, longs, strict=True)
            ]
        states = state_metadata(batch) if self.is_recurrent else None
        return FlatStep(tokens, positions, picks, hidden, attention, states), endings

    def _spans(self, positions: list[int], window: int | None) -> Indexes | None:
        if window is None:
            return None
        if self.decoder.chunked:
            return np.array(positions, np.int64) % window + 1
        return np.full(len(positions), window)


def _positions(rows: Rows) -> list[int] | range:
    if not rows.parents:
        return range(rows.position, rows.position + len(rows.tokens))
    positions = [rows.position]
    for parent in rows.parents[1:]:
        positions.append(positions[parent] + 1)
    return positions
