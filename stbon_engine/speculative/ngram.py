"""Draft branches' next tokens from n-grams that their own request has already seen.

Drafts never change the sample. Each position is drawn as it would be without them, and a draft
token only saves a step when it turns out to be the token drawn.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

MAX_DRAFT_TOKENS = 15
_ORDERS = (6, 4, 3, 2, 1)
_CANDIDATES = 3
_PRIOR_WEIGHT = 8
_LONGEST_MEMORY = 64

Context = tuple[int, ...]
Evidence = tuple[int, int, int, bool]
"""Context length, times seen, quarters of the followers, and whether a longer context disagrees."""


class DraftToken(NamedTuple):
    token: int
    parent: int
    """The row that it follows. The tips' rows come first, then one for each draft."""
    chance: float
    """That it and the drafts before it are all right."""


class Tip(NamedTuple):
    """The end of a branch, where a tree of drafts may grow."""

    said: Sequence[int]
    forced: Sequence[int]
    """The tokens that a grammar leaves no choice about."""
    most_depth: int


class NgramProposer:
    def __init__(self, prompt: Sequence[int]) -> None:
        self._followers: dict[Context, dict[int, int]] = defaultdict(dict)
        self._hit_rates: dict[Evidence, tuple[float, int]] = {}
        self._read: dict[int, int] = {}
        context: Context = ()
        for token in prompt:
            context = self._remember(context, token)
        self._prompt_end = context

    def read(self, branch: int, said: Sequence[int]) -> None:
        """Take a branch's new tokens. Those that could have been drafted grade the drafts."""
        start, self._read[branch] = self._read.get(branch, 0), len(said)
        context = self._context(said, start) if start < len(said) else ()
        for token in said[start:]:
            for draft, evidence in self._candidates(context) if start else ():
                rate, weight = self._hit_rate(evidence)
                weight = min(weight + 1, _LONGEST_MEMORY)
                self._hit_rates[evidence] = rate + ((draft == token) - rate) / weight, weight
            context = self._remember(context, token)

    def propose(self, tips: Sequence[Tip]) -> Iterator[DraftToken]:
        """A tree on each tip, likeliest draft first."""
        frontier: list[tuple[float, int, Context, Sequence[int], int]] = []

        def grow(row: int, chance: float, seen: Context, forced: Sequence[int], depth: int) -> None:
            if depth > 0 and forced:
                heapq.heappush(frontier, (-chance, row, (*seen, forced[0]), forced[1:], depth - 1))
            elif depth > 0:
                for token, evidence in self._candidates(seen):
                    odds = chance * self._hit_rate(evidence)[0]
                    heapq.heappush(frontier, (-odds, row, (*seen, token), (), depth - 1))

        for row, (said, forced, depth) in enumerate(tips):
            grow(row, 1.0, self._context(said, len(said)), forced, depth)
        for row in range(len(tips), len(tips) + MAX_DRAFT_TOKENS):
            if not frontier:
                return
            odds, parent, context, forced, depth = heapq.heappop(frontier)
            yield DraftToken(context[-1], parent, -odds)
            grow(row, -odds, context, forced, depth)

    def _context(self, said: Sequence[int], end: int) -> Context:
        return (*self._prompt_end, *said[max(end - _ORDERS[0], 0) : end])[-_ORDERS[0] :]

    def _remember(self, context: Context, token: int) -> Context:
        for order in _ORDERS:
            if order <= len(context):
                followers = self._followers[context[-order:]]
                followers[token] = followers.pop(token, 0) + 1  # The latest goes last.
        return (*context, token)[-_ORDERS[0] :]

    def _candidates(self, context: Context) -> Iterable[tuple[int, Evidence]]:
        found: dict[int, Evidence] = {}
        for order in _ORDERS:
            if followers := self._followers.get(context[-order:]):
                total, overruled = sum(followers.values()), bool(found)
                ranked = sorted(followers, key=followers.__getitem__)[::-1]
                for token in ranked[:_CANDIDATES]:
                    count = followers[token]
                    found.setdefault(token, (order, min(count, 3), 4 * count // total, overruled))
                    if len(found) == _CANDIDATES:
                        return found.items()
        return found.items()

    def _hit_rate(self, evidence: Evidence) -> tuple[float, int]:
        if known := self._hit_rates.get(evidence):
            return known
        order, count, quarters, overruled = evidence
        support = order * count
        prior = min(quarters + 0.5, 4) / 4 * support / (support + 2.5)
        return prior / 3 if overruled else prior, _PRIOR_WEIGHT
