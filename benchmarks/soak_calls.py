"""The soak's requests: what each one sends through which framework, and what must come back."""

import asyncio
import itertools
import random
from collections.abc import Callable, Sequence
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from typing import Any, Literal

from llama_index.core import PromptTemplate
from pydantic import BaseModel

from stbon_engine import BaseEngine, ContextWindowError, OptionError, SchemaError
from stbon_integrations import langchain, llama_index

# The vote ends before the answer does, so a longer limit only adds to the same text.
OPTIONS: dict[str, Any] = {"best_of": 3, "window": 3, "max_split_step": 3, "max_tokens": 20}
_SEEDS, _BATCH, _STRUCTURED_TOKENS, _CANCELLED_TOKENS = 2, 4, 32, 500
_FORMS = "Describe Define Praise Draw Imagine Sell Explain Find Name Count".split()  # noqa: SIM905
_THINGS = "owls tea rain Mars chess jazz silk maps ice bees salt Rome".split()  # noqa: SIM905
_INVALID: list[tuple[type[Exception], str, dict[str, Any]]] = [
    (OptionError, "", {"best_of": 0}),
    (ContextWindowError, " a" * 9000, {}),
    (SchemaError, "", {"response_schema": {"type": "array", "uniqueItems": True}}),
]


class Pick(BaseModel):
    word: Literal["red", "blue", "green", "gold", "grey", "pink", "black", "white"]
    n: Literal[1, 2, 3, 4, 5, 6, 7, 8, 9]


@dataclass(frozen=True)
class Case:
    prompt: str
    seed: int
    answer: str | Pick = field(repr=False)


@dataclass(frozen=True)
class Call:
    kind: str
    adapter: str
    is_async: bool
    cases: Sequence[Case]
    variant: int
    """Which way to be invalid, and when and how to cancel."""

    def fault(self, case: Case, outcome: object) -> str | None:
        expected: object = case.answer
        if self.kind == "invalid":
            expected = error = _INVALID[self.variant % len(_INVALID)][0]
            right = isinstance(outcome, error)
        elif self.kind == "cancelled" and isinstance(outcome, str):
            whole = str(case.answer).rstrip("\ufffd")
            right = whole.startswith(outcome) or outcome.startswith(whole)
        else:
            right = outcome == expected
        return None if right else f"expected {expected!r}, got {outcome!r:.200}"


def solo_cases(engine: BaseEngine, count: int) -> list[Case]:
    """Each is answered alone first. No two answers are the same, so a crossed one shows."""
    prompts = [f"{form} {thing}." for form, thing in itertools.product(_FORMS, _THINGS)]
    random.Random(0).shuffle(prompts)
    cases = {}
    for index, prompt in enumerate(prompts[:count]):
        answer: str | Pick
        if index % 5:
            answer = engine.generate(prompt, seed=(seed := index % _SEEDS), **OPTIONS).text
        else:
            form = {"max_tokens": _STRUCTURED_TOKENS, "response_schema": Pick.model_json_schema()}
            text = engine.generate(prompt, seed=(seed := index), **OPTIONS | form).text
            answer = Pick.model_validate_json(text)
        cases[repr(answer)] = Case(prompt, seed, answer)
    return list(cases.values())


def plan(cases: Sequence[Case], requests: int, rng: random.Random) -> list[Call]:
    kinds = ["cancelled"] * (requests // 10) + ["invalid"] * (requests // 20)
    kinds += ["structured"] * (requests // 10) + ["streamed"] * (requests // 4)
    batches = requests // 5 // _BATCH
    kinds += ["whole"] * (requests - len(kinds) - batches * _BATCH) + ["batch"] * batches
    rng.shuffle(kinds)
    calls = []
    for index, kind in enumerate(kinds):
        fit = [case for case in cases if isinstance(case.answer, Pick) == (kind == "structured")]
        chosen = [first := rng.choice(fit)]
        if kind == "batch":
            chosen = rng.choices([case for case in fit if case.seed == first.seed], k=_BATCH)
        adapter = rng.choice(
            ["llama_index", "chat" if kind == "structured" or index % 4 < 2 else "llm"]
        )
        calls.append(Call(kind, adapter, index % 2 == 1, chosen, rng.randrange(60)))
    return calls


class Caller:
    """Makes a call, and returns each of its requests' answer or error."""

    def __init__(self, engine: BaseEngine) -> None:
        self._adapters: dict[str, Any] = {
            "chat": langchain.ChatSTBoN(engine=engine, **OPTIONS),
            "llm": langchain.STBoNLLM(engine=engine, **OPTIONS),
            "llama_index": llama_index.STBoNLLM(engine=engine, **OPTIONS),
        }

    def send(self, call: Call) -> list[object]:
        try:
            reply = self._open(call)
            if not _streams(call):
                return _outcomes(reply)
            with closing(reply):
                pieces = itertools.islice(reply, 1 if call.kind == "cancelled" else None)
                return ["".join(map(_text, pieces))]
        except Exception as error:
            return [error]

    async def asend(self, call: Call) -> list[object]:
        pieces: list[str] = []
        # A timeout cancels wherever the request is: in the queue, its prefill or its answer.
        timeout = asyncio.timeout(call.variant / 10 if call.kind == "cancelled" else None)
        try:
            async with timeout:
                reply = self._open(call)
                reply = await reply if asyncio.iscoroutine(reply) else reply
                if not _streams(call):
                    return _outcomes(reply)
                async with aclosing(reply):
                    async for piece in reply:
                        pieces.append(_text(piece))
        except Exception as error:
            if not (timeout.expired() and isinstance(error, TimeoutError)):
                return [error]
        return ["".join(pieces)]

    def _open(self, call: Call) -> Any:
        llm, in_llama_index = self._adapters[call.adapter], call.adapter == "llama_index"
        prompt, options = call.cases[0].prompt, {"seed": call.cases[0].seed}

        def method(owner: Any, name: str) -> Callable[..., Any]:
            return getattr(owner, f"a{name}" if call.is_async else name)

        if call.kind == "structured":
            llm = llm.model_copy(update=options | {"max_tokens": _STRUCTURED_TOKENS})
            if in_llama_index:
                return method(llm, "structured_predict")(Pick, PromptTemplate(prompt))
            return method(llm.with_structured_output(Pick, method="json_schema"), "invoke")(prompt)
        if call.kind == "batch":
            return method(llm, "batch")([case.prompt for case in call.cases], **options)
        if call.kind == "invalid":
            _, padding, bad = _INVALID[call.variant % len(_INVALID)]
            prompt, options = prompt + padding, options | bad
        if call.kind == "cancelled":
            options["max_tokens"] = _CANCELLED_TOKENS
        whole, streamed = (
            ("complete", "stream_complete") if in_llama_index else ("invoke", "stream")
        )
        return method(llm, streamed if _streams(call) else whole)(prompt, **options)


def _streams(call: Call) -> bool:
    if call.kind == "cancelled" and not call.is_async:
        return True  # A thread can cancel only by closing a stream.
    return call.kind == "streamed" or (
        call.kind in ("cancelled", "invalid") and call.variant % 2 == 1
    )


def _outcomes(reply: Any) -> list[object]:
    replies = reply if isinstance(reply, list) else [reply]
    return [own if isinstance(own, Pick) else _text(own) for own in replies]


def _text(reply: Any) -> str:
    delta = getattr(reply, "delta", None)
    return str(getattr(reply, "text", reply) if delta is None else delta)
