"""Continuous batching: choose the rows of each step, fairly, from all running requests."""

from collections.abc import Iterator
from itertools import takewhile
from operator import attrgetter

from stbon_engine.cache.prefix import Ending
from stbon_engine.cache.tables import BLOCK_SIZE
from stbon_engine.errors import CapacityError
from stbon_engine.rows import MAX_OUTPUTS, Rows
from stbon_engine.runners.base import Runner
from stbon_engine.scheduler.batch import Batch, Scheduled
from stbon_engine.scheduler.drafts import Drafts
from stbon_engine.scheduler.forks import split_by_next_token
from stbon_engine.scheduler.limits import StepLimits
from stbon_engine.scheduler.queues import Queues
from stbon_engine.scheduler.request import Request

_REPLAYED = 2 * BLOCK_SIZE
"""The most tokens of an answer that are computed again in one step."""
_MOST_HELD_BACK = 0.25
"""The share of an overlapped step's requests that may have to sit out the next one."""


class Scheduler:
    def __init__(self, runner: Runner, queues: Queues, limits: StepLimits) -> None:
        self._runner, self._cache, self._queues, self._limits = runner, runner.cache, queues, limits
        self.drafts = Drafts(runner, queues, limits)
        self._step = 0

    def schedule(self, *, is_in_flight: bool) -> Batch:
        self._queues.drop_cancelled()
        self._queues.switch_rotations()
        self._queues.admit()
        self._cache.prefixes.unwritten.clear()
        self._step += 1
        batch = Batch(self._step)
        for requests in self._turns():
            self._add_decodes(batch, requests)
            self._add_prefills(batch, requests)
            if batch:
                break
        else:
            if not is_in_flight:
                self._fail_if_too_large()
            return batch
        wants_drafts = self.drafts.add(batch)
        for scheduled in batch.decodes:
            self._cache.append(scheduled.rows)
        batch.overlaps = self._runner.overlaps and not wants_drafts and self._can_run_ahead(batch)
        return batch

    def _turns(self) -> Iterator[list[Request]]:
        """Who may share a step. Those who have waited longest go first, and then the narrowest."""
        ready = [
            r for r in self._queues.running if r.awaited_step is None and not r.is_being_judged
        ]
        ready.sort(key=lambda request: (request.last_step, len(request.sequences)))
        together = [request for request in ready if not request.runs_alone]
        for request in ready:
            if request.runs_alone:
                yield [request]
            elif request is together[0]:
                yield together

    def _add_decodes(self, batch: Batch, requests: list[Request]) -> None:
        most = self._limits.decode_rows
        if any(request.unread for request in requests):
            most -= self._limits.least_prefill
        for request in requests:
            room = most - batch.size  # The first request always fits, however many rows it has.
            if request.unread or room <= 0 or not (scheduled := self._decode(request, room)).rows:
                continue
            count = sum([len(rows.tokens) for rows in scheduled.rows])
            if (count <= room or not batch.size) and self._reserve(batch, request, scheduled.rows):
                for sequence, rows in zip(scheduled.sequences, scheduled.rows, strict=True):
                    sequence.computed += len(rows.tokens)
                    batch.outputs += rows.outputs
                batch.decodes.append(scheduled)
                batch.size += count

    def _decode(self, request: Request, room: int) -> Scheduled:
        """A row for each sequence that is running."""
        if len(request.sequences) < len(request.candidates):
            split_by_next_token(self._cache, request)
        scheduled = _, sequences, group, drawing = Scheduled(request, [], [], [])
        start, hidden = len(request.prompt), request.needs_features
        end = request.end(self._runner.rope_switch)
        for sequence in request.sequences:
            branches, position = sequence.branches, sequence.computed
            if not branches or not branches[0].is_running or position >= end:
                continue
            tokens = branches[0].tokens[position - start :] or [~sequence.output]
            if len(tokens) == 1:
                group.append(Rows(sequence.cache, tokens, position, 1, hidden))
                drawing.append(branches)
            else:
                # After a preemption. The sums take one row a step, as they did the first time.
                in_chunks = self._runner.chunks_answers and not hidden
                count = min(max(room // len(request.candidates), 1), _REPLAYED) if in_chunks else 1
                said = [branch.tokens[position - start : -1][:count] for branch in branches]
                tokens = [own[0] for own in takewhile(_are_equal, zip(*said, strict=False))]
                group.append(Rows(sequence.cache, tokens, position, hidden, hidden))
                drawing.append([])
            sequences.append(sequence)
        return scheduled

    def _add_prefills(self, batch: Batch, requests: list[Request]) -> None:
        """Short prompts go first, but leave the oldest half of the room."""
        unread = {request for request in requests if request.unread}
        if not (prompts := [request for request in self._queues.running if request in unread]):
            return
        oldest, room = prompts[0], self._prefill_room(batch)
        owed = min(oldest.unread, room // 2)
        for request in sorted(prompts, key=attrgetter("unread")):
            owed *= request is not oldest
            room -= self._add_prefill(batch, request, room - owed)

    def _prefill_room(self, batch: Batch) -> int:
        limits = self._limits
        room = max(limits.rows - batch.size, limits.least_prefill)
        if any(scheduled.request.stream.streamed for scheduled in batch.decodes):
            room = min(room, limits.prefill_beside_stream)
        # Beside answers, prompts take smaller bites, so that those are not kept waiting.
        return min(room, limits.rows // 2) if batch.decodes else room

    def _add_prefill(self, batch: Batch, request: Request, room: int) -> int:
        """Gives the number of rows that it took."""
        if room <= 0 or not request.sequences or batch.outputs == MAX_OUTPUTS:
            return 0
        (sequence,), prompt, hidden = request.sequences, request.prompt, request.needs_features
        is_first_time = not request.branches[0].tokens
        if request.reuses_prefixes and not sequence.ending:
            reuse = self._cache.prefixes.reuse(
                sequence.cache, prompt, sequence.computed, hidden=hidden
            )
            if reuse.must_wait:
                return 0
            request.cached_tokens += is_first_time * (reuse.length - sequence.computed)
            sequence.computed, sequence.ending = reuse.length, reuse.ending
            if reuse.best_stop and self._cache.prefix_budget:
                room = min(room, reuse.best_stop - reuse.length)
        start = sequence.computed
        stop = min(start + room, len(prompt)) if self._runner.chunks_prompts else len(prompt)
        rows = Rows(sequence.cache, prompt[start:stop].tolist(), start)
        if stop == len(prompt):
            rows.outputs, rows.hidden = 1, hidden
            rows.ending = sequence.ending or Ending(has_hidden=hidden)
        if not self._reserve(batch, request, [rows]):
            can_halve = self._runner.chunks_prompts and stop - start > BLOCK_SIZE
            return self._add_prefill(batch, request, (stop - start) // 2) if can_halve else 0
        self._cache.append([rows])
        self._cache.publish(sequence.cache, prompt[:stop], rows.ending)
        sequence.computed, request.unread = stop, len(prompt) - stop
        drawing = sequence.branches if is_first_time and rows.outputs else []
        batch.prefills.append(Scheduled(request, [sequence], [rows], [drawing]))
        batch.size, batch.outputs = batch.size + stop - start, batch.outputs + rows.outputs
        return stop - start

    def _reserve(self, batch: Batch, request: Request, group: list[Rows]) -> bool:
        if fits := self._queues.reserve(request, group, batch.step):
            request.last_step = batch.step
        return fits

    def _can_run_ahead(self, batch: Batch) -> bool:
        """A grammar needs its last token on the host, and equal branches may have just parted."""
        held_back = [
            request
            for request, _, _, drawing in batch.requests
            if (request.has_processors and any(drawing)) or max(map(len, drawing)) > 1
        ]
        for request in held_back:
            request.awaited_step = batch.step
        return len(held_back) <= _MOST_HELD_BACK * len(batch.requests)

    def _fail_if_too_large(self) -> None:
        """Nothing could run, so the oldest request has had all the cache and it was not enough."""
        running = self._queues.running
        if running and not any(request.is_being_judged for request in running):
            used, budget = self._cache.used_bytes, self._cache.budget
            problem = (
                f"The request's cache cannot grow past {used:,} bytes. cache_bytes is {budget:,}. "
                "Lower best_of or max_tokens, or raise cache_bytes or free some memory."
            )
            self._queues.fail(running[0], CapacityError(problem))


def _are_equal(tokens: tuple[int, ...]) -> bool:
    return len(set(tokens)) == 1
