import json

import pytest

from stbon_engine import Engine
from tests.models import tiny_model
from tests.prompting.families import family


@pytest.fixture(scope="module")
def thinker():
    """Its prompt opens a block, which a random model never closes."""
    tokenizer = family("thinker").tokenizer
    with Engine(model=tiny_model(vocab_size=len(tokenizer)), tokenizer=tokenizer) as engine:
        yield engine


@pytest.mark.parametrize("options", [{"best_of": 1}, {"best_of": 3, "strategy": "vote"}])
def test_a_model_that_thinks_without_end_still_answers(thinker, options):
    drafted, plain = (
        thinker.generate("Hi", max_tokens=24, seed=0, draft=draft, **options)
        for draft in (True, False)
    )
    assert drafted.reasoning
    assert drafted.text
    assert drafted.token_ids == plain.token_ids


def test_a_constrained_answer_follows_the_budget(thinker):
    schema = {"enum": ["yes", "no"]}
    result = thinker.generate("Hi", response_schema=schema, thinking_budget=5, best_of=2, seed=0)
    assert json.loads(result.text) in ("yes", "no")
    assert result.token_ids.index(thinker.encode("</think>")[0]) in range(5, 10)
