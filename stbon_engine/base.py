"""The calls that every engine offers, all built on one way to start a request."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal, Self, overload

from tqdm.auto import tqdm

from stbon_engine.options import RequestOptions, parse_options
from stbon_engine.results import Chunk, Result
from stbon_engine.stream import OutputStream

Message = Mapping[str, Any]
"""A chat turn in transformers' format: role, content, and tool_calls or tool_call_id."""
Prompt = str | Sequence[Message]

_BATCH_LOOKAHEAD = 256


class BaseEngine(ABC):
    """Options are those of `RequestOptions`. Every call is safe from any thread."""

    @property
    @abstractmethod
    def context_window(self) -> int:
        """The most tokens that a prompt and its answer may have together."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The tokens of plain text, with no template and no special tokens."""

    @abstractmethod
    def count_tokens(self, prompt: Prompt, **options: Any) -> int:
        """The length of a prompt as the model would read it, template and tools included."""

    @abstractmethod
    def start(self, output: OutputStream, prompt: Prompt, options: RequestOptions) -> None:
        """Queue a request that writes to `output`, or raise if it is refused."""

    @abstractmethod
    def close(self) -> None:
        """Fail the requests that are running and free the weights."""

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        return self._submit(OutputStream(streamed=False), prompt, options).result()

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Chunk, None, None]:
        """Yield the answer as it is written. Closing the stream cancels the request."""
        yield from self._submit(OutputStream(streamed=True), prompt, options)

    async def agenerate(self, prompt: Prompt, **options: Any) -> Result:
        output = await self._asubmit(OutputStream(streamed=False), prompt, options)
        return await output.aresult()

    async def astream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Chunk, None]:
        output = await self._asubmit(OutputStream(streamed=True), prompt, options)
        try:
            async for chunk in output:
                yield chunk
        finally:
            output.cancel()

    @overload
    def batch(
        self,
        prompts: Sequence[Prompt],
        *,
        return_exceptions: Literal[False] = False,
        progress: bool = False,
        **options: Any,
    ) -> list[Result]: ...

    @overload
    def batch(
        self,
        prompts: Sequence[Prompt],
        *,
        return_exceptions: bool,
        progress: bool = False,
        **options: Any,
    ) -> list[Result | Exception]: ...

    def batch(
        self,
        prompts: Sequence[Prompt],
        *,
        return_exceptions: bool = False,
        progress: bool = False,
        **options: Any,
    ) -> list[Result] | list[Result | Exception]:
        """Answer the prompts together, in order. `progress` shows a bar."""
        if isinstance(prompts, str):
            raise TypeError("batch takes a list of prompts, not one string.")
        parsed = parse_options(RequestOptions, options)
        self._before_call()
        started: list[OutputStream] = []
        results: list[Result | Exception] = []
        with ExitStack() as cleanup:
            for index in tqdm(range(len(prompts)), unit="answer", disable=not progress):
                # A long batch feeds the queue as it drains, so it never fills it.
                for prompt in prompts[len(started) : index + _BATCH_LOOKAHEAD]:
                    started.append(output := OutputStream(streamed=False))
                    cleanup.callback(output.cancel)
                    try:
                        self.start(output, prompt, parsed)
                    except Exception as error:
                        if not return_exceptions:
                            raise
                        output.put(error)
                try:
                    results.append(started[index].result())
                except Exception as error:
                    if not return_exceptions:
                        raise
                    results.append(error)
        return results

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _before_call(self) -> None:  # noqa: B027
        """Runs once for a call, however many prompts it has."""

    def _submit(
        self, output: OutputStream, prompt: Prompt, options: Mapping[str, Any]
    ) -> OutputStream:
        parsed = parse_options(RequestOptions, options)
        self._before_call()
        self.start(output, prompt, parsed)
        return output

    async def _asubmit(
        self, output: OutputStream, prompt: Prompt, options: Mapping[str, Any]
    ) -> OutputStream:
        # Tokenizing a long prompt or compiling a schema would block the event loop.
        try:
            return await asyncio.to_thread(self._submit, output, prompt, options)
        except asyncio.CancelledError:
            output.cancel()
            raise
