"""The one thread that loads a model and runs its step loop."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

import torch

from stbon_engine.errors import EngineClosedError, GenerationError
from stbon_engine.loop import StepLoop
from stbon_engine.openmp import release_team
from stbon_engine.scheduler.request import Request

_POLL_SECONDS = 0.02
"""While requests are held but none can run, it looks this often for cancelled ones."""


class Worker:
    def __init__(self, make_loop: Callable[[], StepLoop]) -> None:
        self.closed = False
        self._loop: StepLoop | None = None
        self._process = os.getpid()
        self._submitting, self._stepping = threading.RLock(), threading.Lock()
        self._reloads: list[tuple[Callable[[], StepLoop], Future[None]]] = []
        self._reloading = threading.Lock()
        ready: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._live, args=([make_loop], ready), name="stbon", daemon=True
        )
        self._thread.start()
        try:
            ready.result()
        except BaseException:
            self._stop()  # After Ctrl-C, the thread ends as soon as its load does.
            raise

    @property
    def forked(self) -> bool:
        return os.getpid() != self._process

    def usable_loop(self) -> StepLoop:
        if self.forked:
            raise EngineClosedError(
                "This engine was loaded before a fork, and its thread did not survive it. "
                "Load the model in the child, or use multiprocessing's 'spawn' method."
            )
        if (loop := self._loop) is None or self.closed:
            raise EngineClosedError("The engine is closed.")
        # Its request holds cache that the new one might wait for.
        if loop.judges.is_this_thread or threading.current_thread() is self._thread:
            raise GenerationError("A scoring function cannot call the engine that is running it.")
        return loop

    def submit(self, request: Request) -> None:
        release_team()
        with self._reloading, self._submitting:
            loop = self.usable_loop()
            loop.queues.submit(request)
            loop.wake.set()

    def reload(self, make_loop: Callable[[], StepLoop]) -> None:
        """Replace the loop once its requests have ended. New ones wait. A failure keeps it."""
        done: Future[None] = Future()
        with self._reloading:
            with self._submitting:
                loop = self.usable_loop()
                self._reloads.append((make_loop, done))
            loop.wake.set()
            del loop
            done.result()

    @contextmanager
    def paused(self) -> Iterator[StepLoop]:
        with self._stepping, torch.inference_mode():
            yield (loop := self.usable_loop())
            loop.wake.set()

    def close(self) -> None:
        if self.forked:
            return
        self._stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _stop(self) -> None:
        with self._submitting:
            self.closed = True
        if loop := self._loop:
            loop.wake.set()

    @torch.inference_mode()
    def _live(self, makers: list[Callable[[], StepLoop]], ready: Future[None]) -> None:
        try:
            self._loop = loop = makers.pop()()
        except BaseException as error:
            ready.set_exception(error)
            return
        ready.set_result(None)
        while not self.closed:
            if self._reloads and not loop.queues.busy:
                loop = self._replace(loop, *self._reloads.pop(0))
            elif not self._step(loop):
                release_team()
                loop.wake.wait(_POLL_SECONDS if loop.queues.busy or self._reloads else None)
                loop.wake.clear()
        loop.abandon(partial(EngineClosedError, "The engine was closed during the request."))
        self._loop = None
        while self._reloads:
            self._reloads.pop()[1].set_exception(EngineClosedError("The engine is closed."))

    def _replace(
        self, loop: StepLoop, make_loop: Callable[[], StepLoop], done: Future[None]
    ) -> StepLoop:
        try:
            with self._stepping:
                loop.runner.cache.evict_prefixes(everything=True)
                loop.runner.cache.trim()
                self._loop = loop = make_loop()
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)
        return loop

    def _step(self, loop: StepLoop) -> bool:
        with self._stepping:
            try:
                if loop.step():
                    return True
                if not loop.queues.busy:
                    loop.runner.cache.evict_prefixes()
                    loop.runner.cache.trim()
            except BaseException as error:  # No caller may be left waiting.
                loop.abandon(partial(_step_failure, error))
        return False


def _step_failure(cause: BaseException) -> GenerationError:
    error = GenerationError(f"A step failed with {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
