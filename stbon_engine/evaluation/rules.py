"""The ways of answering that an evaluation compares, each as the options of a request."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stbon_engine.errors import OptionError
from stbon_engine.evaluation.report import GREEDY, ONE_SAMPLE
from stbon_engine.evaluation.runs import sampling_of
from stbon_engine.options import DecodingOptions, RequestOptions, parse_options
from stbon_engine.results import Chunk
from stbon_engine.strategies import Question, make_strategy

Strategies = Sequence[str] | Mapping[str, Mapping[str, Any]]
"""Such as ["vote", "st-bon:window=0,best_of=4"], or names with the options that each changes."""


class Rules:
    def __init__(self, strategies: Strategies | None, options: Mapping[str, Any]) -> None:
        options = {"seed": 0, **options}
        shared = _request(options)
        if shared.temperature == 0:
            raise OptionError("temperature=0 makes every sample the same. Greedy is always shown.")
        if strategies is None:
            strategies = ["st-bon", "consensus", "vote", *(["reward"] if shared.reward else [])]
        if not isinstance(strategies, Mapping):
            specs = [strategies] if isinstance(strategies, str) else strategies
            strategies = {spec: _parse(spec) for spec in specs}
        if GREEDY in strategies or ONE_SAMPLE in strategies:
            raise OptionError(f"The names {GREEDY!r} and {ONE_SAMPLE!r} belong to the baselines.")
        baselines = {ONE_SAMPLE: {"best_of": 1}, GREEDY: {"best_of": 1, "temperature": 0}}
        self.options = {
            name: _request(options, changes)
            for name, changes in {**baselines, **strategies}.items()
        }
        self.replayed = [name for name, own in self.options.items() if _can_replay(own, shared)]
        """The rest run live."""
        most = max(2, shared.best_of, *(self.options[name].best_of for name in self.replayed))
        self.recording = shared.model_copy(update={"best_of": most})


def _request(*layers: Mapping[str, Any]) -> RequestOptions:
    return RequestOptions(**dict(parse_options(DecodingOptions, *layers)))


def _can_replay(options: RequestOptions, recorded: RequestOptions) -> bool:
    # Making the strategy also finds a bad reward model before any sampling is spent.
    strategy = make_strategy(options, Question("", Chunk))
    needs_more = strategy.needs_last_layer and options.best_of > 1
    return not needs_more and sampling_of(options) == sampling_of(recorded)


def _parse(spec: str) -> dict[str, Any]:
    strategy, _, settings = spec.partition(":")
    changes: dict[str, Any] = {"strategy": strategy.strip()}
    for setting in re.split(r",(?=\s*[\w-]+\s*=)", settings) if settings else ():
        name, equals, value = (part.strip() for part in setting.partition("="))
        if not equals:
            raise OptionError(f"Write {spec!r} as in 'st-bon:window=0,best_of=4'.")
        try:
            changes[name.replace("-", "_")] = json.loads(value)
        except ValueError:
            changes[name.replace("-", "_")] = value
    return changes
