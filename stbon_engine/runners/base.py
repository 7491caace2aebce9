"""What the step loop asks of a model: run the rows, then sample."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stbon_engine.cache.manager import CacheManager
from stbon_engine.devices import download, upload
from stbon_engine.rows import MAX_OUTPUTS, StepRows
from stbon_engine.sampling.features import add_hidden
from stbon_engine.sampling.metadata import ROW, SamplerOutput, SamplingMetadata
from stbon_engine.sampling.processors import process
from stbon_engine.sampling.sampler import SamplerShape, sample

_MOST_CPU_LOGITS = 2**23


@dataclass
class ModelOutput:
    """One entry for each output row. It is valid until the next step."""

    states: Tensor
    """[outputs, any]: what `Runner.logits` takes."""
    hidden: Tensor | None
    """[layers + 1, outputs, width], at least if any row asked for it."""


class Runner(ABC):
    """On a GPU, `forward` and `sample` only queue the work."""

    name: str
    chunks_prompts = True
    """Whether a prompt may be split over steps."""
    chunks_answers = False
    """Whether a sequence may take several tokens a step after its prompt."""
    takes_drafts = False
    rope_switch: int | None = None
    """The length past which a sequence must be computed again, with `is_long`."""
    overlaps = False
    """Whether a step may be queued before the last one's tokens have been read."""

    def __init__(self, cache: CacheManager, device: torch.device, vocab_size: int) -> None:
        self.cache, self.device, self.vocab_size = cache, device, vocab_size
        self.drawn = torch.zeros(MAX_OUTPUTS, dtype=torch.long, device=device)
        """If it overlaps, the token that each output row of the last step drew."""

    @abstractmethod
    def forward(self, batch: StepRows) -> ModelOutput:
        """The rows must have been appended to their caches."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...

    def sample(
        self, batch: StepRows, output: ModelOutput, metadata: SamplingMetadata
    ) -> Callable[[], SamplerOutput]:
        """Gives the way to read the result, which waits for this step and no later one."""
        samples = features = None
        if len(metadata.draws):
            samples = download(self.draw(output.states, metadata))
        if output.hidden is not None and (table := self._sums_table(batch)).size:
            features = download(self.features(output.hidden, table, metadata.last_layer))

        def read() -> SamplerOutput:
            drawn = samples() if samples else np.zeros((3, 0))
            summed = features() if features else np.zeros((0, 1), np.float32)
            return SamplerOutput(
                drawn[0].astype(np.int64).tolist(),
                logprobs=drawn[1].tolist(),
                certainties=drawn[2].tolist(),
                features=summed[:, 0].tolist(),
                last_layers=summed[:, 1:] if metadata.last_layer else None,
            )

        return read

    def draw(self, states: Tensor, metadata: SamplingMetadata) -> Tensor:
        shape = SamplerShape.of(metadata.draws, signals=metadata.signals)
        # On a CPU, a full step's logits would be most of the memory beyond the cache.
        size = max(_MOST_CPU_LOGITS // self.vocab_size, 1) if states.is_cpu else MAX_OUTPUTS
        borders = range(0, len(states) + size, size)
        cuts = metadata.draws[:, ROW].searchsorted(borders)
        parts = []
        for first, (start, stop) in zip(borders, pairwise(cuts), strict=False):
            if start < stop:
                draws = metadata.draws[start:stop].copy()
                draws[:, ROW] -= first
                logits = self.logits(states[first : first + size])
                edited = process(logits, metadata.edits, first)
                parts.append(self._sample(logits, edited, upload(draws, self.device), shape, first))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]

    def features(self, hidden: Tensor, table: NDArray[np.int64], last_layer: bool) -> Tensor:
        return add_hidden(self.sums, hidden, upload(table, self.device), last_layer=last_layer)

    @property
    def sums(self) -> Tensor:
        return self.cache.sums.buffers[0].tensor

    def _sample(
        self, logits: Tensor, edited: Tensor, draws: Tensor, shape: SamplerShape, first: int = 0
    ) -> Tensor:
        samples = sample(logits, edited, draws, shape)
        if self.overlaps:
            self.drawn[first:].index_copy_(0, draws[:, ROW].long(), samples[0].long())
        return samples

    def _sums_table(self, batch: StepRows) -> NDArray[np.int64]:
        """For `add_hidden`. A sequence's first sum is zeroed here."""
        table, fresh, outputs = list[int | None](), [], 0
        for group in batch:
            for rows in group:
                outputs += rows.outputs
                if rows.hidden and (sums := rows.cache.sums):
                    if sums.source is None:
                        fresh.append(sums.target)
                    source = sums.target if sums.source is None else sums.source
                    table += (outputs - 1, source, sums.target)
        if fresh:
            self.sums.index_fill_(1, upload(np.array(fresh), self.device), 0)
        return np.array(table, np.int64).reshape(-1, 3).T.copy()
