"""Check at load that a runner computes what the model's own forward does.

transformers is the only judge. No path of ours is trusted for agreeing with another of ours.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from stbon_engine.model.generation import Suppressor
from stbon_engine.model.survey import UnsupportedModelError, has_experts, rope_switch_length, twin
from stbon_engine.rows import MAX_OUTPUTS, Rows
from stbon_engine.runners.agreement import disagreement
from stbon_engine.runners.base import ModelOutput, Runner
from stbon_engine.runners.portable import PortableRunner, input_device
from stbon_engine.sampling.features import chain_of_embedding
from stbon_engine.sampling.metadata import SamplingMetadata

_CPU_PROMPT = 4
_GPU_PROMPT = 97
"""Longer than a kernel's tile, and a length at which fused kernels have been wrong."""


class Probe:
    """Make it before the model is changed."""

    def __init__(self, model: PreTrainedModel, *, quantized: bool = False) -> None:
        config, device = model.config.get_text_config(decoder=True), input_device(model)
        length = (_CPU_PROMPT if device.type == "cpu" else _GPU_PROMPT) + 3
        limits = getattr(config, "max_position_embeddings", None), rope_switch_length(config)
        length = min(filter(None, (length, *limits)))
        self._tokens = [(1000 + 371 * index) % config.vocab_size for index in range(length)]
        tokens = torch.tensor([self._tokens], device=device)
        self._expected = twin(model)(tokens, output_hidden_states=True, use_cache=False)
        self._disagreement = partial(
            disagreement, dtype=model.dtype, quantized=quantized, routed=has_experts(model)
        )
        self._suppress = Suppressor(model, device)
        self.vocab_size: int = self._expected.logits.shape[-1]

    def check(self, runner: Runner, sizes: Sequence[int] = ()) -> None:
        """Check a forked request, and then a step with each of these numbers of rows."""
        self._check_fork(runner)
        for rows in sizes:
            self._check_size(runner, rows)
        runner.cache.trim()

    def _check_fork(self, runner: Runner) -> None:
        """Run a prompt, fork it, drop one branch, and go on with the other as a live call does."""
        *prompt, forked, drafted, last = self._tokens
        cache, length = runner.cache, len(prompt)
        dropped = cache.new(length)
        run_step(runner, [[Rows(dropped, prompt, 0)]])
        kept = cache.fork(dropped)
        steps = [Rows(kept, [forked], length, 1), Rows(kept, [drafted], length + 1, 1)]
        if runner.takes_drafts:
            steps = [Rows(kept, [forked, last, drafted], length, 1, parents=[-1, 0, 0])]
        for rows in steps:
            output = run_step(runner, [[Rows(dropped, prompt[:1], rows.position), rows]])
            self._check_logits(runner, output, [rows.position + bool(rows.parents)])
            if rows.parents:
                cache.accept(kept, len(rows.tokens), [0, 2])
        cache.free(dropped)
        runner.drawn[1] = last
        batch = [
            [Rows(kept, [~1 if runner.overlaps else last], length + 2, outputs=1, hidden=True)]
        ]
        output = run_step(runner, batch)
        assert output.hidden is not None
        hidden = output.hidden.clone()
        if not isinstance(runner, PortableRunner):  # Whose states are transformers' own.
            self._compare(hidden[:, 0], torch.cat(self._expected.hidden_states)[:, -1])
        feature = self._check_outputs(runner, batch, output, [length + 2])
        torch.testing.assert_close(
            feature, chain_of_embedding(hidden.float()).tolist(), atol=1e-3, rtol=1e-3
        )
        cache.free(kept)

    def _check_size(self, runner: Runner, count: int) -> None:
        batch, positions = [], list[int]()
        for start in range(0, count, len(self._tokens)):
            tokens = self._tokens[: count - start]
            # The last requests give the outputs, so that the end of a large step is checked.
            outputs = min(max(start + len(tokens) + MAX_OUTPUTS - count, 0), len(tokens))
            batch.append([Rows(runner.cache.new(len(tokens)), tokens, 0, outputs)])
            positions += range(len(tokens) - outputs, len(tokens))
        self._check_outputs(runner, batch, run_step(runner, batch), positions)
        for (rows,) in batch:
            runner.cache.free(rows.cache)

    def _check_outputs(
        self, runner: Runner, batch: list[list[Rows]], output: ModelOutput, positions: list[int]
    ) -> list[float]:
        """The logits, and that greedy draws are their best tokens. Gives the features."""
        logits = self._check_logits(runner, output, positions)
        draws = np.array([(row, 0, 0, 1, 1) for row in range(len(logits))], np.float32)
        sampled = runner.sample(batch, output, SamplingMetadata(draws, signals=True))()
        drawn = logits[range(len(logits)), sampled.tokens]
        self._compare(drawn[None], logits.amax(dim=1)[None])
        return sampled.features

    def _check_logits(self, runner: Runner, output: ModelOutput, positions: list[int]) -> Tensor:
        logits = runner.logits(output.states)
        expected = self._expected.logits[0, positions].to(logits.device)
        self._compare(self._suppress(logits.clone(), 0), self._suppress(expected, 0))
        return logits

    def _compare(self, ours: Tensor, theirs: Tensor) -> None:
        theirs = theirs.to(ours.device)
        if problem := self._disagreement(ours, theirs):
            raise UnsupportedModelError(f"against transformers, {problem}")


def run_step(runner: Runner, batch: Sequence[Sequence[Rows]]) -> ModelOutput:
    """Run rows without a scheduler."""
    for group in batch:
        if not runner.cache.reserve(group):
            raise MemoryError("The cache has no room for the rows.")
        runner.cache.append(group)
    return runner.forward(batch)
