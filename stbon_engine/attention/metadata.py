"""Which slots each row of a step writes and reads, in each kind of layer. It has no masks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stbon_engine.cache.tables import Slots
from stbon_engine.rows import StepRows

Indexes = NDArray[np.int64]
FIRST, COUNT, SOURCE, TARGET, SEQUENCE, OFFSET = range(6)
"""The fields of `state_metadata`: four for each sequence, and two for each row."""


@dataclass
class Ranges:
    """For each row, a range of the step's slot list. The rows of a group share most of theirs."""

    start: Indexes
    stop: Indexes
    group: Indexes
    """The first row of each row's group."""


@dataclass
class AttentionMetadata:
    """A row sees two ranges, so that a prompt is read once for all its branches (a cascade)."""

    slots: Slots
    """The sequences' block tables, end to end."""
    shared: Ranges
    """The prompt, grouped by request. It is empty for a request with one sequence."""
    own: Ranges
    """The rest, grouped by sequence. It ends with the row's own slot."""
    skipped: Indexes
    """If bit `i` is set, the row does not see the slot `i` before its own: another draft's."""

    @property
    def written(self) -> Slots:
        return self.slots[self.own.stop - 1]

    def common(self, rows: slice) -> range:
        """Places in `slots` that all of these rows, of one request, see."""
        prompt = range(self.shared.start[rows.start], self.shared.stop[rows.start])
        return prompt or range(self.own.start[rows].max(), self.own.stop[rows].min())

    def visible(self, rows: slice, columns: Indexes) -> NDArray[np.bool_]:
        """For these places in `slots`, a mask of [rows, columns]."""
        shared, own = (
            (columns >= ranges.start[rows, None]) & (columns < ranges.stop[rows, None])
            for ranges in (self.shared, self.own)
        )
        if self.skipped[rows].any():
            back = (self.own.stop[rows, None] - 1 - columns).clip(0, 31)
            own &= self.skipped[rows, None] >> back & 1 == 0
        return shared | own


def attention_metadata(
    batch: StepRows, kind: int, spans: Indexes | None = None, window: int | None = None
) -> AttentionMetadata:
    """`kind` is the index of these layers' table in each sequence's cache. With a `window`, `spans`
    says how many of its latest tokens each row sees."""
    lists, sequences, trees = [], list[int](), []
    end = row = 0
    for group in batch:
        first_row, shared_start, shared = row, end, 0
        # Once a window has begun to slide, each branch sees another part of the prompt.
        if len(group) > 1 and (
            window is None or all(rows.position + len(rows.tokens) <= window for rows in group)
        ):
            table: Any = group[0].cache.tables[kind]
            shared = group[0].cache.prompt_length
            lists.append(table.slots[:shared])
            end += shared
        for rows in group:
            table = rows.cache.tables[kind]
            lists.append(own := table.slots[shared:])
            count, start, end = len(rows.tokens), end, end + len(own)
            sequences += (count, row, start, end, first_row, shared_start, shared_start + shared)
            if rows.parents:
                trees.append((row, rows))
            row += count

    fields = np.array(sequences).reshape(-1, 7).T
    count, first, start, stop, *shared_fields = fields.repeat(fields[0], axis=1)
    stop = stop - count + np.arange(1, row + 1) - first
    skipped = np.zeros(row, np.int64)
    lowest = stop - (stop if spans is None else spans)
    for root, rows in trees:
        skipped[root : root + len(rows.tokens)] = _skipped(rows.parents or [])
        for row in range(len(rows.tokens)) if spans is not None else ():
            path, span = rows.ancestors(row), spans[root + row]  # type: ignore[index]
            lowest[root + row] = (
                stop[root] - 1 + (path[-span] if span <= len(path) else len(path) - span)
            )
    start = np.maximum(start, lowest)
    request_first, shared_starts, shared_stops = shared_fields
    return AttentionMetadata(
        np.frombuffer(bytearray().join(lists), np.int32),
        Ranges(shared_starts, shared_stops, request_first),
        Ranges(start, stop, first),
        skipped,
    )


def state_metadata(batch: StepRows) -> Indexes:
    """For recurrent layers: [fields, rows]. A source of -1 is a state of zeros."""
    sequences, row = list[int](), 0
    for group in batch:
        for rows in group:
            if count := len(rows.tokens):
                state: Any = rows.cache.tables[-1]
                sequences += (
                    row,
                    count,
                    -1 if state.source is None else state.source,
                    state.target,
                )
                row += count
    table, fields = np.zeros((OFFSET + 1, row), np.int64), np.array(sequences, int).reshape(-1, 4).T
    table[:SEQUENCE, : fields.shape[1]] = fields
    table[SEQUENCE] = np.arange(fields.shape[1]).repeat(fields[COUNT])
    table[OFFSET] = np.arange(row) - fields[FIRST].repeat(fields[COUNT])
    return table


def _skipped(parents: list[int]) -> list[int]:
    """A row skips what its parent skips, and the rows between the two."""
    bits = [0]
    for row, parent in enumerate(parents[1:], start=1):
        bits.append((bits[parent] + 1 << row - parent) - 2)
    return bits
