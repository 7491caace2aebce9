"""The paged pool: what is shared, what is held, and what happens when it is full."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stbon_engine import CapacityError
from stbon_engine.cache.manager import CacheManager
from stbon_engine.cache.pool import BlockPool
from stbon_engine.cache.storage import Buffer
from stbon_engine.cache.tables import BLOCK_SIZE, BlockTable, SlidingTable
from stbon_engine.rows import Rows
from tests import oracle
from tests.engine.stepping import forward_passes, stepping
from tests.engine.words import repetitive_model, text
from tests.models import tiny_model

PLAIN = {"raw": True, "best_of": 1, "draft": False, "seed": 0}


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_each_sequence_reads_back_what_it_wrote_whatever_the_others_do(seed):
    """Each slot is stamped with a hash of the tokens up to it, as its keys would be."""
    rng, cpu = random.Random(seed), torch.device("cpu")
    full, sliding = (BlockPool(size, [Buffer(1, 1, torch.long, cpu)]) for size in (12, 4))
    kinds = [partial(BlockTable, full), partial(SlidingTable, sliding, 20)]
    cache, live = CacheManager(kinds, Buffer(1, 1, torch.long, cpu)), {}
    cache.budget, cache.prefix_budget = 60 * full.block_bytes, 20 * full.block_bytes

    def stamps(tokens):
        return [hash(tuple(tokens[: end + 1])) for end in range(len(tokens))]

    def extend(own, new, parents=None):
        rows = Rows(own, new, len(live[own]), parents=parents)
        if not cache.reserve([rows]):
            return None
        cache.append([rows])
        paths = [rows.ancestors(i) if parents else range(i + 1) for i in range(len(new))]
        values = [hash((*live[own], *(new[i] for i in path))) for path in paths]
        for table in own.tables:
            table.pool.buffers[0].tensor[0, table.slots[-len(new) :], 0] = torch.tensor(values)
        before, live[own] = live[own], live[own] + new
        return before, paths

    for _ in range(60):
        action = rng.choice(["new", "extend", "extend", "draft", "fork", "free", "trim"])
        own = rng.choice(list(live)) if live else None
        if action == "new" or own is None:
            prompt = [0] * rng.randrange(1, 50) + rng.choices(range(2), k=rng.randrange(1, 40))
            own = cache.new(len(prompt))
            held = cache.prefixes.reuse(own, np.array(prompt), 0, hidden=False).length
            live[own] = prompt[:held]
            if extend(own, prompt[held:]):
                cache.publish(own, np.array(prompt))
        elif action == "extend" and live[own]:
            if extend(own, rng.choices(range(2), k=rng.choice([1, 1, 30]))):
                cache.publish(own, np.array(live[own]))
        elif action == "draft" and live[own]:
            new = rng.choices(range(9), k=6)
            if done := extend(own, new, [-1, *map(rng.randrange, range(1, 6))]):
                before, paths = done
                for each in [own, cache.fork(own)] if rng.random() < 0.5 else [own]:
                    cache.accept(each, 6, path := rng.choice(paths))
                    live[each] = before + [new[i] for i in path]
        elif action == "fork":
            live[cache.fork(own)] = live[own]
        elif action == "free":
            cache.free(own)
            del live[own]
            cache.evict_prefixes()
        else:
            cache.trim()
        assert sum(pool.taken * pool.block_bytes for pool in cache.pools) <= cache.budget
        for own, tokens in live.items():
            for table in own.tables:
                stored = table.pool.buffers[0].tensor[0, list(table.slots), 0].tolist()
                assert stored == stamps(tokens)[table.start :]
                assert len(stored) >= min(len(tokens), table.window or len(tokens))
    for own in live:
        cache.free(own)
    cache.evict_prefixes(everything=True)
    cache.trim()
    assert [(pool.taken, pool.used, pool.capacity) for pool in cache.pools] == [(0, 0, 0)] * 3


@pytest.mark.parametrize("prefix_cache_bytes", [None, 1])
def test_calls_on_one_context_hold_and_compute_its_keys_once(make_engine, prefix_cache_bytes):
    model = tiny_model(max_position_embeddings=4096, num_hidden_layers=1)
    engine = make_engine(model, prefix_cache_bytes=prefix_cache_bytes)
    context, passes, peak = text(0, 2000), forward_passes(engine), 0
    with stepping(engine) as stepper:
        streams = [stepper.start(f"{context} {n}", max_tokens=9, **PLAIN) for n in range(10, 74)]
        while stepper.queues.busy:
            stepper.step()
            peak = max(peak, stepper.cache.used_bytes)
        assert peak <= stepper.cache.bytes_for(2000 + 64 * 2 * BLOCK_SIZE)
    assert sum(passes) <= 2000 + 64 * 12
    alone = make_engine(model).generate(f"{context} 73", max_tokens=9, **PLAIN)
    oracle.assert_same_samples(model, streams[-1].result(), alone, seed=0)


def test_branches_hold_their_prompt_once(make_engine):
    with stepping(make_engine()) as stepper:
        stepper.start(text(0, 500), raw=True, strategy="vote", max_tokens=12, seed=0, draft=False)
        stepper.step(10)
        assert len(stepper.queues.running[0].sequences) == 10
        assert stepper.cache.used_bytes == stepper.cache.bytes_for(500 + 9 * BLOCK_SIZE + 9)


@pytest.mark.parametrize(("prompt", "answer"), [(1024, 8), (8, 1016)])
def test_sliding_layers_hold_about_one_window(make_engine, prompt, answer):
    model = tiny_model("gemma3", sliding_window=64, eos_token_id=None)
    engine, held = make_engine(model, prefix_cache_bytes=0, max_batch_tokens=128), []
    with stepping(engine) as stepper:
        stream = stepper.start(text(0, prompt), raw=True, temperature=0, max_tokens=answer)
        (request,) = stepper.queues.waiting
        while stepper.queues.busy:
            if len(request.branches[0].tokens) > 1:
                held.append([pool.taken * BLOCK_SIZE for pool in stepper.cache.pools[:2]])
            stepper.step()
    sliding, full = map(max, zip(*held, strict=True))
    assert sliding <= 64 + 4 * BLOCK_SIZE and full > 1000
    result = stream.result()
    logits, _ = oracle.forward(model, result.prompt_token_ids + result.token_ids[:-1])
    chosen = logits[range(prompt - 1, len(logits)), result.token_ids]
    torch.testing.assert_close(chosen, logits[prompt - 1 :].amax(dim=1))


def test_a_sliding_model_reuses_a_context_longer_than_its_window(make_engine):
    model = tiny_model("gemma3")
    engine, context = make_engine(model), text(0, 700)
    engine.generate(f"{context} Who is it?", max_tokens=30, **PLAIN)
    second = engine.generate(f"{context} Why?", max_tokens=9, **PLAIN)
    assert second.usage.cached_tokens == 700
    cold = make_engine(model).generate(f"{context} Why?", max_tokens=9, **PLAIN)
    oracle.assert_same_samples(model, second, cold, seed=0)


def test_the_pool_takes_memory_on_demand_and_gives_it_back(make_engine):
    engine = make_engine(prefix_cache_bytes=0)
    buffers = [buffer for pool in engine.runner.cache.pools for buffer in pool.buffers]
    assert not any(buffer.tensor.numel() for buffer in buffers)
    with stepping(engine) as stepper:
        stepper.start("Hi", max_tokens=4)
        stepper.finish()
        assert all(buffer.tensor.numel() for buffer in buffers)
        stepper.cache.trim()
    assert not any(buffer.tensor.numel() for buffer in buffers)


def test_votes_are_admitted_by_what_they_use_not_what_they_might(make_engine):
    budget = make_engine().runner.cache.bytes_for(2000)
    with stepping(make_engine(cache_bytes=budget)) as stepper:
        for seed in range(8):
            stepper.start("Hi", strategy="vote", max_tokens=1000, stop=list("aeiou"), seed=seed)
        stepper.step()
        assert len(stepper.queues.running) == 8


@pytest.mark.parametrize("runner", ["fast", "portable"])
@pytest.mark.parametrize("strategy", ["st-bon", "vote", "consensus"])
def test_a_full_cache_preempts_and_the_answers_are_the_same(make_engine, warned, runner, strategy):
    model = repetitive_model()
    roomy = make_engine(model, runner=runner)
    options = {"raw": True, "best_of": 4, "max_tokens": 50, "window": 40, "strategy": strategy}
    budget = roomy.runner.cache.bytes_for(400)
    with stepping(make_engine(model, runner=runner, cache_bytes=budget)) as stepper:
        streams = [stepper.start(text(n, 9), streamed=True, seed=n, **options) for n in range(4)]
        while stepper.queues.busy:
            stepper.step()
            assert stepper.cache.used_bytes <= budget
    assert 1 <= warned("cache is full") <= 9
    for seed, stream in enumerate(streams):
        chunks = list(stream)
        result, alone = chunks[-1].result, roomy.generate(text(seed, 9), seed=seed, **options)
        assert "".join(chunk.text for chunk in chunks) == result.text
        oracle.assert_same_samples(model, result, alone, seed=seed)
        torch.testing.assert_close(result.trace.features, alone.trace.features, atol=1e-4, rtol=0)


def test_requests_past_the_budget_wait_their_turn(make_engine, warned):
    budget = make_engine().runner.cache.bytes_for(400)
    with stepping(make_engine(cache_bytes=budget)) as stepper:
        waiting = [stepper.start(text(seed, 140), max_tokens=5, **PLAIN) for seed in range(5)]
        stepper.step()
        assert (len(stepper.queues.running), len(stepper.queues.waiting)) == (2, 3)
        with pytest.raises(CapacityError, match=r"cache_bytes is 307,200"):
            stepper.start(text(0, 500))
        too_wide = stepper.start("Hi", best_of=100, max_tokens=30, seed=0)
        last = stepper.start("Hi", max_tokens=5, **PLAIN)
    assert [stream.result().usage.completion_tokens for stream in (*waiting, last)] == [5] * 6
    with pytest.raises(CapacityError, match="Lower best_of"):
        too_wide.result()
    warned("cache is full")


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
    engine = make_engine(prefix_cache_bytes=make_engine().runner.cache.bytes_for(700))

    def cached(seed):
        usage = engine.generate(f"{seed} {text(seed, 300)}", max_tokens=1, **PLAIN).usage
        return usage.cached_tokens == usage.prompt_tokens

    assert [cached(seed) for seed in (0, 1, 0, 2, 0, 1)] == [False, False, True, False, True, False]


def test_a_large_limit_evicts_nothing_until_it_is_used(make_engine):
    engine = make_engine(cache_bytes=make_engine().runner.cache.bytes_for(2000))
    engine.generate(text(0, 300), max_tokens=1)
    engine.generate("Hi", strategy="vote", max_tokens=1000, stop=list("aeiou"), seed=0)
    assert engine.generate(text(0, 300), max_tokens=1).usage.cached_tokens > 300


def test_a_conversation_that_fits_is_not_refused_for_its_part_filled_blocks(make_engine, warned):
    engine = make_engine(cache_bytes=make_engine().runner.cache.bytes_for(400))
    for length in range(20, 380, 3):
        assert len(engine.generate(text(0, length), max_tokens=2, **PLAIN).token_ids) == 2
    assert warned("without shared prefixes") >= 1


def test_a_long_prompt_fits_a_budget_of_a_few_windows(make_engine):
    model = tiny_model("mistral", sliding_window=64)
    result = make_engine(model, cache_bytes=3 * 64 * 768).generate(
        text(0, 1024), max_tokens=4, **PLAIN
    )
    roomy = make_engine(model).generate(text(0, 1024), max_tokens=4, **PLAIN)
    oracle.assert_same_samples(model, result, roomy, seed=0)
