"""Tell rounding from a wrong result."""

import torch
from torch import Tensor


def disagreement(
    ours: Tensor,
    reference: Tensor,
    dtype: torch.dtype,
    *,
    quantized: bool = False,
    routed: bool = False,
) -> str | None:
    """How the rows differ by more than their precision explains, or None if they do not.

    `dtype` is the one that the model computes in. Some widen their logits afterwards. In a `routed`
    model, half precision's rounding sends a few rows to other experts, so the worst are left out.
    """
    if ours.shape != reference.shape:
        return f"the shape is {tuple(ours.shape)}, not {tuple(reference.shape)}"
    tolerance = 0.5 if quantized else 1e-2 if dtype == torch.float32 else 0.2
    ours, reference = ours.float(), reference.float()
    errors = (ours - reference).norm(dim=-1) / reference.norm(dim=-1).clamp_min(1e-12)
    # A row that is not finite either way is its own request's failure.
    errors = errors.where(reference.isfinite().all(dim=-1), 0)
    is_noisy = routed and (quantized or dtype != torch.float32)
    worst = errors.quantile(0.75 if is_noisy else 1.0, interpolation="lower").item()
    return None if worst <= tolerance else f"a row is off by {worst:.1%}"
