"""ST-BoN recomputed naively, with plain transformers and none of the engine's code."""

import hashlib
import itertools
from collections import Counter

import torch


@torch.inference_mode()
def forward(model, tokens):
    """Logits [positions, vocabulary] and hidden states [layers + 1, positions, width]."""
    output = model(
        torch.tensor([tokens], device=model.device), output_hidden_states=True, use_cache=False
    )
    return output.logits[0], torch.cat(output.hidden_states)


def greedy(model, tokens, count, **settings):
    ids = torch.tensor([tokens], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, **settings
    )
    return output[0, len(tokens) :].tolist()


def feature(means):
    def distance(a, b):
        return (a - b).norm()

    def angle(a, b):
        return (a @ b / (a.norm() * b.norm())).clamp(-1, 1).acos()

    first, last = means[0], means[-1]
    terms = [
        distance(a, b) / distance(first, last) - angle(a, b) / angle(first, last)
        for a, b in itertools.pairwise(means)
    ]
    return float(sum(terms) / len(terms))


def st_bon(model, prompt, branches, ended, window=20, cap=128):
    """The split step, each vote's features, the votes and the winner, for these branches.

    `ended` holds the indexes of the branches that reached their end.
    """
    everyone = range(len(branches))
    states, logprobs = [], []
    for tokens in branches:
        logits, hidden = forward(model, prompt + tokens[:-1])
        states.append(hidden[:, len(prompt) - 1 :].double())
        logprobs.append(logits[len(prompt) - 1 :].log_softmax(-1)[range(len(tokens)), tokens])

    def over(t):
        return [i in ended and len(branches[i]) <= t for i in everyone]

    def pick(costs, t):
        tied = [i for i in everyone if costs[i] <= min(costs) * (1 + 1e-4) + 1e-11]
        best = max(float(logprobs[i][:t].mean()) for i in tied)
        return min(i for i in tied if float(logprobs[i][:t].mean()) > best - 1e-5)

    split = next(
        t
        for t in itertools.count(1)
        if t == cap or any(over(t)) or len({tuple(b[:t]) for b in branches}) == len(branches)
    )
    features, votes = [], []
    for t in range(split, split + window + 1):
        values = [feature(states[i][:, :t].mean(dim=1)) for i in everyone]
        features.append(values)
        votes.append(pick([sum((a - b) ** 2 for b in values) for a in values], t))
        if all(over(t)):
            break
    counts = Counter(votes)
    return split, features, votes, pick([len(votes) - counts[i] for i in everyone], t)


def assert_is_st_bon(model, result, eos_ids=(2,), max_tokens=None, **settings):
    trace = result.trace
    ended = {i for i, b in enumerate(trace.branches) if b[-1] in eos_ids or len(b) == max_tokens}
    split, features, votes, winner = st_bon(
        model, result.prompt_token_ids, trace.branches, ended, **settings
    )
    assert trace.split_step == split
    torch.testing.assert_close(trace.features, features, atol=1e-4, rtol=0)
    assert (trace.votes, trace.winner) == (votes, winner)
    assert result.token_ids == trace.branches[winner]
    for index, tokens in enumerate(trace.branches):
        if index != winner and index not in ended:
            assert len(tokens) == split + len(votes) - 1


TIE = 2e-5
"""How near a draw must be to the border between two tokens for float32's rounding to decide it."""


def is_tie(model, tokens, choices, chance, temperature=0.7, top_k=20, top_p=0.95, penalty=1.0):
    """Whether logits that differ only by rounding can draw each of `choices` after `tokens`."""
    logits = forward(model, tokens)[0][-1].double().cpu()
    seen = logits[tokens]
    logits[tokens] = torch.where(seen < 0, seen * penalty, seen / penalty)
    noise = torch.randn(200, len(logits), generator=torch.Generator().manual_seed(0))
    drawn = set()
    for nudged in logits + TIE * noise:
        scores, ranked = nudged.topk(top_k if temperature else 1)
        running = (scores / (temperature or 1)).softmax(0).cumsum(0)
        nucleus = running[: int((running < top_p).sum()) + 1]
        drawn.add(int(ranked[min(int((nucleus <= chance * nucleus[-1]).sum()), len(nucleus) - 1)]))
    return drawn >= set(choices)


def assert_same_tokens(model, prompt, ours, theirs, seed, branch, **settings):
    """They agree as far as the shorter goes, or first differ at a proven tie. Says which."""
    for at, choices in enumerate(zip(ours, theirs, strict=False)):
        if choices[0] != choices[1]:
            digest = hashlib.blake2b(f"{seed} {branch} {at}".encode(), digest_size=3).digest()
            chance = int.from_bytes(digest) / 2**24
            assert is_tie(model, prompt + ours[:at], choices, chance, **settings), (at, choices)
            return False
    return True


def assert_same_samples(model, ours, theirs, *, seed, **options):
    """Two seeded results are the same, unless a draw in them is a proven tie."""
    settings = {name: options[name] for name in ("temperature", "top_k") if name in options}
    settings["penalty"] = options.get("repetition_penalty", 1.0)
    pairs = enumerate(zip(ours.trace.branches, theirs.trace.branches, strict=True))
    same = [
        assert_same_tokens(model, ours.prompt_token_ids, *pair, seed, branch, **settings)
        for branch, pair in pairs
    ]
    if all(same):
        assert (ours.text, ours.trace.branches) == (theirs.text, theirs.trace.branches)
        assert ours.trace.votes == theirs.trace.votes
