"""Drafting, batching and the prefix cache save work, and change no token."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from stbon_engine import GenerationCancelledError
from stbon_engine.speculative.ngram import DraftToken, NgramProposer, Tip
from stbon_engine.speculative.step_cost import StepCost
from stbon_engine.strategies import Decision, Strategy
from tests import oracle
from tests.engine.stepping import stepping
from tests.engine.words import repetitive_model, text
from tests.models import tiny_model


def random_request(rng):
    prompt = text(rng.randrange(3), rng.choice([3, 55, 600])) + text(rng.random(), rng.randrange(3))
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


@pytest.mark.parametrize(
    ("family", "seed", "overlaps"),
    [
        ("llama", 0, False),
        ("llama", 1, True),
        ("mistral", 2, False),
        ("gemma3", 3, True),
        ("qwen3.5", 4, True),
        ("granite4-h", 5, False),
        ("phi4-mini", 6, False),
        ("phi4-mini", 7, True),
        ("llama4", 8, False),
    ],
)
def test_any_mix_of_submit_cancel_and_evict_equals_solo_runs(
    make_engine, warned, family, seed, overlaps
):
    rng, model = random.Random(seed), repetitive_model(family)
    solo = make_engine(model, prefix_cache_bytes=0)
    budget = solo.runner.cache.bytes_for(700) + 12 * solo.runner.cache.bytes_for(1, hidden=True)
    shared = make_engine(model, cache_bytes=budget, prefix_cache_bytes=budget // 2)
    shared.runner.overlaps, started = overlaps, []
    with stepping(shared) as stepper:
        cache = stepper.cache
        for _ in range(90):
            action = rng.random()
            if action < 0.3:
                prompt, options = random_request(rng)
                options["draft"] = rng.random() < (0.15 if overlaps else 0.9)
                stream = stepper.start(prompt, streamed=rng.random() < 0.5, **options)
                started.append((stream, prompt, options))
            elif action < 0.35 and started:
                rng.choice(started[-4:])[0].cancel()
            elif action < 0.4:
                cache.prefixes.evict()
            elif action < 0.5 and stepper.queues.running:
                stepper.queues.preempt(rng.choice(stepper.queues.running))
                while stepper.loop._in_flight:  # As the step in which it is preempted does.
                    stepper.loop._update(stepper.loop._in_flight.pop())
            stepper.step()
            assert cache.used_bytes + cache.prefixes.idle_bytes <= budget
        stepper.finish()
        cache.evict_prefixes(everything=True)
        assert [pool.taken for pool in cache.pools] == [0] * len(cache.pools)
    warned("cache is full")

    cached = 0
    for stream, prompt, options in started:
        try:
            result = stream.result()
        except GenerationCancelledError:
            continue
        alone = solo.generate(prompt, **options | {"draft": False})
        oracle.assert_same_samples(model, result, alone, **options)
        cached += result.usage.cached_tokens
    assert cached > 0


@pytest.mark.parametrize("strategy", ["st-bon", "vote", "consensus"])
def test_drafting_saves_steps_on_a_real_model_and_changes_nothing(engine, reference, strategy):
    prompt = "Copy this exactly: Nine tall ships left the harbour at dawn, bound for the far south."
    results, steps = [], []
    for draft in (False, True):
        with stepping(engine) as stepper:
            options = {"best_of": 3, "window": 1, "max_split_step": 2, "temperature": 0.1}
            options |= {"strategy": strategy, "draft": draft}
            stream = stepper.start(prompt, seed=0, max_tokens=18, **options)
            steps.append(stepper.finish())
        results.append(stream.result())
    oracle.assert_same_samples(reference, *results, seed=0, temperature=0.1)
    assert steps[1] < 0.7 * steps[0]


def test_identical_branches_share_their_drafts(make_engine):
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
    for together in (threaded, engine.batch(prompts, **options)):
        for pair in zip(alone, together, strict=True):
            oracle.assert_same_samples(tiny_model(), *pair, seed=0)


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
        stream = stepper.start("Hi", picker=OneAfterAnother(), **options)
    paused, together = stream.result().trace, engine.generate("Hi", **options).trace
    assert paused.branches == together.branches
    assert paused.features[-1] == pytest.approx(together.features[-1], abs=1e-4)


def test_drafts_form_trees_from_the_prompt_other_branches_and_the_grammar():
    proposer = NgramProposer([1, 2, 3, 4, 9])
    proposer.read(0, [1, 2, 7])
    drafts = list(proposer.propose([Tip([1, 2], [], 2), Tip([5], [6, 3], 3)]))
    paths = [("a",), ("b",)]
    for draft in drafts:
        paths.append((*paths[draft.parent], draft.token))
    assert {path[1:] for path in paths if path[0] == "a"} == {(), (3,), (7,), (3, 4)}
    assert {path[1:] for path in paths if path[0] == "b"} == {(), (6,), (6, 3), (6, 3, 4)}
    assert [draft.chance for draft in drafts] == sorted((g.chance for g in drafts), reverse=True)


def test_the_tree_follows_the_measured_cost_of_a_row():
    def size(row_seconds):
        cost = StepCost(0.06)
        for step in range(100):
            cost.record(rows := 1 + step % 7, 1 + row_seconds * (rows - 1))
        offer = (DraftToken(0, row, 0.7 ** (row + 1)) for row in range(15))
        return len(cost.choose([offer], rows=1, room=100)[0])

    assert size(0.001) > size(0.06) > size(0.5) >= size(1.0)


def test_drafts_that_keep_missing_stop_being_worth_a_row():
    rng, proposer, cost = random.Random(0), NgramProposer([0]), StepCost(0.06)
    rows, said = [], []
    for _ in range(1500):
        rows.append(len(cost.choose([proposer.propose([Tip(said, [], 99)])], rows=1, room=99)[0]))
        said.append(rng.randrange(200))
        proposer.read(0, said)
    assert sum(rows[-500:]) / 500 < 0.2
