"""Send one engine a long mix of good, cancelled and invalid requests through both frameworks.

It fails if a request is lost, hangs or gets another's answer, or if memory keeps growing.
"""

import argparse
import asyncio
import gc
import os
import random
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import measuring
from benchmarks.soak_calls import Call, Caller, plan, solo_cases
from stbon_engine import Engine
from stbon_engine.stream import OutputStream

CALLERS = 64
PREFIX_CACHE_BYTES = 2**26
HUNG_AFTER_SECONDS = 120
MOST_GROWTH = 0.05
FEWEST_TO_JUDGE_MEMORY = 1000


class Tally:
    def __init__(self) -> None:
        self.verdicts: list[tuple[Call, str | None]] = []
        self.memory: list[int] = []
        self.last_progress = time.monotonic()

    def add(self, call: Call, outcomes: Sequence[object]) -> None:
        # A batch that returns too few answers leaves its requests uncounted, and so lost.
        for case, outcome in zip(call.cases, outcomes, strict=False):
            self.verdicts.append((call, call.fault(case, outcome)))
            self.memory.append(psutil.Process().memory_info().rss)
        self.last_progress = time.monotonic()


def run(caller: Caller, calls: Sequence[Call], tally: Tally) -> bool:
    """Half of the callers are threads, and half are tasks of one loop. False if any hung."""
    blocking = deque(call for call in calls if not call.is_async)
    awaited = deque(call for call in calls if call.is_async)

    def drain(queue: deque[Call]) -> Iterator[Call]:
        with suppress(IndexError):
            while True:
                yield queue.popleft()

    def thread() -> None:
        for call in drain(blocking):
            tally.add(call, caller.send(call))

    async def task() -> None:
        for call in drain(awaited):
            tally.add(call, await caller.asend(call))

    async def tasks() -> None:
        await asyncio.gather(*(task() for _ in range(CALLERS // 2)))

    targets = [thread] * (CALLERS // 2) + [lambda: asyncio.run(tasks())]
    threads = [threading.Thread(target=target, daemon=True) for target in targets]
    for own in threads:
        own.start()
    for own in threads:
        while own.is_alive():
            own.join(1)
            if time.monotonic() - tally.last_progress > HUNG_AFTER_SECONDS:
                return False
    return True


def requests_held() -> int:
    """Those still running or referenced, a few steps after the last caller has left."""
    time.sleep(2)
    gc.collect()
    return sum(type(thing) is OutputStream for thing in gc.get_objects())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()
    if args.requests < 40:
        parser.error("--requests must be at least 40")
    engine = Engine(args.model, dtype="float32", prefix_cache_bytes=PREFIX_CACHE_BYTES)
    cases = solo_cases(engine, max(args.requests // 20, 24))
    calls = plan(cases, args.requests, random.Random(0))
    tally, start = Tally(), time.perf_counter()
    finished = run(Caller(engine), calls, tally)
    seconds = time.perf_counter() - start

    sent = Counter(call.kind for call in calls for _ in call.cases)
    right = Counter(call.kind for call, fault in tally.verdicts if fault is None)
    measuring.print_table(
        f"{args.model}, float32; {measuring.hardware(engine.device)}\n{args.requests:,} requests "
        f"over {len(cases)} prompts from {CALLERS} callers in {seconds:.0f} s",
        ["Kind", "Sent", "Right"],
        [[kind, count, right[kind]] for kind, count in sent.most_common()],
    )
    faults = [f"{call}: {fault}" for call, fault in tally.verdicts if fault]
    if missing := args.requests - len(tally.verdicts):
        faults.append(f"{missing} requests were lost" if finished else "Callers hung")
    elif held := requests_held():
        faults.append(f"{held} requests are still held")

    # The first quarter is warm-up.
    size = len(tally.memory) // 4
    if args.requests >= FEWEST_TO_JUDGE_MEMORY and not missing:
        quarters = [median(tally.memory[i * size : (i + 1) * size]) for i in range(4)]
        growth = quarters[3] / quarters[1] - 1
        listed = ", ".join(f"{quarter / 2**20:.0f}" for quarter in quarters)
        print(f"\nMedian resident MiB by quarter: {listed} ({growth:+.1%} after warm-up).")
        if growth > MOST_GROWTH:
            faults.append(f"Memory grew by more than {MOST_GROWTH:.0%}")
    else:
        print(f"\nMemory is judged only on a whole run of {FEWEST_TO_JUDGE_MEMORY:,} or more.")
    print("\n".join(f"FAILED {fault}" for fault in faults[:20]) or "None lost, hung or crossed.")
    if not finished:
        sys.stdout.flush()
        os._exit(1)  # A normal exit would wait for the engine's thread.
    return 1 if faults else 0


if __name__ == "__main__":
    with measuring.no_fallbacks():
        status = main()
    sys.exit(status)
