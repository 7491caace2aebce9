"""Guess the winner's next tokens from n-grams that its own request has already seen.

Guesses never change the sample. Each position is drawn as it would be without them, and a guess
only saves a step when it turns out to be the token drawn.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

MAX_GUESSES = 15
_ORDERS = (6, 4, 3, 2, 1)
_CANDIDATES = 3
_PRIOR_WEIGHT = 8
_LONGEST_MEMORY = 64

Context = tuple[int, ...]
Evidence = tuple[int, int, int, bool]
"""Context length, times seen, quarters of the followers, and whether a longer context disagrees."""


class Guess(NamedTuple):
    token: int
    parent: int
    """The row that it follows. Row 0 is the last real token; guess `i` is row `i + 1`."""
    chance: float
    """That it and the guesses before it are all right."""


class Drafter:
    def __init__(self, text: Sequence[int], other_texts: Iterable[Sequence[int]]) -> None:
        self._followers: dict[Context, dict[int, int]] = defaultdict(dict)
        self._hit_rates: dict[Evidence, tuple[float, int]] = {}
        for tokens in (*other_texts, text):
            self._context: Context = ()
            for token in tokens:
                self._remember(token)

    def push(self, token: int) -> None:
        """Take the next real token, and learn how good the guesses for it were."""
        for guess, evidence in self._candidates(self._context):
            rate, weight = self._hit_rate(evidence)
            weight = min(weight + 1, _LONGEST_MEMORY)
            self._hit_rates[evidence] = rate + ((guess == token) - rate) / weight, weight
        self._remember(token)

    def guesses(self, forced: Sequence[int], most_depth: int) -> Iterator[Guess]:
        """A tree, likeliest guess first. It starts with the tokens that a grammar forces."""
        frontier: list[tuple[float, int, int, Context]] = []
        context, chance, depth = self._context, 1.0, 0
        for row in range(MAX_GUESSES):
            if row < min(len(forced), most_depth):
                guess, context, depth = (
                    Guess(forced[row], row, 1.0),
                    (*context, forced[row]),
                    row + 1,
                )
            else:
                for token, evidence in self._candidates(context) if depth < most_depth else ():
                    odds = chance * self._hit_rate(evidence)[0]
                    heapq.heappush(frontier, (-odds, row, depth + 1, (*context, token)))
                if not frontier:
                    return
                odds, parent, depth, context = heapq.heappop(frontier)
                guess = Guess(context[-1], parent, -odds)
            chance = guess.chance
            yield guess

    def _remember(self, token: int) -> None:
        for order in _ORDERS:
            if order <= len(self._context):
                followers = self._followers[self._context[-order:]]
                followers[token] = followers.pop(token, 0) + 1  # The latest goes last.
        self._context = (*self._context, token)[-_ORDERS[0] :]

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
