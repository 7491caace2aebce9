"""Steer a random model along recorded real answers, so that its drafts hit as a real model's do.

`python -m benchmarks.steering` records them again, with the default model.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.measuring import Run, timed
from stbon_engine import Engine, RequestOptions
from stbon_engine.options import DEFAULT_MODEL
from stbon_engine.sampling.metadata import UNIFORM, SamplerOutput, SamplingMetadata, uniform
from stbon_engine.strategies import Branch, Decision
from stbon_engine.strategies.st_bon import STBoN
from stbon_engine.stream import OutputStream

ANSWERS = Path(__file__).with_name("answers.jsonl")


class _RecordedPick(STBoN):
    """It does the method's work, and then takes the winner whose whole answer was recorded."""

    def __init__(self, options: RequestOptions, winner: int) -> None:
        super().__init__(options)
        self._winner = winner

    def decide(self, branches: Sequence[Branch]) -> Decision:
        decision = super().decide(branches)
        return decision if len(decision.running) > 1 else Decision([self._winner])


def recorded() -> list[dict[str, Any]]:
    return [json.loads(line) for line in ANSWERS.read_text().splitlines()]


def steered(engine: Engine, answer: dict[str, Any], *, draft: bool) -> Run:
    """Every step runs in full, and the host then reads the recorded token for the one drawn."""
    runner, branches, winner = engine.runner, answer["branches"], answer["winner"]
    # A draw's random number tells its branch and position.
    script = {
        uniform(0, branch, at): token % runner.vocab_size
        for branch, tokens in enumerate(branches)
        for at, token in enumerate(tokens)
    }

    def sample(*given: Any, real: Any = runner.sample) -> Callable[[], SamplerOutput]:
        metadata: SamplingMetadata = given[-1]
        read, chances = real(*given), metadata.draws[:, UNIFORM].tolist()

        def read_steered() -> SamplerOutput:
            output = read()
            return output._replace(tokens=list(map(script.get, chances, output.tokens)))

        return read_steered

    options = RequestOptions(seed=0, max_tokens=len(branches[winner]), draft=draft)
    prompt = " ".join(f"w{token % runner.vocab_size}" for token in answer["prompt"])

    def chunks() -> Any:
        engine.start(
            stream := OutputStream(streamed=True), prompt, options, _RecordedPick(options, winner)
        )
        yield from stream

    with patch.object(runner, "sample", sample):
        _, first, end = timed(chunks())
    return Run(options.max_tokens, end, first)


def main() -> None:
    from benchmarks.setting import PROMPTS

    with Engine(DEFAULT_MODEL) as engine, ANSWERS.open("w") as file:
        for result in engine.batch(PROMPTS, seed=0, max_tokens=300):
            trace = result.trace
            answer = {"prompt": result.prompt_token_ids, "winner": trace.winner}
            print(json.dumps(answer | {"branches": trace.branches}), file=file)


if __name__ == "__main__":
    main()
