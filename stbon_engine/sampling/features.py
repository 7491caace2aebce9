"""The chain-of-embedding feature, from running sums of hidden states."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

_FLOOR = 1e-12


class HiddenSums:
    """For each live node of one request, the sum of the states that led up to its next token.

    Branches with the same tokens share a node, so their features are equal to the last bit.
    """

    def __init__(self) -> None:
        self._nodes: list[int] = []
        self._sums = torch.empty(0)  # [layers + 1, nodes, width]

    def add(
        self, hidden: Tensor, parents: Sequence[int], nodes: Sequence[int], paused: Collection[int]
    ) -> Tensor:
        """Add each row's states to its parent's sum. Returns the rows' sums."""
        if self._nodes == [*nodes, *paused]:  # A step that is tried again counts once.
            return self._sums[:, : len(nodes)]
        sources = [*parents, *paused]
        if not self._nodes:
            self._sums = torch.zeros_like(hidden, dtype=torch.float32)
        elif sources != self._nodes:
            by_node = dict(zip(self._nodes, self._sums.unbind(1), strict=True))
            self._sums = torch.stack([by_node[source] for source in sources], dim=1)
        self._nodes = [*nodes, *paused]
        return self._sums[:, : len(nodes)].add_(hidden)


def chain_of_embedding(states: Tensor) -> Tensor:
    """[layers + 1, rows, width] gives one feature a row. Sums and means give the same."""
    norms = torch.linalg.vector_norm(states, dim=-1)

    def moves(start: slice, end: slice) -> tuple[Tensor, Tensor]:
        distance = torch.linalg.vector_norm(states[end] - states[start], dim=-1)
        lengths = (norms[start] * norms[end]).clamp_min(_FLOOR)
        cosine = torch.linalg.vecdot(states[start], states[end]) / lengths
        return distance, cosine.clamp(-1, 1).acos()

    distances, angles = moves(slice(None, -1), slice(1, None))
    span, turn = moves(slice(None, 1), slice(-1, None))
    return (distances / span.clamp_min(_FLOOR) - angles / turn.clamp_min(_FLOOR)).mean(dim=0)
