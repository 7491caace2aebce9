"""What an evaluation must know of a checkpoint without loading its weights."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from stbon_engine.options import LoadingOptions, RequestOptions

_MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".jinja")


class Description(NamedTuple):
    identity: list[Any]
    """All that decides its samples, beside a request's options."""
    sampling: dict[str, Any]
    with_room: Callable[[RequestOptions], RequestOptions]
    """Gives a model that thinks its default `max_tokens`."""


def describe_checkpoint(model: str, loading: LoadingOptions) -> Description:
    from stbon_engine.model.checkpoint import Checkpoint
    from stbon_engine.model.generation import GenerationDefaults
    from stbon_engine.model.loading import load_errors, with_template
    from stbon_engine.prompting import Prompter

    with load_errors(model):
        checkpoint = Checkpoint.find(model, loading)
        defaults = GenerationDefaults.of(checkpoint.generation_config())
        tokenizer = with_template(checkpoint.tokenizer(), loading.chat_template)
        prompter = Prompter(
            tokenizer, context_window=sys.maxsize, eos_ids=frozenset(), vocab_size=0
        )
    base, gguf_file = checkpoint.base, checkpoint.options.gguf_file
    extras = {
        "base": base and [*_fingerprint(base.name), base.options.revision],
        "gguf_file": gguf_file and _fingerprint(gguf_file),
        "stop_strings": defaults.stop,
        "suppress_tokens": defaults.suppressed,
        "closes_thinking": prompter.thinks,
    }
    identity = [*_fingerprint(model), loading.revision, loading.dtype, loading.quantize]
    # What a checkpoint does not use is left out, so a new entry spoils no recording.
    identity += [[name, value] for name, value in extras.items() if value]
    return Description(identity, defaults.sampling, prompter.with_room_to_think)


def _fingerprint(model: str) -> list[Any]:
    """Weights on disk can be overwritten, as in training, and must then be sampled anew."""
    if not (path := Path(model)).exists():
        return [model]
    files = [path]
    if path.is_dir():
        files = [file for file in sorted(path.iterdir()) if file.suffix in _MODEL_SUFFIXES]
    return [str(path.resolve()), *([f.name, f.stat().st_mtime_ns] for f in files)]
