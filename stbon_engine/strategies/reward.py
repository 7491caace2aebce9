"""Full best-of-N: finish every branch, and take the one that a scorer likes best."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

from stbon_engine.errors import GenerationError, OptionError
from stbon_engine.options import DecodingOptions
from stbon_engine.results import Chunk
from stbon_engine.strategies.base import Branch, Decision, Question, Strategy, best

Scorer = Callable[[Any, str], float]


class Reward(Strategy):
    judges_whole_answers = True

    def __init__(self, options: DecodingOptions, question: Question) -> None:
        super().__init__()
        if options.reward is None:
            raise OptionError(
                'strategy="reward" needs reward=, a reward model\'s id or a function '
                "of the prompt and an answer."
            )
        if isinstance(options.reward, str):
            from stbon_engine.strategies.reward_model import load_reward_model

            self._scorer: Scorer = load_reward_model(options.reward)
        else:
            self._scorer = options.reward
        self.user_function = self._scorer
        self._max_tokens, self._question = options.max_tokens, question

    def longest_race(self) -> int:
        return self._max_tokens

    def decide(self, branches: Sequence[Branch]) -> Decision:
        if not all(branch.ended for branch in branches):
            return Decision(range(len(branches)))
        texts = [branch.text for branch in branches]
        scores = {text: self._score(text) for text in dict.fromkeys(texts)}
        return Decision([best(branches, [-scores[text] for text in texts])])

    def _score(self, raw_text: str) -> float:
        score = float(self._scorer(self._question.prompt, _as_text(self._question.read(raw_text))))
        if math.isnan(score):
            raise GenerationError("The reward of an answer is NaN, so it cannot be ranked.")
        return score


def _as_text(reply: Chunk) -> str:
    calls = [
        json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        for call in reply.tool_calls
    ]
    return "\n".join(filter(None, [reply.text, *calls]))
