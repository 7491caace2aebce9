"""The stated limits on what a request may hold."""

from collections.abc import Iterable, Mapping
from typing import Any

MIN_PROMPT_CHARACTERS = 1_000_000
CHARACTERS_PER_WINDOW_TOKEN = 16
MAX_SCHEMA_CHARACTERS = 200_000
MAX_DEPTH = 64
MAX_TOOLS = 256


class TooLargeError(Exception):
    pass


class TooDeepError(Exception):
    pass


def prompt_limit(context_window: int) -> int:
    """In characters. Far more than fits in the window, so it only spares hopeless work."""
    return max(MIN_PROMPT_CHARACTERS, CHARACTERS_PER_WINDOW_TOKEN * context_window)


def measure(value: Any, limit: int, depth: int = 0) -> int:
    """About the length of a value as JSON. It copies nothing, and stops at the limit."""
    if depth > MAX_DEPTH:
        raise TooDeepError
    size = len(value) if isinstance(value, str | bytes) else 0
    children: Iterable[Any] = ()
    if isinstance(value, Mapping):
        children = (child for pair in value.items() for child in pair)
    elif isinstance(value, list | tuple):
        children = value
    for child in children:
        size += 2 + measure(child, limit - size, depth + 1)
    if size > limit:
        raise TooLargeError
    return size
