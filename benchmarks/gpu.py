"""Check and time the CUDA path on random weights of real models' shapes. It needs no network."""

import argparse
import copy
import gc
import random
import sys
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

sys.path.insert(0, str(Path(__file__).parents[1]))  # It runs from a bare checkout too.

from benchmarks import measuring
from benchmarks.contenders import Transformers, stbon
from benchmarks.measuring import Contender
from stbon_engine import Engine
from stbon_engine.memory import peak_memory
from stbon_engine.runners.agreement import disagreement
from stbon_engine.runners.base import Rows
from stbon_engine.speculative.ngram import MAX_DRAFT_TOKENS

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
    "toy": ("llama", (512, 64, 128, 2, 4, 2, False)),
}
ONE_SAMPLE = "`generate`, one sample"


def random_model(name: str, device: torch.device) -> tuple[Any, Any]:
    """A model and a tokenizer with no end token, so that every answer has its full length."""
    kind, sizes = SHAPES[name]
    settings = dict(zip(_FIELDS, sizes, strict=True))
    config = AutoConfig.for_model(kind, max_position_embeddings=8192, eos_token_id=None, **settings)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return model, PreTrainedTokenizerFast(tokenizer_object=words)


def random_prompt(length: int, seed: int) -> str:
    return " ".join(f"w{word}" for word in random.Random(seed).choices(range(512), k=length))


@torch.inference_mode()
def check_and_time_steps(engine: Engine, model: Any, length: int, repeats: int) -> str:
    """Compare a replayed step with plain transformers, and time steps with and without a draft."""
    runner, device = engine.runner, engine.device
    tokens = engine.encode(random_prompt(length + MAX_DRAFT_TOKENS + 1, seed=0))
    expected = model(torch.tensor([tokens], device=device)).logits[0, length:]
    cache = runner.new_cache(length)
    trunk = range(length), range(-1, length - 1)
    runner.step([Rows(cache, 0, tokens[:length], *trunk, outputs=0, is_prompt=True)])

    def step(count: int) -> Any:
        end = length + count
        cache.keep([length - 1])
        chain = range(length, end), range(length - 1, end - 1)
        return runner.step([Rows(cache, length, tokens[length:end], *chain, count)]).logits

    costs = []
    for count in (1, MAX_DRAFT_TOKENS + 1):
        step(count)  # A shape's first step is eager.
        logits = step(count)
        if problem := disagreement(logits, expected[:count]):
            raise SystemExit(f"The engine's logits differ from transformers': {problem}.")
        times = [measuring.seconds(lambda n=count: step(n), device) for _ in range(repeats)]  # type: ignore[misc]
        costs.append(1000 * sorted(times)[repeats // 2])
    if device.type == "cuda" and not getattr(runner, "graphs", None):
        raise SystemExit("The engine ran without CUDA graphs.")
    error = (logits - expected).float().norm() / expected.float().norm()
    return (
        f"logits within {error:.1%} of transformers'; a step takes {costs[0]:.2f} ms, "
        f"and {costs[1]:.2f} ms with {MAX_DRAFT_TOKENS} drafted tokens"
    )


def measure(name: str, device: torch.device, bandwidth: float) -> tuple[list[list[str]], str]:
    on_gpu = device.type == "cuda"
    prompt_length, answer_length = (100, 500) if on_gpu else (20, 30)
    model, tokenizer = random_model(name, device)
    floor = 1000 * measuring.step_bytes(model) / bandwidth
    peer = Transformers(model, tokenizer)
    engine = Engine(
        model=copy.deepcopy(model), tokenizer=tokenizer, take_weights=True, prefix_cache_bytes=0
    )
    ours = {f"stbon, best of {n}": stbon(engine, best_of=n, draft=False) for n in (1, 10, 20, 50)}
    compiled = "`generate`, one sample, compiled with a static cache"
    contenders: dict[str, Contender] = {
        **ours,
        ONE_SAMPLE: peer.samples(),
        "plain ST-BoN, best of 10": peer.plain_st_bon(10),
        "`generate`, 10 samples": peer.samples(10),
        "`generate`, 20 samples": peer.samples(20),
        compiled: peer.samples(cache_implementation="static"),
    }
    prompts = [random_prompt(prompt_length, seed) for seed in range(3)]
    kept, memory = {}, {}
    runs: dict[str, measuring.Run] = {}
    # Graphs' buffers and static caches outlive a call, so they are counted with its peak.
    for label, contender in contenders.items():
        before = _allocated(device)
        for _ in range(2 if label == compiled else 1):
            contender(prompts[0], answer_length if label == compiled else 30, 0)
        kept[label] = _allocated(device) - before
    for label, contender in contenders.items():
        with peak_memory(device) as peak:
            runs |= measuring.in_turns({label: contender}, prompts[1:2], answer_length)
        graphs = sum(kept[other] for other in list(ours)[: list(contenders).index(label) + 1])
        memory[label] = peak.bytes + (graphs if label in ours else kept[label])
    again = {label: contenders[label] for label in (*ours, ONE_SAMPLE, compiled)}
    for label, run in measuring.in_turns(again, prompts[2:], answer_length).items():
        runs[label] = min(run, runs[label], key=lambda run: run.seconds)
    note = check_and_time_steps(engine, model, prompt_length + answer_length // 2, repeats=21)
    engine.close()
    rows = [
        [
            name,
            label,
            f"{1000 / run.ms_per_token:.0f}",
            f"{runs[ONE_SAMPLE].ms_per_token / run.ms_per_token:.2f}x",
            f"{floor / run.ms_per_token:.0%}",
            f"{1000 * run.first_token:.0f}",
            f"{memory[label] / 2**20:.0f}",
        ]
        for label, run in runs.items()
    ]
    return rows, f"{name}: the floor is {floor:.2f} ms a token; {note}."


def _allocated(device: torch.device) -> int:
    gc.collect()
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU at toy size")
    rehearse = parser.parse_args().rehearse
    if not rehearse and not torch.cuda.is_available():
        parser.error("no CUDA GPU was found; --rehearse runs on the CPU")
    device = torch.device("cpu" if rehearse else "cuda")
    # cuDNN's attention compiles for each new length, which would slow `generate` unfairly.
    torch.backends.cuda.enable_cudnn_sdp(False)
    bandwidth = measuring.bandwidth(device, 2**24 if rehearse else 2**30)
    results = [measure(name, device, bandwidth) for name in SHAPES if (name == "toy") == rehearse]
    measuring.print_table(
        f"{measuring.hardware(device)}; bfloat16; {bandwidth / 1e9:.0f} GB/s measured",
        ["Shape", "Contender", "Tokens/s", "Speed", "Of floor", "First text, ms", "Memory, MiB"],
        [row for rows, _ in results for row in rows],
    )
    print("", *(note for _, note in results), sep="\n")


if __name__ == "__main__":
    main()
