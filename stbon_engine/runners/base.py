"""What the scheduler asks of a model.

A request's tokens form a tree: the prompt is its trunk, and branches and drafts grow from that.
Each token that has been through the model is a numbered *node*, and sees only its ancestors.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

ROOT = -1
"""The parent of a prompt's first token. The prompt's nodes are numbered by their positions."""
MAX_ROWS = 512
"""The most rows in a step: enough to be bound by arithmetic, with small activations."""


class RequestCache(ABC):
    """The model's state for one request's nodes."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def keep(
        self, tips: Collection[int], *, ended: Collection[int] = (), shrink: bool = False
    ) -> None:
        """Forget all but these nodes and their ancestors. Only `tips` may be parents from now on.

        The `ended` ones serve only the prefix cache, so a cache that has none may drop them.
        With `shrink` the memory goes back to the allocator; without, later nodes reuse it.
        """


Cache = TypeVar("Cache", bound=RequestCache)


@dataclass
class Rows(Generic[Cache]):
    """One request's share of a step. Row `i` becomes node `first_node + i`."""

    cache: Cache
    first_node: int
    tokens: Sequence[int]
    positions: Sequence[int]
    parents: Sequence[int]
    """Each row's parent: a kept node, or an earlier row."""
    outputs: int
    """How many rows, counted from the end, need logits."""
    hidden: bool = False
    """Whether those rows need their hidden states too."""
    is_prompt: bool = False
    """The rows are one run of the prompt, and only the last will be a parent."""
    paused: Collection[int] = ()
    """Nodes that a later step will still need."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def output_nodes(self) -> range:
        end = self.first_node + len(self)
        return range(end - self.outputs, end)


@dataclass
class StepOutput:
    """Both are valid until the next step, and None if no row asked for them."""

    logits: Tensor | None  # [rows that need logits, vocabulary]
    hidden: Tensor | None  # [layers + 1, rows that need hidden states, width]

    def split(self, batch: Sequence[Rows[Any]]) -> Iterator["StepOutput"]:
        """Each request's share."""
        start = hidden_start = 0
        for rows in batch:
            logits = hidden = None
            if self.logits is not None and rows.outputs:
                logits = self.logits[start : (start := start + rows.outputs)]
            if self.hidden is not None and rows.hidden:
                hidden = self.hidden[
                    :, hidden_start : (hidden_start := hidden_start + rows.outputs)
                ]
            yield StepOutput(logits, hidden)

    def clone(self) -> "StepOutput":
        parts = (self.logits, self.hidden)
        return StepOutput(*(None if part is None else part.clone() for part in parts))


class Runner(ABC, Generic[Cache]):
    name: str
    device: torch.device
    vocab_size: int
    token_bytes: int
    """The cache memory that one node takes."""
    chunks_prompts: bool
    """Whether a prompt may be split over steps."""
    takes_trees: bool
    """Whether branches share their prompt's cache, and a step may hold drafted trees and several
    requests, and be run again."""

    @abstractmethod
    def new_cache(self, prompt_length: int) -> Cache:
        """An empty cache. It takes no memory before its first step."""

    @abstractmethod
    def step(self, batch: Sequence[Rows[Cache]]) -> StepOutput:
        """Run the rows. On a GPU this only queues the work."""
