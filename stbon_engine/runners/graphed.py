"""The fast runner with each step replayed from a graph that has been checked once."""

import bisect
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stbon_engine.devices import is_out_of_memory
from stbon_engine.runners.agreement import disagreement
from stbon_engine.runners.base import MAX_ROWS
from stbon_engine.runners.capture import Step
from stbon_engine.runners.fast import FastRunner, FlatStep
from stbon_engine.runners.static_step import StaticStep

logger = logging.getLogger("stbon")
_models = itertools.count()
_BUCKETS = (1, 4, 16, 32, 64, 96, 128, 192, 256, 384, MAX_ROWS)


def bucket(rows: int) -> int:
    return _BUCKETS[bisect.bisect_left(_BUCKETS, rows)] if rows else 0


class GraphedRunner(FastRunner):
    """A graph is captured when its shape is first needed. After one failure all steps are eager."""

    def __init__(
        self, eager: FastRunner, capture: Callable[[Step], Step], *, compiled: bool
    ) -> None:
        super().__init__(eager.decoder, eager.vocab_size)
        self.failure: str | None = None
        self.graphs: dict[tuple[int, int], tuple[StaticStep, Step]] = {}
        self._capture = capture
        self._hidden: dict[int, Tensor] = {}
        self._compiled = _compile_layer() if compiled else None

    def run_layers(self, flat: FlatStep) -> tuple[Tensor, Tensor | None]:
        if self.failure:
            return super().run_layers(flat)
        shape = bucket(len(flat.tokens)), bucket(len(flat.hidden_rows))
        return self._replay(shape, flat) if shape in self.graphs else self._add_graph(shape, flat)

    def _replay(self, shape: tuple[int, int], flat: FlatStep) -> tuple[Tensor, Tensor | None]:
        step, replay = self.graphs[shape]
        step.load(flat)
        states = replay()[: len(flat.tokens)]
        return states, None if step.hidden is None else step.hidden[:, : len(flat.hidden_rows)]

    def _add_graph(self, shape: tuple[int, int], flat: FlatStep) -> tuple[Tensor, Tensor | None]:
        """Capture, replay and run eagerly. The eager step goes last, so its cache is what stays."""
        rows, picks = shape
        if picks and picks not in self._hidden:
            self._hidden[picks] = self.decoder.new_hidden(picks)
        step = StaticStep(self.decoder, rows, self._hidden.get(picks))
        try:
            step.load(flat)
            with self._compiled_layers():
                replay = self._capture(step.run)
            self.graphs[shape] = step, replay
            replayed = self._replay(shape, flat)
            eager = super().run_layers(flat)
            for ours, reference in zip(replayed, eager, strict=True):
                both = ours is not None and reference is not None
                if both and (problem := disagreement(ours, reference)):  # type: ignore[arg-type]
                    raise ArithmeticError(f"against the eager step, {problem}")
            return eager
        except Exception as error:
            self.graphs.pop(shape, None)
            if is_out_of_memory(error):
                raise
            reason = f"{type(error).__name__}: {error}"
        if self._compiled:
            logger.warning("Layers run without torch.compile. %.300s", reason)
            self._compiled = None
            return self._add_graph(shape, flat)
        logger.warning("Steps run without CUDA graphs. %.300s", reason)
        self.failure = reason
        self.graphs.clear()
        return super().run_layers(flat)

    @contextmanager
    def _compiled_layers(self) -> Iterator[None]:
        if self._compiled is None:
            yield
            return
        for layer in self.decoder.layers:
            layer.forward = partial(self._compiled, layer)
        try:
            with torch._dynamo.config.patch(recompile_limit=32):
                yield
        finally:
            for layer in self.decoder.layers:
                del layer.forward


def _compile_layer() -> Callable[..., Any]:
    """One compilation serves all of a model's layers."""

    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return type(layer).forward(layer, *args, **kwargs)

    # torch keeps its record by code name. Shared between models, it would make all sizes dynamic.
    forward.__code__ = forward.__code__.replace(co_name=f"layer_{next(_models)}")
    return torch.compile(forward, fullgraph=True)
