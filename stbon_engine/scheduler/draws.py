"""Describe a step's draws to the sampler. On a GPU this runs while the layers do."""

import numpy as np

from stbon_engine.rows import Rows
from stbon_engine.sampling.metadata import TOP_P, Edit, SamplingMetadata, uniform
from stbon_engine.scheduler.batch import Batch, Scheduled
from stbon_engine.scheduler.queues import Queues


def sampling_metadata(batch: Batch, queues: Queues, vocab_size: int) -> SamplingMetadata:
    """Each drawing branch draws once from each output row of its sequence."""
    draws: list[float] = []
    edits: list[Edit] = []
    output, signals, last_layer = 0, False, False
    for scheduled in batch.requests:
        request, sequences, group, drawing, _ = scheduled
        options, seed, start = request.options, request.seed, len(request.prompt)
        temperature, top_p = options.temperature, options.top_p
        top_k = min(options.top_k or vocab_size, vocab_size) if temperature else 1
        if request.race and request.racing:
            signals = True
            last_layer |= request.race.strategy.needs_last_layer
        if request.has_processors:
            queues.attempt(request, _add_edits, scheduled, output, edits)
        for sequence, rows, branches in zip(sequences, group, drawing, strict=True):
            sequence.output, position = output, sequence.computed - start
            for row in range(rows.outputs):
                at = position + len(_drafted(rows, row)) if row else position
                for branch in branches:
                    draws += (output, uniform(seed, branch.index, at), temperature, top_k, top_p)
                output += 1
    table = np.array(draws, np.float32).reshape(-1, TOP_P + 1)
    return SamplingMetadata(table, signals, last_layer, edits)


def _add_edits(scheduled: Scheduled, output: int, edits: list[Edit]) -> None:
    request = scheduled.request
    penalty = request.options.repetition_penalty
    for rows, branches in zip(scheduled.rows, scheduled.drawing, strict=True):
        for row in range(rows.outputs if branches else 0):
            drafted, seen = _drafted(rows, row), None
            if penalty != 1:
                seen = np.append(request.prompt, np.array(branches[0].tokens + drafted, np.int64))
            edits.append(Edit(output + row, penalty, seen, branches[0].allowed_after(drafted)))
        output += rows.outputs


def _drafted(rows: Rows, row: int) -> list[int]:
    """The draft tokens that an output row supposes."""
    return [rows.tokens[each] for each in rows.ancestors(row)[1:]] if row else []
