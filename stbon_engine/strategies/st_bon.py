"""ST-BoN (Wang et al., arXiv 2503.01422): wait for the branches to split, vote, keep one."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from stbon_engine.options import DecodingOptions
from stbon_engine.strategies.base import Branch, Decision, Strategy, best
from stbon_engine.strategies.similarity import rouge_l_table

# One text with no word in common must not make every other distance infinite.
_LEAST_ROUGE_L = 1e-3


class STBoN(Strategy):
    def __init__(self, options: DecodingOptions) -> None:
        super().__init__()
        self._options = options
        self.needs_features = options.early_score != "rouge-l"
        self.needs_last_layer = options.early_score == "last-layer"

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
        if self._options.early_score == "coe":
            self.features.append([branch.features[-1] for branch in branches])
            costs = distances(self.features[-1])
        elif self._options.early_score == "last-layer":
            costs = last_layer_distances(branches)
        else:
            costs = rouge_l_distances(branches)
        self.votes.append(best(branches, costs))


def distances(features: Sequence[float]) -> list[float]:
    """Each feature's mean squared distance to the other finite ones; infinite if not finite."""
    finite = [feature for feature in features if math.isfinite(feature)]
    others = max(len(finite) - 1, 1)
    # fsum is exact in any order, so equal branches, and both of a pair, tie exactly.
    return [
        math.fsum([(feature - other) * (feature - other) for other in finite]) / others
        if math.isfinite(feature)
        else math.inf
        for feature in features
    ]


def last_layer_distances(branches: Sequence[Branch]) -> list[float]:
    """Each last-layer mean's summed squared distance to the other finite ones."""
    means = np.array([branch.last_layer for branch in branches], dtype=np.float64)
    is_finite = [bool(np.isfinite(mean).all()) for mean in means]
    return [
        math.fsum(np.square(means[is_finite] - mean).sum(axis=1)) if finite else math.inf
        for mean, finite in zip(means, is_finite, strict=True)
    ]


def rouge_l_distances(branches: Sequence[Branch]) -> list[float]:
    """Each text's summed 1 / ROUGE-L to the others."""
    table = rouge_l_table([branch.text for branch in branches])
    return [math.fsum(1 / max(score, _LEAST_ROUGE_L) for score in row) for row in table]
