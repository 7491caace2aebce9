"""A multimodal model as a text model."""

from contextlib import ExitStack

import torch
from torch import nn
from transformers import PreTrainedModel


def drop_towers(model: PreTrainedModel) -> None:
    """Free the parts around the language model that text does not pass through."""
    decoder, used = model.get_decoder(), set[nn.Module]()
    if model.config.get_text_config(decoder=True) is model.config or decoder is model:
        return
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda own, _: used.add(own)))
        device = next(model.get_input_embeddings().parameters()).device
        token = torch.zeros(
            1, 1, dtype=torch.long, device="cpu" if device.type == "meta" else device
        )
        model(input_ids=token, use_cache=False)
    for parent in [module for module in model.modules() if decoder in module.modules()]:
        for name, child in parent.named_children():
            if parent is not decoder and used.isdisjoint(child.modules()):
                setattr(parent, name, nn.Module())
