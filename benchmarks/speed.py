"""Time the engine beside its peers, in turns, on natural answers to real prompts."""

import argparse
import math
from dataclasses import replace

from benchmarks import measuring, setting
from benchmarks.contenders import stbon
from benchmarks.measuring import Contender, Run
from stbon_engine.memory import can_measure, peak_memory

LABELS = {
    "stbon": "**stbon, best of 10**",
    "undrafted": "stbon, `draft=False`",
    "langchain": "stbon through LangChain",
    "llama-index": "stbon through LlamaIndex",
    "generate": "`generate`, one sample",
    "HuggingFacePipeline": "`HuggingFacePipeline`, one sample",
    "HuggingFaceLLM": "`HuggingFaceLLM`, one sample",
    "plain": "plain ST-BoN, best of 10",
    "generate-10": "`generate`, 10 samples",
}


def with_prefill(contender: Contender) -> Contender:
    """The engine's first text waits for the vote, so its prefill is timed by a second call."""

    def answer(prompt: str, max_tokens: int, seed: int) -> Run:
        run = contender(prompt, max_tokens, seed)
        return replace(run, prefill=contender(prompt, 1, seed).seconds)

    return answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    setting.add_arguments(parser)
    parser.add_argument("--only", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--no-memory", action="store_true", help="skip the extra run for memory")
    args = parser.parse_args()
    at = setting.Setting(args)
    everyone = {
        "stbon": with_prefill(stbon(at.engine)),
        "undrafted": with_prefill(stbon(at.engine, draft=False)),
        "generate": at.peer.samples(),
        "plain": at.peer.plain_st_bon(10),
        "generate-10": at.peer.samples(10),
    }
    if set(args.only) - set(everyone):
        from benchmarks.frameworks import through_frameworks

        everyone |= through_frameworks(at.engine, at.peer)
    contenders = {name: everyone[name] for name in LABELS if name in ("stbon", *args.only)}

    memory = dict.fromkeys(contenders, math.nan)
    for name, contender in contenders.items():
        contender("Hello!", 4, 0)
        if can_measure(at.device) and not args.no_memory:
            with peak_memory(at.device) as peak:
                contender(at.prompts[0], at.max_tokens, 0)
            memory[name] = peak.bytes / 2**20
    floors = [at.floor_ms()]
    runs = measuring.in_turns(contenders, at.prompts, at.max_tokens)
    floor, ours = min(*floors, at.floor_ms()), runs["stbon"]

    def cell(value: float, form: str) -> str:
        return "" if math.isnan(value) else form.format(value)

    measuring.print_table(
        f"{at.title}; {len(at.prompts)} prompts; the floor is {floor:.1f} ms a token",
        [
            "Contender",
            "ms a token",
            "Over stbon's",
            "In decoding",
            "Of floor",
            "First text, s",
            "A call, s",
            "Memory, MiB",
            "Tokens",
        ],
        [
            [
                LABELS[name],
                f"{run.ms_per_token:.1f}",
                f"{run.ms_per_token / ours.ms_per_token:.2f}x",
                cell(run.decode_ms_per_token / ours.decode_ms_per_token, "{:.2f}x"),
                f"{floor / run.ms_per_token:.0%}",
                f"{run.first_token / len(at.prompts):.2f}",
                f"{run.seconds / len(at.prompts):.2f}",
                cell(memory[name], "{:.0f}"),
                f"{run.tokens:.0f}",
            ]
            for name, run in runs.items()
        ],
    )


if __name__ == "__main__":
    main()
