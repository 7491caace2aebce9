"""The channel between the thread that writes an answer and the caller who reads it."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator

from stbon_engine.errors import GenerationCancelledError
from stbon_engine.results import Chunk, Result


class OutputStream:
    """One request's events. It ends with a chunk that holds the result, or with an error.

    Sync and async readers are woken directly, so a waiting coroutine holds no thread.
    """

    def __init__(self, *, streamed: bool) -> None:
        self.streamed = streamed
        self.cancelled = False
        self._events: deque[Chunk | BaseException] = deque()
        self._wake: Callable[[], object] = lambda: None
        self._on_cancel: Callable[[], object] = lambda: None

    def put(self, event: Chunk | BaseException) -> None:
        if isinstance(event, Chunk) and event.result is None and not self.streamed:
            return
        self._events.append(event)
        with contextlib.suppress(RuntimeError):  # The reader's event loop has closed.
            self._wake()

    def cancel(self) -> None:
        """Stop the work within a step. It does nothing to a finished request."""
        self._abandon()
        self.put(GenerationCancelledError("The request was cancelled."))

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """For a writer that cannot poll `cancelled`. It may be called more than once."""
        self._on_cancel = callback
        if self.cancelled:
            callback()

    def __iter__(self) -> Iterator[Chunk]:
        ready = threading.Event()
        self._wake = ready.set
        try:
            for chunk in self._poll():
                if chunk is None:
                    ready.wait()
                    ready.clear()
                else:
                    yield chunk
        finally:
            self._abandon()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        ready, loop = asyncio.Event(), asyncio.get_running_loop()
        self._wake = lambda: loop.call_soon_threadsafe(ready.set)
        try:
            for chunk in self._poll():
                if chunk is None:
                    await ready.wait()
                    ready.clear()
                else:
                    yield chunk
        finally:
            self._abandon()

    def result(self) -> Result:
        """Wait for the whole answer."""
        (result,) = [chunk.result for chunk in self if chunk.result]
        return result

    async def aresult(self) -> Result:
        (result,) = [chunk.result async for chunk in self if chunk.result]
        return result

    def _abandon(self) -> None:
        self.cancelled = True
        self._on_cancel()

    def _poll(self) -> Iterator[Chunk | None]:
        """Yield each chunk up to the last, and None whenever the reader must wait."""
        while True:
            event = self._events.popleft() if self._events else None
            if isinstance(event, BaseException):
                raise event
            yield event
            if event and event.result:
                return
