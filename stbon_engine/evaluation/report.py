"""An evaluation's figures, and what they mean in plain words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.stats import t as student

from stbon_engine.evaluation.costs import Cost

GREEDY, ONE_SAMPLE = "greedy", "one sample"
_FEWEST_QUESTIONS = 10


@dataclass(frozen=True)
class Difference:
    """A mean difference in points, and half the width of its 95% interval."""

    mean: float
    margin: float | None

    @classmethod
    def paired(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Difference":
        gaps = [100 * (a - b) for a, b in zip(ours, theirs, strict=True)]
        if len(gaps) < 2:
            return cls(fmean(gaps), None)
        quantile = float(student.ppf(0.975, len(gaps) - 1))
        return cls(fmean(gaps), quantile * stdev(gaps) / math.sqrt(len(gaps)))

    @property
    def sign(self) -> int:
        """1 for a gain, -1 for a loss, and 0 if the interval includes zero."""
        if self.margin is None or abs(self.mean) <= self.margin:
            return 0
        return 1 if self.mean > 0 else -1

    def __str__(self) -> str:
        return f"{self.mean:+z.1f}" + ("" if self.margin is None else f" ± {self.margin:.1f}")


@dataclass(frozen=True)
class Consistency:
    """Among the questions where `right` of `samples` are right, how often the pick is."""

    right: int
    samples: int
    rate: float
    count: int


@dataclass(frozen=True)
class Line:
    name: str
    score: float
    """From 0 to 100."""
    over_greedy: Difference
    over_one_sample: Difference
    sampled_tokens: float
    steps: float | None
    """The steps that a lone call takes one after another, with no drafting. None if run live."""
    cost: Cost | None
    consistency: list[Consistency]


@dataclass(frozen=True)
class Report:
    model: str
    task: str
    questions: int
    grader: str
    cut_off: float
    """The share of the samples that reached `max_tokens`."""
    lines: dict[str, Line]

    @property
    def verdict(self) -> str:
        if self.questions < _FEWEST_QUESTIONS:
            return f"No verdict: it takes at least {_FEWEST_QUESTIONS} questions."
        strategies = [line for name, line in self.lines.items() if name not in (GREEDY, ONE_SAMPLE)]
        return "\n".join(map(self._judge, strategies))

    def __str__(self) -> str:
        heading = f"{self.model} on {self.task}: {self.questions} questions, {self.grader} grader."
        notes = "Intervals are 95%, paired by question."
        if any(line.cost for line in self.lines.values()):
            notes += " Time, memory and cost are relative to greedy."
        if self.cut_off:
            notes += f" {self.cut_off:.0%} of the samples reached max_tokens."
        parts = [heading, self._scores(), notes, self._consistency(), self.verdict]
        return "\n\n".join(filter(None, parts))

    def _judge(self, line: Line) -> str:
        gain, tokens = line.over_one_sample, self.lines[ONE_SAMPLE].sampled_tokens
        if gain.sign == 0:
            return f"{line.name}: no measurable gain over one sample ({gain})."
        if gain.sign < 0:
            return f"{line.name}: worse than one sample ({gain})."
        greedy = ["but is worse than", "but has no measurable gain over", "and beats"]
        return (
            f"{line.name}: beats one sample ({gain}) for {line.sampled_tokens / tokens:.1f} times "
            f"the tokens, {greedy[line.over_greedy.sign + 1]} greedy ({line.over_greedy})."
        )

    def _scores(self) -> str:
        rows = [["Strategy", "Score", "Over one sample", "Over greedy", "Tokens", "Steps"]]
        if any(line.cost for line in self.lines.values()):
            rows[0] += ["Time", "Memory", "Cost"]
        for name, line in self.lines.items():
            costs = vars(line.cost).values() if line.cost else ()
            rows.append(
                [
                    name,
                    f"{line.score:.1f}",
                    "" if name == ONE_SAMPLE else str(line.over_one_sample),
                    "" if name == GREEDY else str(line.over_greedy),
                    f"{line.sampled_tokens:.0f}",
                    "" if line.steps is None else f"{line.steps:.0f}",
                    *("" if ratio is None else f"{ratio:.2f}" for ratio in costs),
                ]
            )
        return _table(rows)

    def _consistency(self) -> str:
        rows = [
            [
                line.name,
                ", ".join(f"{c.rate:.2f} at {c.right}/{c.samples}" for c in line.consistency),
            ]
            for line in self.lines.values()
            if line.consistency
        ]
        heading = ["Strategy", "Picks a right sample, by the share that are right (its chance)"]
        return _table([heading, *rows]) if rows else ""


def _table(rows: list[list[str]]) -> str:
    """Markdown, padded to read well in a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
