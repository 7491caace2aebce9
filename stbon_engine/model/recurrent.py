"""Run a model's recurrent mixers on a flat step.

transformers' mixers do their stateful work in three shared functions. Each mixer keeps its own
forward, with those names bound to ours, so its projections still run once for all the rows.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from stbon_engine import private
from stbon_engine.attention.recurrent import States
from stbon_engine.cache.storage import Buffer


@dataclass
class Recurrence:
    """A model's recurrent states."""

    convolutions: list[Buffer] = field(default_factory=list)
    scans: list[Buffer] = field(default_factory=list)
    widths: set[int] = field(default_factory=set)

    @property
    def buffers(self) -> list[Buffer]:
        return self.convolutions + self.scans


def install_recurrence(layers: nn.ModuleList) -> Recurrence:
    found = Recurrence()
    mixer: Any
    for mixer in layers.modules():
        names = private.names_in_forward(type(mixer)) & _OURS.keys()
        convolutions = [each for each in mixer.children() if isinstance(each, nn.Conv1d)]
        if not names or [each.dilation for each in convolutions] != [(1,)]:
            continue
        (convolution,), device = convolutions, convolutions[0].weight.device
        taps = convolution.weight[:, 0].T.float().contiguous()
        cache = Buffer(1, (len(taps) - 1) * taps.shape[1], convolution.weight.dtype, device)
        vars(convolution).update(stbon_cache=cache, stbon_taps=taps)
        found.convolutions.append(cache)
        found.widths.add(len(taps))
        for name in names & _STATE_SIZES.keys():
            mixer.stbon_cache = Buffer(1, _STATE_SIZES[name](mixer), torch.float32, device)
            found.scans.append(mixer.stbon_cache)
        mixer.__class__ = _on_flat_steps(mixer.__class__)
    return found


@functools.cache
def _on_flat_steps(kind: type[nn.Module]) -> type[nn.Module]:
    rebound = private.forward_with_names(kind, _OURS)

    def forward(self: nn.Module, hidden_states: Tensor, *, stbon_states: States, **_: Any) -> Any:
        return rebound(self, hidden_states, stbon_states=stbon_states, stbon_mixer=self)

    return type(kind.__name__, (kind,), {"forward": forward})


def _convolve(
    convolution: Any,
    x: Tensor,
    *_: Any,
    activation: str | None = None,
    stbon_states: States,
    **__: Any,
) -> Tensor:
    """[1, channels, rows], in and out."""
    output = stbon_states.convolve(convolution.stbon_cache, x[0].T, convolution.stbon_taps)
    if convolution.bias is not None:
        output += convolution.bias
    if activation is not None:
        output = F.silu(output) if activation in ("silu", "swish") else ACT2FN[activation](output)
    return output.to(x.dtype).T[None]


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool,
    stbon_states: States,
    stbon_mixer: Any,
    **_: Any,
) -> tuple[Tensor, None]:
    both = torch.cat((query, key)).float()
    if use_qk_l2norm_in_kernel:
        both = both * (both.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    asked, keys = _for_each_head(both, value.shape[2])
    inputs = asked * keys.shape[2] ** -0.5, keys, value[0].float(), g[0].float(), beta[0].float()
    return stbon_states.scan(stbon_mixer.stbon_cache, *inputs).to(value.dtype)[None], None


def _mamba2_scan(
    mixer: Any,
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    *_: Any,
    stbon_states: States,
    **__: Any,
) -> Tensor:
    steps = F.softplus(dt[0] + mixer.dt_bias.to(dt.dtype)).clamp(*mixer.time_step_limit).float()
    values = x[0].unflatten(1, (mixer.num_heads, -1)).float()
    both = torch.cat((c, b)).unflatten(2, (mixer.n_groups, -1)).float()
    query, key = _for_each_head(both, mixer.num_heads)
    decay = -mixer.A_log.float().exp() * steps
    output = stbon_states.scan(
        mixer.stbon_cache, query, key, values * steps[..., None], decay, None
    )
    return (output + mixer.D[:, None] * values).flatten(1)[None]


def _for_each_head(both: Tensor, heads: int) -> tuple[Tensor, ...]:
    """Queries and keys, [2, rows, groups, size], with each group repeated for its heads."""
    return both[:, :, :, None].expand(-1, -1, -1, heads // both.shape[2], -1).flatten(2, 3).unbind()


_OURS = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_scan_forward": _mamba2_scan,
}
_STATE_SIZES = {
    "torch_chunk_gated_delta_rule": lambda m: m.num_v_heads * m.head_k_dim * m.head_v_dim,
    "mamba2_scan_forward": lambda m: m.num_heads * m.ssm_state_size * m.head_dim,
}
