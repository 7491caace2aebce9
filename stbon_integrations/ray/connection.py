"""Calls to a Serve application, each of which ends in a value or in one of the engine's errors."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import RayServeException

from stbon_engine.errors import EngineClosedError, GenerationError, STBoNError
from stbon_integrations.ray.cluster import require_cluster

TRIES = 3
_WATCH_SECONDS = 2

Attempt = Callable[[Any], Awaitable[Any]]
"""One try at a call, given the application's handle. An error that it returns is raised."""


class Connection:
    """Calls run on a background event loop, so a caller may be a thread or another loop."""

    def __init__(self, name: str) -> None:
        self._name, self._process, self._closed = name, os.getpid(), False
        self._handle: Any = None
        self._finding = threading.Lock()
        self._calls: dict[asyncio.Task[Any], str | None] = {}  # With why each was ended, if it was.
        self._watcher: asyncio.Task[None] | None = None

    def run(self, attempt: Attempt) -> Future[Any]:
        """Cancelling the future cancels the call."""
        if os.getpid() != self._process:
            raise EngineClosedError(
                "A connection to Ray does not survive a fork. Use multiprocessing's 'spawn' method."
            )
        require_cluster()
        with self._finding:
            if self._closed:
                raise EngineClosedError("The engine is closed.")
            if self._handle is None:
                try:
                    self._handle = serve.get_app_handle(self._name).options()
                except RayServeException as error:
                    raise EngineClosedError(self._missing) from error
            return asyncio.run_coroutine_threadsafe(self._call(attempt, self._handle), _loop())

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._finding:
                self._closed = True
            reason = "The engine was closed during the request."
            # Twice deferred, so that a call submitted just before has started by then.
            _loop().call_soon_threadsafe(_loop().call_soon, self._end_calls, reason)

    @property
    def _missing(self) -> str:
        return f"The cluster has no application named {self._name!r}. Start it with deploy()."

    async def _call(self, attempt: Attempt, handle: Any) -> Any:
        task = asyncio.current_task()
        assert task is not None
        self._calls[task] = None
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            if isinstance(outcome := await _retried(attempt, handle), Exception):
                raise outcome
            return outcome
        except asyncio.CancelledError:
            if reason := self._calls[task]:
                raise EngineClosedError(reason) from None
            if task.cancelling():
                raise
            raise GenerationError("The cluster cancelled the request.") from None
        except STBoNError:
            raise
        except Exception as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            raise GenerationError(f"The cluster failed the request: {cause!r}") from error
        finally:
            del self._calls[task]

    async def _watch(self) -> None:
        """Serve lets a call to a deleted application wait for a replica for ever."""
        while self._calls:
            await asyncio.sleep(_WATCH_SECONDS)
            if self._calls and (reason := await asyncio.to_thread(self._why_gone)):
                self._handle = None
                self._end_calls(reason)

    def _why_gone(self) -> str | None:
        if not ray.is_initialized():
            return "This process was disconnected from Ray during the request."
        try:
            return None if self._name in serve.status().applications else self._missing
        except Exception:  # Replicas serve on while Serve's controller restarts.
            return None

    def _end_calls(self, reason: str) -> None:
        for task in self._calls:
            self._calls[task] = reason
            task.cancel()


async def _retried(attempt: Attempt, handle: Any) -> Any:
    """Tries are few, since the request itself may be what kills its replica."""
    for pause in range(TRIES - 1):
        try:
            return await attempt(handle)
        except RayActorError:
            await asyncio.sleep(pause)
    return await attempt(handle)


_starting = threading.Lock()


def _loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _start_loop(os.getpid())


@cache
def _start_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="stbon-ray", daemon=True).start()
    return loop
