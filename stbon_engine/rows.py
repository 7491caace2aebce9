"""What goes into a step: the scheduler writes it, and the cache and the runners read it."""

from collections.abc import Sequence
from dataclasses import dataclass

from stbon_engine.cache.prefix import Ending
from stbon_engine.cache.tables import SequenceCache

MAX_OUTPUTS = 512
"""The most rows in a step that give logits, which are far larger than any other activation."""


@dataclass(slots=True)
class Rows:
    """One sequence's new tokens."""

    cache: SequenceCache
    tokens: list[int]
    """`~i` stands for the token drawn at output `i` of the step before, still on the device."""
    position: int
    """That of the first token."""
    outputs: int = 0
    """How many rows, counted from the end, need logits."""
    hidden: bool = False
    """Whether the one output's hidden states are added to the sequence's sums."""
    parents: list[int] | None = None
    """For a tree of draft tokens, the row that each row follows. The first follows -1."""
    ending: Ending | None = None
    """Where a prompt's output is saved. With no tokens, the output is read from it instead."""

    def ancestors(self, row: int) -> list[int]:
        """The rows of a tree from its first to this one."""
        assert self.parents is not None
        return [*self.ancestors(self.parents[row]), row] if row else [0]


StepRows = Sequence[Sequence[Rows]]
"""Grouped by request. The sequences of a group begin with the same prompt."""
