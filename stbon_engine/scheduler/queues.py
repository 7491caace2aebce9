"""Which requests are in the engine: they wait for memory, run, and leave one at a time."""

import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from stbon_engine.cache.kv_store import KVStore, with_room
from stbon_engine.cache.prefix import Prefix, PrefixCache
from stbon_engine.devices import is_out_of_memory
from stbon_engine.errors import CapacityError, GenerationError, STBoNError
from stbon_engine.runners.base import Runner
from stbon_engine.scheduler.request import Request

MAX_WAITING = 4096


class Queues:
    """Only `submit` may be called from other threads than the worker's."""

    def __init__(self, runner: Runner[Any], budget: int, prefix_bytes: int) -> None:
        self._runner, self._budget = runner, budget
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.prefixes = PrefixCache(prefix_bytes)

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def submit(self, request: Request) -> None:
        needed = self._prompt_bytes(request)
        if needed > self._budget:
            raise CapacityError(
                f"The prompt's {len(request.prompt):,} tokens need {needed:,} bytes of cache, "
                f"and cache_bytes is {self._budget:,}."
            )
        if len(self.waiting) >= MAX_WAITING:
            raise CapacityError(f"The queue is full: {MAX_WAITING:,} requests are waiting.")
        self.waiting.append(request)

    def drop_cancelled(self) -> None:
        for request in [request for request in self.running if request.stream.cancelled]:
            self._remove(request)
        for request in [request for request in list(self.waiting) if request.stream.cancelled]:
            self.waiting.remove(request)

    def admit(self, most_rows: int) -> None:
        """First come, first served. Each holds a claim on the most memory that it can need."""
        while self.waiting:
            request = self.waiting[0]
            together = [*self.running, request]
            claimed = sum(map(self._claim, together))
            rows = sum(len(other.candidates) for other in together)
            if self.running and (claimed > self._budget or rows > most_rows):
                return
            request.cache = self._runner.new_cache(len(request.prompt))
            self.running.append(self.waiting.popleft())

    def evict_prefixes(self) -> None:
        """Running requests come first in the budget, but only as they grow into their claims."""
        held = (max(request.cache.nbytes, self._prompt_bytes(request)) for request in self.running)
        self.prefixes.shrink_to(self._budget - sum(held))

    def settle(self, request: Request) -> None:
        """After its step, a request may be done, or too large to go on."""
        if request.done:
            if isinstance(request.cache, KVStore):
                said = np.array(request.candidates[0].tokens[:-1], np.int64)
                tokens = np.concatenate((request.prompt, said))
                self.prefixes.add(Prefix(tokens, request.cache, request.endings))
            request.finish()
            self._remove(request)
        elif request.cache.nbytes > self._budget:
            raise CapacityError(
                f"The request's cache grew to {request.cache.nbytes:,} bytes, and cache_bytes is "
                f"{self._budget:,}. Lower best_of or max_tokens, or raise cache_bytes."
            )

    def attempt(self, request: Request, work: Callable[..., None], *arguments: Any) -> bool:
        """Do a running request's own work. If that raises, the request fails alone."""
        try:
            if request in self.running:
                work(request, *arguments)
        except Exception as error:
            self.fail(request, error)
        return request in self.running

    def fail(self, request: Request, error: Exception) -> None:
        if request not in self.running:
            return
        self._remove(request)
        traceback.clear_frames(error.__traceback__)
        if not isinstance(error, STBoNError):
            kind: type[STBoNError] = GenerationError
            if is_out_of_memory(error):
                kind = CapacityError
                self.prefixes.shrink_to(0)
            cause, error = error, kind(f"The request failed with {type(error).__name__}: {error}")
            error.__cause__ = cause
        request.stream.put(error)

    def fail_all(self, make_error: Callable[[], Exception]) -> None:
        while self.waiting:
            self.waiting.popleft().stream.put(make_error())
        for request in list(self.running):
            self.fail(request, make_error())

    def _prompt_bytes(self, request: Request) -> int:
        return with_room(len(request.prompt)) * self._runner.token_bytes

    def _claim(self, request: Request) -> int:
        nodes = request.most_nodes(shares_prompt=self._runner.takes_trees)
        return with_room(nodes) * self._runner.token_bytes

    def _remove(self, request: Request) -> None:
        self.running.remove(request)
        # An error's traceback may keep the request alive.
        del request.cache, request.sums, request.endings
