"""What one more row costs in a step, and so which drafts are worth their rows."""

import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import repeat
from statistics import median

from stbon_engine.speculative.ngram import DraftToken

_MOST_TIMED_ROWS = 32
_SAMPLES_PER_UPDATE = 32
_GRAIN = 3


class StepCost:
    def __init__(self, expected_row_cost: float) -> None:
        self.row_cost = self._expected = expected_row_cost
        """The time of one more row, over that of a step with one row."""
        self._previous: tuple[int, float] | None = None
        self._samples: deque[tuple[float, int, float]] = deque(maxlen=8 * _SAMPLES_PER_UPDATE)
        self._fresh = 0

    def record(self, rows: int, seconds: float) -> None:
        """Neighbouring steps are compared, so a machine's slow spells cancel out."""
        if rows > _MOST_TIMED_ROWS:
            return
        previous, self._previous = self._previous, (rows, seconds)
        if previous and previous[0] != rows:
            self._samples.append(((seconds - previous[1]) / (rows - previous[0]), rows, seconds))
            self._fresh += 1
        if self._fresh == _SAMPLES_PER_UPDATE:
            self._fresh = 0
            slope = median(sample[0] for sample in self._samples)
            one_row = median(time - slope * (count - 1) for _, count, time in self._samples)
            measured = min(max(slope / max(one_row, 1e-9), 1e-3), 1)
            # A coarse grain keeps timing noise out of the trees' shapes. So a repeated seeded call
            # repeats its steps, and with them its half-precision rounding.
            grains = round(math.log(measured / self._expected, _GRAIN))
            self.row_cost = self._expected * _GRAIN**grains

    def choose(
        self, offers: Sequence[Iterator[DraftToken]], rows: int, room: int
    ) -> list[list[DraftToken]]:
        """Add the likeliest drafts to a step of `rows` while each raises its tokens a second."""
        trees: list[list[DraftToken]] = [[] for _ in offers]
        tokens, cost = float(rows), 1 + self.row_cost * (rows - 1)
        tagged = [zip(offer, repeat(tree)) for offer, tree in zip(offers, trees, strict=True)]
        ranked = heapq.merge(*tagged, key=lambda offer: -offer[0].chance)
        for _, (draft, tree) in zip(range(room), ranked, strict=False):
            if draft.chance * cost < self.row_cost * tokens:
                break
            tree.append(draft)
            tokens, cost = tokens + draft.chance, cost + self.row_cost
        return trees
