"""The one thread that loads a model and runs its steps."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch

from stbon_engine.errors import EngineClosedError, GenerationError
from stbon_engine.openmp import release_team
from stbon_engine.scheduler.request import Request
from stbon_engine.scheduler.scheduler import Scheduler


class Worker:
    def __init__(self, make_scheduler: Callable[[], Scheduler]) -> None:
        self.closed = False
        self.scheduler: Scheduler | None = None
        self._process = os.getpid()
        self._wake = threading.Condition()
        ready: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._live, args=([make_scheduler], ready), name="stbon", daemon=True
        )
        self._thread.start()
        try:
            ready.result()
        except BaseException:
            self.closed = True  # After Ctrl-C, the thread ends as soon as its load does.
            raise

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    def check_usable(self) -> None:
        if self.forked:
            raise EngineClosedError(
                "This engine was loaded before a fork, and its thread did not survive it. "
                "Load the model in the child, or use multiprocessing's 'spawn' method."
            )
        if self.closed:
            raise EngineClosedError("The engine is closed.")
        if threading.current_thread() is self._thread:
            raise GenerationError("A scoring function cannot call the engine that is running it.")

    def submit(self, request: Request) -> None:
        release_team()
        with self._wake:
            self.check_usable()
            assert self.scheduler is not None
            self.scheduler.queues.submit(request)
            self._wake.notify()

    def close(self) -> None:
        if self.forked:
            return
        with self._wake:
            self.closed = True
            self._wake.notify()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    @torch.inference_mode()
    def _live(self, makers: list[Callable[[], Scheduler]], ready: Future[None]) -> None:
        try:
            self.scheduler = scheduler = makers.pop()()
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(None)
        while self._wait_for_work(scheduler):
            try:
                scheduler.step()
            except BaseException as error:  # No caller may be left waiting.
                scheduler.queues.fail_all(lambda error=error: _step_failure(error))  # type: ignore[misc]
        scheduler.queues.fail_all(
            lambda: EngineClosedError("The engine was closed during the request.")
        )
        self.scheduler = None

    def _wait_for_work(self, scheduler: Scheduler) -> bool:
        if not scheduler.queues.busy:
            release_team()
        with self._wake:
            self._wake.wait_for(lambda: self.closed or scheduler.queues.busy)
            return not self.closed


def _step_failure(cause: BaseException) -> GenerationError:
    error = GenerationError(f"A step failed with {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
