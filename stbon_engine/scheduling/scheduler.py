"""Continuous batching: admit the requests that fit, and run them all in each step."""

import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from stbon_engine.devices import is_out_of_memory
from stbon_engine.errors import CapacityError, GenerationError, STBoNError
from stbon_engine.runners.base import MAX_ROWS, Runner, StepOutput
from stbon_engine.runners.kv_store import KVStore, with_room
from stbon_engine.scheduling.drawing import draw
from stbon_engine.scheduling.plan import Drawn, Plan
from stbon_engine.scheduling.prefix_cache import Prefix, PrefixCache
from stbon_engine.scheduling.request import Request
from stbon_engine.scheduling.step_cost import StepCost

MAX_WAITING = 4096
_LEAST_PREFILL_ROWS = 64


class Scheduler:
    """Only `submit` may be called from other threads than the worker's."""

    def __init__(self, runner: Runner[Any], budget: int, prefix_bytes: int) -> None:
        self.runner, self.budget = runner, budget
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.prefixes = PrefixCache(prefix_bytes)
        self._on_cpu = runner.device.type == "cpu"
        self._cost = StepCost(expected_row_cost=0.06 if self._on_cpu else 0.01)

    def submit(self, request: Request) -> None:
        needed = with_room(len(request.prompt)) * self.runner.token_bytes
        if needed > self.budget:
            raise CapacityError(
                f"The prompt's {len(request.prompt):,} tokens need {needed:,} bytes of cache, "
                f"and cache_bytes is {self.budget:,}."
            )
        if len(self.waiting) >= MAX_WAITING:
            raise CapacityError(f"The queue is full: {MAX_WAITING:,} requests are waiting.")
        self.waiting.append(request)

    def step(self) -> None:
        started = time.perf_counter()
        for request in [request for request in self.running if request.generation.cancelled]:
            self._remove(request)
        for request in [request for request in list(self.waiting) if request.generation.cancelled]:
            self.waiting.remove(request)
        self._admit()
        plans = self._plan()
        for group in [plans] if plans and self.runner.takes_trees else [[plan] for plan in plans]:
            self._run(group)
        if plans and not any(plan.rows.is_prompt for plan in plans):
            self._cost.record(sum(len(plan.rows) for plan in plans), time.perf_counter() - started)

    def fail_all(self, make_error: Callable[[], Exception]) -> None:
        while self.waiting:
            self.waiting.popleft().generation.put(make_error())
        for request in list(self.running):
            self._fail(request, make_error())

    def _admit(self) -> None:
        """First come, first served. Each holds a claim on the most memory that it can need."""
        while self.waiting:
            request = self.waiting[0]
            together = [*self.running, request]
            claimed = sum(map(self._claim, together))
            rows = sum(len(other.candidates) for other in together)
            if self.running and (claimed > self.budget or rows > MAX_ROWS - _LEAST_PREFILL_ROWS):
                return
            request.cache = self.runner.new_cache(len(request.prompt))
            self.running.append(self.waiting.popleft())

    def _claim(self, request: Request) -> int:
        nodes = request.most_nodes(shares_prompt=self.runner.takes_trees)
        return with_room(nodes) * self.runner.token_bytes

    def _plan(self) -> list[Plan]:
        decoding = [
            request
            for request in list(self.running)
            if not request.unread
            and (not self.runner.takes_trees or self._attempt(request, Request.start_guessing))
        ]
        rows = sum(len(request.running) for request in decoding)
        room = MAX_ROWS - rows
        if self._on_cpu and any(request.generation.streamed for request in decoding):
            room = _LEAST_PREFILL_ROWS  # A full chunk would be a visible pause in the streams.

        plans = []
        for request in [request for request in self.running if request.unread]:
            if room > 0 and self._attempt(request, self._reuse_prefix) and request.unread:
                count = min(request.unread, room) if self.runner.chunks_prompts else request.unread
                plans.append(request.plan_prefill(count))
                room, rows = room - count, rows + count
        if plans:
            self._evict_prefixes()

        if not self.runner.takes_trees:
            return [*(request.plan_decode() for request in decoding), *plans]
        trees = self._cost.choose([r.guesses for r in decoding], rows, MAX_ROWS - rows)
        return [*map(Request.plan_decode, decoding, trees), *plans]

    def _evict_prefixes(self) -> None:
        """Running requests come first in the budget."""
        self.prefixes.shrink_to(self.budget - sum(map(self._claim, self.running)))

    def _reuse_prefix(self, request: Request) -> None:
        if request.prefilled or not isinstance(request.cache, KVStore):
            return
        running = [
            Prefix(other.prompt[: other.prefilled], other.cache, other.endings)
            for other in self.running
            if isinstance(other.cache, KVStore)
        ]
        if found := self.prefixes.find(request.prompt, running, hidden=request.needs_features):
            source, length = found
            request.cache.copy_prefix(source.store, length)
            request.endings = {at: end for at, end in source.endings.items() if at <= length}
            request.cached_tokens = length
            request.prefilled = min(length, len(request.prompt) - 1)
            if length == len(request.prompt):
                self._evict_prefixes()
                self._take([request.plan_prefill(1)], request.endings[length])

    def _run(self, plans: list[Plan], *, retried: bool = False) -> None:
        try:
            output = self.runner.step([plan.rows for plan in plans])
        except Exception as error:
            self._recover(plans, error, retried)
            return
        if not self._on_cpu:
            self._send_text()  # The readers work while the device does.
        if plans[-1].rows.is_prompt:
            for plan, share in zip(plans, output.split([p.rows for p in plans]), strict=True):
                if plan.rows.is_prompt and plan.rows.outputs:
                    self._attempt(plan.request, Request.keep_ending, share)
        self._take(plans, output)
        if self._on_cpu:
            self._send_text()

    def _take(self, plans: list[Plan], output: StepOutput) -> None:
        try:
            results = draw(plans, output)
        except Exception as error:
            if len(plans) == 1:
                self._fail(plans[0].request, error)
                return
            for plan, share in zip(plans, output.split([p.rows for p in plans]), strict=True):
                self._take([plan], share)
            return
        for plan, drawn in zip(plans, results, strict=True):
            self._attempt(plan.request, self._advance, plan, drawn)

    def _recover(self, plans: list[Plan], error: Exception, retried: bool) -> None:
        """Run each request of a failed step alone, so that only the one at fault fails."""
        traceback.clear_frames(error.__traceback__)  # They hold the step's tensors.
        out_of_memory = is_out_of_memory(error)
        if out_of_memory:
            self.prefixes.shrink_to(0)
        if self.runner.takes_trees and not retried and (out_of_memory or len(plans) > 1):
            for plan in plans:
                self._run([plan], retried=True)
        else:
            self._fail(plans[0].request, error)

    def _advance(self, request: Request, plan: Plan, drawn: Drawn) -> None:
        request.advance(plan, drawn)
        if request.done:
            if isinstance(request.cache, KVStore):
                said = np.array(request.candidates[0].tokens[:-1], np.int64)
                tokens = np.concatenate((request.prompt, said))
                self.prefixes.add(Prefix(tokens, request.cache, request.endings))
            request.finish()
            self._remove(request)
            self._evict_prefixes()
        elif request.cache.nbytes > self.budget:
            raise CapacityError(
                f"The request's cache grew to {request.cache.nbytes:,} bytes, and cache_bytes is "
                f"{self.budget:,}. Lower best_of or max_tokens, or raise cache_bytes."
            )

    def _send_text(self) -> None:
        for request in [request for request in self.running if request.generation.streamed]:
            self._attempt(request, lambda one: one.reply.send_shared(one.candidates))

    def _attempt(self, request: Request, work: Callable[..., None], *arguments: Any) -> bool:
        """Do a running request's own work. If that raises, the request fails alone."""
        try:
            if request in self.running:
                work(request, *arguments)
        except Exception as error:
            self._fail(request, error)
        return request in self.running

    def _fail(self, request: Request, error: Exception) -> None:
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
        request.generation.put(error)

    def _remove(self, request: Request) -> None:
        self.running.remove(request)
        # An error's traceback may keep the request alive.
        del request.cache, request.sums, request.endings
