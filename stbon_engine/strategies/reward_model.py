"""A Hugging Face model that gives an answer one score."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Self

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from stbon_engine.errors import ContextWindowError, ModelLoadError
from stbon_engine.model.checkpoint import hub_arguments
from stbon_engine.model.loading import check_no_pickle, load_errors
from stbon_engine.options import LoadingOptions, parse_options
from stbon_engine.prompting.messages import Turn, map_strings, read_messages

_loading = threading.Lock()


class RewardModel:
    """A sequence classifier with one output. Pass it as `reward=` to choose its device."""

    def __init__(self, model_id: str, *, device: str | None = None, **loading: Any) -> None:
        """`loading` goes to transformers' `from_pretrained`."""
        public = {name: value for name, value in loading.items() if name != "token"}
        self._load_again = partial(RewardModel, model_id, device=device, **public)
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        if isinstance(token := loading.get("token"), str):
            loading = hub_arguments(parse_options(LoadingOptions, {"token": token})) | public
        loading = {"trust_remote_code": False, "use_safetensors": True} | loading
        with load_errors(model_id, "the reward model "):
            if loading["use_safetensors"]:
                config = AutoConfig.from_pretrained(model_id, **loading)
                check_no_pickle(config, unless="use_safetensors=False")
            self._tokenizer: Any = AutoTokenizer.from_pretrained(model_id, **loading)
            model, info = AutoModelForSequenceClassification.from_pretrained(
                model_id, output_loading_info=True, **loading
            )
        if info["missing_keys"] or model.config.num_labels != 1:
            raise ModelLoadError(
                f"{model_id!r} is not a reward model: it has no trained head with one output."
            )
        self._model = model.to(device).eval()
        positions = getattr(model.config, "max_position_embeddings", None)
        self._limit = min(filter(None, [self._tokenizer.model_max_length, positions]))
        added = self._tokenizer.added_tokens_decoder.values()
        # Some families' turn markers are added tokens that are not marked as special.
        self._control_tokens = [t.content for t in added if t.special or t.content[0] in "<["]
        # The tokenizer keeps its truncation setting as state.
        self._lock = threading.Lock()
        self.weight_bytes: int = model.get_memory_footprint()

    def __call__(self, prompt: str | Sequence[Mapping[str, Any]], answer: str) -> float:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        turns = read_messages([*turns, {"role": "assistant", "content": answer}])
        turns = map_strings(turns, self._plain)
        with self._lock, torch.inference_mode():
            inputs = self._chat(turns) if self._is_chat else self._pair(turns)
            return self._model(**inputs.to(self._model.device)).logits.item()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[[], "RewardModel"], tuple[()]]:
        """As an engine, it is pickled as the way to load it, less the hub token."""
        return self._load_again, ()

    @property
    def _is_chat(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def _chat(self, turns: list[Turn]) -> Any:
        inputs = self._tokenizer.apply_chat_template(turns, return_dict=True, return_tensors="pt")
        if (length := inputs["input_ids"].shape[1]) > self._limit:
            raise ContextWindowError(
                f"The prompt and answer have {length} tokens; the reward model reads {self._limit}."
            )
        return inputs

    def _pair(self, turns: list[Turn]) -> Any:
        """An encoder reads few tokens, and is trained on pairs that are cut to fit."""
        *question, answer = (turn["content"] for turn in turns)
        return self._tokenizer(
            ["\n\n".join(question)],
            [answer],
            truncation=True,
            max_length=self._limit,
            return_tensors="pt",
        )

    def _plain(self, text: str) -> str:
        """Break up control tokens, so that an answer cannot forge a turn that praises it."""
        for name in self._control_tokens:
            text = text.replace(name, f"{name[0]} {name[1:]}")
        return text


def load_reward_model(model_id: str) -> RewardModel:
    """The model, loaded once. Only the latest two stay in memory."""
    with _loading:
        return _load(model_id)


_load = lru_cache(maxsize=2)(RewardModel)
