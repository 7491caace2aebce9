"""Drive a runner through random trees, and compare each row with plain transformers."""

import copy
import itertools
import random

import torch

from stbon_engine import LoadingOptions
from stbon_engine.runners.base import Rows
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
    """Prefill in chunks, then fork, prune and (where the runner can) draft, in shared steps."""
    rng = random.Random(0)
    requests = []
    for length in prompt_lengths:
        prompt = rng.choices(range(VOCABULARY), k=length)
        cache = runner.new_cache(length)
        cuts = [0, 5, length] if runner.chunks_prompts else [0, length]
        for start, stop in itertools.pairwise(cuts):
            parents = range(start - 1, stop - 1)
            chunk = Rows(cache, start, prompt[start:stop], range(start, stop), parents, 1, True)
            chunk.is_prompt = True
            check_step(model, runner, [chunk], [prompt[:stop]], tolerance)
            cache.keep([stop - 1])
        requests.append((cache, {length - 1: prompt}))

    for step in range(steps):
        work = []
        for cache, paths in requests:
            first, tips = max(paths) + 20, list(paths)
            rows = Rows(cache, first, [], [], [], rng.choice([1, 2, 5]), hidden=True)
            for node in range(first, first + rows.outputs):
                parent = rng.choice(list(paths) if runner.takes_trees else tips)
                paths[node] = [*paths[parent], rng.randrange(VOCABULARY)]
                rows.tokens.append(paths[node][-1])
                rows.positions.append(len(paths[parent]))
                rows.parents.append(parent)
            rows.paused = tips[:1] if step % 2 else ()
            work.append((rows, [paths[node] for node in rows.output_nodes]))
        for group in [work] if runner.takes_trees else [[one] for one in work]:
            sequences = [sequence for _, paths in group for sequence in paths]
            check_step(model, runner, [rows for rows, _ in group], sequences, tolerance)
        for (cache, paths), (rows, _) in zip(requests, work, strict=True):
            kept = {*rng.choices(rows.output_nodes, k=2), *rows.paused}
            cache.keep(kept, shrink=step == 3)
            for node in paths.keys() - kept:
                del paths[node]


def check_step(model, runner, batch, sequences, tolerance):
    output = runner.step(batch)
    assert len(output.logits) == len(sequences)
    for row, sequence in enumerate(sequences):
        logits, hidden = oracle.forward(model, sequence)
        for ours, theirs in (
            (output.logits[row], logits[-1]),
            (output.hidden[:, row], hidden[:, -1]),
        ):
            scale = float(theirs.abs().max())
            torch.testing.assert_close(ours.to(theirs), theirs, atol=tolerance * scale, rtol=0)
