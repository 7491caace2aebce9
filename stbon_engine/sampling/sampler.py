"""Draw tokens. A draw depends on its seed, branch and position, and on nothing else."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stbon_engine.devices import upload

_BLOCK = 128


class Draw(NamedTuple):
    row: int
    uniform: float
    temperature: float
    top_k: int
    top_p: float


def uniform(seed: int, branch: int, position: int) -> float:
    """A number in [0, 1) that float32 holds exactly."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, branch, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def sample(logits: Tensor, edited: Tensor, draws: Sequence[Draw], *, signals: bool) -> Tensor:
    """For each draw: its token, log-probability and self-certainty, as float32 [draws, 3].

    Tokens come from the `edited` logits, and the signals, if asked for, from the model's own.
    The log-probability is not finite if the row had no valid distribution.
    """
    settings = upload(np.array(draws, np.float32), logits.device)
    rows = settings[:, 0].long()
    uniforms, temperature, top_k, top_p = settings[:, 1:].split(1, dim=1)
    scores, candidates = top_candidates(edited, max(draw.top_k for draw in draws))
    scores, candidates = scores[rows].float(), candidates[rows]

    best = scores[:, :1]
    weights = ((scores - best) / temperature.clamp_min(1e-30)).exp_()
    if len({draw.top_k for draw in draws}) > 1:
        weights *= torch.arange(scores.shape[1], device=scores.device) < top_k
    running = weights.cumsum(dim=1)
    # The nucleus ends at the first token that takes the running sum to top_p.
    last = (running < top_p * running[:, -1:]).sum(dim=1, keepdim=True)
    rank = (running <= uniforms * running.gather(1, last)).sum(dim=1, keepdim=True).minimum(last)
    tokens = candidates.gather(1, rank)
    if any(draw.temperature == 0 for draw in draws):
        # Half-precision logits often tie, and greedy decoding takes the first of them.
        tokens = tokens.where(temperature > 0, edited.max(dim=1, keepdim=True).indices[rows])

    validity = running[:, -1:] * 0
    if not signals:
        return torch.cat((tokens, validity, validity), dim=1)
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
    chosen = logprobs[rows[:, None], tokens] + validity
    certainty = -logprobs.nan_to_num_(neginf=0).mean(dim=1, keepdim=True)[rows]
    return torch.cat((tokens, chosen, certainty), dim=1)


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
