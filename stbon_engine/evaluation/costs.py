"""The paper's costs, measured on lone live calls and given relative to greedy decoding."""

import platform
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from statistics import fmean

from stbon_engine.evaluation.runs import Job, ModelRuns, seeded
from stbon_engine.evaluation.tasks import Item
from stbon_engine.options import RequestOptions


@dataclass(frozen=True)
class Cost:
    time: float
    memory: float | None
    """Weights, peak dynamic memory and any reward model. None where it cannot be measured."""
    overall: float | None


def measure_costs(
    runs: ModelRuns, items: Sequence[Item], rules: Mapping[str, RequestOptions], baseline: str
) -> dict[str, Cost]:
    measured = []
    loading = runs.loading.model_dump(exclude={"gguf_file", "cache_dir", "local_files_only"})
    for item in runs.bar("Timing", items):
        # A question's calls are timed side by side, and so are saved and reused together.
        calls = [[runs.key(item, Job(options)), options.draft] for options in rules.values()]
        key = ["costs", version("stbon"), platform.node(), loading, calls]
        if (saved := runs.store.get(key)) is None:
            runs.store.put(key, saved := _measure(runs, item, list(rules.values())))
        measured.append(dict(zip(rules, saved, strict=True)))

    def ratio(name: str, what: str) -> float:
        own, base = (fmean(row[rule][what] for row in measured) for rule in (name, baseline))
        return own / base

    costs = {}
    for name in rules:
        seconds = ratio(name, "seconds")
        memory = ratio(name, "bytes") if measured[0][name]["bytes"] else None
        costs[name] = Cost(seconds, memory, memory and memory * seconds)
    return costs


def _measure(runs: ModelRuns, item: Item, rules: list[RequestOptions]) -> list[dict[str, float]]:
    from stbon_engine.memory import can_measure, peak_memory
    from stbon_engine.strategies.reward_model import load_reward_model

    # With a prefix cache, only the first call would pay for the prompt.
    engine = runs.engine(prefix_cache_bytes=0)
    engine.generate(item.prompt, max_tokens=2)
    measured = []
    for options in rules:
        reward = options.reward if options.strategy == "reward" else None
        scorer = load_reward_model(reward) if isinstance(reward, str) else reward
        settings = dict(seeded(options, item))
        start = time.perf_counter()
        engine.generate(item.prompt, **settings)
        seconds, held = time.perf_counter() - start, 0
        # Watching the memory slows a call down, so it gets a call of its own.
        if can_measure(engine.device):
            with peak_memory(engine.device) as peak:
                engine.generate(item.prompt, **settings)
            held = engine.weight_bytes + peak.bytes + getattr(scorer, "weight_bytes", 0)
        measured.append({"seconds": seconds, "bytes": held})
    return measured
