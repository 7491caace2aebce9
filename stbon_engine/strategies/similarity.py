"""How alike texts are, by ROUGE-L."""

import re
from collections.abc import Sequence
from itertools import combinations

from rapidfuzz.distance import Indel

# Scripts that put no spaces between words are compared by character.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# \w leaves out combining marks, and with them the vowels of Indic scripts.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[{_MARKS}])+")


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def rouge_l_table(texts: Sequence[str]) -> list[list[float]]:
    """For each text, its ROUGE-L F1 with each of the others."""
    split = [words(text) for text in texts]
    table: list[list[float]] = [[] for _ in texts]
    for first, second in combinations(range(len(texts)), 2):
        # 2 LCS / (m + n), which is what the F1 of ROUGE-L comes to.
        similarity = Indel.normalized_similarity(split[first], split[second])
        table[first].append(similarity)
        table[second].append(similarity)
    return table
