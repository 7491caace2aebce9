"""Scripted branches, stepped through a strategy as the engine would."""

from stbon_engine import Chunk, DecodingOptions
from stbon_engine.evaluation.recording import Sample, play
from stbon_engine.strategies import Question, make_strategy


def sample(text="", *, tokens=5, features=0.0, logprob=-1.0, certainty=20.0, finish="stop"):
    """`tokens` is a list, or a count of tokens that depend on the text."""
    if isinstance(tokens, int):
        tokens = [hash(text)] * tokens
    count = len(tokens)
    features = features if isinstance(features, list) else [features] * count
    signals = [logprob] * count, [certainty] * count, features, [len(text)] * count
    return Sample(tokens, *signals, text, finish, text, "")


def race(samples, read=Chunk, **options):
    """The pick, and the strategy that made it."""
    options = DecodingOptions(best_of=len(samples), **options)
    strategy = make_strategy(options, Question("The question", read))
    return play(strategy, samples), strategy


def winner(texts, **options):
    return race([sample(text) for text in texts], **options)[0].winner
