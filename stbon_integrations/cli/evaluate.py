"""`stbon eval`: which strategy pays on this model and these questions."""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, get_args

from stbon_engine.errors import OptionError
from stbon_engine.options import AnswerKind
from stbon_integrations.cli.flags import add_decoding_flags, given_options

_ABLATIONS = ["window=0", "window=auto", "early_score=rouge-l", "early_score=last-layer"]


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

    strategies = parser.add_argument_group("strategies")
    add = strategies.add_argument
    add(
        "--strategy",
        dest="strategies",
        action="append",
        metavar="NAME[:OPTION=VALUE,...]",
        help="repeat it to compare several (default: st-bon, consensus and vote)",
    )
    add("--ablations", action="store_true", help="add ST-BoN's four ablations")
    add("--reward", metavar="MODEL", help="add the reward strategy, with this reward model")
    add("--extract-answer", choices=get_args(AnswerKind), help="what vote and consensus count")
    add_decoding_flags(strategies)

    add = parser.add_argument_group("Ray").add_argument
    add("--replicas", type=int, metavar="N", help="run the model on N replicas")
    add("--ray-address", metavar="ADDRESS", help="of a cluster (default: start a private one)")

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

    strategies = list(args.strategies or ["st-bon", "consensus", "vote"])
    if args.reward and not any(spec.startswith("reward") for spec in strategies):
        strategies.append("reward")
    if args.ablations:
        strategies += [f"st-bon:{change}" for change in _ABLATIONS]
    task = load_task(args.task, template=args.template, answer_column=args.answer_column)
    with _spread(args.replicas, args.ray_address) as spread:
        report = evaluate(
            args.model,
            task,
            strategies=strategies,
            grader=args.grader,
            judge=args.judge,
            limit=args.limit,
            timed=args.timed,
            out=args.out,
            loading=args.loading,
            spread=spread,
            **given_options(args),
        )
    print(report)
    stem = args.out / f"{Path(args.model).name}-{Path(report.task).stem}"
    Path(f"{stem}.json").write_text(json.dumps(asdict(report), indent=1), encoding="utf-8")
    draw(report, f"{stem}.png")
    print(f"\nSaved {stem}.json and {stem}.png")


@contextmanager
def _spread(replicas: int | None, address: str | None) -> Iterator[Any]:
    if replicas is None:
        if address:
            raise OptionError("--ray-address needs --replicas.")
        yield None
        return
    try:
        from stbon_integrations.ray import on_replicas, private_cluster
        from stbon_integrations.ray.cluster import joined_cluster
    except ModuleNotFoundError as error:
        raise OptionError(f"--replicas cannot be used. {error}") from error
    with joined_cluster(address) if address else private_cluster():
        yield partial(on_replicas, replicas=replicas)
