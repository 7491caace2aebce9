"""Drafting, batching and the prefix cache save work, and change no token."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stbon_engine import CapacityError, GenerationCancelledError
from stbon_engine.speculative.ngram import Drafter, DraftToken, Tip
from stbon_engine.speculative.step_cost import StepCost
from stbon_engine.strategies import Decision, Strategy
from tests.engine.stepping import stepping
from tests.models import tiny_model

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog"]


def text(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def repetitive_model(family="llama"):
    """It says only a few words, so drafts are often right and often wrong."""
    model = tiny_model(family)
    with torch.no_grad():
        model.lm_head.weight[:250] = 0
        model.lm_head.weight[262:] = 0
        model.lm_head.weight *= 8
    return model


def random_request(rng):
    prompt = text(rng.randrange(3), rng.choice([3, 40, 600])) + text(rng.random(), rng.randrange(3))
    return prompt, {
        "seed": rng.randrange(100),
        "best_of": rng.choice([1, 2, 6]),
        "strategy": rng.choice(["st-bon", "st-bon", "vote", "consensus"]),
        "early_score": rng.choice(["coe", "rouge-l"]),
        "window": rng.choice([0, 3]),
        "max_split_step": 6,
        "max_tokens": rng.randint(1, 30),
        "temperature": rng.choice([0, 0.7, 2]),
        "top_k": rng.choice([3, 8]),
        "repetition_penalty": rng.choice([1, 1, 1.1]),
    }


def same_sample(first, second):
    return (first.text, first.trace.branches, first.trace.votes) == (
        second.text,
        second.trace.branches,
        second.trace.votes,
    )


@pytest.mark.parametrize(("family", "seed"), [("llama", 0), ("llama", 1), ("mistral", 2)])
def test_any_mix_of_submit_cancel_and_evict_equals_solo_runs(make_engine, family, seed):
    rng, model = random.Random(seed), repetitive_model(family)
    solo = make_engine(model, prefix_cache_bytes=0)
    budget = 2500 * solo.runner.token_bytes
    shared = make_engine(model, cache_bytes=budget, prefix_cache_bytes=budget // 2)
    started = []
    with stepping(shared) as stepper:
        prefixes = stepper.queues.prefixes
        for _ in range(90):
            action = rng.random()
            if action < 0.3:
                prompt, options = random_request(rng)
                generation = stepper.start(prompt, streamed=rng.random() < 0.5, **options)
                started.append((generation, prompt, options))
            elif action < 0.35 and started:
                rng.choice(started[-4:])[0].cancel()
            elif action < 0.4:
                prefixes.shrink_to(prefixes.nbytes // 2)
            stepper.step()
            assert stepper.held_bytes + prefixes.nbytes <= budget
        stepper.finish()
        prefixes.shrink_to(0)
        assert (stepper.held_bytes, prefixes.nbytes) == (0, 0)

    cached = 0
    for generation, prompt, options in started:
        try:
            result = generation.result()
        except GenerationCancelledError:
            continue
        assert same_sample(result, solo.generate(prompt, draft=False, **options))
        cached += result.usage.cached_tokens
    assert cached > 0


@pytest.mark.parametrize("strategy", ["st-bon", "vote", "consensus"])
def test_drafting_saves_steps_on_a_real_model_and_changes_nothing(engine, strategy):
    prompt = "Copy this exactly: Nine tall ships left the harbour at dawn, bound for the far south."
    results, steps = [], []
    for draft in (False, True):
        with stepping(engine) as stepper:
            options = {"best_of": 3, "window": 1, "max_split_step": 2, "temperature": 0.1}
            options |= {"strategy": strategy, "draft": draft}
            generation = stepper.start(prompt, seed=0, max_tokens=18, **options)
            steps.append(stepper.finish())
        results.append(generation.result())
    assert same_sample(*results)
    assert steps[1] < 0.7 * steps[0]


def test_identical_branches_share_their_guesses(make_engine):
    engine, steps = make_engine(repetitive_model()), []
    for best_of in (1, 6):
        with stepping(engine) as stepper:
            stepper.start("Hi", strategy="vote", best_of=best_of, top_k=1, max_tokens=24)
            steps.append(stepper.finish())
    assert steps[1] <= steps[0] + 2 < 24


def test_threads_and_batches_equal_solo_calls(make_engine):
    engine, prompts = make_engine(), [text(seed, 5 + seed) for seed in range(12)]
    options = {"seed": 0, "best_of": 3, "window": 2, "max_tokens": 10}
    alone = [engine.generate(prompt, **options) for prompt in prompts]
    with ThreadPoolExecutor(12) as pool:
        threaded = list(pool.map(lambda prompt: engine.generate(prompt, **options), prompts))
    assert all(map(same_sample, alone, threaded))
    assert all(map(same_sample, alone, engine.batch(prompts, **options)))


def test_requests_share_steps(make_engine):
    with stepping(make_engine()) as stepper:
        for seed in range(8):
            stepper.start(text(seed, 4), max_tokens=10, draft=False)
        assert stepper.finish() == 10


def test_a_long_prefill_does_not_stall_a_stream(make_engine):
    with stepping(make_engine()) as stepper:
        stepper.start("Hi", streamed=True, best_of=1, max_tokens=50, draft=False, seed=0)
        stepper.step()
        stepper.start(text(0, 1500), max_tokens=1)
        stepper.step(10)
        stream, newcomer = stepper.queues.running
        assert len(stream.branches[0].tokens) == 11
        assert newcomer.prefilled - newcomer.cached_tokens == 640


def test_requests_past_the_budget_wait_their_turn(make_engine):
    token_bytes = make_engine().runner.token_bytes
    with stepping(make_engine(cache_bytes=400 * token_bytes)) as stepper:
        waiting = [stepper.start(text(seed, 100), best_of=1, max_tokens=5) for seed in range(5)]
        stepper.step()
        assert (len(stepper.queues.running), len(stepper.queues.waiting)) == (2, 3)
        with pytest.raises(CapacityError, match=r"cache_bytes is 307,200"):
            stepper.start(text(0, 500))
        too_wide = stepper.start("Hi", best_of=100, max_tokens=30, seed=0)
    assert [generation.result().usage.completion_tokens for generation in waiting] == [5] * 5
    with pytest.raises(CapacityError, match="Lower best_of"):
        too_wide.result()


def test_a_second_question_and_a_later_turn_reuse_the_prefix(make_engine):
    engine, context = make_engine(), text(0, 300)
    first = engine.generate(context + " Who?", max_tokens=5)
    second = engine.generate(context + " Why?", max_tokens=5)
    assert first.usage.cached_tokens == 0
    assert second.usage.prompt_tokens - second.usage.cached_tokens == 8


def test_the_answer_is_cached_with_its_prompt(engine):
    turns = [{"role": "user", "content": "Name one planet."}]
    first = engine.generate(turns, seed=0, best_of=3, max_tokens=40, stop=".")
    turns += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Another?"}]
    second = engine.generate(turns, max_tokens=1)
    assert second.usage.cached_tokens == first.usage.prompt_tokens + len(first.token_ids) - 1


def test_the_prefix_cache_evicts_the_least_recently_used(make_engine):
    engine = make_engine(prefix_cache_bytes=1_200_000)

    def cached(seed):
        usage = engine.generate(text(seed, 300), raw=True, best_of=1, max_tokens=1).usage
        return usage.cached_tokens == usage.prompt_tokens

    assert [cached(seed) for seed in (0, 1, 0, 2, 0, 1)] == [False, False, True, False, True, False]


def test_a_large_claim_evicts_nothing_until_it_is_used(make_engine):
    engine = make_engine(cache_bytes=2000 * make_engine().runner.token_bytes)
    engine.generate(text(0, 300), max_tokens=1)
    engine.generate("Hi", strategy="vote", max_tokens=1000, stop=list("aeiou"), seed=0)
    assert engine.generate(text(0, 300), max_tokens=1).usage.cached_tokens > 300


class OneAfterAnother(Strategy):
    needs_features = True

    def longest_race(self):
        return 6

    def decide(self, branches):
        left = [branch.index for branch in branches if not branch.ended]
        self.features.append([branch.features[-1] for branch in branches])
        if not left:
            return Decision([0])
        return Decision(left[:2], [b.index for b in branches if b.index not in left[:2]])


@pytest.mark.parametrize("runner", ["fast", "portable"])
def test_paused_branches_resume_as_if_never_paused(make_engine, runner):
    engine, options = make_engine(runner=runner), {"best_of": 5, "max_tokens": 6, "seed": 0}
    with stepping(engine) as stepper:
        generation = stepper.start("Hi", picker=OneAfterAnother(), **options)
    paused, together = generation.result().trace, engine.generate("Hi", **options).trace
    assert paused.branches == together.branches
    assert paused.features[-1] == pytest.approx(together.features[-1], abs=1e-4)


def test_guesses_form_trees_from_the_prompt_other_branches_and_the_grammar():
    drafter = Drafter([1, 2, 3, 4, 9])
    drafter.read(0, [1, 2, 7])
    guesses = list(drafter.guesses([Tip([1, 2], [], 2), Tip([5], [6, 3], 3)]))
    paths = [("a",), ("b",)]
    for guess in guesses:
        paths.append((*paths[guess.parent], guess.token))
    assert {path[1:] for path in paths if path[0] == "a"} == {(), (3,), (7,), (3, 4)}
    assert {path[1:] for path in paths if path[0] == "b"} == {(), (6,), (6, 3), (6, 3, 4)}
    assert [guess.chance for guess in guesses] == sorted((g.chance for g in guesses), reverse=True)


def test_the_tree_follows_the_measured_cost_of_a_row():
    def size(row_seconds):
        cost = StepCost(0.06)
        for step in range(100):
            cost.record(rows := 1 + step % 7, 1 + row_seconds * (rows - 1))
        offer = (DraftToken(0, row, 0.7 ** (row + 1)) for row in range(15))
        return len(cost.choose([offer], rows=1, room=100)[0])

    assert size(0.001) > size(0.06) > size(0.5) >= size(1.0)


def test_guesses_that_keep_missing_stop_being_worth_a_row():
    rng, drafter, cost = random.Random(0), Drafter([0]), StepCost(0.06)
    rows, said = [], []
    for _ in range(1500):
        rows.append(len(cost.choose([drafter.guesses([Tip(said, [], 99)])], rows=1, room=99)[0]))
        said.append(rng.randrange(200))
        drafter.read(0, said)
    assert sum(rows[-500:]) / 500 < 0.2
