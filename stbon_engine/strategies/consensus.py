"""A vote that finishes only the branches that it needs.

The least certain branches pause, answers count by their certainty, and the vote ends as soon as
its leader is safe. Paused branches go on only if the finished ones all disagree.
"""

import math
from collections.abc import Sequence

from stbon_engine.options import DecodingOptions
from stbon_engine.strategies.base import Branch, Decision, Question
from stbon_engine.strategies.vote import Vote

# Chosen by replay on GSM8K; docs/strategies.md gives the figures and their limits.
_FIRST_REVIEW, _REVIEW_EVERY, _FINAL_FROM = 24, 8, 72
_LARGEST_LAG = 1.0
"""How far a running branch's mean self-certainty may trail the best one's, in nats."""
_SHORTLIST, _FINALISTS = 5 / 8, 3 / 8
"""The shares of `best_of` that may run from the first review, and in the final."""
_SAFE_LEAD = 0.75
"""As a share of the weight that is still running."""


class Consensus(Vote):
    def __init__(self, options: DecodingOptions, question: Question) -> None:
        super().__init__(options, question)
        self._finalists = max(2, round(_FINALISTS * options.best_of))
        self._shortlist = max(self._finalists + 1, round(_SHORTLIST * options.best_of))
        self._paused: list[int] = []
        """The last to be paused is the first to go on."""
        self._step = self._ended = 0

    def decide(self, branches: Sequence[Branch]) -> Decision:
        self._step += 1
        ended = [branch for branch in branches if branch.ended]
        running = [b for b in branches if not b.ended and b.index not in self._paused]
        if len(ended) > self._ended:
            self._ended = len(ended)
            groups = self._groups(ended)
            if not running and self._paused and groups and max(map(len, groups)) == 1:
                room = min(self._shortlist - len(ended), len(self._paused))
                running = [branches[self._paused.pop()] for _ in range(room)]
            elif self._is_safe(groups, running):
                running = []
            if not running:
                return Decision([self._pick(ended).index])
        elif self._step >= _FIRST_REVIEW and self._step % _REVIEW_EVERY == 0:
            running = self._review(running)
        return Decision([branch.index for branch in (*ended, *running)], tuple(self._paused))

    def _review(self, running: list[Branch]) -> list[Branch]:
        """Pause the least certain branches."""
        ranked = sorted(running, key=lambda branch: -branch.mean_certainty)
        least = ranked[0].mean_certainty - _LARGEST_LAG
        most = self._finalists if self._step >= _FINAL_FROM else self._shortlist
        while len(ranked) > 2 and (len(ranked) > most or ranked[-1].mean_certainty < least):
            self._paused.append(ranked.pop().index)
        return ranked

    def _is_safe(self, groups: list[list[Branch]], running: list[Branch]) -> bool:
        first, second, *_ = [*sorted(map(_weight, groups), reverse=True), 0, 0]
        return first - second > _SAFE_LEAD * _weight(running)

    def _support(self, group: Sequence[Branch]) -> tuple[float, ...]:
        return (_weight(group),)


def _weight(branches: Sequence[Branch]) -> float:
    # A larger exponent would overflow.
    return math.fsum(math.exp(min(branch.mean_certainty, 700)) for branch in branches)
