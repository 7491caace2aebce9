"""Logits processors: changes to a row before it is sampled."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stbon_engine.devices import upload
from stbon_engine.sampling.metadata import Edit


def process(logits: Tensor, edits: Sequence[Edit], first_row: int) -> Tensor:
    """The logits with their edits, as a copy. They are the output rows from `first_row` on."""
    edited = logits
    for row, penalty, seen, allowed in edits:
        if 0 <= row - first_row < len(logits):
            if edited is logits:
                edited = logits.to(torch.float32, copy=True)
            if seen is not None:
                _penalize(edited[row - first_row], seen, penalty)
            if allowed is not None:
                _restrict(edited[row - first_row], allowed)
    return edited


def _penalize(logits: Tensor, seen: NDArray[np.int64], penalty: float) -> None:
    """Make the tokens in `seen` less likely, as transformers' repetition penalty does."""
    tokens = upload(seen, logits.device)
    scores = logits[tokens]
    logits[tokens] = torch.where(scores < 0, scores * penalty, scores / penalty)


def _restrict(logits: Tensor, allowed: NDArray[np.int32]) -> None:
    """Rule out each token whose bit is clear."""
    banned = np.unpackbits(~allowed.view(np.uint8), count=len(logits), bitorder="little")
    logits.masked_fill_(upload(banned.view(bool), logits.device), -torch.inf)
