"""Put draft tokens into a step's spare rows."""

from collections.abc import Iterator
from dataclasses import replace

from stbon_engine.rows import MAX_OUTPUTS
from stbon_engine.runners.base import Runner
from stbon_engine.scheduler.batch import Batch, Scheduled
from stbon_engine.scheduler.limits import StepLimits
from stbon_engine.scheduler.queues import Queues
from stbon_engine.speculative.ngram import MAX_DRAFT_TOKENS, DraftToken, NgramProposer, Tip
from stbon_engine.speculative.step_cost import StepCost

_INDEXED_PROMPT = 8192
"""How much of a prompt's end drafts come from. Indexing it takes time on the step loop."""


class Drafts:
    def __init__(self, runner: Runner, queues: Queues, limits: StepLimits) -> None:
        self._runner, self._queues, self._limits = runner, queues, limits
        self.cost = StepCost(limits.row_cost)

    def add(self, batch: Batch) -> bool:
        """Says whether any request drafts, and so needs this step's tokens for its next."""
        if (
            not self._runner.takes_drafts
            or sum(len(s.rows) for s in batch.decodes) > self._limits.drafted_rows
        ):
            return False
        drafting = [scheduled for scheduled in batch.decodes if _drafts(scheduled)]
        offers: dict[int, Iterator[DraftToken]] = {}
        for index, scheduled in enumerate(drafting):
            if all(rows.tokens[0] >= 0 for rows in scheduled.rows):  # None is still in flight.
                self._queues.attempt(scheduled.request, self._offer, scheduled, offers, index)
        batch.decodes = [each for each in batch.decodes if not each.request.is_retired]
        room = min(self._limits.rows - batch.size, MAX_OUTPUTS - batch.outputs)
        trees = self.cost.choose(list(offers.values()), batch.size, room)
        for index, tree in zip(offers, trees, strict=True):
            if tree and self._attach(drafting[index], tree):
                batch.size, batch.outputs = batch.size + len(tree), batch.outputs + len(tree)
        return bool(drafting)

    def _offer(
        self, scheduled: Scheduled, offers: dict[int, Iterator[DraftToken]], index: int
    ) -> None:
        """The drafts are worked out only as far as they are taken."""
        request = scheduled.request
        if request.proposer is None:
            request.proposer = NgramProposer(request.prompt[-_INDEXED_PROMPT:].tolist())
        for branch in request.branches:
            request.proposer.read(branch.index, branch.tokens)
        end = request.end(self._runner.rope_switch)
        tips = [
            Tip(
                branch.tokens,
                branch.matcher.forced() if branch.matcher else (),
                end - rows.position - 1,
            )
            for rows, (branch, *_) in zip(scheduled.rows, scheduled.drawing, strict=True)
        ]
        offers[index] = request.proposer.propose(tips)

    def _attach(self, scheduled: Scheduled, tree: list[DraftToken]) -> bool:
        """Drafts take only cache that is free."""
        group = [replace(rows, tokens=rows.tokens.copy()) for rows in scheduled.rows]
        places = [(rows, 0) for rows in group]
        for token, parent, _ in tree:
            rows, row = places[parent]
            places.append((rows, len(rows.tokens)))
            rows.tokens.append(token)
            rows.parents = [*(rows.parents or [-1]), row]
            rows.outputs += 1
        if fits := self._runner.cache.reserve(group):
            scheduled.rows[:] = group
        return fits


def _drafts(scheduled: Scheduled) -> bool:
    # A feature needs each state added in turn, and a few drafts do little for many branches.
    request, drawing = scheduled.request, scheduled.drawing
    return (
        request.options.draft
        and not request.needs_features
        and all(drawing)
        and sum(map(len, drawing)) <= MAX_DRAFT_TOKENS
    )
