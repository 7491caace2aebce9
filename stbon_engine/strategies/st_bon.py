"""ST-BoN (Wang et al., arXiv 2503.01422): wait for the branches to split, vote, keep one."""

import math
from collections import Counter
from collections.abc import Sequence

from stbon_engine.options import DecodingOptions
from stbon_engine.strategies.base import Branch, Decision, Strategy


class STBoN(Strategy):
    needs_features = True

    def __init__(self, options: DecodingOptions) -> None:
        super().__init__()
        self._options = options

    def longest_race(self) -> int:
        return self._last_vote(self._options.max_split_step)

    def decide(self, branches: Sequence[Branch]) -> Decision:
        length = max(len(branch.tokens) for branch in branches)
        if self.split_step is None and self._has_split(branches, length):
            self.split_step = length
        if self.split_step is not None:
            self._vote(branches)
            if length == self._last_vote(self.split_step) or all(b.ended for b in branches):
                counts = Counter(self.votes)
                return Decision([best(branches, [-counts[b.index] for b in branches])])
        return Decision(range(len(branches)))

    def _last_vote(self, split_step: int) -> int:
        window = self._options.window
        return split_step + (split_step if window == "auto" else window)

    def _has_split(self, branches: Sequence[Branch], length: int) -> bool:
        return (
            length >= self._options.max_split_step
            or any(branch.ended for branch in branches)
            or len({tuple(branch.tokens) for branch in branches}) == len(branches)
        )

    def _vote(self, branches: Sequence[Branch]) -> None:
        features = [branch.feature for branch in branches]
        self.features.append(features)
        self.votes.append(best(branches, distances(features)))


def distances(features: Sequence[float]) -> list[float]:
    """Each feature's mean squared distance to the other finite ones; infinite if not finite."""
    finite = [feature for feature in features if math.isfinite(feature)]
    others = max(len(finite) - 1, 1)
    # fsum is exact in any order, so equal branches, and both of a pair, tie exactly.
    return [
        math.fsum((feature - other) ** 2 for other in finite) / others
        if math.isfinite(feature)
        else math.inf
        for feature in features
    ]


def best(branches: Sequence[Branch], costs: Sequence[float]) -> int:
    """The index of the branch of least cost; ties go to the likelier, then the earlier."""
    least = min(costs)
    tied = [branch for branch, cost in zip(branches, costs, strict=True) if cost == least]
    return min(tied, key=lambda branch: (-branch.mean_logprob, branch.index)).index
