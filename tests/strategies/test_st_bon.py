import math

import numpy as np
import pytest

from stbon_engine import Chunk, DecodingOptions
from stbon_engine.strategies import Branch, Question, make_strategy
from stbon_engine.strategies.st_bon import distances
from tests.strategies.scripts import race, sample


def apart(features, length=30, **settings):
    """Branches that differ from their first token, each with its own feature."""
    return [sample(tokens=[i] * length, features=f, **settings) for i, f in enumerate(features)]


def voting_for(votes, count):
    """Branches whose features make each vote go as given."""
    features = [[] for _ in range(count)]
    for vote in votes:
        others = iter([-2.0, -1.0, 1.0, 2.0])
        for index in range(count):
            features[index].append(0.0 if index == vote else next(others))
    return apart([own + own for own in features], 2 * len(votes))


@pytest.mark.parametrize(
    "published",
    [
        "5 1 1 1 1 1 1 3 3 5 5 5 5 5 5 5 5 5 5 5",
        "3 3 5 3 5 5 5 3 3 3 1 5 5 5 1 1 2 1 5 5",
        "4 4 4 4 5 5 5 5 5 5 5 5 5 5 5 5 5 5 5 5",
    ],
)
def test_the_papers_votes_pick_its_fifth_branch(published):
    votes = [int(vote) - 1 for vote in published.split()]
    pick, strategy = race(voting_for(votes, 5), window=19)
    assert (strategy.votes, pick.winner) == (votes, 4)
    assert pick.sampled_tokens == 4 * 20 + 40


def test_the_score_is_the_mean_squared_distance_to_the_others():
    assert distances([0, 1, 3]) == [5, 2.5, 6.5]


@pytest.mark.parametrize(("window", "votes"), [(0, 1), (5, 6), ("auto", 4)])
def test_voting_starts_when_every_pair_differs(window, votes):
    starts = [[1, 1, 1], [1, 1, 2], [2, 1, 1]]
    _, strategy = race([sample(tokens=start + [0] * 20) for start in starts], window=window)
    assert (strategy.split_step, len(strategy.votes)) == (3, votes)


def test_a_branch_that_ends_starts_the_vote_and_can_win_it():
    ended = sample(tokens=[7, 7], features=1.0)
    rivals = [sample(tokens=[7] * 40, features=feature) for feature in (0.0, 2.0)]
    pick, strategy = race([*rivals, ended])
    assert (strategy.split_step, pick.winner, pick.sampled_tokens) == (2, 2, 2 + 2 * 22)
    assert strategy.features == [[0.0, 2.0, 1.0]] * 21


def test_voting_ends_when_every_branch_has():
    _, strategy = race(apart([0.0, 1.0, 3.0], length=4))
    assert strategy.votes == [1] * 4


def test_max_tokens_before_the_split_still_casts_a_vote():
    samples = [sample(tokens=[7] * 3, features=f, finish="length") for f in (0.0, 3.0, 1.0)]
    pick, strategy = race(samples, max_tokens=3)
    assert (strategy.votes, pick.winner) == ([2], 2)


def test_equal_branches_count_each_and_the_split_step_is_capped():
    lone = apart([0.0, 3.0], length=50)
    pick, strategy = race([*lone, *[sample(tokens=[9] * 50, features=7.0)] * 4], max_split_step=6)
    assert (strategy.split_step, pick.winner, strategy.longest_race()) == (6, 2, 26)


def test_tied_scores_go_to_the_likelier_branch_then_the_earlier():
    first, second = apart([0.1, 0.7])
    likelier = sample(tokens=[5] * 30, features=0.7, logprob=-0.5)
    assert race([first, likelier])[0].winner == 1
    assert race([first, second])[0].winner == 0


def test_tied_vote_counts_go_to_the_likelier_branch_then_the_earlier():
    samples = voting_for([3, 1], 5)
    assert race(samples, window=1)[0].winner == 1
    samples[3].logprobs[0] = -0.1
    assert race(samples, window=1)[0].winner == 3


@pytest.mark.parametrize("broken", [math.nan, math.inf, -math.inf])
def test_a_non_finite_feature_gets_no_vote_and_sways_none(broken):
    assert set(race(apart([broken, 0.0, 3.0, 1.0]))[1].votes) == {3}
    assert race(apart([broken, 5.0]))[0].winner == 1


def test_the_rouge_l_ablation_reads_texts_and_needs_no_hidden_states():
    texts = ["red green blue cyan", "green blue cyan black", "blue cyan black white", ""]
    pick, strategy = race([sample(text) for text in texts], early_score="rouge-l")
    assert (pick.winner, strategy.needs_features) == (1, False)


def test_the_last_layer_ablation_picks_the_most_central_mean():
    options = DecodingOptions(early_score="last-layer", window=0)
    strategy = make_strategy(options, Question("", Chunk))
    means = [[0, 0], [math.nan, 1], [4, 4], [1, 2]]
    branches = [Branch(i, [i], [-1], last_layer=np.float32(m)) for i, m in enumerate(means)]
    assert strategy.needs_last_layer
    assert strategy.decide(branches).running == [3]
