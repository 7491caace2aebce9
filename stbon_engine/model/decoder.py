"""A transformers model in two halves: the layers, and the head that gives logits."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from stbon_engine.attention.spec import Attention, AttentionSpec


class Decoder:
    def __init__(
        self, model: PreTrainedModel, specs: list[AttentionSpec], layers: nn.ModuleList
    ) -> None:
        self.specs, self.layers = specs, layers
        self.dtype, self.device = model.dtype, model.device
        self.width: int = model.config.get_text_config(decoder=True).hidden_size
        self._body = model.base_model
        # The model's own forward scales and caps the logits, so it runs with its layers cut out.
        self._head = copy.copy(model)
        self._head._modules = {**model._modules, model.base_model_prefix: _GivenStates()}

    def new_hidden(self, rows: int) -> Tensor:
        shape = (len(self.layers) + 1, rows, self.width)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def states(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: Attention,
        picks: Tensor | None = None,
        hidden: Tensor | None = None,
    ) -> Tensor:
        """Each row's final state. Every layer's state of the rows `picks` goes into `hidden`."""

        def pick_into(level: Tensor) -> Callable[[Any, tuple[Tensor, ...]], None]:
            def pick(_: Any, inputs: tuple[Tensor, ...]) -> None:
                if picks is None or inputs[0].shape[2:] != level.shape[1:]:
                    raise ValueError("its hidden states are not all one row of one width")
                torch.index_select(inputs[0][0], 0, picks, out=level)

            return pick

        with ExitStack() as hooks:
            if hidden is not None:
                for layer, level in zip(self.layers, hidden[:-1], strict=True):
                    hooks.enter_context(layer.register_forward_pre_hook(pick_into(level)))
            states = self._body(
                input_ids=tokens[None],
                position_ids=positions[None],
                use_cache=False,
                stbon_attention=attention,
            )[0]
        if hidden is not None:
            pick_into(hidden[-1])(None, (states,))
        return states[0]

    def logits(self, states: Tensor) -> Tensor:
        return self._head.forward(inputs_embeds=states[None]).logits[0]


class _GivenStates(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> "_States":
        return _States((inputs_embeds,))


class _States(tuple[Tensor]):
    """A base model's output with nothing in it but the final states."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None
