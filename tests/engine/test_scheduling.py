"""Fairness, overlap and recovery, counted in steps and rows."""

import threading
import time

import pytest
import torch

from benchmarks.shapes import random_model, random_prompt
from stbon_engine import Engine, GenerationError
from stbon_engine.memory import can_measure, peak_memory
from tests import oracle
from tests.engine.stepping import forward_passes, stepping
from tests.engine.words import text
from tests.models import tiny_model

SHORT = {"best_of": 3, "window": 2, "max_tokens": 8, "seed": 0, "draft": False}


@pytest.fixture
def toy():
    model, tokenizer = random_model("toy", torch.device("cpu"), torch.float32)
    with Engine(model=model, tokenizer=tokenizer) as engine:
        yield engine


def test_requests_share_forward_passes(make_engine):
    engine = make_engine()
    passes = forward_passes(engine)
    with stepping(engine) as stepper:
        for seed in range(8):
            stepper.start(text(seed, 4), raw=True, best_of=1, max_tokens=10, draft=False, seed=0)
    assert passes == [8 * 4] + [8] * 9


def rows_while_a_short_call_runs(engine, stepper):
    stepper.step(2)
    passes = forward_passes(engine)
    short = stepper.start(random_prompt(20, 9), max_tokens=5, seed=0)
    while stepper.is_running(short):
        stepper.step()
    assert len(short.result().token_ids) == len(passes) == 5
    for request in stepper.queues.running:
        request.stream.cancel()
    return sum(passes)


@pytest.mark.parametrize("prompts", [1, 3])
def test_a_short_call_passes_long_prompts(toy, prompts):
    with stepping(toy) as stepper:
        for seed in range(prompts):
            stepper.start(random_prompt(30_000, seed))
        assert rows_while_a_short_call_runs(toy, stepper) < 3.5 * 512


def test_a_short_call_passes_wide_ones(toy):
    with stepping(toy) as stepper:
        for seed in range(2):
            stepper.start(random_prompt(9, seed), best_of=256, strategy="vote", seed=seed)
        assert rows_while_a_short_call_runs(toy, stepper) < 3.5 * 512


def test_a_long_prompt_is_not_starved_by_short_ones(toy):
    with stepping(toy) as stepper:
        long = stepper.start(random_prompt(2048, 0), max_tokens=1)
        for step in range(16):
            for seed in range(4):
                stepper.start(random_prompt(200, 1 + 4 * step + seed), best_of=1, max_tokens=2)
            stepper.step()
        assert not stepper.is_running(long)


def test_a_long_prefill_does_not_stall_a_stream(make_engine):
    with stepping(make_engine()) as stepper:
        stepper.start("Hi", streamed=True, best_of=1, max_tokens=50, draft=False, seed=0)
        stepper.step()
        stepper.start(text(0, 1500), max_tokens=1, raw=True)
        stepper.step(10)
        stream, newcomer = stepper.queues.running
        assert len(stream.branches[0].tokens) == 11
        assert len(newcomer.prompt) - newcomer.unread == 640


@pytest.mark.parametrize("option", ["reward", "extract_answer"])
def test_a_slow_function_delays_only_its_own_call(make_engine, option):
    engine, is_judging, may_go_on = make_engine(), threading.Event(), threading.Event()

    def slow(*_):
        is_judging.set()
        assert may_go_on.wait(60)
        return 1

    strategy = "reward" if option == "reward" else "consensus"
    with stepping(engine) as stepper:
        waiting = stepper.start("Hi", strategy=strategy, **{option: slow}, **SHORT)
        while not is_judging.wait(0.001):
            stepper.step()
        other = stepper.start("Hi", strategy="reward", reward=lambda *_: 0, **SHORT)
        while stepper.is_running(other):
            stepper.step()
        assert stepper.is_running(waiting)
        may_go_on.set()
    assert len(waiting.result().token_ids) == len(other.result().token_ids) == 8


def test_one_scorer_is_never_run_in_two_threads_at_once(make_engine):
    class Scorer:
        inside = most = 0

        def score(self, *_):
            self.inside += 1
            time.sleep(0.002)
            self.most, self.inside = max(self.most, self.inside), self.inside - 1
            return 0

    scorer = Scorer()
    with stepping(make_engine()) as stepper:
        for _ in range(6):
            stepper.start("Hi", strategy="reward", reward=scorer.score, **SHORT)
    assert scorer.most == 1


@pytest.mark.skipif(not can_measure(torch.device("cpu")), reason="needs Linux and glibc")
def test_256_best_of_10_calls_race_at_once_in_little_memory(toy):
    with peak_memory(toy.device) as peak, stepping(toy) as stepper:
        streams = [stepper.start(random_prompt(9, n), max_tokens=24, seed=n) for n in range(256)]
        stepper.step(40)
        assert sum(len(request.sequences) > 1 for request in stepper.queues.running) == 256
    assert [len(stream.result().token_ids) for stream in streams] == [24] * 256
    assert peak.bytes < 2**28


@pytest.mark.skipif(not can_measure(torch.device("cpu")), reason="needs Linux and glibc")
def test_a_long_prompt_builds_no_large_mask(toy):
    with peak_memory(toy.device) as peak:
        toy.generate(random_prompt(20_000, 0), max_tokens=2)
    assert peak.bytes - toy.runner.cache.bytes_for(20_000) < 2**26


def test_with_overlap_a_step_is_queued_before_the_last_is_read(make_engine):
    engine, events = make_engine(), []
    runner, expected = engine.runner, engine.generate("Hi", **SHORT)
    runner.overlaps, sample = True, runner.sample

    def watched(*given):
        read, step = sample(*given), sum(event[0] == "q" for event in events)
        events.append(f"q{step}")
        return lambda: events.append(f"r{step}") or read()

    runner.sample = watched
    result = engine.generate("Hi", **SHORT)
    # Until the split, a step's draws may part two branches, so its tokens are read at once.
    assert result.trace.split_step == 2
    assert " ".join(events[:10]) == "q0 r0 q1 r1 q2 q3 r2 q4 r3 q5"
    oracle.assert_same_samples(tiny_model(), result, expected, seed=0)
    assert result.trace.votes == expected.trace.votes


def test_a_runner_that_fails_every_shared_step_is_logged(make_engine, warned):
    engine = make_engine()
    expected = [engine.generate(text(seed, 4), **SHORT) for seed in range(3)]
    forward = engine.runner.forward
    engine.runner.forward = lambda batch: forward(batch) if len(batch) == 1 else 1 / 0
    with stepping(engine) as stepper:
        streams = [stepper.start(text(seed, 4), **SHORT) for seed in range(3)]
    assert 1 <= warned("A step failed.*ZeroDivisionError") <= 3
    for stream, alone in zip(streams, expected, strict=True):
        oracle.assert_same_samples(tiny_model(), stream.result(), alone, seed=0)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("stage", ["forward", "sample", "read"])
def test_a_request_that_breaks_a_step_fails_alone(make_engine, warned, stage, overlaps):
    engine = make_engine()
    runner, expected = engine.runner, engine.generate("Hi", **SHORT)
    runner.overlaps, forward, sample = overlaps, runner.forward, runner.sample

    def check(batch, at):
        if at == stage and any(rows.position == 104 for group in batch for rows in group):
            raise RuntimeError("an illegal access")

    def checked_sample(batch, *rest):
        read = check(batch, "sample") or sample(batch, *rest)
        return lambda: check(batch, "read") or read()

    runner.forward = lambda batch: check(batch, "forward") or forward(batch)
    runner.sample = checked_sample
    with stepping(engine) as stepper:
        good, bad = stepper.start("Hi", **SHORT), stepper.start(text(0, 100), raw=True, **SHORT)
    with pytest.raises(GenerationError, match="an illegal access"):
        bad.result()
    oracle.assert_same_samples(tiny_model(), good.result(), expected, seed=0)
    assert warned("A step failed.*an illegal access") >= 1


def test_a_scorer_may_call_another_engine_with_a_method_of_its_own(make_engine):
    class Judge:
        def score(self, prompt, answer):
            return len(
                other.generate("Hi", strategy="vote", extract_answer=self.read, **SHORT).text
            )

        def read(self, answer):
            return answer

    other = make_engine()
    assert make_engine().generate("Hi", strategy="reward", reward=Judge().score, **SHORT).text
