"""Find a model's attention layers, and say why the fast runner cannot take it, if so."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from stbon_engine import private
from stbon_engine.attention.spec import IMPLEMENTATION, AttentionSpec
from stbon_engine.cache.storage import Buffer
from stbon_engine.model.decoder import Decoder
from stbon_engine.model.recurrent import install_recurrence
from stbon_engine.model.variants import install_variants

_SURVEY = "stbon_survey"
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_CHUNKED = "chunked_attention"
_OTHER_KNOWN_LAYERS = {_CHUNKED, "linear_attention", "conv", "mlp", "moe"}
_KNOWN_ARGUMENTS = {"scaling", "sliding_window", "softcap", "s_aux", "is_causal"}
_UNUSED_ARGUMENTS = {"dropout", "position_ids", "use_cache", "stbon_positions"}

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


def has_experts(model: nn.Module) -> bool:
    return any("experts" in name for name, _ in model.named_parameters())


def unusual_layers(config: PreTrainedConfig) -> list[str]:
    """The kinds of layer, such as recurrent ones, that are not plain causal attention."""
    return sorted(set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS)


def check_plain(model: PreTrainedModel) -> None:
    """Refuse what the config and the weights' places already rule out."""
    config = model.config.get_text_config(decoder=True)
    kinds = sorted(set(unusual_layers(config)) - _OTHER_KNOWN_LAYERS)
    places = set(getattr(model, "hf_device_map", {}).values())
    refusals = {
        "it has its own attention code": not private.takes_registered_attention(model),
        f"it has layers of kind {kinds}": kinds,
        "its layers' rotary embeddings depend on the length": rope_switch_length(config)
        and "rope_type" not in config.rope_parameters,
        "its attention is not causal": getattr(config, "use_bidirectional_attention", 0) is True,
        "it is spread over several devices": len(places) > 1 or "disk" in places,
        "a wrapper has replaced a forward method": any(
            "forward" in vars(module) for module in model.modules()
        ),
    }
    for reason, holds in refusals.items():
        if holds:
            raise UnsupportedModelError(reason)


def install_attention(model: PreTrainedModel) -> Decoder:
    """Switch the model to our attention and recurrent states."""
    config = model.config.get_text_config(decoder=True)
    install_variants(model, rope_switch := rope_switch_length(config))
    calls: list[tuple[nn.Module, AttentionSpec]] = []
    private.set_attention(config, _SURVEY)
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    ours = {"stbon_calls": calls, "stbon_positions": token[0]}
    cache = model(input_ids=token, position_ids=token, use_cache=True, **ours).cache
    private.set_attention(config, IMPLEMENTATION)

    modules = {module for module, _ in calls}
    stacks = [
        stack
        for stack in model.modules()
        if isinstance(stack, nn.ModuleList) and modules <= set(stack.modules())
    ]
    if not (stacks and 0 < len(calls) == len(modules)):
        raise UnsupportedModelError("it has no stack of layers that call attention once each")
    layers, kinds = stacks[0], getattr(config, "layer_types", None)
    for module, spec in calls:
        index = next(at for at, layer in enumerate(layers) if module in layer.modules())
        if kinds and kinds[index] == _CHUNKED:
            spec.window = config.attention_chunk_size
        elif spec.window != _configured_window(config, index):
            raise UnsupportedModelError("its sliding window is not passed to its attention")
        vars(module)["stbon_spec"] = spec
    recurrence = install_recurrence(layers)
    if [len(recurrence.convolutions), len(recurrence.scans)] != _count_states(cache):
        raise UnsupportedModelError("it has a recurrent state of a kind that is not known")
    specs = [spec for _, spec in calls]
    return Decoder(model, layers, specs, recurrence, _CHUNKED in (kinds or ()), rope_switch)


def _count_states(cache: Any) -> list[int]:
    return [
        sum(
            state is not None
            for layer in cache.layers
            for state in getattr(layer, name, {}).values()
        )
        for name in ("conv_states", "recurrent_states")
    ]


def _configured_window(config: PreTrainedConfig, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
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
    if unknown := given - _KNOWN_ARGUMENTS - _UNUSED_ARGUMENTS:
        raise UnsupportedModelError(f"its attention takes {sorted(unknown)}")
    if attention_mask is not None or key.shape != value.shape:
        raise UnsupportedModelError("its attention has its own mask or head layout")
    variant: Any = getattr(module, "stbon_variant", None)
    if variant is not None:
        query = variant.query(query, kwargs["stbon_positions"])
    (_, heads, _, size), sinks = query.shape, kwargs.get("s_aux")
    spec = AttentionSpec(
        cache=Buffer(2 * key.shape[1], size, value.dtype, value.device),
        heads=heads,
        kv_heads=key.shape[1],
        head_size=size,
        scale=kwargs.get("scaling") or size**-0.5,
        window=kwargs.get("sliding_window") or None,
        softcap=kwargs.get("softcap") or None,
        sinks=None if sinks is None else sinks.detach().float().clone(),
    )
    stbon_calls.append((module, spec))
    output = query.transpose(1, 2).contiguous()
    return output if variant is None else variant.output(output), None


AttentionInterface.register(_SURVEY, _record)
