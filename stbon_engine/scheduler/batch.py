"""One step, as the scheduler remembers it until its tokens come back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stbon_engine.rows import Rows, StepRows
from stbon_engine.scheduler.branch import LiveBranch
from stbon_engine.scheduler.request import Request, Sequence


class Scheduled(NamedTuple):
    """One request's share. Each list has an entry for each of its sequences in the step."""

    request: Request
    sequences: list[Sequence]
    rows: list[Rows]
    drawing: list[list[LiveBranch]]
    """The branches that draw a token from each output row: none while it is computed again."""
    preemptions: int
    """The request's at the time. After one more, these rows' tokens are drawn again."""


@dataclass
class Batch:
    step: int
    decodes: list[Scheduled] = field(default_factory=list)
    prefills: list[Scheduled] = field(default_factory=list)
    size: int = 0
    outputs: int = 0
    overlaps: bool = False
    """Whether the next step is scheduled before this one's tokens are read."""

    def __bool__(self) -> bool:
        return bool(self.decodes or self.prefills)

    @property
    def requests(self) -> list[Scheduled]:
        return self.decodes + self.prefills

    @property
    def rows(self) -> StepRows:
        return [scheduled.rows for scheduled in self.requests]
