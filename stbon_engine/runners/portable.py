"""The portable runner: any causal model through its own forward and transformers' cache."""

import copy
import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from stbon_engine.model.survey import rope_switch_length, unusual_layers
from stbon_engine.runners.base import ROOT, RequestCache, Rows, Runner, StepOutput


@dataclass(eq=False)
class _Batch:
    """Sequences of one length in one transformers cache."""

    nodes: list[int]
    tokens: Tensor  # [sequences, length]
    cache: Any = None

    def select(self, nodes: list[int]) -> None:
        """Keep, repeat and reorder the sequences."""
        if nodes != self.nodes:
            index = torch.tensor([self.nodes.index(node) for node in nodes])
            self.nodes, self.tokens = nodes, self.tokens[index]
            if self.cache is not None:
                self.cache.reorder_cache(index)


class BatchedCache(RequestCache):
    """One batch, or more while some branches are paused at other lengths."""

    def __init__(self, token_bytes: int) -> None:
        self._token_bytes = token_bytes
        self.batches = [_Batch([ROOT], torch.zeros(1, 0, dtype=torch.long))]

    @property
    def nbytes(self) -> int:
        return sum(batch.tokens.numel() for batch in self.batches) * self._token_bytes

    def keep(
        self, tips: Collection[int], *, ended: Collection[int] = (), shrink: bool = False
    ) -> None:
        self.batches = [batch for batch in self.batches if set(batch.nodes) & set(tips)]
        for batch in self.batches:
            batch.select([node for node in batch.nodes if node in tips])


def input_device(model: PreTrainedModel) -> torch.device:
    """Weights that are offloaded show as being on no device."""
    return model.device if model.device.type != "meta" else torch.device("cpu")


class PortableRunner(Runner[BatchedCache]):
    name = "portable"
    takes_trees = False

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        config = model.config.get_text_config(decoder=True)
        self.device = input_device(model)
        # Some recurrent layers start afresh when they are given several tokens.
        self.chunks_prompts = not unusual_layers(config)
        self._rope_switch = rope_switch_length(config)
        # The older name is the one that remote code and a few models still take.
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = "past_key_values" if "past_key_values" in parameters else "cache"
        self._last_logits_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._takes_positions = "position_ids" in parameters

        trial = _Batch([ROOT], torch.zeros(1, 0, dtype=torch.long))
        self.vocab_size = self._extend(trial, [[0]], hidden=False).logits.shape[-1]
        if not hasattr(trial.cache, "reorder_cache"):
            raise TypeError("its cache cannot be forked into branches")
        # Recurrent layers have a state of fixed size, and no keys.
        keys = [getattr(layer, "keys", None) for layer in getattr(trial.cache, "layers", ())]
        self.token_bytes = 2 * sum(key.nbytes for key in keys if isinstance(key, Tensor))

    def new_cache(self, prompt_length: int) -> BatchedCache:
        return BatchedCache(self.token_bytes)

    def step(self, batch: Sequence[Rows[BatchedCache]]) -> StepOutput:
        (rows,) = batch
        order, outputs = self._prefill(rows) if rows.is_prompt else self._decode(rows)
        if not rows.outputs:
            return StepOutput(None, None)
        back = torch.tensor(order).argsort().to(self.device)
        logits = torch.cat([output.logits[:, -1].to(self.device) for output in outputs])[back]
        if not rows.hidden:
            return StepOutput(logits, None)
        hidden = [self._last_states(output.hidden_states) for output in outputs]
        return StepOutput(logits, torch.cat(hidden, dim=1)[:, back])

    def _last_states(self, levels: Sequence[Tensor]) -> Tensor:
        # Gemma 3n has several streams, of which the first is the main one. OPT's last is narrower.
        states = [(level[0] if level.dim() == 4 else level)[:, -1] for level in levels]
        width = max(state.shape[1] for state in states)
        return torch.stack([F.pad(s.to(self.device), (0, width - s.shape[1])) for s in states])

    def _prefill(self, rows: Rows[BatchedCache]) -> tuple[list[int], list[Any]]:
        (batch,) = rows.cache.batches
        tokens = list(rows.tokens)
        if rows.hidden and rows.outputs and len(tokens) > 1:
            # transformers returns the states of every position, so the last one goes alone.
            self._extend(batch, [tokens[:-1]], hidden=False)
            tokens = tokens[-1:]
        batch.nodes = [rows.first_node + len(rows) - 1]
        return [0], [self._extend(batch, [tokens], hidden=rows.hidden and rows.outputs > 0)]

    def _decode(self, rows: Rows[BatchedCache]) -> tuple[list[int], list[Any]]:
        order, outputs = [], []
        for batch in list(rows.cache.batches):
            own = [row for row, parent in enumerate(rows.parents) if parent in batch.nodes]
            if not own:
                continue
            if waiting := [node for node in batch.nodes if node in rows.paused]:
                rows.cache.batches.append(copy.deepcopy(batch))
                rows.cache.batches[-1].select(waiting)
            batch.select([rows.parents[row] for row in own])
            batch.nodes = [rows.first_node + row for row in own]
            order += own
            outputs.append(self._extend(batch, [[rows.tokens[row]] for row in own], rows.hidden))
        return order, outputs

    def _extend(self, batch: _Batch, tokens: list[list[int]], hidden: bool) -> Any:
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
        return output
