"""Time and memory against N and the prompt's length, on answers of a fixed length."""

import argparse
import copy
from pathlib import Path

from benchmarks import measuring, setting
from benchmarks.contenders import Transformers, stbon
from benchmarks.measuring import Contender
from benchmarks.setting import Setting
from stbon_engine import Engine
from stbon_engine.memory import peak_memory

_QUESTION = "\n\nWrite a long story inspired by this."


def endless(at: Setting) -> tuple[Engine, Transformers]:
    """The engine and its peer with no end token, so that every answer has its full length."""
    model, tokenizer = at.peer.model, at.peer.tokenizer
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token = None
    at.engine.close()
    engine = Engine(
        model=copy.deepcopy(model), tokenizer=tokenizer, take_weights=True, prefix_cache_bytes=0
    )
    engine.generate("Hello!", max_tokens=30)
    return engine, Transformers(model, tokenizer)


def prompt_of(at: Setting, tokens: int) -> str:
    return at.text_of(tokens - at.engine.count_tokens(_QUESTION)) + _QUESTION


def token_mib(engine: Engine) -> float:
    return engine.runner.cache.bytes_for(1024) / 1024 / 2**20


def peak_mib(at: Setting, contender: Contender, prompt: str, seed: int) -> float:
    with peak_memory(at.device) as peak:
        contender(prompt, at.max_tokens, seed)
    return peak.bytes / 2**20


def memory(at: Setting, *, run_peer: bool) -> None:
    (engine, peer), prompt, rows = endless(at), prompt_of(at, 100), []
    peer.samples(2)("Hello!", 4, 0)
    for count in (10, 20):
        # On a CPU, the first call also makes and keeps oneDNN's code for each number of rows.
        ours = [peak_mib(at, stbon(engine, best_of=count), prompt, seed) for seed in (0, 1)]
        theirs = count * (99 + at.max_tokens) * token_mib(engine)
        if run_peer:
            theirs = peak_mib(at, peer.samples(count), prompt, 0)
        cells = [f"{peak:.0f} ({1 - peak / theirs:.1%} less)" for peak in ours]
        rows.append([count, f"{theirs:.0f}", *cells])
    measuring.print_table(
        f"{at.title}; a 100-token prompt and a {at.max_tokens}-token answer",
        [
            "N",
            f"`generate`'s {'peak' if run_peer else 'cache alone'}, MiB",
            "stbon, first call",
            "stbon, next call",
        ],
        rows,
    )


def plot(at: Setting, path: Path) -> None:
    from matplotlib.figure import Figure

    engine, _ = endless(at)
    sweeps = {
        "N, with a 100-token prompt": {n: (n, 100) for n in (1, 2, 5, 10, 20, 35, 50)},
        "Prompt tokens, with N = 10": {n: (10, n) for n in (50, 500, 1000, 2000, 4000, 8000)},
    }
    figure, rows = Figure(figsize=(9, 6), layout="constrained"), []
    figure.suptitle(f"{at.model_id}, {at.max_tokens}-token answers")
    for (time_axes, memory_axes), (label, points) in zip(
        figure.subplots(2, 2, sharex="col").T, sweeps.items(), strict=True
    ):
        times, peaks, needs = [], [], []
        for count, length in points.values():
            contender, prompt = stbon(engine, best_of=count), prompt_of(at, length)
            with peak_memory(at.device) as peak:
                result = engine.generate(prompt, best_of=count, max_tokens=at.max_tokens, seed=0)
            peaks.append(peak.bytes / 2**20)
            times.append(contender(prompt, at.max_tokens, 0).seconds)
            trace = result.trace
            race = (trace.split_step or 0) + len(trace.votes) - 1
            nodes = {tuple(branch[:end]) for branch in trace.branches for end in range(1, race)}
            tokens = result.usage.prompt_tokens + max(len(nodes), at.max_tokens)
            needs.append(tokens * token_mib(engine))
            rows.append([count, length, *(f"{row[-1]:.1f}" for row in (times, peaks, needs))])
        time_axes.plot(list(points), times, "o-")
        time_axes.set(ylabel="Seconds", ylim=0)
        memory_axes.plot(list(points), peaks, "o-", label="Peak dynamic memory")
        memory_axes.plot(list(points), needs, "--", label="Keys and values that the job needs")
        memory_axes.set(xlabel=label, ylabel="MiB", ylim=0)
        memory_axes.legend()
    figure.savefig(path, dpi=100)
    measuring.print_table(at.title, ["N", "Prompt", "Seconds", "Peak, MiB", "Needed, MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    setting.add_arguments(parser)
    parser.add_argument("--plot", type=Path, metavar="PNG", help="sweep, instead of comparing")
    parser.add_argument(
        "--no-peer", action="store_true", help="compare with the size of its cache, a lower bound"
    )
    args = parser.parse_args()
    if args.plot:
        plot(Setting(args), args.plot)
    else:
        memory(Setting(args), run_peer=not args.no_peer)


if __name__ == "__main__":
    main()
