"""One request's state, from its prompt, through the race of its branches, to the winner's end."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from stbon_engine.cache.prefix import Ending
from stbon_engine.cache.tables import SequenceCache
from stbon_engine.options import RequestOptions
from stbon_engine.prompting import PreparedPrompt
from stbon_engine.scheduler.branch import LiveBranch
from stbon_engine.scheduler.reply import Reply
from stbon_engine.speculative.ngram import NgramProposer
from stbon_engine.strategies import Race, Strategy
from stbon_engine.stream import OutputStream


@dataclass(slots=True, eq=False)
class Sequence:
    """The tokens that some branches have in common, and their cache."""

    cache: SequenceCache
    branches: list[LiveBranch]
    computed: int = 0
    """How many tokens, the prompt's included, have been put into steps."""
    output: int = 0
    """Its output row in its last step, whose token may still be on the device."""
    ending: Ending | None = None
    """From the prefix cache, if that held the whole prompt."""


class Request:
    """With no strategy, it is one plain sequence."""

    def __init__(
        self,
        stream: OutputStream,
        prompt: PreparedPrompt,
        options: RequestOptions,
        strategy: Strategy | None,
        eos_ids: Collection[int],
        context_window: int,
    ) -> None:
        self.stream, self.options, self.reply = stream, options, Reply(stream, prompt)
        self.prompt = np.array(prompt.token_ids, np.int64)
        self.seed = secrets.randbits(64) if options.seed is None else options.seed
        self.max_tokens = min(options.max_tokens, context_window - len(self.prompt))
        self.has_processors = prompt.matcher is not None or options.repetition_penalty != 1

        count = options.best_of if strategy else 1
        self.branches = [LiveBranch(i, prompt, eos_ids, self.max_tokens) for i in range(count)]
        self.candidates = self.branches
        self.race = Race(strategy, self.branches) if strategy else None
        self.racing = strategy is not None
        self.needs_features = strategy is not None and strategy.needs_features
        self.limit = min(self.max_tokens, strategy.longest_race()) if strategy else self.max_tokens
        """The most tokens that a branch may have for now."""

        self.sequences: list[Sequence] = []
        """Empty while it waits. After a preemption, they are computed again from the branches."""
        self.unread = len(self.prompt)
        """The prompt tokens that have yet to be put into a step."""
        self.cached_tokens = 0
        self.proposer: NgramProposer | None = None

        self.last_step = -1
        self.awaited_step: int | None = None
        """The step whose tokens the host must have before this request can go on."""
        self.is_being_judged = False
        self.is_retired = False
        self.was_preempted = False
        self.failures = 0
        self.runs_alone = False
        self.reuses_prefixes = True

    def end(self, rope_switch: int | None) -> int:
        """The first position at which a branch may not have a row for now."""
        end = len(self.prompt) + self.limit - 1
        return min(end, rope_switch) if rope_switch and not self.sequences[0].cache.is_long else end
