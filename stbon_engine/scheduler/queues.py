"""The waiting and running queues: who holds cache, who gives it up, and how a request leaves."""

import logging
import math
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from stbon_engine.cache.manager import CacheManager
from stbon_engine.devices import is_out_of_memory
from stbon_engine.errors import CapacityError, GenerationError, STBoNError
from stbon_engine.rows import Rows
from stbon_engine.scheduler.request import Request, Sequence

logger = logging.getLogger("stbon")

MAX_WAITING = 4096
MAX_RUNNING = 1024
_WATERMARK = 0.9
"""Newcomers leave this much of the budget at most in use, so that the others can grow."""


class Queues:
    """Only `submit` may be called from other threads than the step loop's."""

    def __init__(self, cache: CacheManager, rope_switch: int | None) -> None:
        self._cache, self._rope_switch = cache, rope_switch
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        """The oldest is first."""

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def submit(self, request: Request) -> None:
        needed, budget = self._cache.bytes_for(len(request.prompt)), self._cache.budget
        if needed > budget:
            raise CapacityError(
                f"The prompt's {len(request.prompt):,} tokens need {needed:,} bytes of cache, "
                f"and cache_bytes is {budget:,}."
            )
        if len(self.waiting) >= MAX_WAITING:
            raise CapacityError(f"The queue is full: {MAX_WAITING:,} requests are waiting.")
        self.waiting.append(request)

    def drop_cancelled(self) -> None:
        for request in [*self.running, *self.waiting.copy()]:
            if request.stream.cancelled:
                self.retire(request)

    def switch_rotations(self) -> None:
        """LongRoPE puts every key out of date once a sequence is long. A request's branches share
        their prompt's keys, so each waits at that length until the last has reached it."""
        for request in self.running[::-1] if self._rope_switch else ():
            is_running = any(branch.is_running for branch in request.candidates)
            if is_running and request.sequences[0].cache.is_long != self._is_long(request):
                self.preempt(request)

    def admit(self) -> None:
        """First come, first served, while what they need at once fits beside what is in use."""
        if not self.waiting:
            return
        promised = sum(self._needs(r, r.unread) for r in self.running if r.unread)
        room = _WATERMARK * self._cache.budget - self._cache.used_bytes - promised
        while self.waiting and len(self.running) < MAX_RUNNING:
            request = self.waiting[0]
            if (needed := self._needs(request, request.unread)) > room:
                needed = self._needs(
                    request, request.unread - self._cache.prefixes.known(request.prompt)
                )
            if self.running and needed > room:
                return
            room -= needed
            cache = self._cache.new(len(request.prompt), is_long=self._is_long(request))
            request.sequences = [Sequence(cache, request.candidates)]
            self.running.append(self.waiting.popleft())

    def reserve(self, request: Request, rows: list[Rows], step: int) -> bool:
        """Take cache for the rows, if need be from younger requests that are not in this step."""
        while not self._cache.reserve(rows):
            younger = self.running[self.running.index(request) + 1 :]
            victims = [r for r in younger if r.last_step != step]
            if not victims:
                return False
            if not victims[-1].was_preempted and victims[-1].unread < len(victims[-1].prompt):
                logger.warning(
                    "The cache is full, so a call gives up its share and will be computed again. "
                    "cache_bytes is %s.",
                    f"{self._cache.budget:,}",
                )
                victims[-1].was_preempted = True
            self.preempt(victims[-1])
        return True

    def preempt(self, request: Request) -> None:
        """Free its cache. It keeps its tokens, and is the next to be admitted."""
        self._release(request)
        request.unread, request.awaited_step = len(request.prompt), None
        if not request.branches[0].tokens:
            request.cached_tokens = 0
        self.waiting.appendleft(request)

    def retry(self, suspects: Iterable[Request]) -> None:
        """After a fault nothing in the cache is trusted. Each suspect next runs alone."""
        for request in suspects:
            request.failures += 1
            request.runs_alone = True
        for request in self.running[::-1]:
            self.preempt(request)
        self._cache.evict_prefixes(everything=True)
        self._cache.trim()

    def retire(self, request: Request) -> None:
        if request.sequences:
            self._release(request)
        else:
            self.waiting.remove(request)
        request.is_retired = True

    def attempt(self, request: Request, work: Callable[..., None], *arguments: Any) -> None:
        """Do a request's own work. If that raises, the request fails alone."""
        try:
            if not request.is_retired:
                work(*arguments)
        except Exception as error:
            self.fail(request, error)

    def fail(self, request: Request, error: BaseException) -> None:
        if request.is_retired:
            return
        self.retire(request)
        traceback.clear_frames(error.__traceback__)
        if not isinstance(error, STBoNError):
            kind = CapacityError if is_out_of_memory(error) else GenerationError
            cause, error = error, kind(f"The request failed with {type(error).__name__}: {error}")
            error.__cause__ = cause
        request.stream.put(error)

    def fail_all(self, make_error: Callable[[], Exception]) -> None:
        for request in [*self.running, *self.waiting.copy()]:
            self.fail(request, make_error())
        self._cache.evict_prefixes(everything=True)  # Some may have been scheduled, but never run.

    def _is_long(self, request: Request) -> bool:
        lengths = [len(branch.tokens) for branch in request.candidates if branch.is_running]
        return len(request.prompt) + min(lengths, default=0) > (self._rope_switch or math.inf)

    def _needs(self, request: Request, prompt_tokens: int) -> int:
        cache, hidden = self._cache, request.needs_features
        branches = (cache.bytes_for(len(b.tokens) + 1, hidden=hidden) for b in request.candidates)
        return cache.bytes_for(prompt_tokens) + sum(branches)

    def _release(self, request: Request) -> None:
        self.running.remove(request)
        sequences, request.sequences = request.sequences, []
        for sequence in sequences:
            self._cache.free(sequence.cache)
