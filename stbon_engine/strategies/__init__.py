"""Strategies decide which branches go on."""

from stbon_engine.options import DecodingOptions
from stbon_engine.strategies.base import Branch, Decision, Question, Strategy
from stbon_engine.strategies.st_bon import STBoN

__all__ = ["Branch", "Decision", "Question", "Strategy", "make_strategy"]


def make_strategy(options: DecodingOptions, question: Question) -> Strategy:
    """A fresh strategy for one request."""
    return STBoN(options)
