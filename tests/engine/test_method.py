"""The method on a real model, against a naive recomputation."""

import pytest

from stbon_engine import Engine
from tests import oracle
from tests.engine.stepping import stepping
from tests.models import SMALL_MODEL, tiny_model

STORY = "Write a story about a lighthouse keeper."


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (STORY, {"best_of": 10, "max_tokens": 60}),
        ("What is the capital of France?", {"best_of": 6, "max_tokens": 40}),
        (STORY, {"best_of": 2, "max_tokens": 30}),
        (STORY, {"best_of": 4, "max_tokens": 3}),
        (STORY, {"best_of": 4, "max_tokens": 1}),
    ],
    ids=["plain", "branches end early", "scores tie", "max_tokens first", "one token"],
)
def test_features_split_votes_and_winner(engine, reference, prompt, options):
    result = engine.generate(prompt, seed=1, **options)
    oracle.assert_is_st_bon(reference, result, max_tokens=options["max_tokens"])
    assert result.usage.sampled_tokens == sum(map(len, result.trace.branches))
    assert result.text == engine.tokenizer.decode(result.token_ids, skip_special_tokens=True)


def test_equal_branches_share_a_row_and_the_split_is_capped(engine, reference):
    options = {"temperature": 1e-4, "max_split_step": 5, "window": 3, "max_tokens": 12}
    with stepping(engine) as stepper:
        stream = stepper.start(STORY, **options)
        stepper.step(3)
        (request,) = stepper.queues.running
        assert (len(request.candidates), len(request.sequences)) == (10, 1)
    result = stream.result()
    oracle.assert_is_st_bon(reference, result, max_tokens=12, window=3, cap=5)
    assert (result.trace.split_step, result.trace.votes) == (5, [0] * 4)


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_temperature_zero_is_greedy_decoding(engine, reference, penalty):
    prompt = "Repeat three times: the rain in Spain stays mainly in the plain."
    result = engine.generate(prompt, temperature=0, max_tokens=40, repetition_penalty=penalty)
    expected = oracle.greedy(reference, result.prompt_token_ids, 40, repetition_penalty=penalty)
    assert result.token_ids == expected
    assert (result.trace.votes, result.trace.branches) == ([], [expected])


def test_the_winner_goes_on_as_its_own_sample_would(engine, reference):
    alone = engine.generate(STORY, best_of=1, seed=3, max_tokens=30)
    raced = engine.generate(STORY, best_of=3, seed=3, max_tokens=30, window=4, top_k=20)
    longer = engine.generate(STORY, best_of=3, seed=3, max_tokens=30, window=30)
    prompt, winner = raced.prompt_token_ids, raced.trace.winner
    assert len(raced.token_ids) == len(longer.trace.branches[winner]) == 30
    oracle.assert_same_tokens(reference, prompt, raced.trace.branches[0], alone.token_ids, 3, 0)
    own = longer.trace.branches[winner]
    oracle.assert_same_tokens(reference, prompt, raced.token_ids, own, 3, winner)


def test_only_a_draw_on_the_border_between_two_tokens_counts_as_a_tie():
    model, tokens = tiny_model(), [5, 6, 7]
    scores, ranked = oracle.forward(model, tokens)[0][-1].double().topk(20)
    border, pair = float((scores / 0.7).softmax(0)[0]), ranked[:2].tolist()
    assert oracle.is_tie(model, tokens, pair, border + 1e-6, top_p=1)
    assert not oracle.is_tie(model, tokens, pair, border + 1e-4, top_p=1)


def test_the_stream_holds_only_the_winners_text(engine):
    chunks = list(engine.stream("Name a colour of the rainbow.", seed=2, max_tokens=40))
    result = chunks[-1].result
    assert len({tuple(branch) for branch in result.trace.branches}) > 1
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert result.text == engine.tokenizer.decode(result.token_ids, skip_special_tokens=True)


def test_shared_text_is_sent_before_the_vote(engine):
    with stepping(engine) as stepper:
        stream = stepper.start(STORY, streamed=True, temperature=1e-4, max_tokens=30)
        stepper.step(3)
        assert stepper.queues.running[0].racing
        assert next(iter(stream)).text


def test_a_stop_string_ends_a_branch_across_tokens(engine):
    whole = engine.generate(STORY, temperature=0, max_tokens=24)
    stop = whole.text[30:42]
    cut = engine.generate(STORY, temperature=0, max_tokens=24, stop=stop)
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert whole.finish_reason == "length"


def test_any_eos_id_ends_the_answer(make_engine):
    model = tiny_model()
    tokens = make_engine(model).generate("Hi", temperature=0, max_tokens=8).token_ids
    model.generation_config.eos_token_id = [5, tokens[3]]
    result = make_engine(model).generate("Hi", temperature=0, max_tokens=8)
    assert (result.token_ids, result.finish_reason) == (tokens[:4], "stop")


def test_hidden_states_and_the_losers_cache_end_with_the_vote(make_engine, monkeypatch):
    engine, captured, held = make_engine(), [], []
    forward = engine.runner.forward
    monkeypatch.setattr(
        engine.runner, "forward", lambda rows: captured.append(rows[0][0].hidden) or forward(rows)
    )
    with stepping(engine) as stepper:
        stream = stepper.start("Hi", seed=0, max_tokens=40, draft=False)
        while stepper.queues.busy:
            stepper.step()
            held.append(stepper.cache.used_bytes)
    trace = stream.result().trace
    race = trace.split_step + 20
    assert captured == [True] * race + [False] * (40 - race)
    assert held[race - 1] < held[race - 2] / 3

    captured.clear()
    engine.generate("Hello again", best_of=1, max_tokens=5)
    assert captured and not any(captured)


def test_a_seeded_call_repeats_in_half_precision():
    with Engine(SMALL_MODEL, dtype="bfloat16") as half:
        first, second = (half.generate(STORY, seed=0, max_tokens=50) for _ in range(2))
    assert (first.token_ids, first.trace) == (second.token_ids, second.trace)
    assert second.usage.cached_tokens == second.usage.prompt_tokens
