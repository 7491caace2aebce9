"""Keep one loaded object for each model and set of loading options."""

import os
import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

from stbon_engine.options import LoadingOptions


class _Closable(Protocol):
    @property
    def closed(self) -> bool: ...


Loaded = TypeVar("Loaded", bound=_Closable)


class Shared(Generic[Loaded]):
    """Each lives while anything uses it. The last one asked for stays loaded regardless, so that a
    program may make a new adapter for each call."""

    def __init__(self, load: Callable[..., Loaded]) -> None:
        self._load = load
        self._loaded: WeakValueDictionary[tuple[str, str], Loaded] = WeakValueDictionary()
        self._loading: dict[tuple[str, str], threading.Lock] = {}
        self._latest: Loaded | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._loading.clear)

    def get(self, model_id: str, loading: LoadingOptions) -> Loaded:
        key = (model_id, loading.model_dump_json())
        with self._loading.setdefault(key, threading.Lock()):
            loaded = self._loaded.get(key)
            if loaded is None or loaded.closed:
                self._latest = None
                loaded = self._loaded[key] = self._load(model_id, **dict(loading))
            self._latest = loaded
            return loaded
