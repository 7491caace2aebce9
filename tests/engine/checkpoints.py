"""Save tiny models as a user would find them, and compare an engine with plain transformers."""

import functools

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests import oracle
from tests.engine.trees import VOCABULARY
from tests.models import tiny_model

PROMPT = "A prompt that is long enough to be cached."
GREEDY = {"raw": True, "temperature": 0, "max_tokens": 6}


@functools.cache
def byte_tokenizer():
    """A real vocabulary would be most of each load's time."""
    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    names += [f"a{index}" for index in range(VOCABULARY - len(names))]
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def small(family="llama", **changes):
    return tiny_model(family, vocab_size=VOCABULARY, **changes)


def save(model, folder):
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def assert_greedy(engine, model):
    result = engine.generate(PROMPT, **GREEDY)
    assert result.token_ids == oracle.greedy(model, result.prompt_token_ids, 6)
    return result
