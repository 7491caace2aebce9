"""What a checkpoint's `generation_config` asks of each answer."""

import logging
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from stbon_engine.errors import OptionError
from stbon_engine.options import SAMPLING_OPTIONS, DecodingOptions, RequestOptions, parse_options

logger = logging.getLogger("stbon")
_GREEDY = 0.01


@dataclass(frozen=True)
class GenerationDefaults:
    sampling: dict[str, Any]
    stop: list[str]
    suppressed: list[int]

    @classmethod
    def of(cls, config: GenerationConfig | None) -> Self:
        config = config or GenerationConfig()
        given = {name: getattr(config, name) for name in SAMPLING_OPTIONS}
        # Best-of-N needs samples that differ, and a greedy checkpoint says nothing about those.
        spreads = [value for value in (config.temperature, config.top_p) if value is not None]
        if (
            config.do_sample is False
            or config.top_k == 1
            or any(0 <= x <= _GREEDY for x in spreads)
        ):
            given = {"repetition_penalty": config.repetition_penalty}
        valid: dict[str, Any] = {}
        for name, value in (given | {"stop": config.stop_strings}).items():
            try:
                if value is not None:
                    valid[name] = getattr(parse_options(DecodingOptions, {name: value}), name)
            except OptionError as error:
                logger.warning("A setting in the model's generation_config is ignored: %s", error)
        stop = valid.pop("stop", [])
        return cls(valid, stop, _suppressed(config))

    def apply(self, options: RequestOptions) -> RequestOptions:
        """A call's own sampling settings win. Stop strings, like end tokens, always hold."""
        changes = {k: v for k, v in self.sampling.items() if k not in options.model_fields_set}
        if self.stop:
            changes["stop"] = [*(options.stop or ()), *self.stop]
        return options.model_copy(update=changes)


class Suppressor:
    """Rules out `suppress_tokens` in place. Its shapes are fixed, so it can be captured."""

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        size = model.config.get_text_config(decoder=True).vocab_size
        tokens = [token for token in _suppressed(model.generation_config) if 0 <= token < size]
        self._tokens = torch.tensor(tokens, device=device) if tokens else None

    def __call__(self, logits: Tensor, value: float = -torch.inf) -> Tensor:
        return logits if self._tokens is None else logits.index_fill_(-1, self._tokens, value)


def _suppressed(config: GenerationConfig | None) -> list[int]:
    return sorted(set(getattr(config, "suppress_tokens", None) or ()))
