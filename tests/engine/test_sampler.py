from collections import namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from stbon_engine.sampling import sampler
from stbon_engine.sampling.metadata import uniform
from stbon_engine.sampling.sampler import SamplerShape, top_candidates

DRAWS = 4000
Draw = namedtuple("Draw", "row uniform temperature top_k top_p")


def sample(logits, edited, draws, *, signals):
    table = torch.tensor(draws, dtype=torch.float32)
    return sampler.sample(logits, edited, table, SamplerShape.of(table.numpy(), signals=signals)).T


@pytest.mark.parametrize(
    "settings", [(0.7, 20, 0.95), (1.0, 300, 1.0), (1.5, 5, 0.5), (0.2, 300, 0.9), (1, 9, 1e-9)]
)
def test_draws_follow_transformers_distribution(settings):
    temperature, top_k, top_p = settings
    logits = expected = torch.randn(1, 300, generator=torch.Generator().manual_seed(0)) * 2
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k),
        TopPLogitsWarper(top_p),
    ):
        expected = warper(None, expected)
    draws = [Draw(0, (index + 0.5) / DRAWS, *settings) for index in range(DRAWS)]
    # Another request's wider settings in the same step must change nothing.
    tokens = sample(logits, logits, [*draws, Draw(0, 0.5, 2.0, 300, 1.0)], signals=False)[:-1, 0]
    shares = torch.bincount(tokens.long(), minlength=300) / DRAWS
    torch.testing.assert_close(shares, expected.softmax(-1)[0], atol=1.1 / DRAWS, rtol=0)


def test_signals_come_from_the_models_own_logits():
    logits = torch.tensor([[0.0, 1.0, 2.0, 3.0]])
    edited = torch.tensor([[-torch.inf, 1.0, -torch.inf, -torch.inf]])
    logprobs = logits.log_softmax(-1)[0]
    for chance in (0.0, 1 - 2**-24):
        drawn = sample(logits, edited, [Draw(0, chance, 0.7, 4, 1.0)], signals=True)
        torch.testing.assert_close(drawn[0], torch.tensor([1, logprobs[1], -logprobs.mean()]))


def test_greedy_takes_the_first_of_tied_tokens():
    logits = torch.zeros(1, 4096, dtype=torch.bfloat16)
    logits[0, [3000, 700, 2000]] = 5
    assert sample(logits, logits, [Draw(0, 0.9, 0.0, 1, 0.95)], signals=False)[0, 0] == 700


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_row_is_marked_and_the_others_are_not(bad):
    logits = torch.randn(2, 49152)
    logits[0, 40000] = bad
    drawn = sample(logits, logits, [Draw(row, 0.5, 0.7, 20, 0.95) for row in (0, 1)], signals=False)
    assert drawn[:, 1].isfinite().tolist() == [False, True]


@given(st.integers(1, 40), st.sampled_from([100, 1024, 16384, 50257]), st.integers(0, 99))
def test_top_candidates_are_topk(count, size, seed):
    logits = torch.randn(3, size, generator=torch.Generator().manual_seed(seed))
    scores, tokens = top_candidates(logits, count)
    assert torch.equal(scores, logits.topk(count).values)
    assert torch.equal(scores, logits.gather(1, tokens))


def test_uniforms_are_even_and_independent():
    values = torch.tensor([[uniform(7, branch, at) for at in range(2000)] for branch in range(4)])
    assert (values.histc(10, 0, 1) - 800).abs().max() < 100
    assert (values.corrcoef() - torch.eye(4)).abs().max() < 0.08
