"""PEFT adapters: one that is saved, and one on a model object."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from stbon_engine.errors import ModelLoadError
from stbon_engine.model.checkpoint import Checkpoint


def adapter_folder(checkpoint: Checkpoint) -> str:
    """Fetch the weights. peft and transformers would each read a pickle unasked."""
    weights = checkpoint.file("adapter_model.safetensors")
    if weights is None and checkpoint.options.allow_pickle:
        weights = checkpoint.file("adapter_model.bin")
    if weights is None:
        raise ModelLoadError(
            f"The adapter {checkpoint.name!r} has no adapter_model.safetensors. "
            "An adapter_model.bin loads only with allow_pickle=True."
        )
    return str(weights.parent)


def with_adapter(model: PreTrainedModel, folder: str) -> PreTrainedModel:
    """Merged, a LoRA costs a step nothing. Quantized weights would round it away."""
    from peft import PeftConfig, get_peft_model

    config = PeftConfig.from_pretrained(folder)
    if not _is_plain_lora(config):
        raise ModelLoadError(
            f"The adapter in {folder!r} is not a plain LoRA. Load it with peft, and hand it in."
        )
    config.inference_mode = True
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    adapted: Any = get_peft_model(model, config)
    report = adapted.load_adapter(folder, "default", torch_device="cpu")
    # peft leaves the model as it was where the names do not match, and only warns.
    if unmatched := [*report.missing_keys, *report.unexpected_keys]:
        raise ModelLoadError(
            f"The adapter in {folder!r} does not fit a {type(model).__name__}: "
            f"{len(unmatched)} weights are missing or left over, such as {unmatched[0]!r}."
        )
    if getattr(model, "hf_quantizer", None):
        return adapted.get_base_model()
    head = model.get_output_embeddings()
    if tied and any(hasattr(end, "get_base_layer") for end in (head, model.get_input_embeddings())):
        # A merge into one of the two would change both.
        head = head.get_base_layer() if hasattr(head, "get_base_layer") else head
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
    return adapted.merge_and_unload()


def unwrapped(model: Any) -> PreTrainedModel:
    """A LoRA lives in the inner model's linears. Other kinds need peft's own forward."""
    if hasattr(model, "get_base_model") and all(map(_is_plain_lora, model.peft_config.values())):
        return model.get_base_model()
    return model


def _is_plain_lora(config: Any) -> bool:
    """An activated LoRA starts at some token, and a Megatron one names a module to import."""
    return config.peft_type == "LORA" and not (
        config.alora_invocation_tokens or config.megatron_config
    )
