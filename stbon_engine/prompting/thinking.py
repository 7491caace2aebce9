"""Whether a model thinks, and how many of a reply's tokens it may spend on it."""

from stbon_engine.options import DecodingOptions
from stbon_engine.parsing.formats import THINKING_FORMATS, ThinkingFormat

DEFAULT_THINKING_TOKENS = 2048
_ANSWER_TOKENS: int = DecodingOptions.model_fields["max_tokens"].default


def find_thinking(known_text: str) -> ThinkingFormat | None:
    """The format whose markers a model's template or vocabulary has."""
    for thinking in THINKING_FORMATS:
        # Where thinking is a message, its end is that of any message, and tells nothing.
        markers = [thinking.open.strip()] + ([] if thinking.resume else [thinking.close])
        if any(marker in known_text for marker in markers):
            return thinking
    return None


def closing_text(thinking: ThinkingFormat, may_call: bool) -> str:
    """It goes as far into the answer as is certain, so that no second block can open."""
    header = "" if may_call else "".join(thinking.answer_header)
    return f"\n{thinking.close}{thinking.resume}{header}"


def thinking_tokens(budget: int | None, limit: int, closing: int) -> int:
    """The answer keeps a third of the limit, or all that it would have had with no thinking."""
    near_limit = max(limit - min(limit // 3, _ANSWER_TOKENS) - closing, 0)
    return near_limit if budget is None else min(budget, near_limit)
