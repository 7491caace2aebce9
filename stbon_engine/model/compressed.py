"""Keep a compressed-tensors checkpoint compressed. The library would unpack all of it for good."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from stbon_engine import private
from stbon_engine.model.survey import twin


def keep_compressed(model: PreTrainedModel) -> PreTrainedModel:
    """A twin that stays so, or the model itself if it is not compressed."""
    if not hasattr(model, "ct_decompress_hook"):
        return model
    model = twin(model)
    private.drop_pre_hook(model, vars(model).pop("ct_decompress_hook"))
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if getattr(child, "quantization_status", None) == "compressed" and _is_patched(child):
                setattr(parent, name, CompressedLayer(child))
    return model


def _is_patched(layer: nn.Module) -> bool:
    return hasattr(vars(layer).get("forward"), "__func__")


class CompressedLayer(nn.Module):
    """A linear or an embedding that is unpacked for the time of each call."""

    def __init__(self, packed: Any) -> None:
        from compressed_tensors.compressors import decompress_module

        super().__init__()
        self.packed, self._decompress = packed, decompress_module
        self._forward = vars(packed).pop("forward").__func__  # It also rounds the activations.
        if hasattr(packed, "weight_shape"):  # Reading it must not wait for a GPU.
            packed.weight_shape = nn.Parameter(packed.weight_shape.cpu(), requires_grad=False)
        if isinstance(packed, nn.Linear):
            self.in_features, self.out_features = packed.in_features, packed.out_features

    def forward(self, x: Tensor) -> Tensor:
        layer = private.with_own_tensors(self.packed)
        self._decompress(layer)
        return self._forward(layer, x)
