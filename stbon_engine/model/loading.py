"""Load a model's weights, and refuse a model that cannot write text."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, cast

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    GenerationMixin,
    GgufConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from stbon_engine.devices import choose_device, choose_dtype
from stbon_engine.errors import ModelLoadError, OptionError, STBoNError
from stbon_engine.model.checkpoint import Checkpoint
from stbon_engine.model.compressed import keep_compressed
from stbon_engine.model.lora import adapter_folder, unwrapped, with_adapter
from stbon_engine.model.multimodal import drop_towers
from stbon_engine.options import LoadingOptions

_UNBOUNDED_CONTEXT = 2**17
_SAFETENSORS = (".safetensors", ".safetensors.index.json")


@contextmanager
def load_errors(name: str, kind: str = "") -> Iterator[None]:
    """The hub, safetensors and transformers each raise their own kinds."""
    try:
        yield
    except STBoNError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ModelLoadError(f"Cannot load {kind}{name!r}. {cause}") from error


def load_config(model_id: str, options: LoadingOptions) -> PreTrainedConfig:
    return Checkpoint.find(model_id, options).config()


def load_model(checkpoint: Checkpoint) -> PreTrainedModel:
    if checkpoint.base is None:
        model = _load_whole(checkpoint)
    else:
        folder = _checked_adapter(checkpoint)
        model = with_adapter(_load_whole(checkpoint.base), folder)
    model.generation_config = checkpoint.generation_config() or model.generation_config
    model = keep_compressed(model)
    drop_towers(model)
    return model


def _checked_adapter(checkpoint: Checkpoint) -> str:
    if find_spec("peft") is None:
        raise ModelLoadError(f"{checkpoint.name!r} holds an adapter. It needs `pip install peft`.")
    return adapter_folder(checkpoint)


def _load_whole(checkpoint: Checkpoint) -> PreTrainedModel:
    options = checkpoint.options
    if options.device_map is not None and options.device != "auto":
        raise OptionError("Give device or device_map, not both.")
    device = choose_device(options.device)
    config = checkpoint.config()
    check_causal(config)
    _check_not_quantized_twice(config, options)
    if not options.allow_pickle:
        check_no_pickle(config, unless="allow_pickle=True")
    if checkpoint.has_adapter:  # Beside the whole model, transformers loads it.
        _checked_adapter(checkpoint)
    stored = config.dtype or config.get_text_config().dtype
    if options.gguf_file:
        stored = stored or torch.bfloat16  # Unpacked, its few bits need no more.
    if stored is None and options.dtype == "auto":
        model = _read_weights(checkpoint, config, device, "auto")  # Only they can tell.
        if choose_dtype("auto", stored := model.dtype, device) == stored:
            return model
        del model
    return _read_weights(checkpoint, config, device, choose_dtype(options.dtype, stored, device))


def _read_weights(
    checkpoint: Checkpoint, config: PreTrainedConfig, device: torch.device, dtype: torch.dtype | str
) -> PreTrainedModel:
    options, kind = checkpoint.options, type(config)
    is_wrapper = kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_MULTIMODAL_LM_MAPPING
    arguments = checkpoint.arguments
    if options.gguf_file:  # Left packed, it would run only in kernels downloaded from the hub.
        arguments["quantization_config"] = GgufConfig(dequantize=True)
    loader = AutoModelForMultimodalLM if is_wrapper else AutoModelForCausalLM
    loaded: Any = loader.from_pretrained(
        checkpoint.name,
        dtype=dtype,
        device_map=options.device_map or device,
        use_safetensors=None if options.allow_pickle else True,
        output_loading_info=True,
        **arguments,
    )
    model, report = loaded
    # transformers fills missing weights with random numbers, and only warns.
    if missing := sorted(report["missing_keys"]):
        raise ModelLoadError(
            f"{checkpoint.name!r} lacks {len(missing)} of a {type(model).__name__}'s weights, "
            f"such as {missing[0]!r}."
        )
    return model


def _check_not_quantized_twice(config: PreTrainedConfig, options: LoadingOptions) -> None:
    if options.quantize and getattr(config, "quantization_config", None):
        raise OptionError(f"quantize={options.quantize!r} cannot apply: it is already quantized.")


def check_no_pickle(config: PreTrainedConfig, unless: str) -> None:
    """A config may name its own weights file, and transformers then ignores use_safetensors."""
    named = getattr(config, "transformers_weights", None)
    if named and not named.endswith(_SAFETENSORS):
        raise ModelLoadError(f"{named!r} is not safetensors. It loads only with {unless}.")


def check_causal(config: PreTrainedConfig) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise ModelLoadError(
            f"{config.model_type!r} is an encoder-decoder model. Only decoder-only models can run."
        )
    if getattr(config, "is_decoder", True) is False and any(
        not name.endswith("ForCausalLM") for name in config.architectures or ()
    ):
        raise ModelLoadError(f"{config.model_type!r} is an encoder, which cannot write text.")


def handed_in(model: PreTrainedModel, options: LoadingOptions) -> PreTrainedModel:
    """What to run. Moving or casting a model that its owner still uses would break it for them."""
    check_causal(model.config)
    _check_not_quantized_twice(model.config, options)
    wrong_dtype = options.dtype != "auto" and getattr(torch, options.dtype) != model.dtype
    wrong_device = options.device != "auto" and choose_device(options.device) != model.device
    if wrong_dtype or wrong_device or options.device_map is not None:
        raise OptionError(
            f"A model object runs as it is, in {model.dtype} on {model.device}. "
            "Move or cast it before handing it in."
        )
    model = unwrapped(model)
    if isinstance(inner := getattr(model, "language_model", None), GenerationMixin):
        # Llama 4's wrapper holds a whole language model, with the head.
        settings, model = model.generation_config, copy.copy(cast(PreTrainedModel, inner))
        model.generation_config = settings
    return keep_compressed(model)


def with_template(
    tokenizer: PreTrainedTokenizerBase, template: str | None
) -> PreTrainedTokenizerBase:
    """As a copy, since the tokenizer may be its owner's."""
    if template is None:
        return tokenizer
    changed: Any = copy.copy(tokenizer)
    # The response template describes the replies of the chat template that came with it.
    changed.chat_template, changed.response_template = template, None
    return changed


def eos_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """A model may name an end token in any of three places."""
    found: set[int] = set()
    for source in (model.generation_config, model.config.get_text_config(), tokenizer):
        ids = getattr(source, "eos_token_id", None)
        found.update([ids] if isinstance(ids, int) else ids or ())
    return frozenset(found)


def context_window(config: PreTrainedConfig) -> int:
    """Recurrent and ALiBi models state none."""
    config = config.get_text_config(decoder=True)
    stated = getattr(config, "max_position_embeddings", None) or getattr(
        config, "max_seq_len", None
    )
    return stated or _UNBOUNDED_CONTEXT
