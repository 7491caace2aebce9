"""One branch's text as it grows, and the stop strings that end it."""

from collections.abc import Callable, Sequence

from stbon_engine.parsing.detokenizer import Detokenizer
from stbon_engine.parsing.formats import ReplyFormat, settled_length


class BranchText:
    """Stop strings apply to the answer's free text, not to thinking, tool calls or JSON."""

    def __init__(self, detokenizer: Detokenizer, stops: Sequence[str], reply: ReplyFormat) -> None:
        self.text = ""
        """Only ever grows. It never holds half a character or what may become a stop string."""
        self.stopped = False
        self._detokenizer = detokenizer
        self._stops = stops
        self._reply = reply
        self._held = ""
        # A state settles what it can of `_held`, and returns True if the next state must go on.
        self._state: Callable[[], bool]
        if not stops or reply.json_answer:
            self._state = self._pass_all
        elif any(reply.thinking.close in stop for stop in stops):
            self._state = self._in_answer
        else:
            self._state = self._in_thinking if reply.starts_thinking else self._at_start

    def push(self, token: int) -> None:
        if not self.stopped:
            self._add(self._detokenizer.push(token))

    def finish(self) -> None:
        """Release what was held back, now that the branch has ended."""
        if not self.stopped:
            self._add(self._detokenizer.finish())
            if self._state == self._at_start:
                self._in_answer()
            self._pass_all()

    def _add(self, text: str) -> None:
        self._held += text
        while self._held and self._state():
            pass

    def _release(self, length: int) -> None:
        self.text += self._held[:length]
        self._held = self._held[length:]

    def _pass_all(self) -> bool:
        self._release(len(self._held))
        return False

    def _at_start(self) -> bool:
        start, marker = self._held.lstrip(), self._reply.thinking.open
        if start.startswith(marker):
            self._state = self._in_thinking
        elif not start:
            return self._in_answer()
        elif marker.startswith(start):
            return False
        else:
            self._state = self._in_answer
        return True

    def _in_thinking(self) -> bool:
        return self._pass_through(self._reply.thinking.close, then=self._after_thinking)

    def _after_thinking(self) -> bool:
        self._release(len(self._held) - len(self._held.lstrip()))
        if self._held:
            self._state = self._in_answer
        return True

    def _in_answer(self) -> bool:
        calls = self._reply.calls
        markers = [*self._stops, calls.open] if calls else self._stops
        found = [(self._held.index(marker), marker) for marker in markers if marker in self._held]
        if not found:
            self._release(settled_length(self._held, *markers))
            return False
        start, marker = min(found)
        self._release(start)
        if marker in self._stops:
            self.stopped, self._held = True, ""
        else:
            self._state = self._in_call
        return True

    def _in_call(self) -> bool:
        if self._reply.calls and self._reply.calls.close:
            return self._pass_through(self._reply.calls.close, then=self._in_answer)
        return self._pass_all()

    def _pass_through(self, marker: str, then: Callable[[], bool]) -> bool:
        start = self._held.find(marker)
        if start < 0:
            self._release(settled_length(self._held, marker))
            return False
        self._release(start + len(marker))
        self._state = then
        return True
