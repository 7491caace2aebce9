import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from stbon_engine.evaluation import Item, Task
from tests.models import SMALL_MODEL

TASK = Task("sums", [Item(f"What is {n} + {n}?", str(2 * n)) for n in range(10)])


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with random weights and a real tokenizer."""
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), AutoTokenizer.from_pretrained(SMALL_MODEL)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
