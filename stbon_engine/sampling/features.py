"""The chain-of-embedding feature, from running sums of hidden states."""

import torch
from torch import Tensor

_FLOOR = 1e-12
_MOST_BYTES = 2**25


def add_hidden(sums: Tensor, hidden: Tensor, table: Tensor, *, last_layer: bool) -> Tensor:
    """Add rows of `hidden` to slots of `sums`, both [layers + 1, any, width].

    `table` holds each row, the slot that it is added to, and the slot that takes the result. Gives
    [rows, 1] features, with the final layer's sums after them if they are wanted.
    """
    rows, sources, targets = table
    added = sums.index_select(1, sources).add_(hidden.index_select(1, rows))
    sums.index_copy_(1, targets, added)
    parts = added.split(max(_MOST_BYTES // added[:, 0].nbytes, 1), dim=1)
    features = torch.cat([chain_of_embedding(part) for part in parts])[:, None]
    return torch.cat((features, added[-1]), dim=1) if last_layer else features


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
