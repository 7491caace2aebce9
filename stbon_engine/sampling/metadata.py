"""What the sampler is told about a step, and what it gives back. Both are plain data."""

import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ROW, UNIFORM, TEMPERATURE, TOP_K, TOP_P = range(5)


class Edit(NamedTuple):
    """What the logits processors do to one output row."""

    row: int
    penalty: float
    seen: NDArray[np.int64] | None
    allowed: NDArray[np.int32] | None
    """A bitmask over the vocabulary."""


@dataclass
class SamplingMetadata:
    draws: NDArray[np.float32]
    """[draws, ROW to TOP_P], in the order of their rows. Equal branches draw from one row."""
    signals: bool = False
    """Whether log-probabilities and self-certainties are wanted."""
    last_layer: bool = False
    """Whether the final layer's sums are wanted beside the features."""
    edits: list[Edit] = field(default_factory=list)


class SamplerOutput(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    """Not finite for a row with no valid distribution, with or without signals."""
    certainties: list[float]
    features: list[float]
    """For each row whose hidden states were summed, like `last_layers`."""
    last_layers: NDArray[np.float32] | None


def uniform(seed: int, branch: int, position: int) -> float:
    """A number in [0, 1) that float32 holds exactly. A draw depends on nothing else."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, branch, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24
