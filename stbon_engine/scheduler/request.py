"""One request's way from its prompt, through the race of its branches, to the winner's end."""

import secrets
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from stbon_engine.options import RequestOptions
from stbon_engine.prompting import PreparedPrompt
from stbon_engine.results import Trace, Usage
from stbon_engine.runners.base import RequestCache, Rows, StepOutput
from stbon_engine.sampling.features import HiddenSums
from stbon_engine.scheduler.branch import LiveBranch
from stbon_engine.scheduler.plan import Ask, Drawn, Plan
from stbon_engine.scheduler.reply import Reply
from stbon_engine.speculative.ngram import MAX_DRAFT_TOKENS, Drafter, DraftToken, Tip
from stbon_engine.strategies import Race, Strategy
from stbon_engine.stream import OutputStream

_DRAFTED_FROM = 8192
"""How much of a prompt's end is indexed for guesses, which takes time on the worker thread."""


class Request:
    """With no strategy, it is one plain sequence."""

    cache: RequestCache

    def __init__(
        self,
        stream: OutputStream,
        prompt: PreparedPrompt,
        options: RequestOptions,
        strategy: Strategy | None,
        eos_ids: Collection[int],
        context_window: int,
    ) -> None:
        self.stream, self.options, self.strategy = stream, options, strategy
        self.prompt = np.array(prompt.token_ids, np.int64)
        self.seed = secrets.randbits(64) if options.seed is None else options.seed
        self.limit = min(options.max_tokens, context_window - len(self.prompt))
        count = options.best_of if strategy else 1
        self.branches = [LiveBranch(index, prompt, eos_ids, self.limit) for index in range(count)]
        self.candidates = self.running = self._undrafted = self.branches
        self.race = Race(strategy, self.branches) if strategy else None
        self._race_limit = min(self.limit, strategy.longest_race()) if strategy else 0
        self.prefilled = self.cached_tokens = 0
        self.sums = HiddenSums()
        self.endings: dict[int, StepOutput] = {}
        self.reply = Reply(stream, prompt)
        self.guesses: Iterator[DraftToken] = iter(())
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
        tail = len(self.prompt) + self.limit + MAX_DRAFT_TOKENS
        if not self.racing:
            return tail
        count = len(self.candidates)
        prompts = len(self.prompt) * (1 if shares_prompt else count)
        return max(tail, prompts + count * self._race_limit + MAX_DRAFT_TOKENS)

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

    def plan_decode(self, guesses: Sequence[DraftToken] = ()) -> Plan:
        """One row for each distinct branch, then one for each guess."""
        twins = self._twins()
        asks = [[Ask(row, branch) for branch in same] for row, same in enumerate(twins)]
        tokens = [same[0].tokens[-1] for same in twins]
        positions = [len(self.prompt) + len(same[0].tokens) - 1 for same in twins]
        parents = [same[0].node for same in twins]
        for token, parent, _ in guesses:
            asks.append([Ask(len(asks), ask.branch, (*ask.guessed, token)) for ask in asks[parent]])
            tokens.append(token)
            positions.append(positions[parent] + 1)
            parents.append(self._next_node + parent)
        rows = Rows(self.cache, self._next_node, tokens, positions, parents, len(tokens))
        rows.hidden = self.needs_features
        rows.paused = {b.node for b in self.candidates if not (b.ended or b in self.running)}
        return Plan(self, rows, [ask for row in asks for ask in row])

    def _twins(self) -> list[list[LiveBranch]]:
        """The running branches, with those that have said the same so far together."""
        groups: dict[tuple[int, int], list[LiveBranch]] = {}
        for branch in self.running:
            groups.setdefault((branch.node, branch.tokens[-1]), []).append(branch)
        return list(groups.values())

    def start_guessing(self) -> None:
        """Offer guesses for the next step. They are worked out only as far as they are taken."""
        self.guesses = iter(())
        # A feature needs each state added in turn, and a few guesses do little for many branches.
        if not self.options.draft or self.needs_features or len(self.running) > MAX_DRAFT_TOKENS:
            return
        self._drafter = self._drafter or Drafter(self.prompt[-_DRAFTED_FROM:].tolist())
        for branch in (*self._undrafted, *self.running):
            self._drafter.read(branch.index, branch.tokens)
        self._undrafted = self.running
        tips = [
            Tip(b.tokens, b.matcher.forced() if b.matcher else (), self._room(b) - 1)
            for b, *_ in self._twins()
        ]
        self.guesses = self._drafter.guesses(tips)

    def _room(self, branch: LiveBranch) -> int:
        """How many more tokens it may draw for now."""
        return (self._race_limit if self.racing else self.limit) - len(branch.tokens)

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
        self._follow_trees(plan, drawn)
        if self.race and self.racing:
            self._advance_race(self.race)
        tips = [branch.node for branch in self.candidates if not branch.ended]
        ended = [branch.node for branch in self.candidates if branch.ended]
        self.cache.keep(tips, ended=ended, shrink=len(self.candidates) < before)

    def _follow_trees(self, plan: Plan, drawn: Drawn) -> None:
        """Each branch takes a token, and more for as long as they agree with its guesses."""
        places = {(ask.branch.index, ask.guessed): at for at, ask in enumerate(plan.asks)}
        for branch in self.running:
            said: tuple[int, ...] = ()
            while not branch.ended and (at := places.get((branch.index, said))) is not None:
                token, logprob, certainty = drawn.samples[at]
                output = plan.asks[at].output
                branch.node = plan.rows.output_nodes[output]
                branch.push(int(token), logprob, certainty)
                if drawn.features is not None:
                    branch.features.append(drawn.features[output])
                if drawn.last_layers is not None:
                    branch.last_layer = drawn.last_layers[output] / len(branch.tokens)
                said += (branch.tokens[-1],)

    def _advance_race(self, race: Race) -> None:
        race.advance()
        self.candidates = self.running = [self.branches[index] for index in race.candidates]
        if self.racing:
            wanted = self.candidates[: len(race.decision.running)]
            self.running = [branch for branch in wanted if not branch.ended and self._room(branch)]
        if not self.needs_features:
            self.sums = HiddenSums()

    @property
    def needs_features(self) -> bool:
        return self.racing and self.strategy is not None and self.strategy.needs_features

    def finish(self) -> None:
        (winner,), strategy = self.candidates, self.strategy
        branches = self.race.tokens() if self.race else [winner.tokens]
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
