"""Read a model and its tokenizer from the hub or a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from stbon_engine.devices import choose_device, choose_dtype
from stbon_engine.errors import ModelLoadError, OptionError, STBoNError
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


def hub_arguments(options: LoadingOptions) -> dict[str, Any]:
    return {
        "revision": options.revision or "main",
        "token": options.token.get_secret_value() if options.token else None,
        "trust_remote_code": options.trust_remote_code,
    }


def load_config(model_id: str, options: LoadingOptions) -> PreTrainedConfig:
    return AutoConfig.from_pretrained(model_id, **hub_arguments(options))


def load_model(model_id: str, options: LoadingOptions) -> PreTrainedModel:
    if options.device_map is not None and options.device != "auto":
        raise OptionError("Give device or device_map, not both.")
    device = choose_device(options.device)
    config = load_config(model_id, options)
    check_causal(config)
    if not options.allow_pickle:
        check_no_pickle(config, unless="allow_pickle=True")
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        model_id,
        dtype=choose_dtype(options.dtype, config.dtype or config.get_text_config().dtype, device),
        device_map=options.device_map or device,
        use_safetensors=None if options.allow_pickle else True,
        output_loading_info=True,
        **hub_arguments(options),
    )
    model, report = loaded
    # transformers fills missing weights with random numbers, and only warns.
    if missing := sorted(report["missing_keys"]):
        raise ModelLoadError(
            f"{model_id!r} lacks {len(missing)} of a {type(model).__name__}'s weights, "
            f"such as {missing[0]!r}."
        )
    return model


def load_tokenizer(model_id: str, options: LoadingOptions) -> PreTrainedTokenizerBase:
    tokenizer: Any = AutoTokenizer.from_pretrained(model_id, **hub_arguments(options))
    if options.chat_template is not None:
        # The response template describes the replies of the chat template that came with it.
        tokenizer.chat_template, tokenizer.response_template = options.chat_template, None
    return tokenizer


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


def check_handed_in(model: PreTrainedModel, options: LoadingOptions) -> None:
    """Moving or casting a model that its owner still uses would break it for them."""
    check_causal(model.config)
    wrong_dtype = options.dtype != "auto" and getattr(torch, options.dtype) != model.dtype
    wrong_device = options.device != "auto" and choose_device(options.device) != model.device
    if wrong_dtype or wrong_device or options.device_map is not None:
        raise OptionError(
            f"A model object runs as it is, in {model.dtype} on {model.device}. "
            "Move or cast it before handing it in."
        )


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
