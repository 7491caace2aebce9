"""Drive a runner through random forks and drafts, and compare each row with plain transformers."""

import copy
import itertools
import random

import torch

from stbon_engine import LoadingOptions
from stbon_engine.rows import Rows
from stbon_engine.runners.probe import run_step
from stbon_engine.runners.selection import choose_runner
from tests import oracle

VOCABULARY = 300


def build(model, *, owned=True, device="cpu", **options):
    with torch.inference_mode():
        return choose_runner(
            copy.deepcopy(model).to(device), LoadingOptions(**options), None, owned=owned
        )


@torch.inference_mode()
def check_random_trees(model, runner, *, steps=6, prompt_lengths=(39, 75), tolerance=2e-4):
    """Prefill in chunks, then fork, pause, prune and (where the runner can) draft, together."""
    rng, cache = random.Random(0), runner.cache
    used, requests = cache.used_bytes, []
    for length in prompt_lengths:
        prompt, own = rng.choices(range(VOCABULARY), k=length), cache.new(length)
        for start, stop in itertools.pairwise(
            [0, 5, length] if runner.chunks_prompts else [0, length]
        ):
            rows = Rows(own, prompt[start:stop], start, 1, hidden=True)
            check_step(model, runner, [[rows]], [prompt[:stop]], tolerance)
        requests.append({own: prompt})

    for step in range(steps):
        batch, sequences = [], []
        for request in requests:
            for own in rng.choices(list(request), k=rng.choice([0, 1, 3])):
                request[cache.fork(own)] = request[own]
            awake = list(request)[step % 2 :] or list(request)
            batch.append([random_rows(rng, runner, own, len(request[own]), step) for own in awake])
            for rows in batch[-1]:
                paths = map(rows.ancestors, range(rows.outputs)) if rows.parents else [[0]]
                sequences += [request[rows.cache] + [rows.tokens[i] for i in p] for p in paths]
        check_step(model, runner, batch, sequences, tolerance)
        for request, group in zip(requests, batch, strict=True):
            for rows in group:
                path = rows.ancestors(rng.randrange(rows.outputs)) if rows.parents else [0]
                if rows.parents:
                    cache.accept(rows.cache, rows.outputs, path)
                request[rows.cache] = request[rows.cache] + [rows.tokens[i] for i in path]
            for own in rng.sample(list(request), max(len(request) - 2, 0)):
                del request[own]
                cache.free(own)
    for own in itertools.chain(*requests):
        cache.free(own)
    assert cache.used_bytes == used


def random_rows(rng, runner, own, position, step):
    count = rng.choice([1, 2, 5]) if runner.takes_drafts and step % 3 else 1
    rows = Rows(own, rng.choices(range(VOCABULARY), k=count), position, count, step % 3 == 0)
    if count > 1:
        rows.parents = [-1, *map(rng.randrange, range(1, count))]
    return rows


def check_step(model, runner, batch, sequences, tolerance):
    output = run_step(runner, batch)
    our_logits = runner.logits(output.states)
    assert len(our_logits) == len(sequences)
    for row, sequence in enumerate(sequences):
        logits, hidden = oracle.forward(model, sequence)
        pairs = [(our_logits[row], logits[-1])]
        if batch[0][0].hidden:
            pairs.append((output.hidden[:, row], hidden[:, -1]))
        for ours, theirs in pairs:
            scale = float(theirs.abs().max())
            torch.testing.assert_close(ours.to(theirs), theirs, atol=tolerance * scale, rtol=0)
