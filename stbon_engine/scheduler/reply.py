"""Hand a request's text to its caller."""

from collections.abc import Sequence
from dataclasses import replace
from os.path import commonprefix

from stbon_engine.prompting import PreparedPrompt
from stbon_engine.results import Chunk, Result, Trace, Usage
from stbon_engine.strategies import Branch, Race
from stbon_engine.stream import OutputStream


class Reply:
    def __init__(self, stream: OutputStream, prompt: PreparedPrompt) -> None:
        self._stream, self._prompt = stream, prompt
        self._chunks: list[Chunk] = []
        self._sent = 0

    def send_shared(self, candidates: Sequence[Branch]) -> None:
        """Send the text that the answer will have whichever candidate wins."""
        if self._stream.streamed:
            unsent = [branch.text[self._sent :] for branch in candidates]
            self._send(self._parse(commonprefix(unsent)))  # noqa: RUF071  (text, not paths)

    def finish(self, winner: Branch, race: Race | None, cached_tokens: int) -> None:
        assert winner.finish_reason is not None
        trace = Trace(None, [], [], winner.index, [winner.tokens])
        if race:
            picker = race.strategy
            trace = Trace(
                picker.split_step, picker.votes, picker.features, winner.index, race.tokens()
            )
        usage = Usage(
            prompt_tokens=len(self._prompt.token_ids),
            completion_tokens=len(winner.tokens),
            cached_tokens=cached_tokens,
            sampled_tokens=sum(map(len, trace.branches)),
        )
        self._send(self._parse(winner.text[self._sent :]))
        last = self._prompt.parser.finish()
        whole = Chunk.join([*self._chunks, last])
        reason = winner.finish_reason
        result = Result(
            text=whole.text,
            token_ids=list(winner.tokens),
            prompt_token_ids=list(self._prompt.token_ids),
            finish_reason="tool_calls" if whole.tool_calls and reason == "stop" else reason,
            usage=usage,
            trace=trace,
            reasoning=whole.reasoning,
            tool_calls=whole.tool_calls,
            invalid_tool_calls=whole.invalid_tool_calls,
        )
        self._stream.put(replace(last, result=result))

    def _parse(self, text: str) -> Chunk:
        self._sent += len(text)
        return self._prompt.parser.feed(text) if text else Chunk()

    def _send(self, chunk: Chunk) -> None:
        if chunk.text or chunk.reasoning or chunk.tool_calls or chunk.invalid_tool_calls:
            self._chunks.append(chunk)
            self._stream.put(chunk)
