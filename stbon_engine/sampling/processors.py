"""Changes to a row of logits before it is sampled."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stbon_engine.devices import upload


def penalize(logits: Tensor, seen: NDArray[np.int64], penalty: float) -> None:
    """Make the tokens in `seen` less likely, as transformers' repetition penalty does."""
    tokens = upload(seen, logits.device)
    scores = logits[tokens]
    logits[tokens] = torch.where(scores < 0, scores * penalty, scores / penalty)


def restrict(logits: Tensor, allowed: NDArray[np.int32]) -> None:
    """Rule out each token whose bit is clear."""
    banned = np.unpackbits(~allowed.view(np.uint8), count=len(logits), bitorder="little")
    logits.masked_fill_(upload(banned.view(bool), logits.device), -torch.inf)
