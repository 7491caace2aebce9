"""Every error that the engine raises on purpose.

LlamaIndex's refine loop answers a ValueError by dropping its text, so an error that can come up in
the middle of a query is not one.
"""


class STBoNError(Exception):
    """The base of this package's errors."""


class OptionError(STBoNError):
    """An option cannot be used."""


class InvalidOptionError(OptionError, ValueError):
    """An option has an unknown name or a bad value. It is refused where it is given."""


class PromptError(STBoNError):
    """The prompt cannot be turned into tokens."""


class ContextWindowError(PromptError):
    """The prompt leaves no room for an answer in the model's context window."""


class SchemaError(STBoNError):
    """A tool or response schema is malformed, too large or uses an unsupported keyword."""


class ModelLoadError(STBoNError):
    """The model cannot be found, read or run as a causal language model."""


class CapacityError(STBoNError):
    """The request does not fit in memory, or the queue is full."""


class GenerationError(STBoNError):
    """The request failed while it ran. Other requests are not affected."""


class GenerationCancelledError(STBoNError):
    """The request was cancelled before it finished."""


class EngineClosedError(STBoNError):
    """The engine was closed, or belongs to the process that this one was forked from."""
