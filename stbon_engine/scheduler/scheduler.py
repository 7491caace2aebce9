"""Continuous batching: each step is planned from all running requests, and run as one."""

import time
import traceback
from typing import Any

from stbon_engine.cache.kv_store import KVStore
from stbon_engine.cache.prefix import Prefix
from stbon_engine.devices import is_out_of_memory
from stbon_engine.runners.base import MAX_ROWS, Runner, StepOutput
from stbon_engine.scheduler.drawing import draw
from stbon_engine.scheduler.plan import Drawn, Plan
from stbon_engine.scheduler.queues import Queues
from stbon_engine.scheduler.request import Request
from stbon_engine.speculative.step_cost import StepCost

_LEAST_PREFILL_ROWS = 64


class Scheduler:
    def __init__(self, runner: Runner[Any], budget: int, prefix_bytes: int) -> None:
        self.runner = runner
        self.queues = Queues(runner, budget, prefix_bytes)
        self._on_cpu = runner.device.type == "cpu"
        self._cost = StepCost(expected_row_cost=0.06 if self._on_cpu else 0.01)

    def step(self) -> None:
        started = time.perf_counter()
        self.queues.drop_cancelled()
        self.queues.admit(most_rows=MAX_ROWS - _LEAST_PREFILL_ROWS)
        plans = self._plan()
        for group in [plans] if plans and self.runner.takes_trees else [[plan] for plan in plans]:
            self._run(group)
        self.queues.evict_prefixes()
        if plans and not any(plan.rows.is_prompt for plan in plans):
            self._cost.record(sum(len(plan.rows) for plan in plans), time.perf_counter() - started)

    def _plan(self) -> list[Plan]:
        queues = self.queues
        decoding = [
            request
            for request in list(queues.running)
            if not request.unread
            and (not self.runner.takes_trees or queues.attempt(request, Request.start_guessing))
        ]
        rows = sum(len(request.running) for request in decoding)
        room = MAX_ROWS - rows
        if self._on_cpu and any(request.stream.streamed for request in decoding):
            room = _LEAST_PREFILL_ROWS  # A full chunk would be a visible pause in the streams.

        plans = []
        for request in [request for request in queues.running if request.unread]:
            if room > 0 and queues.attempt(request, self._reuse_prefix) and request.unread:
                count = min(request.unread, room) if self.runner.chunks_prompts else request.unread
                plans.append(request.plan_prefill(count))
                room, rows = room - count, rows + count
        if plans:
            queues.evict_prefixes()

        if not self.runner.takes_trees:
            return [*(request.plan_decode() for request in decoding), *plans]
        trees = self._cost.choose([r.guesses for r in decoding], rows, MAX_ROWS - rows)
        return [*map(Request.plan_decode, decoding, trees), *plans]

    def _reuse_prefix(self, request: Request) -> None:
        if request.prefilled or not isinstance(request.cache, KVStore):
            return
        running = [
            Prefix(other.prompt[: other.prefilled], other.cache, other.endings)
            for other in self.queues.running
            if isinstance(other.cache, KVStore)
        ]
        prefixes = self.queues.prefixes
        if found := prefixes.find(request.prompt, running, hidden=request.needs_features):
            source, length = found
            request.cache.copy_prefix(source.store, length)
            request.endings = {at: end for at, end in source.endings.items() if at <= length}
            request.cached_tokens = length
            request.prefilled = min(length, len(request.prompt) - 1)
            if length == len(request.prompt):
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
                    self.queues.attempt(plan.request, Request.keep_ending, share)
        self._take(plans, output)
        if self._on_cpu:
            self._send_text()

    def _take(self, plans: list[Plan], output: StepOutput) -> None:
        try:
            results = draw(plans, output)
        except Exception as error:
            if len(plans) == 1:
                self.queues.fail(plans[0].request, error)
                return
            for plan, share in zip(plans, output.split([p.rows for p in plans]), strict=True):
                self._take([plan], share)
            return
        for plan, drawn in zip(plans, results, strict=True):
            self.queues.attempt(plan.request, self._advance, plan, drawn)

    def _recover(self, plans: list[Plan], error: Exception, retried: bool) -> None:
        """Run each request of a failed step alone, so that only the one at fault fails."""
        traceback.clear_frames(error.__traceback__)  # They hold the step's tensors.
        out_of_memory = is_out_of_memory(error)
        if out_of_memory:
            self.queues.prefixes.shrink_to(0)
        if self.runner.takes_trees and not retried and (out_of_memory or len(plans) > 1):
            for plan in plans:
                self._run([plan], retried=True)
        else:
            self.queues.fail(plans[0].request, error)

    def _advance(self, request: Request, plan: Plan, drawn: Drawn) -> None:
        request.advance(plan, drawn)
        self.queues.settle(request)

    def _send_text(self) -> None:
        for request in [request for request in self.queues.running if request.stream.streamed]:
            self.queues.attempt(request, lambda one: one.reply.send_shared(one.candidates))
