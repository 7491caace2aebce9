"""Find a model's attention layers, and say why the fast runner cannot take it, if so."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from stbon_engine import private
from stbon_engine.attention.spec import IMPLEMENTATION, AttentionSpec
from stbon_engine.cache.storage import Buffer

_SURVEY = "stbon_survey"
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_KNOWN_ARGUMENTS = {"scaling", "sliding_window", "softcap", "dropout", "position_ids", "is_causal"}

Module = TypeVar("Module", bound=nn.Module)


class UnsupportedModelError(Exception):
    """The fast runner cannot show that it computes what transformers computes."""


def twin(model: Module) -> Module:
    """A copy with the same weights, whose modules and config may change without touching it."""
    configs: dict[int, Any] = {}

    def copied(module: Any) -> Any:
        children = {name: copied(child) for name, child in module.named_children()}
        new = private.with_children(module, **children)
        for name, value in vars(new).items():
            if isinstance(value, PreTrainedConfig):
                vars(new)[name] = copy.deepcopy(value, configs)
            elif isinstance(value, dict | set):
                vars(new)[name] = copy.copy(value)
        return new

    return copied(model).eval()


def rope_switch_length(config: PreTrainedConfig) -> int | None:
    """The length past which LongRoPE rotates *every* position differently."""
    rope = getattr(config, "rope_parameters", None) or {}
    for kind in (rope, *rope.values()):
        if isinstance(kind, dict) and kind.get("rope_type") == "longrope":
            return kind["original_max_position_embeddings"]
    return None


def unusual_layers(config: PreTrainedConfig) -> list[str]:
    """The kinds of layer, such as recurrent ones, that are not plain causal attention."""
    return sorted(set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS)


def check_plain(model: PreTrainedModel) -> None:
    """Refuse what the config and the weights' places already rule out."""
    config = model.config.get_text_config(decoder=True)
    kinds = unusual_layers(config)
    places = set(getattr(model, "hf_device_map", {}).values())
    refusals = {
        "it has its own attention code": not private.takes_registered_attention(model),
        f"it has layers of kind {kinds}": kinds,
        "its rotary embedding depends on the length": rope_switch_length(config) is not None,
        "its attention is not causal": getattr(config, "use_bidirectional_attention", 0) is True,
        "it is spread over several devices": len(places) > 1 or "disk" in places,
        "a wrapper has replaced a forward method": any(
            "forward" in vars(module) for module in model.modules()
        ),
    }
    for reason, holds in refusals.items():
        if holds:
            raise UnsupportedModelError(reason)


def install_attention(model: PreTrainedModel) -> tuple[list[AttentionSpec], nn.ModuleList]:
    """Switch the model to our attention. Returns its attention specs and its decoder layers."""
    config = model.config.get_text_config(decoder=True)
    calls: list[tuple[nn.Module, AttentionSpec]] = []
    private.set_attention(config, _SURVEY)
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    model.base_model(input_ids=token, position_ids=token, use_cache=False, stbon_calls=calls)
    private.set_attention(config, IMPLEMENTATION)

    modules = [module for module, _ in calls]
    stacks = [
        stack
        for stack in model.modules()
        if isinstance(stack, nn.ModuleList)
        and len(stack) == len(modules) > 0
        and all(module in layer.modules() for module, layer in zip(modules, stack, strict=True))
    ]
    if not stacks:
        raise UnsupportedModelError("its layers do not each call attention once")
    for layer, (module, spec) in enumerate(calls):
        if spec.window != _configured_window(config, layer):
            raise UnsupportedModelError("its sliding window is not passed to its attention")
        vars(module)["stbon_spec"] = spec
    for module in model.modules():
        # Dynamic RoPE changes only past the context window, and its check waits for the device.
        if getattr(module, "rope_type", None) == "dynamic":
            vars(module)["rope_type"] = "default"
    return [spec for _, spec in calls], stacks[0]


def _configured_window(config: PreTrainedConfig, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] == "full_attention":
        return None
    return getattr(config, "sliding_window", None) or None


def _record(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    stbon_calls: list[tuple[nn.Module, AttentionSpec]],
    **kwargs: Any,
) -> tuple[Tensor, None]:
    given = {name for name, value in kwargs.items() if value is not None and value is not False}
    if unknown := given - _KNOWN_ARGUMENTS:
        raise UnsupportedModelError(f"its attention takes {sorted(unknown)}")
    if attention_mask is not None or key.shape != value.shape:
        raise UnsupportedModelError("its attention has its own mask or head layout")
    _, heads, _, size = query.shape
    spec = AttentionSpec(
        cache=Buffer(2 * key.shape[1], size, value.dtype, value.device),
        heads=heads,
        kv_heads=key.shape[1],
        head_size=size,
        scale=kwargs.get("scaling") or size**-0.5,
        window=kwargs.get("sliding_window") or None,
        softcap=kwargs.get("softcap") or None,
    )
    stbon_calls.append((module, spec))
    return query.transpose(1, 2).contiguous(), None


AttentionInterface.register(_SURVEY, _record)
