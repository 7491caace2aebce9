"""The portable runner: any causal model through its own forward and transformers' cache."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from stbon_engine.cache.manager import CacheManager
from stbon_engine.cache.pool import BlockPool
from stbon_engine.cache.storage import Buffer
from stbon_engine.cache.tables import BLOCK_SIZE, Table
from stbon_engine.model.generation import Suppressor
from stbon_engine.model.survey import rope_switch_length, unusual_layers
from stbon_engine.rows import Rows, StepRows
from stbon_engine.runners.base import ModelOutput, Runner

_COUNTED_BYTES = 2**10


class _Batch:
    """Sequences of one length in one transformers cache."""

    def __init__(self, tokens: Tensor, cache: Any) -> None:
        self.tokens, self.cache = tokens, cache  # [sequences, length]
        self.members: dict[_Member, int] = {}

    def narrowed_to(self, members: Sequence["_Member"]) -> "_Batch":
        """A batch with a sequence for each of these, in order. Any others keep this one."""
        index = [self.members.pop(member) for member in members]
        batch = _Batch(
            self.tokens[index], copy.deepcopy(self.cache) if self.members else self.cache
        )
        if batch.cache is not None and index != list(range(len(self.tokens))):
            batch.cache.reorder_cache(torch.tensor(index))
        for place, member in enumerate(members):
            member.batch, batch.members[member] = batch, place
        return batch


class _Member(Table):
    """A sequence's place in a batch. Its blocks only count the memory, of which none is shared."""

    def __init__(self, pool: BlockPool, token_bytes: int, state_bytes: int) -> None:
        super().__init__(pool)
        self._token_bytes, self._state_bytes, self._length = token_bytes, state_bytes, 0
        self.batch = _Batch(torch.zeros(1, 0, dtype=torch.long), None)
        self.batch.members[self] = 0

    def blocks_for(self, tokens: int) -> int:
        return -(-(tokens * self._token_bytes + self._state_bytes) // self.pool.block_bytes)

    def blocks_needed(self, count: int) -> int:
        return max(self.blocks_for(self._length + count) - len(self.blocks), 0)

    def append(self, count: int) -> None:
        self._length += count

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.blocks, self.batch.members[twin] = [], self.batch.members[self]
        return twin

    def free(self) -> None:
        super().free()
        del self.batch.members[self], self.batch


def input_device(model: PreTrainedModel) -> torch.device:
    """Weights that are offloaded show as being on no device."""
    return model.device if model.device.type != "meta" else torch.device("cpu")


class PortableRunner(Runner):
    """Each request has its own forward pass."""

    name = "portable"

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self.device = model, input_device(model)
        config = model.config.get_text_config(decoder=True)
        # Some recurrent layers start afresh when they are given several tokens.
        self.chunks_prompts = not unusual_layers(config)
        self._suppress = Suppressor(model, self.device)
        self._rope_switch = rope_switch_length(config)
        # The older name is the one that remote code and a few models still take.
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = "past_key_values" if "past_key_values" in parameters else "cache"
        self._last_logits_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._takes_positions = "position_ids" in parameters

        trial = _Batch(torch.zeros(1, 0, dtype=torch.long), None)
        logits, hidden = self._extend(trial, [[0]], hidden=True)
        if not hasattr(trial.cache, "reorder_cache"):
            raise TypeError("its cache cannot be forked into branches")
        assert hidden is not None
        token_bytes, state_bytes = _sizes(trial.cache)
        unit = max(BLOCK_SIZE * token_bytes, state_bytes // BLOCK_SIZE, _COUNTED_BYTES)
        member = partial(_Member, BlockPool(1, [], unit), token_bytes, state_bytes)
        sums = Buffer(len(hidden), hidden.shape[2], torch.float32, self.device)
        super().__init__(CacheManager([member], sums), self.device, logits.shape[-1])

    def forward(self, batch: StepRows) -> ModelOutput:
        found = {id(rows): rest for group in batch for rows, *rest in self._forward(group)}
        outputs = [found[id(rows)] for group in batch for rows in group if rows.outputs]
        if not outputs:
            return ModelOutput(torch.empty(0), None)
        logits, states = zip(*outputs, strict=True)
        if (some := next((own for own in states if own is not None), None)) is not None:
            some = torch.stack([some if own is None else own for own in states], dim=1)
        return ModelOutput(torch.stack(logits), some)

    def logits(self, states: Tensor) -> Tensor:
        return self._suppress(states)

    def _forward(self, group: Sequence[Rows]) -> Iterator[tuple[Rows, Any, Any]]:
        """One batch, or more after some branches were paused at other lengths."""
        by_batch: dict[_Batch, dict[_Member, Rows]] = defaultdict(dict)
        for rows in group:
            member = cast(_Member, rows.cache.tables[0])
            by_batch[member.batch][member] = rows
        for source, members in by_batch.items():
            batch, tokens = source.narrowed_to(list(members)), [r.tokens for r in members.values()]
            if group[0].hidden and len(tokens[0]) > 1:
                # transformers returns the states of every position, so the last one goes alone.
                self._extend(batch, [own[:-1] for own in tokens], hidden=False)
                tokens = [own[-1:] for own in tokens]
            logits, hidden = self._extend(batch, tokens, group[0].hidden)
            for place, rows in enumerate(members.values()):
                yield rows, logits[place], None if hidden is None else hidden[:, place]

    def _extend(
        self, batch: _Batch, tokens: list[list[int]], hidden: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The last position's logits and hidden states."""
        new, length = torch.tensor(tokens), batch.tokens.shape[1]
        batch.tokens = torch.cat((batch.tokens, new), dim=1)
        if self._rope_switch and length <= self._rope_switch < batch.tokens.shape[1]:
            new, batch.cache = batch.tokens, None  # Every cached key is out of date.
        extras: dict[str, Any] = {self._cache_name: batch.cache, **self._last_logits_only}
        if self._takes_positions:  # Not every model works them out from its cache.
            positions = torch.arange(batch.tokens.shape[1], device=self.device)[-new.shape[1] :]
            extras["position_ids"] = positions.expand(len(new), -1)
        output = self._model(
            input_ids=new.to(self.device),
            use_cache=True,
            output_hidden_states=hidden,
            **extras,
        )
        batch.cache = getattr(output, self._cache_name, None)
        logits = output.logits[:, -1].to(self.device, copy=True)
        return logits, self._last_states(output.hidden_states, new.shape[1]) if hidden else None

    def _last_states(self, levels: Sequence[Tensor], length: int) -> Tensor:
        # OPT's last level is narrower.
        states = [_one_stream(level, length)[:, -1] for level in levels]
        width = max(state.shape[1] for state in states)
        return torch.stack([F.pad(s.to(self.device), (0, width - s.shape[1])) for s in states])


def _one_stream(level: Tensor, length: int) -> Tensor:
    """[sequences, length, width], from a model that may have several residual streams."""
    if level.dim() == 3:
        return level
    # Gemma 3n's come first, led by the main one. DeepSeek V4's come third, and are peers.
    return level[0] if level.shape[2] == length else level.mean(dim=2)


def _sizes(cache: Any) -> tuple[int, int]:
    """From a cache of one token: the bytes of its keys and values, and of its recurrent states."""
    sizes = [0, 0]
    for layer in getattr(cache, "layers", ()):
        for name, held in vars(layer).items():
            tensors = held.values() if isinstance(held, dict) else [held]
            size = sum(each.nbytes for each in tensors if isinstance(each, Tensor) and each.dim())
            sizes[name not in ("keys", "values")] += size
    return sizes[0], sizes[1]
