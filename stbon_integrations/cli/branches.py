"""Draw how an answer was picked."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from stbon_engine import Engine, Result

_LEAD_IN = 3
_SHOWN_TOKENS = 24


def show_branches(result: Result, engine: Engine) -> None:
    trace, usage = result.trace, result.usage
    console = Console(markup=False, highlight=False, emoji=False)

    def text(tokens: Sequence[int]) -> str:
        # repr keeps the model's line breaks and terminal escapes as plain text.
        return repr(engine.tokenizer.decode(list(tokens)))[1:-1]

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column in ("Branch", "Votes", "Alone at", "Tokens"):
        table.add_column(column, justify="right")
    table.add_column("Text, from where it leaves the others")
    for index, tokens in enumerate(trace.branches):
        rivals = trace.branches[:index] + trace.branches[index + 1 :]
        shared = max((_shared_length(tokens, rival) for rival in rivals), default=0)
        start, end = max(shared - _LEAD_IN, 0), shared + _SHOWN_TOKENS
        won = index == trace.winner
        table.add_row(
            f"{'* ' if won else ''}{index}",
            str(trace.votes.count(index)),
            str(shared + 1) if shared < len(tokens) else "never",
            str(len(tokens)),
            Text.assemble(
                (("..." if start else "") + text(tokens[start:shared]), "dim"),
                text(tokens[shared:end]) + ("..." if end < len(tokens) else ""),
            ),
            style="bold green" if won else None,
        )
    console.print(table)

    if trace.split_step is not None:
        console.print(f"Split at step {trace.split_step}. Votes:", *trace.votes)
    count = len(trace.branches)
    whole = count * usage.completion_tokens
    saved = max(whole - usage.sampled_tokens, 0)
    console.print(
        f"Branch {trace.winner} won. {usage.sampled_tokens} tokens were sampled; {count} whole "
        f"answers of this length are {whole}, so {saved} ({saved / whole:.0%}) were saved."
    )


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((at for at, (a, b) in enumerate(pairs) if a != b), len(pairs))
