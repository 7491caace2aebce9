"""The Ray Serve deployment: one engine in each replica."""

import asyncio
import pickle
from collections.abc import AsyncIterator
from contextlib import aclosing
from os import PathLike
from typing import Any

from ray import serve

from stbon_engine.errors import ModelLoadError, STBoNError
from stbon_engine.results import Chunk
from stbon_integrations.ray.client import DEFAULT_NAME, RayEngine
from stbon_integrations.ray.replicas import Model, resources

# Serve's default of 5 would starve the engine's batches. The engine's own budget guards memory.
_MAX_IN_FLIGHT = 256


class Replica:
    """The engine's errors are sent as values, since Ray would wrap them in its own if raised."""

    def __init__(self, model: Model) -> None:
        self._engine = model.load()

    async def describe(self) -> tuple[str | None, int]:
        return self._engine.model_id, self._engine.context_window

    async def call(self, method: str, request: bytes) -> Any:
        text, options = pickle.loads(request)
        try:
            return await asyncio.to_thread(getattr(self._engine, method), text, **options)
        except STBoNError as error:
            return error

    async def answer(self, request: bytes, streamed: bool) -> AsyncIterator[Chunk | STBoNError]:
        """Serve cancels this task when the client cancels, and that stops the engine's work."""
        prompt, options = pickle.loads(request)
        try:
            if streamed:
                async with aclosing(self._engine.astream(prompt, **options)) as chunks:
                    async for chunk in chunks:
                        yield chunk
            else:
                yield Chunk(result=await self._engine.agenerate(prompt, **options))
        except STBoNError as error:
            yield error


def deploy(
    model_id: str | PathLike[str],
    *,
    replicas: int = 1,
    name: str = DEFAULT_NAME,
    cpus: float | None = None,
    gpus: float | None = None,
    **loading: Any,
) -> RayEngine:
    """Run the Serve application `name`, and return its client once every replica has loaded.

    `cpus` and `gpus` are each replica's. `loading` holds the options of `LoadingOptions`.
    """
    model = Model.parse(model_id, loading)
    share = resources(model, replicas, cpus, gpus)
    deployment = serve.deployment(Replica).options(
        num_replicas=replicas,
        ray_actor_options=share,
        max_ongoing_requests=_MAX_IN_FLIGHT,
        max_constructor_retry_count=1,
        logging_config={"log_level": "WARNING"},  # Else each call prints a line.
    )
    if not serve.status().proxies:
        serve.start(proxy_location="Disabled")  # Clients use handles, so no port need be opened.
    try:
        serve.run(deployment.bind(model), name=name, route_prefix=None)
    except RuntimeError as error:
        application = serve.status().applications.get(name)
        failed = application.deployments.values() if application else ()
        cause = " ".join(own.message for own in failed) or error  # The error itself names none.
        raise ModelLoadError(f"The replicas of {model.id!r} did not start. {cause}") from error
    return RayEngine(name)
