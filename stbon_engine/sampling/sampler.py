"""Draw tokens. Shapes are fixed and nothing waits for the device, so it can be captured."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stbon_engine.sampling.metadata import ROW, TEMPERATURE, TOP_K, UNIFORM

_BLOCK = 128


class SamplerShape(NamedTuple):
    """What decides which operations run."""

    top_k: int
    greedy: bool
    signals: bool

    @classmethod
    def of(cls, draws: NDArray[np.float32], *, signals: bool) -> "SamplerShape":
        return cls(int(draws[:, TOP_K].max()), not draws[:, TEMPERATURE].all(), signals)


def sample(logits: Tensor, edited: Tensor, draws: Tensor, shape: SamplerShape) -> Tensor:
    """For each draw: its token, log-probability and self-certainty, as float32 [3, draws].

    Tokens come from the `edited` logits, and the signals from the model's own.
    """
    rows = draws[:, ROW].long()
    uniforms, temperature, top_k, top_p = draws[:, UNIFORM:].split(1, dim=1)
    scores, candidates = top_candidates(edited, shape.top_k)
    scores, candidates = scores.index_select(0, rows).float(), candidates.index_select(0, rows)

    best = scores[:, :1]
    weights = ((scores - best) / temperature.clamp_min(1e-30)).exp_()
    weights *= torch.arange(shape.top_k, device=scores.device) < top_k
    running = weights.cumsum(dim=1)
    # The nucleus ends at the first token that takes the running sum to top_p.
    last = (running < top_p * running[:, -1:]).sum(dim=1, keepdim=True)
    rank = (running <= uniforms * running.gather(1, last)).sum(dim=1, keepdim=True).minimum(last)
    tokens = candidates.gather(1, rank)[:, 0]
    if shape.greedy:
        # Half-precision logits often tie, and greedy decoding takes the first of them.
        tokens = tokens.where(temperature[:, 0] > 0, edited.max(dim=1).indices[rows])

    validity = running[:, -1] * 0
    if not shape.signals:
        return torch.stack((tokens, validity, validity))
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
    chosen = logprobs[rows, tokens] + validity
    return torch.stack((tokens, chosen, -logprobs.nan_to_num_(neginf=0).mean(dim=1)[rows]))


def top_candidates(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, sorted. The best tokens lie in the blocks with the best maxima: search only those."""
    rows, size = logits.shape
    if size % _BLOCK or 4 * count * _BLOCK > size:
        return logits.topk(count)
    blocks = logits.reshape(rows, -1, _BLOCK)
    chosen = blocks.amax(dim=2).topk(count, sorted=False).indices
    scores, places = (
        blocks.gather(1, chosen[..., None].expand(-1, -1, _BLOCK)).flatten(1).topk(count)
    )
    return scores, chosen.gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK
