"""Records whole samples with their signals, and replays a strategy over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from stbon_engine.errors import GenerationError
from stbon_engine.options import DecodingOptions
from stbon_engine.results import Chunk
from stbon_engine.strategies import Branch, Decision, Question, Strategy, make_strategy


@dataclass(frozen=True)
class Sample:
    """A whole branch. Each list has an entry for each token."""

    tokens: list[int]
    logprobs: list[float]
    certainties: list[float]
    features: list[float]
    text_lengths: list[int]
    raw_text: str
    finish_reason: Literal["stop", "length"] | None
    text: str
    """The answer as a caller would get it, without the thinking block."""
    reasoning: str


@dataclass(frozen=True)
class Pick:
    winner: int
    sampled_tokens: int
    steps: int
    """The steps taken one after another, with no drafting."""


class Recorder(Strategy):
    """Lets every branch run to its end, and keeps the signals that the engine overwrites."""

    needs_features = True

    def __init__(self, options: DecodingOptions) -> None:
        super().__init__()
        self._max_tokens = options.max_tokens
        self._branches: Sequence[Branch] = ()
        self._features: list[list[float]] = [[] for _ in range(options.best_of)]
        self._text_lengths: list[list[int]] = [[] for _ in range(options.best_of)]

    def longest_race(self) -> int:
        return self._max_tokens

    def decide(self, branches: Sequence[Branch]) -> Decision:
        self._branches = branches
        for branch in branches:
            if len(self._features[branch.index]) < len(branch.tokens):
                self._features[branch.index].append(branch.feature)
                self._text_lengths[branch.index].append(len(branch.text))
        return Decision([0] if all(b.ended for b in branches) else range(len(branches)))

    def samples(self, read: Callable[[str], Chunk]) -> list[Sample]:
        return [
            Sample(
                branch.tokens,
                branch.logprobs,
                branch.certainties,
                self._features[branch.index],
                self._text_lengths[branch.index],
                branch.text,
                branch.finish_reason,
                (reply := read(branch.text)).text,
                reply.reasoning,
            )
            for branch in self._branches
        ]


def replay(options: DecodingOptions, prompt: str, samples: Sequence[Sample]) -> Pick:
    """What a live request with these options would have picked from these samples."""
    if len(samples) == 1:
        return Pick(0, len(samples[0].tokens), len(samples[0].tokens))
    replies = {s.raw_text: Chunk(text=s.text, reasoning=s.reasoning) for s in samples}
    return play(make_strategy(options, Question(prompt, replies.__getitem__)), samples)


def play(strategy: Strategy, samples: Sequence[Sample]) -> Pick:
    """Step a strategy through the samples, as the engine would."""
    branches = [Branch(index) for index in range(len(samples))]
    decision, steps = Decision(range(len(samples))), 0
    while len(decision.running) + len(decision.paused) > 1:
        running = [index for index in decision.running if not branches[index].ended]
        if not running:
            raise GenerationError("The strategy left no branch running and named no winner.")
        for index in running:
            _advance(branches[index], samples[index])
        decision, steps = strategy.decide(branches), steps + 1
    (winner,) = (*decision.running, *decision.paused)
    tail = len(samples[winner].tokens) - len(branches[winner].tokens)
    return Pick(winner, sum(len(branch.tokens) for branch in branches) + tail, steps + tail)


def _advance(branch: Branch, sample: Sample) -> None:
    position = len(branch.tokens)
    branch.tokens.append(sample.tokens[position])
    branch.logprobs.append(sample.logprobs[position])
    branch.certainties.append(sample.certainties[position])
    branch.feature = sample.features[position]
    branch.text = sample.raw_text[: sample.text_lengths[position]]
    if len(branch.tokens) == len(sample.tokens):
        branch.finish_reason = sample.finish_reason
