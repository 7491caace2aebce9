"""An engine whose requests run on the replicas of a Serve deployment."""

from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, Self

from ray.exceptions import RayActorError

from stbon_engine.base import BaseEngine, Prompt
from stbon_engine.errors import ContextWindowError, GenerationError
from stbon_engine.options import RequestOptions, parse_options
from stbon_engine.results import Chunk
from stbon_engine.stream import OutputStream
from stbon_integrations.ray.connection import Connection
from stbon_integrations.ray.replicas import pack

DEFAULT_NAME = "stbon"
_MAX_PROMPT_BYTES = 2**26


class RayEngine(BaseEngine):
    """The client of the application that `deploy` started as `name`. It connects on first use."""

    def __init__(self, name: str = DEFAULT_NAME) -> None:
        self.name = name
        self._connection = Connection(name)

    @property
    def model_id(self) -> str:
        return self._description[0]

    @property
    def context_window(self) -> int:
        return self._description[1]

    def encode(self, text: str) -> list[int]:
        return self._ask("call", "encode", pack((text, {})))

    def count_tokens(self, prompt: Prompt, **options: Any) -> int:
        parse_options(RequestOptions, options)
        return self._ask("call", "count_tokens", _request(prompt, options))

    def start(self, output: OutputStream, prompt: Prompt, options: RequestOptions) -> None:
        given = {name: getattr(options, name) for name in options.model_fields_set}
        outcome = self._connection.run(partial(_relay, _request(prompt, given), output))

        def finish(outcome: Future[Any]) -> None:
            if not outcome.cancelled():
                output.put(outcome.exception() or outcome.result())

        outcome.add_done_callback(finish)
        output.on_cancel(outcome.cancel)

    def close(self) -> None:
        """Fail this client's requests. The replicas serve on, until `ray.serve.delete(name)`."""
        self._connection.close()

    def __repr__(self) -> str:
        return f"RayEngine({self.name!r})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.name,)

    @cached_property
    def _description(self) -> tuple[str, int]:
        return self._ask("describe")

    def _ask(self, method: str, *arguments: Any) -> Any:
        async def attempt(handle: Any) -> Any:
            return await handle.options(method_name=method).remote(*arguments)

        outcome = self._connection.run(attempt)
        try:
            return outcome.result()
        finally:
            outcome.cancel()  # After Ctrl-C.


def _request(prompt: Prompt, options: dict[str, Any]) -> bytes:
    """A replica would refuse a huge prompt too, but only after holding several copies of it."""
    if len(pack(prompt)) > _MAX_PROMPT_BYTES:
        raise ContextWindowError(
            f"The prompt is larger than the limit of {_MAX_PROMPT_BYTES:,} bytes on a cluster."
        )
    return pack((prompt, options))


async def _relay(request: bytes, output: OutputStream, handle: Any) -> Chunk | Exception:
    """Pass on each chunk but the last, which is returned."""
    stream = handle.options(method_name="answer", stream=True).remote(request, output.streamed)
    begun = False
    try:
        async for event in stream:
            if isinstance(event, Exception) or event.result:
                return event
            begun = True
            output.put(event)
    except RayActorError as error:
        if not begun:
            raise
        # Another replica would not go on with the text that the reader already has.
        raise GenerationError("The replica died in the middle of the answer.") from error
    except BaseException:
        stream.cancel()
        raise
    raise GenerationError("The stream ended before the answer did.")
