"""Check at load that a runner computes what the model's own forward does."""

from typing import Any

import torch
from transformers import PreTrainedModel

from stbon_engine.model.survey import UnsupportedModelError, twin
from stbon_engine.runners.agreement import disagreement
from stbon_engine.runners.base import ROOT, Rows, Runner
from stbon_engine.runners.portable import input_device

_TRUNK = 5


class Probe:
    """Make it before the model is changed."""

    def __init__(self, model: PreTrainedModel) -> None:
        vocab_size = model.config.get_text_config(decoder=True).vocab_size
        self._tokens = [(1000 + 371 * index) % vocab_size for index in range(_TRUNK + 2)]
        tokens = torch.tensor([self._tokens], device=input_device(model))
        self._expected = twin(model)(tokens, output_hidden_states=True, use_cache=False)
        self.vocab_size: int = self._expected.logits.shape[-1]

    def check(self, runner: Runner[Any], *, quantized: bool = False) -> None:
        """Run a prompt, fork it, drop one branch, and go on with the other."""
        *trunk, forked, last = self._tokens
        cache, chain = runner.new_cache(_TRUNK), (range(_TRUNK), range(ROOT, _TRUNK - 1))
        runner.step([Rows(cache, 0, trunk, *chain, outputs=0, is_prompt=True)])
        runner.step([Rows(cache, _TRUNK, [trunk[0], forked], [_TRUNK] * 2, [_TRUNK - 1] * 2, 0)])
        cache.keep([tip := _TRUNK + 1])
        output = runner.step([Rows(cache, tip + 1, [last], [_TRUNK + 1], [tip], 1, hidden=True)])
        assert output.logits is not None and output.hidden is not None
        pairs = [(output.logits, self._expected.logits[:, -1])]
        if runner.takes_trees:  # The portable runner's states are transformers' own.
            pairs.append((output.hidden[:, 0], torch.cat(self._expected.hidden_states)[:, -1]))
        for ours, theirs in pairs:
            if problem := disagreement(ours, theirs.to(ours.device), quantized=quantized):
                raise UnsupportedModelError(f"against transformers, {problem}")
