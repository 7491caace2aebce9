"""Turn a step's logits and hidden states into each request's tokens, with one read by the host."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from stbon_engine.runners.base import StepOutput
from stbon_engine.sampling.features import chain_of_embedding
from stbon_engine.sampling.processors import penalize, restrict
from stbon_engine.sampling.sampler import Draw, sample, uniform
from stbon_engine.scheduler.plan import Ask, Drawn, Plan


def draw(plans: Sequence[Plan], output: StepOutput) -> list[Drawn]:
    """If this raises, each plan may try again alone."""
    if output.logits is None:
        return [Drawn([]) for _ in plans]
    logits = edited = output.logits
    if any(map(_needs_edits, plans)):
        edited = logits.to(torch.float32, copy=True)

    draws: list[Draw] = []
    start = 0
    for plan in plans:
        draws += _draws(plan, start, logits.shape[1])
        if _needs_edits(plan):
            for ask in {ask.output: ask for ask in plan.asks}.values():
                _edit(plan, ask, edited[start + ask.output])
        start += plan.rows.outputs
    samples = sample(logits, edited, draws, signals=any(plan.request.racing for plan in plans))

    signals: list[Tensor] = []
    for plan, share in zip(plans, output.split([plan.rows for plan in plans]), strict=True):
        if share.hidden is not None:
            signals += _signals(plan, share.hidden)
    values = torch.cat((samples.flatten(), *signals)).cpu()
    samples, *signals = values.split([samples.numel(), *map(len, signals)])

    each_sample, each_signal = iter(samples.view(-1, 3).tolist()), iter(signals)
    results = [Drawn(list(islice(each_sample, len(plan.asks)))) for plan in plans]
    for plan, drawn in zip(plans, results, strict=True):
        if plan.rows.hidden:
            drawn.features = next(each_signal).tolist()
            if _needs_last_layer(plan):
                drawn.last_layers = next(each_signal).view(plan.rows.outputs, -1).numpy()
    return results


def _draws(plan: Plan, first_row: int, vocab_size: int) -> list[Draw]:
    seed, options = plan.request.seed, plan.request.options
    top_k = 1 if options.temperature == 0 else min(options.top_k or vocab_size, vocab_size)
    return [
        Draw(
            first_row + ask.output,
            uniform(seed, ask.branch.index, len(ask.branch.tokens) + len(ask.guessed)),
            options.temperature,
            top_k,
            options.top_p,
        )
        for ask in plan.asks
    ]


def _needs_edits(plan: Plan) -> bool:
    request = plan.request
    return request.options.repetition_penalty != 1 or request.branches[0].matcher is not None


def _edit(plan: Plan, ask: Ask, logits: Tensor) -> None:
    penalty = plan.request.options.repetition_penalty
    if penalty != 1:
        said = np.array([*ask.branch.tokens, *ask.guessed], np.int64)
        penalize(logits, np.concatenate((plan.request.prompt, said)), penalty)
    if (allowed := ask.branch.allowed_after(ask.guessed)) is not None:
        restrict(logits, allowed)


def _needs_last_layer(plan: Plan) -> bool:
    return plan.request.strategy is not None and plan.request.strategy.needs_last_layer


def _signals(plan: Plan, hidden: Tensor) -> list[Tensor]:
    rows = plan.rows
    sums = plan.request.sums.add(hidden, rows.parents, rows.output_nodes, rows.paused)
    features = chain_of_embedding(sums)
    return [features, sums[-1].flatten()] if _needs_last_layer(plan) else [features]
