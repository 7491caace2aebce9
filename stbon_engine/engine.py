"""The local engine: one model, one worker thread, any number of callers."""

import gc
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from os import PathLike, fspath
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from stbon_engine.base import BaseEngine, Prompt
from stbon_engine.devices import free_bytes
from stbon_engine.errors import OptionError
from stbon_engine.loop import StepLoop
from stbon_engine.model import loading
from stbon_engine.model.checkpoint import Checkpoint
from stbon_engine.model.generation import GenerationDefaults
from stbon_engine.model.packing import weight_bytes
from stbon_engine.model.watch import ModelWatch
from stbon_engine.options import LoadingOptions, RequestOptions, parse_options
from stbon_engine.prompting import PreparedPrompt, Prompter
from stbon_engine.results import Chunk
from stbon_engine.runners.base import Runner
from stbon_engine.runners.selection import choose_runner
from stbon_engine.scheduler.limits import StepLimits
from stbon_engine.scheduler.request import Request
from stbon_engine.sharing import Shared
from stbon_engine.strategies import Question, Strategy, make_strategy
from stbon_engine.stream import OutputStream
from stbon_engine.worker import Worker


class Engine(BaseEngine):
    """Loads `model_id`, a hub id, folder or GGUF file, with the options of `LoadingOptions`.

    A `model` object is used as it is at each call, shares its weights and is not changed. With
    `take_weights` the engine may repack them for speed instead, and the object is of no more use.
    """

    def __init__(
        self,
        model_id: str | PathLike[str] | None = None,
        *,
        model: PreTrainedModel | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        take_weights: bool = False,
        **options: Any,
    ) -> None:
        if (model_id is None) == (model is None) or (model is not None and tokenizer is None):
            raise OptionError("Give either a model_id, or a model and its tokenizer.")
        self.model_id = None if model_id is None else fspath(model_id)
        self.loading = parse_options(LoadingOptions, options)
        self._name = self.model_id or type(model).__name__
        self._lent = None if take_weights else model
        with loading.load_errors(self._name):
            self._watch = None if self._lent is None else ModelWatch(self._lent)
            self._worker = Worker(partial(self._load, model, tokenizer, take_weights))
        weakref.finalize(self, self._worker.close)

    def _before_call(self) -> None:
        if watch := self._watch:
            self._worker.usable_loop()
            watch.if_changed(self._reload)

    def _reload(self) -> None:
        """The runner, its graphs and the prefix cache are all of the model as it was."""
        with loading.load_errors(self._name):
            self._worker.reload(partial(self._load, self._lent, self.tokenizer, False))

    def _load(
        self,
        model: PreTrainedModel | None,
        tokenizer: PreTrainedTokenizerBase | None,
        take_weights: bool,
    ) -> StepLoop:
        options, read = self.loading, None
        if model is None:
            assert self.model_id is not None
            checkpoint = Checkpoint.find(self.model_id, options)
            read = partial(loading.load_model, checkpoint)
            model = read()
            if tokenizer is None:
                tokenizer = checkpoint.tokenizer()
        else:
            model = loading.handed_in(model, options)
        assert tokenizer is not None
        self.tokenizer = tokenizer = loading.with_template(tokenizer, options.chat_template)
        self._eos_ids = loading.eos_ids(model, tokenizer)
        self._defaults = GenerationDefaults.of(model.generation_config)
        self._context_window = loading.context_window(model.config)
        if model.device.type == "cuda":
            torch.cuda.set_device(model.device)

        runner = choose_runner(model, options, read, owned=take_weights or read is not None)
        self.device, self.runner_name = runner.device, runner.name
        self.weight_bytes = weight_bytes(model)
        self._prompter = Prompter(
            tokenizer,
            context_window=self._context_window,
            eos_ids=self._eos_ids,
            vocab_size=runner.vocab_size,
        )
        torch.cuda.empty_cache()
        cache, prefix_bytes = runner.cache, options.prefix_cache_bytes
        cache.budget = options.cache_bytes or free_bytes(runner.device) // 2
        cache.prefix_budget = cache.budget // 2 if prefix_bytes is None else prefix_bytes
        return StepLoop(runner, StepLimits.of(options, runner.device.type))

    @property
    def context_window(self) -> int:
        return self._context_window

    @property
    def runner(self) -> Runner:
        """For benchmarks and tests."""
        return self._worker.usable_loop().runner

    def paused(self) -> AbstractContextManager[StepLoop]:
        """For benchmarks and tests, which step the loop by hand while its thread is held."""
        return self._worker.paused()

    @property
    def closed(self) -> bool:
        return self._worker.closed or self._worker.forked

    def encode(self, text: str) -> list[int]:
        return self._prompter.encode(text)

    def count_tokens(self, prompt: Prompt, **options: Any) -> int:
        return self._prompter.count_tokens(prompt, parse_options(RequestOptions, options))

    def question(self, prompt: Prompt, options: RequestOptions) -> Question:
        """What a strategy is told about this request."""
        return _question(prompt, self._prompter.prepare(prompt, self._defaults.apply(options)))

    def start(
        self,
        stream: OutputStream,
        prompt: Prompt,
        options: RequestOptions,
        strategy: Strategy | None = None,
    ) -> None:
        """A `strategy` object takes the place of the one that the options name."""
        self._worker.usable_loop()
        self._worker.submit(self.request(stream, prompt, options, strategy))

    def request(
        self,
        stream: OutputStream,
        prompt: Prompt,
        options: RequestOptions,
        strategy: Strategy | None = None,
    ) -> Request:
        """Templates, tokenizing, grammars and a reward model's load take the caller's thread."""
        options = self._prompter.with_room_to_think(self._defaults.apply(options))
        prepared = self._prompter.prepare(prompt, options)
        if options.best_of == 1 or options.temperature == 0:
            strategy = None
        elif strategy is None:
            strategy = make_strategy(options, _question(prompt, prepared))
        return Request(stream, prepared, options, strategy, self._eos_ids, self._context_window)

    def close(self) -> None:
        self._worker.close()
        self._lent = self._watch = None
        gc.collect()  # A model's modules refer to each other.
        torch.cuda.empty_cache()

    def __repr__(self) -> str:
        return f"Engine({self.model_id!r}, device='{self.device}', runner={self.runner_name!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Engine":
        return self

    def __copy__(self) -> "Engine":
        return self

    def __reduce__(self) -> tuple[Callable[..., "Engine"], tuple[str, LoadingOptions]]:
        """An engine is pickled as the way to load it, less the hub token."""
        if self.model_id is None:
            raise TypeError("An engine built on a model object cannot be pickled: use a model_id.")
        return shared_engine, (self.model_id, self.loading.model_copy(update={"token": None}))


_shared = Shared(Engine)


def shared_engine(model_id: str, loading: LoadingOptions) -> Engine:
    """One engine for each model and set of loading options, so that the weights load once."""
    return _shared.get(model_id, loading)


def _question(prompt: Prompt, prepared: PreparedPrompt) -> Question:
    def read(text: str) -> Chunk:
        parser = prepared.parser.fresh()
        return Chunk.join([parser.feed(text), parser.finish()])

    return Question(prompt, read)
