"""Recurrent states and LongRoPE, which a cache cannot simply cut back or share."""

import pytest
import torch

from benchmarks.shapes import random_model, random_prompt
from stbon_engine import Engine
from tests import oracle
from tests.engine.stepping import forward_passes, stepping
from tests.engine.words import repetitive_model, text
from tests.models import tiny_model

PLAIN = {"raw": True, "temperature": 0, "max_tokens": 6}


def assert_greedy(model, result):
    prompt, tokens = result.prompt_token_ids, result.token_ids
    for at, token in enumerate(tokens):
        logits = oracle.forward(model, prompt + tokens[:at])[0][-1]
        torch.testing.assert_close(logits[token], logits.max())


def test_each_branch_is_charged_for_its_recurrent_state(make_engine):
    state = 2 * 4 * (3 * (2 * 2 * 8 + 4 * 12) + 4 * 8 * 12)
    with stepping(make_engine(tiny_model("qwen3.5"), prefix_cache_bytes=0)) as stepper:
        stepper.start("Hi", raw=True, strategy="vote", max_tokens=9, seed=0)
        stepper.step(5)
        states = stepper.cache.pools[1]
        assert (states.block_bytes, states.used) == (state, 10)
        assert stepper.cache.used_bytes > 10 * state


@pytest.mark.parametrize("family", ["qwen3.5", "lfm2", "nemotron3"])
def test_questions_on_one_context_go_on_from_a_kept_state(make_engine, family):
    model, context = tiny_model(family), text(0, 700)
    engine = make_engine(model)
    results = [
        engine.generate(f"{context} {question}", **PLAIN)
        for question in ("Who?", "Why so?", "Why so?", f"When {text(1, 90)}")
    ]
    assert [result.usage.cached_tokens for result in results] == [0, 638, 703, 700]
    for result in results:
        assert_greedy(model, result)


def test_a_state_is_kept_where_prompts_were_seen_to_part(make_engine):
    engine, context = make_engine(tiny_model("qwen3.5")), text(0, 300)
    prompts = [f"{context} {start} {text(1, 200)}" for start in ("Who", "Why", "How")]
    assert [engine.generate(p, **PLAIN).usage.cached_tokens for p in prompts] == [0, 0, 300]


def test_calls_that_arrive_together_compute_a_recurrent_context_once(make_engine):
    model = tiny_model("qwen3.5")
    passes = forward_passes(engine := make_engine(model))
    with stepping(engine) as stepper:
        streams = [stepper.start(f"{text(0, 1500)} {n}", **PLAIN) for n in range(8)]
    assert sum(passes) <= 1500 + 8 * (64 + 6)
    assert_greedy(model, streams[-1].result())


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_later_turn_goes_on_from_the_answers_state(overlaps):
    model = tiny_model("qwen3.5", vocab_size=512)
    _, tokenizer = random_model("toy", torch.device("cpu"), torch.float32)
    with Engine(model=model, tokenizer=tokenizer) as engine:
        engine.runner.overlaps, prompt = overlaps, random_prompt(30, 0)
        first = engine.generate(prompt, **PLAIN)
        second = engine.generate(f"{prompt}{first.text} w7 w8", **PLAIN)
    assert second.usage.cached_tokens == 30 + 5
    assert_greedy(model, second)


@pytest.mark.parametrize("runner", ["fast", "portable"])
def test_longrope_switches_where_transformers_does(make_engine, runner):
    model = repetitive_model("phi4-mini")
    engine, options = make_engine(model, runner=runner), PLAIN | {"max_tokens": 12}
    prompts = [text(0, length) for length in (60, 95, 100, 101, 130, 95)]
    for result in engine.batch(prompts, **options) + engine.batch(prompts, **options):
        assert_greedy(model, result)
