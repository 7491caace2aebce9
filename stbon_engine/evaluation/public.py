"""The paper's public tasks, fetched through `datasets`."""

import json
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from stbon_engine.evaluation.errors import EvaluationError
from stbon_engine.evaluation.tasks import Item, Task, lettered

Record = Mapping[str, Any]

_NUMBER = "\nSolve it step by step, briefly. End with 'The answer is <number>.'"
_BOXED = "\nSolve it step by step, briefly. Put the final answer in \\boxed{}."
_LETTER = "\nThink briefly, then end with 'The answer is (X).', where X is the option's letter."


@dataclass(frozen=True)
class PublicSet:
    source: Mapping[str, Any]
    """The arguments of `datasets.load_dataset`."""
    grader: str
    read: Callable[[Record], tuple[str, str | None] | None]
    """A record's prompt and reference, or None to leave it out."""


def _choice(question: str, choices: list[str], right: int) -> tuple[str, str]:
    return f"{question}\n{lettered(choices)}{_LETTER}", "ABCD"[right]


def _gpqa(record: Record) -> tuple[str, str]:
    """The right answer is always listed first, so the options are shuffled."""
    names = ["Correct Answer", *(f"Incorrect Answer {number}" for number in (1, 2, 3))]
    random.Random(record["Question"]).shuffle(names)
    choices = [record[name].strip() for name in names]
    return _choice(record["Question"], choices, names.index("Correct Answer"))


def _theoremqa(record: Record) -> tuple[str, str] | None:
    return None if record["Picture"] else (record["Question"] + _BOXED, record["Answer"])


PUBLIC_SETS = {
    "gsm8k": PublicSet(
        {"path": "openai/gsm8k", "name": "main", "split": "test"},
        "number",
        lambda record: (record["question"] + _NUMBER, record["answer"]),
    ),
    "math-500": PublicSet(
        {"path": "HuggingFaceH4/MATH-500", "split": "test"},
        "math",
        lambda record: (record["problem"] + _BOXED, record["answer"]),
    ),
    "mmlu": PublicSet(
        {"path": "cais/mmlu", "name": "all", "split": "test"},
        "letter",
        lambda record: _choice(record["question"], record["choices"], record["answer"]),
    ),
    "theoremqa": PublicSet({"path": "TIGER-Lab/TheoremQA", "split": "test"}, "math", _theoremqa),
    "gpqa": PublicSet(
        {"path": "Idavidrein/gpqa", "name": "gpqa_diamond", "split": "train"}, "letter", _gpqa
    ),
    "cnn-dailymail": PublicSet(
        {"path": "abisee/cnn_dailymail", "name": "3.0.0", "split": "test"},
        "rouge-l",
        lambda record: (
            f"{record['article']}\n\nSummarize the article in three sentences.",
            record["highlights"],
        ),
    ),
    # Its repository holds a loading script, which `datasets` no longer runs.
    "alpaca-eval": PublicSet(
        {
            "path": "json",
            "data_files": "hf://datasets/tatsu-lab/alpaca_eval/alpaca_eval.json",
            "split": "train",
        },
        "auto",
        lambda record: (record["instruction"], None),
    ),
}


def public_task(name: str) -> Task:
    """A named set, in a fixed shuffled order, so that its first questions are a fair sample."""
    import datasets

    public = PUBLIC_SETS[name]
    try:
        records = datasets.load_dataset(**public.source)
    except Exception as error:
        raise EvaluationError(
            f"Cannot fetch {name} ({json.dumps(public.source)}): {error}"
        ) from error
    # Pictures are never used, and decoding them would need Pillow.
    if isinstance(records.features.get("Picture"), datasets.Image):
        records = records.cast_column("Picture", datasets.Image(decode=False))
    items = [
        Item(*pair, where=f"{name}, row {index}")
        for index, record in enumerate(records)
        if (pair := public.read(record))
    ]
    random.Random(0).shuffle(items)
    return Task(name, items, public.grader)
