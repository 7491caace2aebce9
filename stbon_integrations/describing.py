"""Settings and results as JSON, for cache keys and traces."""

import uuid
import weakref
from typing import Any

from pydantic_core import to_jsonable_python

_identities: dict[int, str] = {}


def to_json(value: Any) -> Any:
    return to_jsonable_python(value, inf_nan_mode="null", fallback=identity)


def identity(value: object) -> str:
    """A name that no other object ever has. Functions share names, and addresses are reused."""
    name = f"{getattr(value, '__qualname__', type(value).__name__)}#{uuid.uuid4().hex}"
    if id(value) not in _identities:
        try:
            weakref.finalize(value, _identities.pop, id(value), None)
        except TypeError:  # Its end cannot be seen, so it never matches a cached answer.
            return name
    return _identities.setdefault(id(value), name)
