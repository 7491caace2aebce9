"""A transformers model in two halves: the layers, and the head that gives logits."""

from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stbon_engine import private
from stbon_engine.attention.recurrent import States
from stbon_engine.attention.spec import Attention, AttentionSpec
from stbon_engine.model.generation import Suppressor
from stbon_engine.model.recurrent import Recurrence

_MOST_STACKED_ROWS = 32


class Decoder:
    def __init__(
        self,
        model: PreTrainedModel,
        layers: nn.ModuleList,
        specs: list[AttentionSpec],
        recurrence: Recurrence,
        chunked: bool,
        rope_switch: int | None,
    ) -> None:
        """In a `chunked` model a window does not slide: it starts afresh when it is full."""
        self.specs, self.layers, self.recurrence = specs, layers, recurrence
        self.chunked, self.rope_switch = chunked, rope_switch
        self.dtype, self.device = model.dtype, model.device
        self.width: int = model.config.get_text_config(decoder=True).hidden_size
        self.levels = len(layers) + 1
        self._suppress = Suppressor(model, self.device)
        self._model = model
        self._body_name, self._body = next(
            pair for pair in model.named_children() if layers in pair[1].modules()
        )

    @cached_property
    def _head(self) -> PreTrainedModel:
        """The model's own forward scales and caps the logits, so it runs with no layers."""
        return private.with_children(self._model, **{self._body_name: _GivenStates()})

    def new_states(self, rows: int, *, hidden: bool) -> Tensor:
        shape = (self.levels if hidden else 1, rows, self.width)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def run(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Attention,
        states: States | None,
        picks: Tensor,
        out: Tensor,
    ) -> None:
        """Write the states of the rows `picks` into `out`: each layer's, or only the final one."""
        # For few rows, one copy of them all takes less time than one pick for each layer.
        stacks = len(tokens) <= _MOST_STACKED_ROWS
        levels: list[Tensor] = []

        def pick(_: Any, inputs: tuple[Tensor, ...]) -> None:
            if inputs[0].shape[2:] != out.shape[2:]:
                raise ValueError("its hidden states are not all one row of one width")
            level = inputs[0][0]
            if not stacks:
                level = torch.index_select(level, 0, picks, out=out[len(levels)])
            levels.append(level)

        with ExitStack() as hooks:
            for layer in self.layers if len(out) > 1 else ():
                hooks.enter_context(layer.register_forward_pre_hook(pick))
            final = self._body(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                stbon_attention=attention,
                stbon_states=states,
                stbon_positions=positions,
            )[0]
        pick(None, (final,))
        if stacks:
            out.copy_(torch.stack(levels).index_select(1, picks))

    def logits(self, states: Tensor) -> Tensor:
        return self._suppress(self._head.forward(inputs_embeds=states[None]).logits[0])


class _GivenStates(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> "_States":
        return _States((inputs_embeds,))


class _States(tuple[Tensor]):
    """A base model's output with nothing in it but the final states."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None
