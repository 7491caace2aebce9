import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.prompting.families import TOOLS, WRITTEN_CALLS, branch_text, calls_of, family, read

LETTERS = "ab \né😀語"


@pytest.mark.parametrize("name", ["smollm2", "base"])
@given(st.text(LETTERS), st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3))
def test_stops_agree_with_searching_the_whole_text_after_each_token(name, text, stops):
    model = family(name)
    tokens, branch = model.tokens(text), model.prepare("Hi", raw=True, stop=stops).new_text()
    expected, starts, seen = text, [], []
    for length, token in enumerate(tokens, 1):
        branch.push(token)
        seen.append(branch.text)
        so_far = model.spell(tokens[:length])
        if branch.stopped or "\ufffd" not in so_far:
            starts = [so_far.index(stop) for stop in stops if stop in so_far]
            if starts:
                expected = so_far[: min(starts)]
                break
    branch.finish()
    assert (branch.text, branch.stopped) == (expected, bool(starts))
    assert all(expected.startswith(earlier) for earlier in seen)


def test_the_first_space_is_kept_after_raw_text_only():
    model = family("mistral")
    tokens = model.tokens(" big world")
    assert branch_text(model.prepare("a", raw=True), tokens).text == " big world"
    assert branch_text(model.prepare("a"), tokens).text == "big world"


@pytest.mark.parametrize("name", ["smollm2", "base"])
def test_special_unknown_and_cut_tokens_leave_no_trace(name):
    model = family(name)
    tokens = [*model.tokens("a"), 1, 10**6, *model.tokens(" b 🦩")[:-1]]
    assert branch_text(model.prepare(raw=True), tokens).text == "a b "


@pytest.mark.parametrize("name", ["smollm2", "base"])
def test_invalid_bytes_neither_raise_nor_swallow_what_follows(name):
    model, rng = family(name), random.Random(0)
    prepared = model.prepare(raw=True)
    for _ in range(100):
        noise = [rng.randrange(20, 259) for _ in range(rng.randrange(40))]
        assert branch_text(prepared, noise + model.tokens(" the end")).text.endswith(" the end")


def test_a_special_token_can_be_a_stop_string():
    model = family("smollm2")
    branch = branch_text(model.prepare(stop="<|im_start|>"), model.tokens("a<|im_start|>b"))
    assert (branch.text, branch.stopped) == ("a", True)


def test_a_long_run_of_invalid_bytes_is_not_held_back():
    model = family("base")
    branch = model.prepare().new_text()
    for _ in range(100):
        branch.push(model.tokenizer.convert_tokens_to_ids("<0xFF>"))
    assert len(branch.text) > 80


@pytest.mark.parametrize("name", ["qwen", "spelled", "thinker"])
def test_stops_wait_for_the_end_of_thinking(name):
    model, opening = family(name), "" if name == "thinker" else "<think>"
    tokens = model.tokens(opening + "a\nb</think>\n\nc\nd")
    reply = read(model.prepare(stop=["\n"]), tokens)
    assert (reply.reasoning, reply.text) == ("a\nb", "c")
    reply = read(model.prepare(stop=["</think>"]), tokens)
    assert (reply.reasoning, reply.text) == ("a\nb", "")


@pytest.mark.parametrize("name", WRITTEN_CALLS)
def test_stops_do_not_cut_a_call_or_a_json_answer(name):
    model = family(name)
    reply = read(model.prepare(tools=TOOLS, stop=[","]), model.tokens(WRITTEN_CALLS[name]))
    assert [called for called, _ in calls_of(reply)] == ["add", "say"]
    prepared = model.prepare(response_schema={"type": "array"}, stop=[","])
    assert read(prepared, model.tokens("[1, 2]")).text == "[1, 2]"
