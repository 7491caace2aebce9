"""The engine and its peers on `generate`, all with the same sampling settings."""

import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, StoppingCriteria

from benchmarks.measuring import Contender, Run, clock, timed
from stbon_engine import DecodingOptions, Engine
from stbon_engine.model.loading import eos_ids
from stbon_engine.rows import Rows
from stbon_engine.runners.probe import run_step
from stbon_engine.sampling.features import chain_of_embedding
from stbon_engine.strategies.st_bon import distances

DEFAULTS = DecodingOptions()
PAPER = DEFAULTS.model_dump(include={"temperature", "top_k", "top_p", "repetition_penalty"})
SAMPLING = {"do_sample": True, **PAPER}


def stbon(engine: Engine, **options: Any) -> Contender:
    def answer(prompt: str, max_tokens: int, seed: int) -> Run:
        stream = engine.stream(prompt, max_tokens=max_tokens, seed=seed, **PAPER | options)
        chunks, first, end = timed(stream)
        assert chunks[-1].result is not None
        return Run(chunks[-1].result.usage.completion_tokens, end, first)

    return answer


def all_logits(engine: Engine, tokens: list[int]) -> Tensor:
    with engine.paused() as loop:
        runner, cache = loop.runner, loop.runner.cache.new(len(tokens))
        output = run_step(runner, [[Rows(cache, tokens, 0, outputs=len(tokens))]])
        runner.cache.free(cache)
        return runner.logits(output.states)


class Transformers:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model: Any = model
        self.tokenizer: Any = tokenizer
        self._eos = torch.tensor(sorted(eos_ids(model, tokenizer)), device=model.device).long()

    def render(self, prompt: str) -> str:
        if not self.tokenizer.chat_template:
            return prompt
        turn = [{"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)

    def encode(self, prompt: str) -> Tensor:
        ids = self.tokenizer.encode(self.render(prompt), add_special_tokens=False)
        return torch.tensor([ids], device=self.model.device)

    def samples(self, count: int = 1, **settings: Any) -> Contender:
        """One plain sample, or full best-of-N before any pick is made."""

        def answer(prompt: str, max_tokens: int, seed: int) -> Run:
            torch.manual_seed(seed)
            start, first = clock(self.model.device), _FirstToken()
            ids = self.encode(prompt)
            output = self._generate(ids, max_tokens, count, streamer=first, **settings)
            end = clock(self.model.device) - start
            length = self._lengths(output[:, ids.shape[1] :]).float().mean().item()
            return Run(length, end, first.time - start if count == 1 else end, first.time - start)

        return answer

    def plain_st_bon(self, count: int) -> Contender:
        """Sample N with hidden states until the vote is over, then generate from the winner."""

        def answer(prompt: str, max_tokens: int, seed: int) -> Run:
            torch.manual_seed(seed)
            start, first = clock(self.model.device), _FirstToken()
            ids = self.encode(prompt)
            race = _UntilVoteEnds(ids.shape[1], self._eos)
            output = self._generate(
                ids,
                max_tokens,
                count,
                streamer=first,
                stopping_criteria=[race],
                output_hidden_states=True,
                return_dict_in_generate=True,
            )
            lengths = self._lengths(output.sequences[:, ids.shape[1] :])
            winner = _vote(output.hidden_states, lengths, race.split_step)
            best = output.sequences[winner, None, : ids.shape[1] + int(lengths[winner])]
            del output
            picked = clock(self.model.device) - start
            left = max_tokens - int(lengths[winner])
            if left and best[0, -1] not in self._eos:
                best = self._generate(best, left, 1)
            end = clock(self.model.device) - start
            return Run(best.shape[1] - ids.shape[1], end, picked, first.time - start)

        return answer

    def _generate(self, ids: Tensor, max_tokens: int, count: int, **settings: Any) -> Any:
        return self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_tokens,
            num_return_sequences=count,
            **SAMPLING,
            **settings,
        )

    def _lengths(self, answers: Tensor) -> Tensor:
        ends = torch.isin(answers, self._eos).int()
        return (ends.cumsum(dim=1) - ends == 0).sum(dim=1)


class _FirstToken:
    """A streamer. `generate` hands it the prompt and then each step's tokens."""

    def __init__(self) -> None:
        self.time, self._calls = 0.0, 0

    def put(self, _: Tensor) -> None:
        self._calls += 1
        if self._calls == 2:
            self.time = time.perf_counter()

    def end(self) -> None:
        pass


class _UntilVoteEnds(StoppingCriteria):
    def __init__(self, prompt_length: int, eos: Tensor) -> None:
        self._prompt_length, self._eos = prompt_length, eos
        self.split_step: int | None = None

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        answers = input_ids[:, self._prompt_length :]
        count, length = answers.shape
        if self.split_step is None and (
            length == DEFAULTS.max_split_step
            or torch.isin(answers[:, -1], self._eos).any()
            or len(set(map(tuple, answers.tolist()))) == count
        ):
            self.split_step = length
        over = self.split_step is not None and length == self.split_step + int(DEFAULTS.window)
        return torch.full((count,), over, device=input_ids.device)


def _vote(steps: tuple[tuple[Tensor, ...], ...], lengths: Tensor, split_step: int | None) -> int:
    sums, votes = torch.zeros((), device=lengths.device), []
    for length, levels in enumerate(steps, start=1):
        states = torch.stack([level[:, -1] for level in levels]).float()
        sums = sums + states * (lengths >= length)[:, None]
        if length >= (split_step or len(steps)):
            scores = distances(chain_of_embedding(sums).tolist())
            votes.append(scores.index(min(scores)))
    return Counter(votes).most_common(1)[0][0]
