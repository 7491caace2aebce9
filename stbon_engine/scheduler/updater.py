"""Take a step's tokens: verify the drafts, move each race on, and retire what is done."""

import logging
import traceback

import numpy as np

from stbon_engine.cache.manager import CacheManager
from stbon_engine.devices import is_out_of_memory
from stbon_engine.rows import Rows
from stbon_engine.sampling.metadata import SamplerOutput
from stbon_engine.scheduler.batch import Batch, Scheduled
from stbon_engine.scheduler.branch import LiveBranch, NonFiniteLogitsError
from stbon_engine.scheduler.forks import drop_losers, split
from stbon_engine.scheduler.judges import Judges
from stbon_engine.scheduler.queues import Queues
from stbon_engine.scheduler.request import Request, Sequence

logger = logging.getLogger("stbon")


class Updater:
    def __init__(self, cache: CacheManager, queues: Queues, judges: Judges) -> None:
        self._cache, self._queues, self._judges = cache, queues, judges
        self._unsent: list[Request] = []

    def update(self, batch: Batch, output: SamplerOutput) -> None:
        """Since it was scheduled, a request may have left, lost its cache or dropped branches."""
        draw = feature = 0
        for scheduled in batch.requests:
            request, _, group, drawing = scheduled
            if request.awaited_step == batch.step:
                request.awaited_step = None
            if any(drawing):
                self._queues.attempt(request, self._take, scheduled, output, draw, feature)
            for rows, branches in zip(group, drawing, strict=True):
                draw += rows.outputs * len(branches)
                feature += rows.hidden
        self._cache.evict_prefixes()

    def take_verdicts(self) -> None:
        for request, failure in self._judges.verdicts():
            if failure:
                self._queues.fail(request, failure)
            self._queues.attempt(request, self._settle, request, True)

    def recover(self, batch: Batch, error: Exception) -> None:
        """A step failed. Its requests run alone, so that only one that is at fault fails."""
        traceback.clear_frames(error.__traceback__)  # They hold the step's tensors.
        suspects = [scheduled.request for scheduled in batch.requests]
        if len(suspects) == 1 and (suspects[0].failures or not is_out_of_memory(error)):
            self._queues.fail(suspects.pop(), error)
        if self._queues.running:
            logger.warning(
                "A step failed, so %d running calls are computed again, and %d of them alone. "
                "%s: %.300s",
                *(len(self._queues.running), len(suspects), type(error).__name__, error),
            )
        self._queues.retry(suspects)

    def send_text(self) -> None:
        unsent, self._unsent = self._unsent, []
        for request in unsent:
            self._queues.attempt(request, request.reply.send_shared, request.candidates)

    def _take(self, scheduled: Scheduled, output: SamplerOutput, draw: int, feature: int) -> None:
        request, sequences, group, drawing = scheduled
        tokens, logprobs, certainties, features, last_layers = output
        has_ended = False
        try:
            for sequence, rows, branches in zip(sequences, group, drawing, strict=True):
                if rows.parents:
                    has_ended |= self._verify(request, sequence, rows, output, draw)
                    draw += rows.outputs * len(branches)
                    continue
                for branch in branches:
                    # A row that was run ahead is of no use if its branch has ended or lost since.
                    if branch.finish_reason is None and not branch.has_lost:
                        branch.push(tokens[draw], logprobs[draw], certainties[draw])
                        has_ended |= branch.finish_reason is not None
                        if rows.hidden:
                            branch.features.append(features[feature])
                            if last_layers is not None:
                                branch.last_layer = last_layers[feature] / len(branch.tokens)
                    draw += 1
                feature += rows.hidden
        except NonFiniteLogitsError:
            if self._retry_without_prefix(request):
                return
            raise
        request.runs_alone = request.failures > 1
        if (has_ended or request.racing or request.stream.streamed) and not request.is_being_judged:
            self._advance_race(request, has_ended)

    def _verify(
        self, request: Request, sequence: Sequence, rows: Rows, output: SamplerOutput, draw: int
    ) -> bool:
        """Each branch takes a token, and more for as long as they are the ones drafted."""
        assert rows.parents is not None
        children = {
            pair: row for row, pair in enumerate(zip(rows.parents, rows.tokens, strict=True))
        }
        branches: list[LiveBranch] = sequence.branches
        ends = []
        for place, branch in enumerate(branches):
            row: int | None = 0
            while row is not None and not branch.ended:
                end, at = row, draw + row * len(branches) + place
                branch.push(output.tokens[at], output.logprobs[at], output.certainties[at])
                row = children.get((row, output.tokens[at]))
            ends.append(end)
        forks = split(self._cache, request, sequence, ends)
        for fork, end in zip(forks, dict.fromkeys(ends), strict=True):
            self._cache.accept(fork.cache, len(rows.tokens), path := rows.ancestors(end))
            fork.computed += len(path) - 1
        return any(branch.ended for branch in branches)

    def _retry_without_prefix(self, request: Request) -> bool:
        """Within a chunk of a prompt, one token's NaN spoils the keys of those before it too."""
        self._cache.evict_prefixes(everything=True)
        if request.branches[0].tokens or not request.cached_tokens:
            return False
        logger.warning("A shared prefix may have given non-finite logits, so it is computed again.")
        request.reuses_prefixes, request.cached_tokens = False, 0
        if request.sequences:
            self._queues.preempt(request)
        return True

    def _advance_race(self, request: Request, has_ended: bool) -> None:
        race, has_news = request.race, has_ended
        if race and request.racing and (has_ended or race.is_due):
            if race.needs_judging:
                self._judges.start(request)
                return
            before = race.decision
            race.advance()
            has_news |= race.decision != before
        self._settle(request, has_news)

    def _settle(self, request: Request, has_news: bool) -> None:
        """After a branch has ended or the strategy has changed its mind, act on it."""
        if has_news and request.race and request.racing:
            self._follow_strategy(request)
        winner = request.candidates[0]
        if has_news and not request.racing and winner.ended:
            for sequence in request.sequences:
                tokens = np.append(request.prompt, np.array(winner.tokens, np.int64))
                self._cache.publish(sequence.cache, tokens[: sequence.computed])
            request.reply.finish(winner, request.race, request.cached_tokens)
            self._queues.retire(request)
        elif request.stream.streamed:
            self._unsent.append(request)

    def _follow_strategy(self, request: Request) -> None:
        assert request.race is not None
        race, running = request.race, set(request.race.decision.running)
        request.candidates = [request.branches[index] for index in race.candidates]
        request.racing = len(request.candidates) > 1
        request.needs_features = request.racing and race.strategy.needs_features
        candidates = set(request.candidates)
        for branch in request.branches:
            branch.has_lost = branch not in candidates
            is_wanted = branch.index in running or not request.racing
            branch.is_running = is_wanted and not branch.ended
        if not request.racing:
            request.limit = request.max_tokens
        drop_losers(self._cache, request)
