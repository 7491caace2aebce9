"""`stbon eval`: which strategy pays on this model and these questions."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from stbon_engine.options import AnswerKind, DecodingOptions

_ABLATIONS = ["window=0", "window=auto", "early_score=rouge-l", "early_score=last-layer"]
_DECODING_FLAGS = {
    "best_of": int,
    "max_tokens": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "repetition_penalty": float,
    "window": int,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("questions").add_argument
    add(
        "task",
        help="a JSONL or CSV file, or one of gsm8k, math-500, mmlu, theoremqa, gpqa, "
        "cnn-dailymail and alpaca-eval",
    )
    add("--template", help="makes each prompt from the file's columns, as in 'Solve: {question}'")
    add("--answer-column", metavar="NAME", help="the column of reference answers")
    add("--limit", type=int, metavar="N", help="use only the first N questions")
    add("--grader", help="number, math, letter, yes-no, exact, f1 or rouge-l (default: by answers)")
    add("--judge", metavar="MODEL", help="grade by win rate against greedy, as this model judges")

    add = parser.add_argument_group("strategies").add_argument
    add(
        "--strategy",
        action="append",
        metavar="NAME[:OPTION=VALUE,...]",
        help="repeat it to compare several (default: st-bon, consensus and vote)",
    )
    add("--ablations", action="store_true", help="add ST-BoN's four ablations")
    add("--reward", metavar="MODEL", help="add the reward strategy, with this reward model")
    add("--extract-answer", choices=get_args(AnswerKind), help="what vote and consensus count")
    for name, kind in _DECODING_FLAGS.items():
        default = DecodingOptions.model_fields[name].default
        add(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=f"default: {default}")
    add("--seed", type=int, metavar="N", help="default: 0")

    add = parser.add_argument_group("output").add_argument
    add(
        "--timed",
        type=int,
        default=2,
        metavar="N",
        help="measure time and memory live on N questions (default: %(default)s)",
    )
    add(
        "--out",
        type=Path,
        default=Path("stbon-eval"),
        metavar="FOLDER",
        help="for the recording, the report and the plot (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    from stbon_engine.evaluation import draw, evaluate, load_task

    strategies = list(args.strategy or ["st-bon", "consensus", "vote"])
    if args.reward and not any(spec.startswith("reward") for spec in strategies):
        strategies.append("reward")
    if args.ablations:
        strategies += [f"st-bon:{change}" for change in _ABLATIONS]
    names = [*_DECODING_FLAGS, "seed", "reward", "extract_answer"]
    report = evaluate(
        args.model,
        load_task(args.task, template=args.template, answer_column=args.answer_column),
        strategies=strategies,
        grader=args.grader,
        judge=args.judge,
        limit=args.limit,
        timed=args.timed,
        out=args.out,
        loading=args.loading,
        **{name: getattr(args, name) for name in names if getattr(args, name) is not None},
    )
    print(report)
    stem = args.out / f"{Path(args.model).name}-{Path(report.task).stem}"
    Path(f"{stem}.json").write_text(json.dumps(asdict(report), indent=1), encoding="utf-8")
    draw(report, f"{stem}.png")
    print(f"\nSaved {stem}.json and {stem}.png")
