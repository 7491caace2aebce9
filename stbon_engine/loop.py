"""The step loop: schedule, execute, update."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from stbon_engine.runners.base import Runner
from stbon_engine.sampling.metadata import SamplerOutput
from stbon_engine.scheduler.batch import Batch
from stbon_engine.scheduler.draws import sampling_metadata
from stbon_engine.scheduler.judges import Judges
from stbon_engine.scheduler.limits import StepLimits
from stbon_engine.scheduler.queues import Queues
from stbon_engine.scheduler.scheduler import Scheduler
from stbon_engine.scheduler.updater import Updater


class _InFlight(NamedTuple):
    batch: Batch
    read: Callable[[], SamplerOutput]


class StepLoop:
    def __init__(self, runner: Runner, limits: StepLimits) -> None:
        self.runner = runner
        self.wake = threading.Event()
        """Set when another thread has work for it."""
        self.queues = Queues(runner.cache, runner.rope_switch)
        self.judges = Judges(self.wake.set)
        self._scheduler = Scheduler(runner, self.queues, limits)
        self._updater = Updater(runner.cache, self.queues, self.judges)
        self._in_flight: deque[_InFlight] = deque()

    def step(self) -> bool:
        """Says whether it did any work. With overlap, it updates from the step before its own."""
        started, was_in_flight = time.perf_counter(), bool(self._in_flight)
        self._updater.take_verdicts()
        batch = self._scheduler.schedule(is_in_flight=was_in_flight)
        if batch:
            self._execute(batch)
        self._updater.send_text()  # On a GPU, the readers work while the device does.
        while len(self._in_flight) > batch.overlaps:
            self._update(self._in_flight.popleft())
        if self.runner.device.type == "cpu":
            self._updater.send_text()
        if batch and not (batch.prefills or batch.overlaps or was_in_flight):
            self._scheduler.drafts.cost.record(batch.size, time.perf_counter() - started)
        return bool(batch) or was_in_flight

    def abandon(self, make_error: Callable[[], Exception]) -> None:
        """Fail every request."""
        self._in_flight.clear()
        self.queues.fail_all(make_error)

    def _execute(self, batch: Batch) -> None:
        try:
            rows = batch.rows
            output = self.runner.forward(rows)
            metadata = sampling_metadata(batch, self.queues, self.runner.vocab_size)
            self._in_flight.append(_InFlight(batch, self.runner.sample(rows, output, metadata)))
        except Exception as error:
            self._recover(batch, error)

    def _update(self, step: _InFlight) -> None:
        try:
            output = step.read()
        except Exception as error:
            self._recover(step.batch, error)
        else:
            self._updater.update(step.batch, output)

    def _recover(self, batch: Batch, error: Exception) -> None:
        self._in_flight.clear()  # Their tokens are drawn again.
        self._updater.recover(batch, error)
