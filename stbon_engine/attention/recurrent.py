"""Recurrent layers in a flat step: short convolutions, and linear attention's scan."""

from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from stbon_engine.attention.metadata import COUNT, FIRST, OFFSET, SEQUENCE, SOURCE, TARGET, Indexes
from stbon_engine.cache.storage import Buffer
from stbon_engine.devices import upload

_CHUNK = 64


class States(ABC):
    """The recurrent states of one step. It reaches each layer as the keyword `stbon_states`."""

    def __init__(self, table: Tensor, sequences: int, widths: Collection[int]) -> None:
        """`table` is from `state_metadata`, and `widths` are those of the convolutions."""
        rows = torch.arange(table.shape[1], device=table.device)[:, None]
        offset, sequence = table[OFFSET, :, None], table[SEQUENCE, :, None]
        last = (table[FIRST, :sequences] + table[COUNT, :sequences] - 1).clamp_min(0)
        # Where each row's inputs are, among the sequences' earlier ones and then the step's.
        self._taps: dict[int, tuple[Tensor, Tensor]] = {}
        for width in widths:
            back = torch.arange(width - 1, -1, -1, device=table.device)
            earlier = (sequence + 1) * (width - 1) + offset - back
            taps = earlier.where(offset < back, sequences * (width - 1) + rows - back)
            self._taps[width] = taps.T.contiguous(), taps[last, 1:].flatten()

    def convolve(self, cache: Buffer, x: Tensor, weights: Tensor) -> Tensor:
        """A causal convolution of each channel: [rows, channels] by [width, channels]."""
        taps, kept = self._taps[len(weights)]
        earlier = self.load(cache)
        inputs = torch.cat((earlier.view(-1, x.shape[1]), x))
        self.store(cache, inputs.index_select(0, kept).view(earlier.shape))
        output = x * weights[-1]
        for tap in range(len(weights) - 1):
            output.addcmul_(inputs.index_select(0, taps[tap]), weights[tap])
        return output

    @abstractmethod
    def load(self, cache: Buffer) -> Tensor:
        """Each sequence's state before the step, [sequences, size]."""

    @abstractmethod
    def store(self, cache: Buffer, states: Tensor) -> None: ...

    @abstractmethod
    def scan(
        self,
        cache: Buffer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        beta: Tensor | None,
    ) -> Tensor:
        """For each token and head: S = exp(decay) S, then S += key^T u, and the output is query S.

        u is the value (Mamba-2), or beta times what S lacks of it (the gated delta rule). All are
        float32: [rows, heads, size], and [rows, heads] for `decay` and `beta`.
        """


class EagerStates(States):
    def __init__(self, metadata: Indexes, widths: Collection[int], device: torch.device) -> None:
        table, count = upload(metadata, device), int(np.count_nonzero(metadata[COUNT]))
        super().__init__(table, count, widths)
        self._sources, self._targets = table[SOURCE, :count], table[TARGET, :count]
        self._sequences = metadata[[FIRST, COUNT, SOURCE, TARGET], :count].T.tolist()

    def load(self, cache: Buffer) -> Tensor:
        states = cache.tensor[0].index_select(0, self._sources.clamp_min(0))
        return states.masked_fill_(self._sources[:, None] < 0, 0)

    def store(self, cache: Buffer, states: Tensor) -> None:
        cache.tensor[0].index_copy_(0, self._targets, states)

    def scan(
        self,
        cache: Buffer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        decay: Tensor,
        beta: Tensor | None,
    ) -> Tensor:
        states = cache.tensor.view(-1, *key.shape[1:], value.shape[2])
        output = torch.empty_like(value)
        for first, count, source, target in self._sequences:
            state = states[target]
            before = states[source] if source >= 0 else state.zero_()
            for start in range(first, first + count, _CHUNK):
                rows = slice(start, min(start + _CHUNK, first + count))
                q, k, v, g = (
                    x[rows].transpose(0, 1) for x in (query, key, value, decay[..., None])
                )
                gate = None if beta is None else beta[rows].T[..., None]
                advance = _one_token if rows.stop - start == 1 else _chunk
                output[rows] = advance(before, state, q, k, v, g, gate).transpose(0, 1)
                before = state
        return output


def _one_token(
    before: Tensor,
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor | None,
) -> Tensor:
    """Inputs are [heads, 1, size]. The state is large, so it is updated in place."""
    torch.mul(before, decay.exp(), out=state)
    update = value if beta is None else (value - key @ state).mul_(beta)
    return query @ state.addcmul_(key.mT, update)


def _chunk(
    before: Tensor,
    state: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor | None,
) -> Tensor:
    """The same for [heads, tokens, size], as products of matrices."""
    decayed = decay.cumsum(dim=1)
    between = (decayed - decayed.mT).tril_().exp_().tril_()  # [heads, token, earlier token]
    updates = value
    if beta is not None:
        # Each update depends on those before it, through a unit triangular system.
        lacking = (value - decayed.exp() * (key @ before)) * beta
        system = (key @ key.mT).mul_(between).mul_(beta)
        updates = torch.linalg.solve_triangular(system, lacking, upper=False, unitriangular=True)
    output = decayed.exp() * (query @ before) + (query @ key.mT).mul_(between) @ updates
    torch.mul(before, decayed[:, -1:].exp(), out=state)
    state.baddbmm_((key * between[:, -1:].mT).mT, updates)
    return output
