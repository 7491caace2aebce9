"""The fast runner on Triton's attention, with each step padded and replayed from graphs."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stbon_engine import private
from stbon_engine.attention.metadata import OFFSET
from stbon_engine.attention.table import TableAttention, TableLayout
from stbon_engine.attention.triton_states import TableStates
from stbon_engine.model.decoder import Decoder
from stbon_engine.rows import MAX_OUTPUTS
from stbon_engine.runners.capture import Capture, Graph
from stbon_engine.runners.fast import FastRunner, FlatStep
from stbon_engine.sampling.features import add_hidden
from stbon_engine.sampling.metadata import TOP_P, SamplingMetadata
from stbon_engine.sampling.sampler import SamplerShape

_TOKEN, _POSITION, _PICK, _STATES = range(4)
_BUCKETS = (
    1,
    4,
    16,
    32,
    64,
    96,
    128,
    192,
    256,
    384,
    512,
    768,
    1024,
    1536,
    *range(2048, 2**14, 1024),
)
_TOP_K = 64
"""The sampler's graphs rank this many tokens. A step that needs more is sampled outside them."""
_models = itertools.count()


def bucket(rows: int) -> int:
    return _BUCKETS[bisect.bisect_left(_BUCKETS, rows)]


class GraphedRunner(FastRunner):
    """A step is three graphs: the layers, the head with the sampler, and the hidden-state sums.

    They pass their states in one fixed buffer, so each has its own bucket of rows.
    """

    def __init__(
        self, decoder: Decoder, vocab_size: int, capture: Capture, most_rows: int, *, compiled: bool
    ) -> None:
        super().__init__(decoder, vocab_size)
        self.overlaps = True
        self.buckets = [rows for rows in _BUCKETS if rows <= bucket(most_rows)]
        self._capture = capture
        self._state_fields = slice(_STATES, _STATES + self.is_recurrent * (OFFSET + 1))
        self._layout = TableLayout(decoder.specs, first_field=self._state_fields.stop)
        self._states = decoder.new_states(MAX_OUTPUTS, hidden=True).zero_()
        self._top_k = min(_TOP_K, vocab_size)
        # Padding rows add their states to the first slot.
        self.cache.sums.grow(1, self.cache.budget)
        self.cache.sums.allocate(1)
        self._summed_into = self.sums.data_ptr(), self.sums.shape

        # The largest go first, so that the rest fit in their memory.
        with _compiled_layers(decoder) if compiled else nullcontext():
            self._layers = {
                rows: Graph(capture, self._run_layers, self._zeros(self._layout.fields, rows))
                for rows in reversed(self.buckets)
            }
        outputs = [rows for rows in reversed(self.buckets) if rows <= MAX_OUTPUTS]
        self._samplers = {
            (rows, signals): Graph(
                capture, partial(self._draw, signals), self._zeros(rows, TOP_P + 1).float()
            )
            for rows in outputs
            for signals in (True, False)
        }
        self._adders = {rows: self._new_adder(rows) for rows in outputs}

    def run_layers(self, flat: FlatStep) -> Tensor:
        if count := len(flat.tokens):
            rows = bucket(max(count, len(flat.picks)))
            table = np.zeros((self._layout.fields, rows), np.int64)
            table[_TOKEN, :count], table[_POSITION, :count] = flat.tokens, flat.positions
            table[_PICK, : len(flat.picks)] = flat.picks
            if flat.states is not None:
                table[self._state_fields, :count] = flat.states
            self._layout.fill(table, flat.attention)
            self._layers[rows](table)
        return self._states[:, : len(flat.picks)]

    def draw(self, states: Tensor, metadata: SamplingMetadata) -> Tensor:
        draws, top_k = metadata.draws, SamplerShape.of(metadata.draws, signals=False).top_k
        key = bucket(min(max(len(draws), len(states)), MAX_OUTPUTS + 1)), metadata.signals
        if metadata.edits or top_k > self._top_k or key not in self._samplers:
            return super().draw(states, metadata)
        padded = draws.take(np.arange(key[0]), axis=0, mode="clip")  # The last draw, again.
        return self._samplers[key](padded)[:, : len(draws)]

    def features(self, hidden: Tensor, table: NDArray[np.int64], last_layer: bool) -> Tensor:
        if last_layer:
            return super().features(hidden, table, last_layer)
        if self._summed_into != (place := (self.sums.data_ptr(), self.sums.shape)):
            self._summed_into = place
            self._adders.clear()  # Unlike the layers' graphs, they take only a moment to capture.
        count, rows = table.shape[1], bucket(table.shape[1])
        if rows not in self._adders:
            self._adders[rows] = self._new_adder(rows)
        padded = np.zeros((len(table), rows), np.int64)
        padded[:, :count] = table
        return self._adders[rows](padded)[:count]

    def _run_layers(self, table: Tensor) -> Tensor:
        picks = table[_PICK, :MAX_OUTPUTS]
        states, attention = self._states[:, : len(picks)], TableAttention(table, self._layout)
        tokens, recurrent = self.resolved(table[_TOKEN]), None
        if self.is_recurrent:
            recurrent = TableStates(table[self._state_fields], self.decoder.recurrence.widths)
        self.decoder.run(tokens, table[_POSITION], attention, recurrent, picks, states)
        return states

    def _draw(self, signals: bool, draws: Tensor) -> Tensor:
        logits = self.logits(self._states[-1, : len(draws)])
        return self._sample(logits, logits, draws, SamplerShape(self._top_k, True, signals))

    def _new_adder(self, rows: int) -> Graph:
        def add(table: Tensor) -> Tensor:
            return add_hidden(self.sums, self._states, table, last_layer=False)

        return Graph(self._capture, add, self._zeros(3, rows))

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.long, device=self.device)


@contextmanager
def _compiled_layers(decoder: Decoder) -> Iterator[None]:
    """One compilation serves all of a model's layers."""

    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return type(layer).forward(layer, *args, **kwargs)

    # torch keeps its record by code name. Shared between models, it would make all sizes dynamic.
    forward.__code__ = forward.__code__.replace(co_name=f"layer_{next(_models)}")
    compiled: Callable[..., Any] = torch.compile(forward, fullgraph=True)
    for layer in decoder.layers:
        layer.forward = partial(compiled, layer)
    try:
        with private.more_recompilations():
            yield
    finally:
        for layer in decoder.layers:
            del layer.forward
