"""A fault fails its own request, and the engine lives on."""

import asyncio
import copy
import gc
import os
import pickle
import subprocess
import sys
import threading
import weakref

import pytest
import torch

from stbon_engine import (
    CapacityError,
    ContextWindowError,
    Engine,
    EngineClosedError,
    GenerationError,
    OptionError,
)
from stbon_engine.devices import returnable_empty
from stbon_engine.prompting import Matcher
from stbon_engine.scheduler import queues
from tests.engine.stepping import stepping
from tests.models import tiny_model, tokenizer

SHORT = {"best_of": 3, "window": 2, "max_tokens": 8, "seed": 0}
ENDLESS = {"best_of": 1, "max_tokens": 2000, "seed": 0, "draft": False}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bestof": 3}, "unknown option 'bestof'"),
        ({"best_of": 0}, "best_of=0.* greater than or equal to 1"),
        ({"best_of": 10**6}, "best_of=1000000.* 256"),
        ({"temperature": float("nan")}, "temperature=nan"),
        ({"top_p": 1.5}, "top_p=1.5"),
        ({"stop": ["x"] * 65}, "stop.* at most 64"),
        ({"stop": ""}, "stop.* at least 1"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "max_new_tokens"),
    ],
)
def test_a_bad_option_is_named_and_the_next_call_works(engine, options, message):
    with pytest.raises(OptionError, match=message):
        engine.generate("Hi", **options)
    assert len(engine.generate("Hi", max_new_tokens=1).token_ids) == 1


def test_the_context_window_refuses_a_prompt_and_cuts_an_answer(make_engine):
    engine = make_engine(tiny_model("gpt2", max_position_embeddings=64))
    with pytest.raises(ContextWindowError, match=r"70.*64"):
        engine.generate(" a" * 70, raw=True)
    result = engine.generate(" a" * 55, raw=True, **ENDLESS | {"draft": True})
    assert (len(result.token_ids), result.finish_reason) == (9, "length")


@pytest.mark.parametrize("temperature", [1e-45, 1e-300, 1e-8])
def test_a_temperature_near_zero_is_greedy(make_engine, temperature):
    engine = make_engine()
    greedy = engine.generate("Hi", temperature=0, max_tokens=6)
    assert engine.generate("Hi", temperature=temperature, max_tokens=6).text == greedy.text


@pytest.mark.parametrize("runner", ["fast", "portable"])
def test_non_finite_logits_fail_their_request_alone(make_engine, runner, warned):
    model = tiny_model()
    model.model.embed_tokens.weight.data[tokenizer().encode(" poison")] = torch.nan
    engine = make_engine(model, runner=runner)
    good, bad, also_good = engine.batch(
        ["Hi", "Some poison", "Hi"], return_exceptions=True, **SHORT
    )
    assert isinstance(bad, GenerationError) and "non-finite logits" in str(bad)
    assert good.text == also_good.text == engine.generate("Hi", **SHORT).text
    warned("A shared prefix")


def test_a_poisoned_prompt_does_not_spoil_those_that_share_its_start(make_engine, warned):
    model = tiny_model()
    model.model.embed_tokens.weight.data[tokenizer().encode(" poison")] = torch.nan
    expected = make_engine(model).generate(" word" * 60, **SHORT)
    with stepping(make_engine(model)) as stepper:
        bad = stepper.start(" word" * 40 + " poison", **SHORT)
        good = stepper.start(" word" * 60, **SHORT)
    with pytest.raises(GenerationError, match="non-finite logits"):
        bad.result()
    assert good.result().trace.branches == expected.trace.branches
    assert warned("A shared prefix") == 1


def test_running_out_of_memory_fails_only_the_large_request(make_engine, monkeypatch, warned):
    def limited(shape, *settings):
        return returnable_empty((2**58,) if shape[1] > 200 else shape, *settings)

    expected = make_engine().generate("Hi", **SHORT)
    monkeypatch.setattr("stbon_engine.cache.storage.returnable_empty", limited)
    with stepping(engine := make_engine()) as stepper:
        small, large = stepper.start("Hi", **SHORT), stepper.start(" a" * 400, **SHORT)
    assert small.result().trace.branches == expected.trace.branches
    with pytest.raises(CapacityError, match="free some memory"):
        large.result()
    assert engine.generate("Hi", **SHORT).text == expected.text
    assert warned("for lack of memory.*allocate memory") >= 1
    warned("cache is full")


def test_a_step_that_runs_out_of_memory_is_tried_once_more(make_engine, warned):
    engine = make_engine()
    engine.runner.forward = lambda batch: torch.empty(2**58)
    with pytest.raises(CapacityError, match="allocate memory"):
        engine.generate("Hi", **SHORT)
    assert warned("A step failed.*allocate memory") == 1


def test_a_scorer_that_raises_or_calls_back_fails_its_request_alone(make_engine):
    engine = make_engine()
    reward = {**SHORT, "strategy": "reward"}
    with stepping(engine) as stepper:
        bad = stepper.start("Hi", reward=lambda *_: 1 / 0, **reward)
        good = stepper.start("Hi", **SHORT)
    assert len(good.result().token_ids) == 8
    with pytest.raises(GenerationError, match="division by zero"):
        bad.result()
    with pytest.raises(GenerationError, match="cannot call the engine"):
        engine.generate("Hi", reward=lambda *_: len(engine.generate("Hi").text), **reward)


def test_a_full_queue_refuses_at_once_but_a_long_batch_is_fed_in(make_engine, monkeypatch):
    engine = make_engine()
    monkeypatch.setattr(queues, "MAX_WAITING", 300)
    with stepping(engine) as stepper:
        for _ in range(300):
            stepper.start("Hi", raw=True).cancel()
        with pytest.raises(CapacityError, match="300 requests are waiting"):
            stepper.start("Hi")
    assert len(engine.batch(["Hi"] * 400, raw=True, best_of=1, max_tokens=1)) == 400


def test_cancelling_frees_the_cache_within_a_step(make_engine):
    with stepping(make_engine()) as stepper:
        stream = stepper.start("Hi", **ENDLESS)
        stepper.step(3)
        assert stepper.cache.used_bytes
        stream.cancel()
        stepper.step()
        assert not stepper.queues.busy
        assert not stepper.cache.used_bytes


async def close_stream(engine):
    stream = engine.stream("Hi", **ENDLESS)
    next(stream)
    stream.close()


async def close_async_stream(engine):
    stream = engine.astream("Hi", **ENDLESS)
    await anext(stream)
    await stream.aclose()


async def time_out(engine):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(engine.agenerate("Hi", **ENDLESS), 0.05)


@pytest.mark.parametrize("abandon", [close_stream, close_async_stream, time_out])
async def test_an_abandoned_call_stops(make_engine, abandon):
    engine = make_engine()
    await abandon(engine)
    await engine.agenerate("Hi", **SHORT)
    with engine.paused() as loop:
        assert not loop.queues.busy


def test_close_fails_running_requests_and_frees_the_weights(tiny_folder):
    threads = threading.active_count()
    engine = Engine(tiny_folder)
    layers = weakref.ref(engine.runner.decoder.layers[0])
    stream = engine.stream("Hi", **ENDLESS)
    next(stream)
    engine.close()
    with pytest.raises(EngineClosedError):
        list(stream)
    with pytest.raises(EngineClosedError, match="is closed"):
        engine.generate("Hi")
    assert layers() is None
    assert threading.active_count() <= threads + 1  # tqdm keeps a monitor thread.


def test_a_dropped_engine_ends_its_thread(tiny_folder):
    engine = Engine(tiny_folder)
    thread = engine._worker._thread
    engine.generate("Hi", **SHORT)
    del engine
    gc.collect()
    assert not thread.is_alive()


def test_copies_share_the_engine_and_a_pickle_holds_no_token(tiny_folder):
    with Engine(tiny_folder, token="hf_secret") as engine:
        assert copy.deepcopy(engine) is engine
        pickled = pickle.dumps(engine)
        assert "hf_secret" not in f"{pickled} {engine!r} {vars(engine)}"
        assert (
            pickle.loads(pickled).generate("Hi", **SHORT).text
            == engine.generate("Hi", **SHORT).text
        )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_use_after_fork_says_why_not(make_engine):
    engine = make_engine()
    if (child := os.fork()) == 0:
        try:
            engine.generate("Hi")
        except EngineClosedError as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs signals and a memory cap")
def test_a_process_survives_a_huge_prompt_and_ctrl_c_and_exits_mid_stream(tiny_folder):
    script = f"""
import os, resource, signal, sys, threading, psutil
from stbon_engine import ContextWindowError, Engine
signal.signal(signal.SIGINT, signal.default_int_handler)
engine = Engine({tiny_folder!r}, device="cpu")
assert not [name for name in sys.modules if name.startswith(("langchain", "llama_index"))]
engine.generate("Hi", max_tokens=2)
huge = "word " * 40_000_000
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, limits[1]))
try:
    engine.generate(huge)
except ContextWindowError:
    print("refused")
resource.setrlimit(resource.RLIMIT_AS, limits)
threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    engine.generate("Hi", **{ENDLESS})
except KeyboardInterrupt:
    engine.generate("Hi", max_tokens=3)
    with engine.paused() as loop:
        print("running:", len(loop.queues.running))
stream = engine.stream("Hi", **{ENDLESS})
next(stream)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (run.returncode, run.stdout.splitlines()) == (0, ["refused", "running: 0"]), run.stderr


@pytest.mark.parametrize(("method", "best_of"), [("allowed", 4), ("consume", 4), ("forced", 1)])
def test_a_grammar_that_raises_fails_its_request_alone(make_engine, monkeypatch, method, best_of):
    engine = make_engine()
    expected = engine.generate("Hi", **SHORT)
    with stepping(engine) as stepper:
        bad = stepper.start(
            "Hi", response_schema={"type": "string", "minLength": 99}, best_of=best_of
        )
        good = stepper.start("Hi", **SHORT)
        stepper.step()
        monkeypatch.setattr(Matcher, method, lambda *_: 1 / 0)
    assert good.result().trace.branches == expected.trace.branches
    with pytest.raises(GenerationError, match="division by zero"):
        bad.result()


def test_a_cancelled_request_gives_up_its_place_in_the_queue(make_engine):
    with stepping(make_engine(cache_bytes=2**18)) as stepper:
        queue = [stepper.start(word * 200, raw=True, **SHORT) for word in (" a", " b", " c")]
        queue[2].cancel()
        stepper.step()
        assert [request.stream for request in stepper.queues.waiting] == [queue[1]]
