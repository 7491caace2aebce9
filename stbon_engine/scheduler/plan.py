"""What a request puts into a step, and what it gets back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stbon_engine.runners.base import Rows
from stbon_engine.scheduler.branch import LiveBranch

if TYPE_CHECKING:
    from stbon_engine.scheduler.request import Request


@dataclass
class Ask:
    """One token to draw: the next of `branch`, supposing that it first says `guessed`."""

    output: int
    branch: LiveBranch
    guessed: tuple[int, ...] = ()


@dataclass
class Plan:
    """One request's part in a step."""

    request: "Request"
    rows: Rows[Any]
    asks: list[Ask] = field(default_factory=list)


@dataclass
class Drawn:
    """What a step gives back to one request."""

    samples: list[list[float]]
    """For each ask: its token, log-probability and self-certainty."""
    features: list[float] | None = None
    """For each output row, like `last_layers`."""
    last_layers: Any = None
