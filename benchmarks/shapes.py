"""Random models of real models' shapes, and prompts for them. They need no network."""

import random
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
SHAPES = {
    "Llama-3-8B": ("llama", (128256, 4096, 14336, 32, 32, 8, False)),
    "Qwen2.5-0.5B": ("qwen2", (151936, 896, 4864, 24, 14, 2, True)),
    "Qwen3.5-0.8B": ("qwen3_5_text", (248320, 1024, 3584, 24, 8, 2, True)),
    "toy": ("llama", (512, 64, 128, 2, 4, 2, False)),
    "deep toy": ("llama", (512, 64, 128, 32, 4, 2, False)),
}


_MORE = {
    "Qwen3.5-0.8B": {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
}


def random_model(
    name: str, device: torch.device, dtype: torch.dtype, **changes: Any
) -> tuple[Any, Any]:
    """A model and a tokenizer with no end token, so that every answer has its full length."""
    kind, sizes = SHAPES[name]
    settings = dict(zip(_FIELDS, sizes, strict=True)) | _MORE.get(name, {}) | changes
    config = AutoConfig.for_model(
        kind,
        max_position_embeddings=2**17 + 2**10,
        eos_token_id=None,
        **settings,
    )
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return model, PreTrainedTokenizerFast(tokenizer_object=words)


def random_prompt(length: int, seed: int) -> str:
    return " ".join(f"w{word}" for word in random.Random(seed).choices(range(512), k=length))
