"""What a strategy sees and says. It knows no model and no cache, so it can replay a recording."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stbon_engine.results import Chunk


@dataclass(frozen=True)
class Question:
    """What the branches answer."""

    prompt: str | Sequence[Mapping[str, Any]]
    read: Callable[[str], Chunk]
    """Splits a branch's raw text into its text, reasoning and tool calls."""


@dataclass(eq=False)
class Branch:
    """One sample, as far as it has got."""

    index: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """Each token's log-probability at temperature 1."""
    certainties: list[float] = field(default_factory=list)
    """Each token's self-certainty: -mean(log p) over the vocabulary."""
    features: list[float] = field(default_factory=list)
    """The chain-of-embedding feature at each length, for as long as the strategy asked for it."""
    text_lengths: list[int] = field(default_factory=list)
    """How long `text` was after each token."""
    last_layer: NDArray[np.float32] | None = None
    """The mean of the last layer's states at this length, if the strategy asked for it."""
    text: str = ""
    """The raw text that has settled so far."""
    finish_reason: Literal["stop", "length"] | None = None

    @property
    def ended(self) -> bool:
        return self.finish_reason is not None

    @property
    def mean_logprob(self) -> float:
        return math.fsum(self.logprobs) / len(self.logprobs)

    @property
    def mean_certainty(self) -> float:
        return math.fsum(self.certainties) / len(self.certainties)


@dataclass(frozen=True)
class Decision:
    """The branches that may still win, by index. The rest are dropped for good.

    Once one is left it is the winner: it runs to its end and the strategy is asked no more.
    """

    running: Sequence[int]
    """Each of these takes a token in the next step, unless it has ended."""
    paused: Sequence[int] = ()
    """These keep their cache and wait."""


class Strategy(ABC):
    """Picks one of a request's branches. Every branch has its first token before it is asked."""

    needs_features = False
    """Whether the next step must fill in `Branch.features`. Once False, it stays False."""
    needs_last_layer = False
    """The same for `Branch.last_layer`. It is only set together with `needs_features`."""
    judges_whole_answers = False
    """Whether, after the first token, it decides only when all running branches have ended. That
    may be slow, so a live request does it off the step loop."""
    user_function: Callable[..., Any] | None = None
    """The caller's function that it decides with. It is never run in two threads at once."""

    def __init__(self) -> None:
        self.split_step: int | None = None
        self.votes: list[int] = []
        self.features: list[list[float]] = []

    @abstractmethod
    def longest_race(self) -> int:
        """The most tokens that a branch can have while the winner is open."""

    @abstractmethod
    def decide(self, branches: Sequence[Branch]) -> Decision:
        """Called after each step with all N branches, the dropped ones too."""


def best(branches: Sequence[Branch], costs: Sequence[float]) -> int:
    """The index of the branch of least cost; ties go to the likelier, then the earlier."""
    least = min(costs)
    tied = [branch for branch, cost in zip(branches, costs, strict=True) if cost == least]
    if len(tied) == 1:
        return tied[0].index
    return min(tied, key=lambda branch: (-branch.mean_logprob, branch.index)).index
