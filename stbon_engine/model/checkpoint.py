"""Find a model's files on the hub or on disk, and read the small ones."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from stbon_engine import private
from stbon_engine.errors import ModelLoadError
from stbon_engine.options import LoadingOptions

_ADAPTER_CONFIG = "adapter_config.json"


def hub_arguments(options: LoadingOptions) -> dict[str, Any]:
    return {
        "revision": options.revision or "main",
        "token": options.token.get_secret_value() if options.token else None,
        "cache_dir": options.cache_dir,
        "local_files_only": options.local_files_only,
    }


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """A hub id or a folder."""
    options: LoadingOptions
    base: "Checkpoint | None" = None
    """If it holds only an adapter, the model that this changes."""

    @classmethod
    def find(cls, model_id: str, options: LoadingOptions) -> "Checkpoint":
        if (path := Path(model_id)).suffix == ".gguf" and path.is_file():
            model_id, options = (
                str(path.parent),
                options.model_copy(update={"gguf_file": path.name}),
            )
        if options.gguf_file:
            # transformers would prefer a file of that name in the working directory.
            if (folder := Path(model_id)).is_dir():
                whole = str((folder / options.gguf_file).absolute())
                options = options.model_copy(update={"gguf_file": whole})
            return cls(model_id, options)
        own = cls(model_id, options)
        if (adapter := own.file(_ADAPTER_CONFIG)) is None or own.file("config.json"):
            return own
        settings = json.loads(adapter.read_text(encoding="utf-8"))
        if not (name := settings.get("base_model_name_or_path")):
            raise ModelLoadError(f"The adapter {model_id!r} has no base_model_name_or_path.")
        base = cls(name, options.model_copy(update={"revision": settings.get("revision")}))
        return cls(model_id, options, base)

    @property
    def arguments(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        gguf = {"gguf_file": self.options.gguf_file} if self.options.gguf_file else {}
        trust = {"trust_remote_code": self.options.trust_remote_code}
        return hub_arguments(self.options) | gguf | trust

    @property
    def has_adapter(self) -> bool:
        return self.file(_ADAPTER_CONFIG) is not None

    def file(self, name: str) -> Path | None:
        found = private.optional_file(self.name, name, **hub_arguments(self.options))
        return None if found is None else Path(found)

    def config(self) -> PreTrainedConfig:
        if self.base:
            return self.base.config()
        return AutoConfig.from_pretrained(self.name, **self.arguments)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        if self.base and not self.file("tokenizer_config.json"):
            return self.base.tokenizer()
        return AutoTokenizer.from_pretrained(self.name, **self.arguments)

    def generation_config(self) -> GenerationConfig | None:
        if file := self.file("generation_config.json"):
            return GenerationConfig.from_pretrained(file.parent)
        return self.base.generation_config() if self.base else None
