"""One branch's text as it grows, the stop strings that end it and the budget of its thinking."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stbon_engine.parsing.call_syntax import call_syntax
from stbon_engine.parsing.detokenizer import Detokenizer
from stbon_engine.parsing.formats import ReplyFormat, settled_length
from stbon_engine.parsing.opening import read_opening


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    """Thinking is closed once the reply has this many."""
    closing: Sequence[int]


class BranchText:
    """Stop strings apply to the answer's free text, not to thinking, tool calls or JSON."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        stops: Sequence[str],
        reply: ReplyFormat,
        budget: ThinkingBudget | None,
    ) -> None:
        self.text = ""
        """Only ever grows. It never holds half a character or what may become a stop string."""
        self.stopped = False
        self._detokenizer = detokenizer
        self._stops = () if reply.json_answer else stops
        self._stops_at_close = [stop for stop in self._stops if reply.thinking.close in stop]
        self._reply = reply
        # A call with no marker is known by its head, which only matters to the stop strings.
        leading = reply.calls if self._stops and reply.calls and reply.calls.leads else None
        self._call_head = call_syntax(leading, ()).head if leading else None
        self._held = ""
        self._thinking = reply.starts_thinking
        self._has_thought = False
        self._budget = budget
        self._length = 0
        self._closed = 0
        """How many tokens of the budget's closing have just been written."""
        # A state settles what it can of `_held`, and returns True if the next state must go on.
        self._state: Callable[[], bool] = self._at_start
        if reply.starts_thinking:
            self._state = self._in_thinking
        elif reply.starts_answering:
            self._start_answer()

    def push(self, token: int) -> None:
        if self.stopped:
            return
        self._length += 1
        if self._budget and (self._thinking or self._closed):
            closing = self._budget.closing
            self._closed = (
                (self._closed + 1) % len(closing) if token == closing[self._closed] else 0
            )
        self._add(self._detokenizer.push(token))

    def forced_token(self, *, at_eos: bool = False) -> int | None:
        """The token that must come next, if thinking has to close. It changes nothing.

        `at_eos` says that the model would end its reply here, which it may not while it thinks.
        """
        if not (self._budget and (self._thinking or self._closed)):
            return None
        # A grammar admits no marker in the middle of a character.
        if at_eos or (self._length >= self._budget.tokens and not self._detokenizer.mid_character):
            return self._budget.closing[self._closed]
        return None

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
        self.text += self._held
        self._held = ""
        return False

    def _at_start(self) -> bool:
        if self._has_thought:
            self._release(len(self._held) - len(self._held.lstrip()))
        if not (start := self._held.lstrip()):
            return self._in_answer()
        opening, length = read_opening(start, self._reply.thinking)
        if self._call_head and (head := self._call_head.match(start, partial=True)):
            if not head.partial:
                self._state = self._pass_all
            return not head.partial
        if length:
            self._release(len(self._held) - len(start) + length)
        if opening == "thinking":
            self._thinking, self._state = True, self._in_thinking
        elif opening in ("header", "other"):
            self._start_answer()
        return opening != "undecided"

    def _start_answer(self) -> None:
        self._state = self._in_answer if self._stops else self._pass_all

    def _in_thinking(self) -> bool:
        close = self._reply.thinking.close
        if close[0] not in self._held and not self._stops_at_close:
            return self._pass_all()
        if close not in self._held:
            self._release(settled_length(self._held, close, *self._stops_at_close))
            return False
        self._thinking, self._has_thought = False, True
        if self._stops_at_close:
            self._state = self._in_answer
            return True
        return self._pass_through(close, then=self._at_start)

    def _in_answer(self) -> bool:
        calls = self._reply.calls
        markers = [*self._stops, calls.open] if calls and calls.open else self._stops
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
