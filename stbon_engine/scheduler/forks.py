"""Branches share a sequence for as long as they say the same."""

from collections.abc import Hashable, Iterable

from stbon_engine.cache.manager import CacheManager
from stbon_engine.scheduler.branch import LiveBranch
from stbon_engine.scheduler.request import Request, Sequence


def split(
    cache: CacheManager, request: Request, sequence: Sequence, keys: Iterable[Hashable]
) -> list[Sequence]:
    """One sequence for each distinct key of its branches, in the order of the keys."""
    groups: dict[Hashable, list[LiveBranch]] = {}
    for branch, key in zip(sequence.branches, keys, strict=True):
        groups.setdefault(key, []).append(branch)
    sequence.branches, *others = groups.values()
    forks = [Sequence(cache.fork(sequence.cache), own, sequence.computed) for own in others]
    request.sequences += forks
    return [sequence, *forks]


def split_by_next_token(cache: CacheManager, request: Request) -> None:
    """Afterwards a sequence's branches all take the same row next, or none of them takes one."""
    for sequence in [each for each in request.sequences if len(each.branches) > 1]:
        at = sequence.computed - len(request.prompt)
        keys = [
            (branch.tokens[at], len(branch.tokens) > at + 1) if branch.is_running else None
            for branch in sequence.branches
        ]
        split(cache, request, sequence, keys)


def drop_losers(cache: CacheManager, request: Request) -> None:
    """A branch that has ended keeps its cache only for the prefix cache, in case it wins."""
    wanted = {b for b in request.candidates if cache.shares_prefixes or not b.ended}
    for sequence in request.sequences:
        sequence.branches = [branch for branch in sequence.branches if branch in wanted]
    # One always stays, as the mark of a running request.
    kept = [each for each in request.sequences if each.branches] or request.sequences[:1]
    for sequence in set(request.sequences).difference(kept):
        cache.free(sequence.cache)
    request.sequences = kept
