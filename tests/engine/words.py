"""Prompts and a model with few words."""

import random

import torch

from tests.models import tiny_model

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog"]


def text(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def repetitive_model(family="llama"):
    """It says only a few words, so drafts are often right and often wrong."""
    model = tiny_model(family, tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight[:250] = 0
        model.lm_head.weight[262:] = 0
        model.lm_head.weight *= 8
    return model
