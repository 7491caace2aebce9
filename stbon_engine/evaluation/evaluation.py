"""Record once, replay each strategy, grade, and report."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any

from stbon_engine.evaluation.checkpoints import describe_checkpoint
from stbon_engine.evaluation.costs import measure_costs
from stbon_engine.evaluation.errors import EvaluationError
from stbon_engine.evaluation.graders import GRADERS, Grader, choose_grader, references_of
from stbon_engine.evaluation.judge import win_rates
from stbon_engine.evaluation.outcomes import Outcome, replay_groups, summarize
from stbon_engine.evaluation.public import PUBLIC_SETS, public_task
from stbon_engine.evaluation.report import GREEDY, Report
from stbon_engine.evaluation.rules import Rules, Strategies
from stbon_engine.evaluation.runs import Job, ModelRuns, Spread
from stbon_engine.evaluation.store import Store
from stbon_engine.evaluation.tasks import Item, Task, read_task
from stbon_engine.options import LoadingOptions, RequestOptions, parse_options


def load_task(
    source: str | Path, *, template: str | None = None, answer_column: str | None = None
) -> Task:
    """A JSONL or CSV file, or a public set by its name."""
    if Path(source).is_file() or (name := str(source).lower()) not in PUBLIC_SETS:
        if not Path(source).exists():
            raise EvaluationError(
                f"{source} is neither a file nor a public set ({', '.join(PUBLIC_SETS)})."
            )
        return read_task(source, template=template, answer_column=answer_column)
    if template or answer_column:
        raise EvaluationError(f"{name} brings its own template and answer column.")
    return public_task(name)


def evaluate(
    model_id: str | Path,
    task: Task | str | Path,
    *,
    strategies: Strategies | None = None,
    grader: str | Grader | None = None,
    judge: str | None = None,
    limit: int | None = None,
    timed: int = 2,
    out: str | Path = "stbon-eval",
    loading: Mapping[str, Any] | None = None,
    progress: bool = True,
    spread: Spread | None = None,
    **options: Any,
) -> Report:
    """Compare strategies with greedy decoding and one sample. `options` are decoding options.

    The first `timed` questions are also answered live by each strategy, to measure its cost.
    Everything that the model writes is saved under `out`, and a later call starts from there.
    `spread` runs the model elsewhere, as `stbon_integrations.ray.on_replicas` does.
    """
    rules, load = Rules(strategies, options), parse_options(LoadingOptions, loading or {})
    if timed < 0 or (limit is not None and limit < 1):
        raise EvaluationError(f"limit must be at least 1 and timed at least 0: {limit=}, {timed=}.")
    if judge and grader:
        raise EvaluationError("Give a grader or a judge, not both.")
    task = task if isinstance(task, Task) else load_task(task)
    if not (items := task.items[:limit]):
        raise EvaluationError(f"{task.name} has no questions.")
    references = [] if judge else references_of(items)
    if not judge and not callable(grader):
        grader = choose_grader(grader or task.grader, task.items)
    # The checkpoint's settings are spelled out, to file a recording under the values that made it.
    described = describe_checkpoint(str(model_id), load)
    given = parse_options(RequestOptions, options)
    sampling = described.sampling | {"max_tokens": described.with_room(given).max_tokens}
    unset = {name: value for name, value in sampling.items() if name not in given.model_fields_set}
    rules = Rules(strategies, options | unset)

    with ExitStack() as stack:
        store = stack.enter_context(closing(Store(Path(out) / "recording.sqlite")))
        runs = stack.enter_context(closing(ModelRuns(str(model_id), load, store, progress, spread)))
        outcomes, cut_off = _answer(runs, items, rules)
        costs = measure_costs(runs, items[:timed], rules.options, GREEDY) if timed else {}
        runs.close()
        texts = [
            {outcome.text: None for own in outcomes.values() for outcome in own[index]}
            for index in range(len(items))
        ]
        if grader:
            grade = GRADERS[grader] if isinstance(grader, str) else grader
            scores: Sequence[Mapping[str, float]] = [
                {text: float(grade(text, reference)) for text in own}
                for own, reference in zip(runs.bar("Grading", texts), references, strict=True)
            ]
        else:
            # The model's revision, file, template and remote code are not the judge's.
            cleared = dict.fromkeys(("revision", "gguf_file", "chat_template"))
            own_load = load.model_copy(update={**cleared, "trust_remote_code": False})
            judging = stack.enter_context(
                closing(ModelRuns(str(judge), own_load, store, progress, spread))
            )
            scores = win_rates(judging, items, [tries[0].text for tries in outcomes[GREEDY]], texts)

    name = grader if isinstance(grader, str) else "win rate" if judge else "custom"
    lines = summarize(outcomes, scores, costs)
    return Report(str(model_id), task.name, len(items), name, cut_off, lines)


def _answer(
    runs: ModelRuns, items: Sequence[Item], rules: Rules
) -> tuple[dict[str, list[list[Outcome]]], float]:
    """Each rule's outcomes, and the share of the samples that were cut off."""
    live = [Job(options) for name, options in rules.options.items() if name not in rules.replayed]
    runs.complete(items, [Job(rules.recording, is_recording=True), *live], "Sampling")
    outcomes: dict[str, list[list[Outcome]]] = {name: [] for name in rules.options}
    cut_off = []
    for item in runs.bar("Replaying", items):
        samples = runs.samples(item, rules.recording)
        cut_off += [sample.finish_reason == "length" for sample in samples]
        for name, options in rules.options.items():
            if name in rules.replayed:
                outcomes[name].append(replay_groups(options, item.prompt, samples))
            else:
                answer = runs.answer(item, options)
                steps = answer.sampled_tokens if name == GREEDY else None
                outcomes[name].append([Outcome(answer.text, answer.sampled_tokens, steps)])
    return outcomes, fmean(cut_off)
