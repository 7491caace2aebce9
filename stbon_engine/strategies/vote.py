"""Self-consistency (Wang et al., arXiv 2203.11171): finish every branch, take the usual answer."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

from stbon_engine.errors import OptionError
from stbon_engine.options import DecodingOptions
from stbon_engine.strategies.answers import EXTRACTORS, tool_calls
from stbon_engine.strategies.base import Branch, Decision, Question, Strategy
from stbon_engine.strategies.similarity import rouge_l_table


class Vote(Strategy):
    judges_whole_answers = True

    def __init__(self, options: DecodingOptions, question: Question) -> None:
        super().__init__()
        self._options, self._question = options, question
        if callable(options.extract_answer):
            self.user_function = options.extract_answer
        self._answers: dict[int, Hashable | None] = {}

    def longest_race(self) -> int:
        return self._options.max_tokens

    def decide(self, branches: Sequence[Branch]) -> Decision:
        if all(branch.ended for branch in branches):
            return Decision([self._pick(branches).index])
        return Decision(range(len(branches)))

    def _pick(self, ended: Sequence[Branch]) -> Branch:
        groups = self._groups(ended)
        if not groups:
            return self._most_typical(ended)
        winners = max(groups, key=self._support)
        return max(winners, key=lambda branch: branch.mean_certainty)

    def _support(self, group: Sequence[Branch]) -> tuple[float, ...]:
        return len(group), max(branch.mean_certainty for branch in group)

    def _groups(self, ended: Sequence[Branch]) -> list[list[Branch]]:
        """The branches that give each answer. Open-ended text has no groups."""
        groups: dict[Hashable, list[Branch]] = defaultdict(list)
        whole = [branch for branch in ended if branch.finish_reason == "stop"] or ended
        for branch in whole:
            if (answer := self._answer(branch)) is not None:
                groups[answer].append(branch)
        # Prose ends on a number now and then, and that must not outvote the rest.
        is_guess = self._options.extract_answer == "auto"
        if is_guess and 2 * sum(map(len, groups.values())) <= len(whole):
            return []
        return list(groups.values())

    def _answer(self, branch: Branch) -> Hashable | None:
        if branch.index not in self._answers:
            reply, extract = self._question.read(branch.text), self._options.extract_answer
            find = EXTRACTORS[extract] if isinstance(extract, str) else extract
            is_cut_guess = branch.finish_reason == "length" and extract == "auto"
            answer = tool_calls(reply) or (None if is_cut_guess else find(reply.text))
            if not isinstance(answer, Hashable):
                raise OptionError(
                    f"extract_answer returned a {type(answer).__name__}, which cannot be counted. "
                    "Return a string, a number, a tuple or None."
                )
            self._answers[branch.index] = answer
        return self._answers[branch.index]

    def _most_typical(self, ended: Sequence[Branch]) -> Branch:
        replies = [self._question.read(branch.text) for branch in ended]
        texts = [reply.text + (tool_calls(reply) or "") for reply in replies]
        # A branch cut off while it was thinking says nothing, however many others do the same.
        ranks = [
            (bool(text.strip()), math.fsum(row), branch.mean_certainty)
            for branch, text, row in zip(ended, texts, rouge_l_table(texts), strict=True)
        ]
        return ended[ranks.index(max(ranks))]
