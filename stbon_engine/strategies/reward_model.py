"""A Hugging Face model that gives an answer one score."""

import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from stbon_engine.errors import ContextWindowError, ModelLoadError

_loading = threading.Lock()


class RewardModel:
    """A sequence classifier with one output. Pass it as `reward=` to choose its device."""

    def __init__(self, model_id: str, *, device: str | None = None, **loading: Any) -> None:
        """`loading` goes to transformers' `from_pretrained`."""
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        loading = {"trust_remote_code": False, "use_safetensors": True} | loading
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(model_id, **loading)
            model, info = AutoModelForSequenceClassification.from_pretrained(
                model_id, output_loading_info=True, **loading
            )
        except (OSError, ValueError) as error:
            raise ModelLoadError(f"Cannot load the reward model {model_id!r}: {error}") from error
        if info["missing_keys"] or model.config.num_labels != 1:
            raise ModelLoadError(
                f"{model_id!r} is not a reward model: it has no trained head with one output."
            )
        self._model = model.to(device).eval()
        positions = getattr(model.config, "max_position_embeddings", None)
        self._limit = min(filter(None, [self._tokenizer.model_max_length, positions]))
        # The tokenizer keeps its truncation setting as state.
        self._lock = threading.Lock()
        self.weight_bytes: int = model.get_memory_footprint()

    def __call__(self, prompt: str | Sequence[Mapping[str, Any]], answer: str) -> float:
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        with self._lock, torch.inference_mode():
            inputs = self._chat(turns, answer) if self._is_chat else self._pair(turns, answer)
            return self._model(**inputs.to(self._model.device)).logits.item()

    @property
    def _is_chat(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def _chat(self, turns: Sequence[Mapping[str, Any]], answer: str) -> Any:
        turns = [*turns, {"role": "assistant", "content": answer}]
        inputs = self._tokenizer.apply_chat_template(
            [{**turn, "content": self._plain(turn.get("content") or "")} for turn in turns],
            return_dict=True,
            return_tensors="pt",
        )
        if (length := inputs["input_ids"].shape[1]) > self._limit:
            raise ContextWindowError(
                f"The prompt and answer have {length} tokens; the reward model reads {self._limit}."
            )
        return inputs

    def _pair(self, turns: Sequence[Mapping[str, Any]], answer: str) -> Any:
        """An encoder reads few tokens, and is trained on pairs that are cut to fit."""
        question = "\n\n".join(str(turn.get("content") or "") for turn in turns)
        return self._tokenizer(
            [self._plain(question)],
            [self._plain(answer)],
            truncation=True,
            max_length=self._limit,
            return_tensors="pt",
        )

    def _plain(self, content: Any) -> Any:
        """Break up control tokens, so that an answer cannot forge a turn that praises it."""
        if isinstance(content, str):
            for token in self._tokenizer.added_tokens_decoder.values():
                if token.special:
                    name = token.content
                    content = content.replace(name, f"{name[0]} {name[1:]}")
        return content


def load_reward_model(model_id: str) -> RewardModel:
    """The model, loaded once. Only the latest two stay in memory."""
    with _loading:
        return _load(model_id)


_load = lru_cache(maxsize=2)(RewardModel)
