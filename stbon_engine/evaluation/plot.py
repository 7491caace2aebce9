"""Draws each strategy's score against what it costs."""

from collections.abc import Callable
from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure

from stbon_engine.evaluation.report import ONE_SAMPLE, Line, Report

_COSTS: dict[str, Callable[[Line], float | None]] = {
    "Tokens sampled for one answer": lambda line: line.sampled_tokens,
    "Time \u00d7 memory, relative to greedy": lambda line: line.cost.overall if line.cost else None,
}


def draw(report: Report, path: str | Path) -> None:
    """The file's suffix sets its format. A bar is the 95% interval of the gain over one sample."""
    baseline = report.lines[ONE_SAMPLE]
    costs = {label: cost for label, cost in _COSTS.items() if cost(baseline)}
    figure = Figure(figsize=(3.5 + 4 * len(costs), 4), layout="constrained")
    (panels,) = figure.subplots(1, len(costs), sharey=True, squeeze=False)
    for panel, (label, cost) in zip(panels, costs.items(), strict=True):
        panel.axhline(baseline.score, color="grey", linestyle=":", linewidth=1)
        for line, marker in zip(report.lines.values(), cycle("osD^vP<>X")):
            margin = line.over_one_sample.margin or None
            panel.errorbar(cost(line), line.score, margin, fmt=marker, capsize=3, label=line.name)
        panel.set(xlabel=label, xlim=0)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(f"Score ({report.grader} grader)")
    legend = figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )
    title = figure.suptitle(f"{Path(report.model).name} on {report.task}, n = {report.questions}")
    for text in (title, *legend.get_texts()):
        text.set_parse_math(False)
    figure.savefig(path, dpi=120)
