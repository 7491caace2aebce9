"""Runs many calls at once, from async or from sync code."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from anyio.from_thread import start_blocking_portal
from tqdm.auto import tqdm

T = TypeVar("T")

_MAX_IN_FLIGHT = 256


async def run_together(
    calls: Sequence[Callable[[], Awaitable[T]]],
    *,
    return_exceptions: bool = False,
    progress: bool = False,
    limit: int | None = None,
) -> list[Any]:
    """Run calls at once, so they share the engine's steps. A raised failure cancels the rest."""
    outcomes: list[T | Exception | None] = [None] * len(calls)
    waiting = enumerate(calls)

    async def work() -> None:
        for index, call in waiting:
            try:
                outcomes[index] = await call()
            except Exception as error:
                if not return_exceptions:
                    raise
                outcomes[index] = error
            bar.update()

    with tqdm(total=len(calls), unit="answer", disable=not progress) as bar:
        count = min(len(calls), limit or _MAX_IN_FLIGHT)
        workers = [asyncio.create_task(work()) for _ in range(count)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
    return outcomes


def run_blocking(call: Callable[[], Awaitable[T]]) -> T:
    """Wait for an async call, even inside a running event loop. Ctrl-C cancels it."""
    with start_blocking_portal() as portal:
        return portal.call(call)
