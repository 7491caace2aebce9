"""One request's way from its prompt, through the race of its branches, to the winner's end."""

import math
import secrets
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from stbon_engine.errors import GenerationError
from stbon_engine.generation import Generation
from stbon_engine.options import RequestOptions
from stbon_engine.prompting import PreparedPrompt
from stbon_engine.results import Trace, Usage
from stbon_engine.runners.base import RequestCache, Rows, StepOutput
from stbon_engine.sampling.features import HiddenSums
from stbon_engine.scheduling.branch import LiveBranch
from stbon_engine.scheduling.drafting import MAX_GUESSES, Drafter, Guess
from stbon_engine.scheduling.plan import Ask, Drawn, Plan
from stbon_engine.scheduling.reply import Reply
from stbon_engine.strategies import Strategy

_DRAFTED_FROM = 8192
"""How much of a prompt's end is indexed for guesses, which takes time on the worker thread."""


class Request:
    """With no strategy, it is one plain sequence."""

    cache: RequestCache

    def __init__(
        self,
        generation: Generation,
        prompt: PreparedPrompt,
        options: RequestOptions,
        strategy: Strategy | None,
        eos_ids: Collection[int],
        context_window: int,
    ) -> None:
        self.generation, self.options, self.strategy = generation, options, strategy
        self.prompt = np.array(prompt.token_ids, np.int64)
        self.seed = secrets.randbits(64) if options.seed is None else options.seed
        self.limit = min(options.max_tokens, context_window - len(self.prompt))
        count = options.best_of if strategy else 1
        self.branches = [LiveBranch(index, prompt, eos_ids, self.limit) for index in range(count)]
        self.candidates = self.running = self.branches
        self.prefilled = self.cached_tokens = 0
        self.sums = HiddenSums()
        self.endings: dict[int, StepOutput] = {}
        self.reply = Reply(generation, prompt)
        self.guesses: Iterator[Guess] = iter(())
        self._next_node = len(self.prompt)
        self._drafter: Drafter | None = None

    @property
    def unread(self) -> int:
        """The prompt tokens that have yet to go through the model."""
        return len(self.prompt) - self.prefilled

    @property
    def racing(self) -> bool:
        return len(self.candidates) > 1

    @property
    def done(self) -> bool:
        return not self.racing and self.candidates[0].ended

    def most_nodes(self, *, shares_prompt: bool) -> int:
        """The most cache that it can still need."""
        tail = len(self.prompt) + self.limit + MAX_GUESSES
        if not (self.strategy and self.racing):
            return tail
        count, race = len(self.candidates), min(self.limit, self.strategy.longest_race())
        return max(tail, count * race + len(self.prompt) * (1 if shares_prompt else count))

    def plan_prefill(self, count: int) -> Plan:
        span = range(self.prefilled, self.prefilled + count)
        rows = Rows(
            self.cache,
            first_node=span.start,
            tokens=self.prompt[span.start : span.stop].tolist(),
            positions=span,
            parents=range(span.start - 1, span.stop - 1),
            outputs=int(count == self.unread),
            hidden=count == self.unread and self.needs_features,
            is_prompt=True,
        )
        return Plan(self, rows, [Ask(0, branch) for branch in self.branches if rows.outputs])

    def plan_decode(self, guesses: Sequence[Guess] = ()) -> Plan:
        """One row for each distinct branch, then one for each guess."""
        row_of: dict[tuple[int, int, int], int] = {}
        asks = []
        for branch in self.running:
            row = (branch.tokens[-1], len(self.prompt) + len(branch.tokens) - 1, branch.node)
            asks.append(Ask(row_of.setdefault(row, len(row_of)), branch))
        tokens, positions, parents = map(list, zip(*row_of, strict=True))
        for token, parent, _ in guesses:
            asks.append(Ask(len(asks), asks[0].branch, (*asks[parent].guessed, token)))
            tokens.append(token)
            positions.append(positions[parent] + 1)
            parents.append(self._next_node + parent)
        rows = Rows(self.cache, self._next_node, tokens, positions, parents, len(tokens))
        rows.hidden = self.needs_features
        rows.paused = {b.node for b in self.candidates if not (b.ended or b in self.running)}
        return Plan(self, rows, asks)

    def start_guessing(self) -> None:
        """Offer guesses for the next step. They are worked out only as far as they are taken."""
        if self.racing or not self.options.draft:
            return
        (winner,) = self.candidates
        if self._drafter is None:
            losers = {tuple(branch.tokens) for branch in self.branches if branch is not winner}
            self._drafter = Drafter(
                [*self.prompt[-_DRAFTED_FROM:].tolist(), *winner.tokens], sorted(losers)
            )
        forced = winner.matcher.forced() if winner.matcher else ()
        self.guesses = self._drafter.guesses(forced, self.limit - len(winner.tokens) - 1)

    def keep_ending(self, output: StepOutput) -> None:
        self.endings[len(self.prompt)] = output.clone()

    def advance(self, plan: Plan, drawn: Drawn) -> None:
        """Take a step's tokens."""
        rows, before = plan.rows, len(self.candidates)
        if rows.is_prompt:
            self.prefilled += len(rows)
            if self.unread:
                self.cache.keep([self.prefilled - 1])
                return
        else:
            self._next_node += len(rows)
        (self._advance_race if self.racing else self._advance_winner)(plan, drawn)
        tips = [branch.node for branch in self.candidates if not branch.ended]
        ended = [branch.node for branch in self.candidates if branch.ended]
        self.cache.keep(tips, ended=ended, shrink=len(self.candidates) < before)

    def _advance_race(self, plan: Plan, drawn: Drawn) -> None:
        assert self.strategy is not None
        for ask, (token, logprob, certainty) in zip(plan.asks, drawn.samples, strict=True):
            self._take(plan, ask, int(token), logprob)
            ask.branch.logprobs.append(logprob)
            ask.branch.certainties.append(certainty)
            if drawn.features is not None:
                ask.branch.feature = drawn.features[ask.output]
            if drawn.last_layers is not None:
                ask.branch.last_layer = drawn.last_layers[ask.output] / len(ask.branch.tokens)
        decision = self.strategy.decide(self.branches)
        self.candidates = [self.branches[i] for i in (*decision.running, *decision.paused)]
        self.running = self.candidates
        if self.racing:
            self.running = [b for b in self.candidates[: len(decision.running)] if not b.ended]
        if not self.running:
            raise GenerationError("The strategy left no branch running and named no winner.")
        if not self.needs_features:
            self.sums = HiddenSums()

    def _advance_winner(self, plan: Plan, drawn: Drawn) -> None:
        """Follow the tree of guesses for as long as the drawn tokens agree with it."""
        asks = {ask.guessed: ask for ask in plan.asks}
        said: tuple[int, ...] = ()
        while (ask := asks.get(said)) and not ask.branch.ended:
            token, logprob, _ = drawn.samples[ask.output]
            self._take(plan, ask, int(token), logprob)
            said += (int(token),)
            if self._drafter:
                self._drafter.push(int(token))

    def _take(self, plan: Plan, ask: Ask, token: int, logprob: float) -> None:
        if not math.isfinite(logprob):
            raise GenerationError(
                f"The model gave non-finite logits for token {len(ask.branch.tokens) + 1}. "
                "Its weights may be damaged, or may overflow in this dtype."
            )
        ask.branch.node = plan.rows.output_nodes[ask.output]
        ask.branch.push(token)

    @property
    def needs_features(self) -> bool:
        return self.racing and self.strategy is not None and self.strategy.needs_features

    def finish(self) -> None:
        (winner,), strategy = self.candidates, self.strategy
        branches = [branch.tokens for branch in self.branches]
        usage = Usage(
            prompt_tokens=len(self.prompt),
            completion_tokens=len(winner.tokens),
            cached_tokens=self.cached_tokens,
            sampled_tokens=sum(map(len, branches)),
        )
        trace = Trace(
            split_step=strategy.split_step if strategy else None,
            votes=strategy.votes if strategy else [],
            features=strategy.features if strategy else [],
            winner=winner.index,
            branches=branches,
        )
        self.reply.finish(winner, usage, trace)
