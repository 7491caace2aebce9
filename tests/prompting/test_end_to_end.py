import json

import jsonschema
import pytest

from tests.prompting.families import TOOLS, history
from tests.schemas import SCHEMAS

QUICK = {"best_of": 3, "window": 2, "seed": 0, "max_tokens": 80}


def test_a_schema_with_two_outputs_returns_at_once(engine):
    result = engine.generate("Is ice cold?", response_schema=SCHEMAS["two_words"], seed=0)
    assert json.loads(result.text) in ("yes", "no")
    assert result.finish_reason == "stop"
    assert max(map(len, result.trace.branches)) <= len('"yes"')


@pytest.mark.parametrize("name", ["nested", "japanese"])
def test_a_constrained_answer_is_valid_and_the_same_with_and_without_drafts(engine, name):
    drafted, plain = (
        engine.generate("Make up an example.", response_schema=SCHEMAS[name], draft=draft, **QUICK)
        for draft in (True, False)
    )
    jsonschema.validate(json.loads(drafted.text), SCHEMAS[name])
    assert drafted.token_ids == plain.token_ids


def test_a_forced_call_streams_whole_and_its_next_turn_is_cached(engine):
    *chunks, last = engine.stream(history()[:2], tools=TOOLS, tool_choice="add", **QUICK)
    result = last.result
    (call,) = result.tool_calls
    assert [c for chunk in [*chunks, last] for c in chunk.tool_calls] == [call]
    assert (result.text, result.finish_reason, call.name) == ("", "tool_calls", "add")
    jsonschema.validate(call.arguments, TOOLS[0]["function"]["parameters"])
    turns = history([("add", call.arguments)])
    later = engine.generate(turns, tools=TOOLS, tool_choice="required", max_tokens=1)
    assert later.usage.cached_tokens > result.usage.prompt_tokens


def test_a_call_that_max_tokens_cuts_is_reported(engine):
    result = engine.generate("1 + 2?", tools=TOOLS, tool_choice="add", best_of=1, max_tokens=12)
    assert (result.finish_reason, result.tool_calls) == ("length", [])
    assert "cut off" in result.invalid_tool_calls[0].error
