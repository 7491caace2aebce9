"""Runs the model for an evaluation. Each result is saved at once and never computed again."""

import uuid
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from stbon_engine.errors import PromptError
from stbon_engine.evaluation.checkpoints import describe_checkpoint
from stbon_engine.evaluation.errors import EvaluationError
from stbon_engine.evaluation.recording import Recorder, Sample
from stbon_engine.evaluation.store import Store, digest
from stbon_engine.evaluation.tasks import Item
from stbon_engine.options import SAMPLING_OPTIONS, LoadingOptions, RequestOptions
from stbon_engine.results import Chunk
from stbon_engine.stream import OutputStream

if TYPE_CHECKING:
    from stbon_engine import Engine

_ROWS_IN_FLIGHT = 96
_MOST_QUESTIONS_IN_FLIGHT = 16
_SAMPLING_OPTIONS = {*SAMPLING_OPTIONS, "max_tokens"}
_PICKING_OPTIONS = {
    *("strategy", "best_of", "window", "max_split_step", "early_score"),
    *("extract_answer", "reward", "draft"),
}

Spread = Callable[..., Generator[Any, None, None]]
"""Given a model, its loading options, `work` and parts, yields all that `work(engine, part)`
yields for each part, on engines of its own."""


@dataclass(frozen=True)
class Job:
    """One request for each question. A recording keeps all its samples, the rest their answer."""

    options: RequestOptions
    is_recording: bool = False


@dataclass(frozen=True)
class Answer:
    text: str
    sampled_tokens: int


def sampling_of(options: RequestOptions) -> dict[str, Any]:
    """The options that decide what each branch writes. A new one, unused, spoils no recording."""
    changed = options.model_dump(exclude=_PICKING_OPTIONS, exclude_defaults=True)
    return changed | options.model_dump(include=_SAMPLING_OPTIONS)


class _Watched(OutputStream):
    """Puts itself on a queue when it ends."""

    def __init__(self, ended: "SimpleQueue[_Watched]") -> None:
        super().__init__(streamed=False)
        self._ended = ended

    def put(self, event: Chunk | BaseException) -> None:
        super().put(event)
        if isinstance(event, BaseException) or event.result:
            self._ended.put(self)


class ModelRuns:
    """The weights load only if something is missing from the store."""

    def __init__(
        self,
        model: str,
        loading: LoadingOptions,
        store: Store,
        progress: bool,
        spread: Spread | None = None,
    ) -> None:
        self._model, self.loading, self.store, self._progress = model, loading, store, progress
        self._spread = spread
        self._engine: Engine | None = None
        self._identity = describe_checkpoint(model, loading).identity
        if loading.chat_template:
            self._identity.append(digest(loading.chat_template))
        self._session = uuid.uuid4().hex

    def samples(self, item: Item, options: RequestOptions) -> list[Sample]:
        saved = self.store.get(self.key(item, Job(options, is_recording=True)))
        return [Sample(**sample) for sample in saved[: options.best_of]]

    def answer(self, item: Item, options: RequestOptions) -> Answer:
        return Answer(**self.store.get(self.key(item, Job(options))))

    def complete(self, items: Sequence[Item], jobs: Sequence[Job], label: str) -> None:
        """Run what is missing. A question's jobs run in turn, so they share its cached prompt."""
        unique = {item.prompt: item for item in items}.values()
        todo = [(item, [job for job in jobs if self._is_missing(item, job)]) for item in unique]
        if not (work := [(item, missing) for item, missing in todo if missing]):
            return
        if self._spread:
            size = _MOST_QUESTIONS_IN_FLIGHT
            parts = [work[start : start + size] for start in range(0, len(work), size)]
            done = self._spread(self._model, dict(self.loading), _run, parts)
        else:
            done = _run(self.engine(), work)
        left = {item.prompt: (item, list(missing)) for item, missing in work}
        with closing(done), self.bar(label, todo, initial=len(todo) - len(work)) as bar:
            for prompt, saved in done:
                item, missing = left[prompt]
                self.store.put(self.key(item, missing.pop(0)), saved)
                if not missing:
                    bar.update()

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def engine(self, **changes: Any) -> "Engine":
        """The engine, loaded again if its loading options change."""
        from stbon_engine import Engine

        loading = self.loading.model_copy(update=changes)
        if self._engine is None or self._engine.loading != loading:
            self.close()
            self._engine = Engine(self._model, **dict(loading))
        return self._engine

    def _is_missing(self, item: Item, job: Job) -> bool:
        saved = self.store.get(self.key(item, job))
        return saved is None or (job.is_recording and len(saved) < job.options.best_of)

    def key(self, item: Item, job: Job) -> Any:
        settings = sampling_of(job.options)
        if not job.is_recording and job.options.temperature > 0:
            # Nothing says that a function is the same in another run, so it matches only in this.
            settings |= {
                name: f"{self._session} {id(value)}" if callable(value) else value
                for name, value in job.options
                if name in _PICKING_OPTIONS
            }
        return [self._identity, item.prompt, job.is_recording, settings]

    def bar(self, label: str, items: Sequence[Any], initial: int = 0) -> "tqdm[Any]":
        return tqdm(items, label, initial=initial, unit="question", disable=not self._progress)


def _run(
    engine: "Engine", work: Sequence[tuple[Item, list[Job]]]
) -> Generator[tuple[str, Any], None, None]:
    """Yield each job's prompt and what to save. A question's jobs end in their order."""
    waiting, ended = list(reversed(work)), SimpleQueue[_Watched]()
    rows = max(job.options.best_of for _, jobs in work for job in jobs)
    room = min(max(_ROWS_IN_FLIGHT // rows, 1), _MOST_QUESTIONS_IN_FLIGHT)
    running: dict[_Watched, tuple[Item, list[Job], Recorder | None]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < room:
                item, missing = waiting.pop()
                options = seeded(missing[0].options, item)
                recorder = Recorder(options) if missing[0].is_recording else None
                running[output := _Watched(ended)] = item, missing, recorder
                engine.start(output, item.prompt, options, strategy=recorder)
            output = ended.get()
            item, (job, *missing), recorder = running.pop(output)
            result = output.result()
            if recorder:
                read = engine.question(item.prompt, job.options).read
                saved: Any = [vars(sample) for sample in recorder.samples(read)]
            else:
                saved = asdict(Answer(result.text, result.usage.sampled_tokens))
            yield item.prompt, saved
            if missing:
                waiting.append((item, missing))
    except PromptError as error:
        raise EvaluationError(f"{item.where}: {error}") from error
    finally:
        for output in running:
            output.cancel()


def seeded(options: RequestOptions, item: Item) -> RequestOptions:
    """Each question has draws of its own, whatever its place in the file."""
    return options.model_copy(update={"seed": int(digest([options.seed, item.prompt])[:12], 16)})
