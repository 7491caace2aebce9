"""One measurement for each feature that saves or costs time."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks import measuring, setting
from benchmarks.contenders import SAMPLING, all_logits, stbon
from benchmarks.measuring import in_turns, timed
from benchmarks.setting import Setting
from stbon_engine import Engine

Lines = Iterator[tuple[str, str]]

_SCHEMA = {
    "type": "object",
    "properties": {
        "steps": {"type": "array", "items": {"type": "string"}, "minItems": 3},
        "confident": {"type": "boolean"},
        "answer": {"type": "string"},
    },
    "required": ["steps", "confident", "answer"],
}


def _step_ms(engine: Engine, prompt: str, max_tokens: int, **options: Any) -> float:
    """One undrafted row's time, without the prefill."""
    plain = stbon(engine, best_of=1, draft=False, **options)
    run, prefill = plain(prompt, max_tokens, 0), plain(prompt, 1, 0)
    return 1000 * (run.seconds - prefill.seconds) / max(run.tokens - 1, 1)


def one_row(at: Setting) -> Lines:
    # A shared machine's bandwidth drifts, so each short answer has a floor of its own.
    pairs = [(at.floor_ms(), _step_ms(at.engine, prompt, 32)) for prompt in at.prompts]
    floor, step = sorted(pairs, key=lambda pair: pair[0] / pair[1])[len(pairs) // 2]
    yield (
        "One undrafted row",
        f"{step:.1f} ms a step, {floor / step:.0%} of the {floor:.1f} ms floor",
    )


def prefix(at: Setting) -> Lines:
    context = at.text_of(1500)
    questions = ("What is the first topic of this text?", "Which names does this text mention?")
    for best_of, what in ((1, "token"), (10, "text of best-of-10")):
        with at.load() as engine:
            engine.generate("Hello!", max_tokens=4)
            cold, warm = (
                stbon(engine, best_of=best_of)(f"{context}\n\n{question}", 32, 0).first_token
                for question in questions
            )
        yield (
            f"A second question on 1,500 tokens, first {what}",
            f"{warm:.2f} s against {cold:.2f} s: {cold / warm:.1f}x sooner",
        )


def concurrent(at: Setting) -> Lines:
    for best_of in (10, 1):

        def call(seed: int, best_of: int = best_of) -> float:
            return stbon(at.engine, best_of=best_of)(at.prompts[seed], at.max_tokens, seed).tokens

        rates = []
        for callers in (1, len(at.prompts)):
            with ThreadPoolExecutor(callers) as pool:
                start = time.perf_counter()
                tokens = sum(pool.map(call, range(len(at.prompts))))
                rates.append(tokens / (time.perf_counter() - start))
        yield (
            f"{len(at.prompts)} concurrent calls, best of {best_of}",
            f"{rates[1]:.0f} tokens/s, one by one {rates[0]:.0f}: {rates[1] / rates[0]:.2f}x",
        )


def strategies(at: Setting) -> Lines:
    names = ("vote", "consensus")
    contenders = {name: stbon(at.engine, strategy=name, best_of=8) for name in names}
    contenders["vote, undrafted"] = stbon(at.engine, strategy="vote", best_of=8, draft=False)
    for name, run in in_turns(contenders, at.prompts, at.max_tokens).items():
        yield f"A lone call of 8, {name}", f"{run.seconds / len(at.prompts):.1f} s"
    for name in names:
        batch = partial(at.engine.batch, best_of=8, max_tokens=at.max_tokens, seed=0)
        seconds = measuring.seconds(partial(batch, at.prompts, strategy=name), at.device)
        yield f"{len(at.prompts)} at once, {name}", f"{seconds / len(at.prompts):.1f} s a call"


def generate_batch(at: Setting) -> Lines:
    model, inputs = at.peer.model, [at.peer.encode(prompt)[0].tolist() for prompt in at.prompts]
    config = GenerationConfig(
        max_new_tokens=at.max_tokens, eos_token_id=model.generation_config.eos_token_id, **SAMPLING
    )
    # Left alone, it takes most of the memory. This is room for every request at once.
    pages = sum((len(ids) + at.max_tokens) // 256 + 2 for ids in inputs)
    room = ContinuousBatchingConfig(num_blocks=pages, max_batch_tokens=512)
    start = time.perf_counter()
    outputs = model.generate_batch(inputs, config, room).values()
    rate = sum(len(output.generated_tokens) for output in outputs) / (time.perf_counter() - start)
    yield "transformers' `generate_batch`, one sample each", f"{rate:.0f} tokens/s"


def constraints(at: Setting) -> Lines:
    ratios = [
        _step_ms(at.engine, prompt, 48, response_schema=_SCHEMA) / _step_ms(at.engine, prompt, 48)
        for prompt in at.prompts
    ]
    yield "A JSON Schema, undrafted", f"{statistics.median(ratios) - 1:+.1%} a token"


@torch.inference_mode()
def int8(at: Setting) -> Lines:
    with at.load(quantize="int8", prefix_cache_bytes=0) as small:
        small.generate("Hello!", max_tokens=4)
        runs = in_turns({"full": stbon(at.engine), "int8": stbon(small)}, at.prompts, at.max_tokens)
        full, quantized = (runs[name].ms_per_token for name in ("full", "int8"))
        yield "int8, best of 10", f"{quantized:.1f} ms a token against {full:.1f}"
        full, quantized = (_step_ms(engine, at.prompts[0], 48) for engine in (at.engine, small))
        yield "int8, one undrafted row", f"{quantized:.1f} ms a step against {full:.1f}"
        tokens = small.encode(at.text_of(500))
        exact = at.peer.model.float()(torch.tensor([tokens], device=at.device)).logits[0]
        del at.peer  # It is no longer at the engine's precision.
        exact = exact.log_softmax(-1)
        for name, engine in (("unquantized", at.engine), ("int8", small)):
            ours = all_logits(engine, tokens).float().log_softmax(-1)
            divergence = (exact.exp() * (exact - ours)).sum(-1).mean()
            same = (exact.argmax(-1) == ours.argmax(-1)).float().mean()
            yield (
                f"Logits against float32 on 500 tokens, {name}",
                f"KL divergence {divergence:.4f}; the same top token at {same:.1%}",
            )


def start_up(at: Setting) -> Lines:
    def output(code: str, *arguments: str) -> Iterator[bytes]:
        command = [sys.executable, "-c", code, *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
            assert child.stdout is not None
            yield from iter(lambda: child.stdout.read(1), b"")  # type: ignore[union-attr]

    ask = "from stbon_integrations.cli import main; main()"
    plain = (
        "import sys, transformers; "
        "print(transformers.pipeline('text-generation', sys.argv[1])('Hi', max_new_tokens=1))"
    )
    for name, *command in (
        ("`stbon --help`", ask, "--help"),
        (
            "`stbon ask`, to its first token",
            ask,
            "ask",
            "Hi",
            "--max-tokens=1",
            "--model",
            at.model_id,
        ),
        ("A transformers `pipeline`, the same", plain, at.model_id),
    ):
        yield name, f"{min(timed(output(*command))[1] for _ in range(2)):.1f} s"


SCENARIOS: dict[str, Callable[[Setting], Lines]] = {
    scenario.__name__.replace("_", "-"): scenario
    for scenario in (
        one_row,
        prefix,
        concurrent,
        strategies,
        generate_batch,
        constraints,
        int8,
        start_up,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="+", choices=SCENARIOS)
    setting.add_arguments(parser)
    args = parser.parse_args()
    at = Setting(args)
    at.engine.generate("Hello!", max_tokens=4)
    lines = (line for name in args.scenarios for line in SCENARIOS[name](at))
    measuring.print_table(at.title, ["Scenario", "Result"], lines)


if __name__ == "__main__":
    main()
