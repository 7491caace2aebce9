"""Step a strategy through samples, whether they are recorded or still being drawn."""

from collections.abc import Sequence

from stbon_engine.errors import GenerationError
from stbon_engine.strategies.base import Branch, Decision, Strategy


class Race:
    """The strategy is shown one token a step from each running sample, however far ahead some are.

    So drafting, batching and replay cannot change what it picks.
    """

    def __init__(self, strategy: Strategy, samples: Sequence[Branch]) -> None:
        self.strategy, self._samples = strategy, samples
        self.shown = [Branch(sample.index) for sample in samples]
        self.decision = Decision(range(len(samples)))
        self.steps = 0

    @property
    def candidates(self) -> list[int]:
        return [*self.decision.running, *self.decision.paused]

    @property
    def is_due(self) -> bool:
        """Whether `advance` can have anything to do after a step in which no sample ended."""
        return not (self.steps and self.strategy.judges_whole_answers)

    @property
    def needs_judging(self) -> bool:
        """Whether `advance` may now have whole answers judged."""
        if not self.strategy.judges_whole_answers:
            return False
        ended = [self._samples[index].ended for index in self.decision.running]
        return all(ended) if self.steps else any(ended)

    def advance(self) -> None:
        """Go on until there is a winner, or the strategy must wait for more tokens."""
        while len(self.decision.running) + len(self.decision.paused) > 1:
            pairs = [(self.shown[i], self._samples[i]) for i in self.decision.running]
            if not (pairs := [pair for pair in pairs if pair[0].finish_reason is None]):
                raise GenerationError("The strategy left no branch running and named no winner.")
            unseen = [len(sample.tokens) - len(shown.tokens) for shown, sample in pairs]
            at_once = not self.is_due
            if not all(unseen) or (at_once and not self.needs_judging):
                return
            count = max(unseen) if at_once else 1
            for shown, sample in pairs:
                _show(shown, sample, count)
            self.decision = self.strategy.decide(self.shown)
            self.steps += count

    def tokens(self) -> list[list[int]]:
        """The whole winner, and each of the others as far as the strategy saw it."""
        (winner,) = self.candidates
        return [(self._samples[winner] if b.index == winner else b).tokens for b in self.shown]


def _show(shown: Branch, sample: Branch, count: int) -> None:
    new = slice(len(shown.tokens), len(shown.tokens) + count)
    shown.tokens += sample.tokens[new]
    shown.logprobs += sample.logprobs[new]
    shown.certainties += sample.certainties[new]
    shown.text_lengths += sample.text_lengths[new]
    shown.features += sample.features[new]
    shown.text = sample.text[: shown.text_lengths[-1]]
    shown.last_layer = sample.last_layer
    if new.stop >= len(sample.tokens):
        shown.finish_reason = sample.finish_reason
