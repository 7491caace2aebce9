"""One engine for each model and set of loading options, so that the weights load once."""

import os
import threading
from weakref import WeakValueDictionary

from stbon_engine.engine import Engine
from stbon_engine.options import LoadingOptions

_engines: WeakValueDictionary[tuple[str, str], Engine] = WeakValueDictionary()
_loading: dict[tuple[str, str], threading.Lock] = {}
_latest: list[Engine] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_loading.clear)


def shared_engine(model_id: str, loading: LoadingOptions) -> Engine:
    """An engine lives while anything uses it. The last one asked for stays loaded regardless,
    so that a program may make a new adapter for each call."""
    key = (model_id, loading.model_dump_json())
    with _loading.setdefault(key, threading.Lock()):
        engine = _engines.get(key)
        if engine is None or engine.closed:
            _latest.clear()
            engine = _engines[key] = Engine(model_id, **dict(loading))
        _latest[:] = [engine]
        return engine
