"""A random model of Qwen3.5-0.8B's shape, whose layers are mostly recurrent, beside `generate`."""

import copy

import torch

from benchmarks import measuring
from benchmarks.contenders import Transformers, stbon
from benchmarks.shapes import random_model, random_prompt
from stbon_engine import Engine
from stbon_engine.devices import choose_device, choose_dtype


def main() -> None:
    device = choose_device("auto")
    model, tokenizer = random_model("Qwen3.5-0.8B", device, torch.bfloat16)
    model.to(choose_dtype("auto", torch.bfloat16, device))
    with (
        measuring.no_fallbacks(),
        Engine(model=copy.deepcopy(model), tokenizer=tokenizer, take_weights=True) as engine,
    ):
        peer = Transformers(model, tokenizer).samples()
        contenders = {"stbon, best of 10": stbon(engine), "`generate`, one sample": peer}
        for contender in contenders.values():
            contender(random_prompt(8, 9), 4, 0)
        runs = measuring.in_turns(contenders, [random_prompt(100, 0)], 256)
        rows = [[name, f"{run.ms_per_token:.0f} ms a token"] for name, run in runs.items()]
        context, first_token = random_prompt(1500, 1), stbon(engine, best_of=1)
        cold, warm = (
            first_token(f"{context} {random_prompt(20, n)}", 1, 0).seconds for n in (2, 3)
        )
        sooner = f"{warm:.2f} s against {cold:.2f} s: {cold / warm:.1f}x sooner"
        measuring.print_table(
            f"Qwen3.5-0.8B's shape, {model.dtype}; {measuring.hardware(device)}",
            ["Work", "Result"],
            [*rows, ["A second question on 1,500 tokens, first token", sooner]],
        )


if __name__ == "__main__":
    main()
