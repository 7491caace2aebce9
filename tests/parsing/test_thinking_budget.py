import random

import pytest

from stbon_engine.options import RequestOptions
from tests.prompting.families import TOOLS, allowed_tokens, family, parse
from tests.prompting.imitations import imitation
from tests.schemas import INTEGER

OPENINGS = {
    "qwen": "<think>",
    "spelled": "<think>",
    "thinker": "",
    "Seed": "<seed:think>",
    "Gemma 4": "<|channel>thought\n",
    "Harmony": "<|channel|>analysis<|message|>",
}
ENDLESS = "Hm, 語 or 🦩?\n< </th " * 200


def model_of(name):
    return family(name) if name.islower() else imitation(name)


def think(name, **options):
    """A model that never stops thinking by itself, up to where it is free again."""
    model = model_of(name)
    prepared = model.prepare(**options)
    branch, matcher = prepared.new_text(), prepared.matcher and prepared.matcher.copy()
    forced = 0
    for drawn, token in enumerate(model.tokens(OPENINGS[name] + ENDLESS)):
        while (closing := branch.forced_token()) is not None:
            assert not matcher or matcher.accepts(closing)
            push(branch, matcher, closing)
            forced += 1
        if forced:
            return prepared, branch, matcher, drawn, forced
        push(branch, matcher, token)
    pytest.fail("The thinking was never closed.")


def push(branch, matcher, token):
    branch.push(token)
    if matcher:
        matcher.consume(token)


@pytest.mark.parametrize("name", OPENINGS)
@pytest.mark.parametrize("stop", [None, "\n"])
def test_the_budget_closes_the_block_and_the_answer_follows(name, stop):
    prepared, branch, matcher, drawn, _ = think(name, thinking_budget=30, stop=stop)
    assert matcher is None
    assert 30 <= drawn < 34
    for token in model_of(name).tokens("It is 4."):
        assert branch.forced_token() is None
        branch.push(token)
    branch.finish()
    reply = parse(prepared, branch.text)
    assert reply.text == "It is 4."
    assert reply.reasoning
    assert ENDLESS.startswith(reply.reasoning)


@pytest.mark.parametrize("name", OPENINGS)
@pytest.mark.parametrize(
    "options",
    [{"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "add"}, {"response_schema": INTEGER}],
)
def test_the_closing_agrees_with_the_grammar_at_every_place(name, options):
    for budget in range(40):
        _, branch, matcher, _, _ = think(name, thinking_budget=budget, **options)
        push(branch, matcher, int(random.Random(budget).choice(allowed_tokens(matcher))))
        assert branch.forced_token() is None


@pytest.mark.parametrize(
    ("options", "answer_room"),
    [({"max_tokens": 90}, 30), ({"max_tokens": 90, "thinking_budget": 500}, 30), ({}, 341)],
)
def test_the_answer_keeps_a_third_of_the_limit(options, answer_room):
    *_, drawn, forced = think("qwen", **options)
    assert options.get("max_tokens", 1024) - drawn - forced == pytest.approx(answer_room, abs=3)


def test_the_context_window_is_a_limit_too():
    *_, drawn, forced = think("qwen", prompt=" a" * 4000)
    assert 30 < drawn + forced < 64


def test_a_reply_cannot_end_inside_its_thinking():
    model = family("thinker")
    prepared = model.prepare()
    branch = prepared.new_text()
    branch.push(*model.tokens("So"))
    assert branch.forced_token() is None
    while (token := branch.forced_token(at_eos=True)) is not None:
        branch.push(token)
    assert branch.text == "So\n</think>"


@pytest.mark.parametrize(
    "text", ["An answer.\n" * 9, "<think>a</think>" + "b\n" * 30, "a <think> b"]
)
def test_nothing_is_forced_outside_thinking(text):
    model = family("qwen")
    branch = model.prepare(thinking_budget=5).new_text()
    for token in model.tokens(text):
        branch.push(token)
        assert branch.forced_token() is None


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        ("qwen", {}, 3072),
        ("qwen", {"thinking_budget": 5000}, 6024),
        ("qwen", {"max_new_tokens": 1024}, 1024),
        ("qwen", {"template_options": {"enable_thinking": False}}, 1024),
        ("smollm2", {}, 1024),
    ],
)
def test_thinking_comes_on_top_of_the_default_limit(name, options, limit):
    assert family(name).prompter.with_room_to_think(RequestOptions(**options)).max_tokens == limit
