"""Reads a JSONL or CSV file into rows that remember their line."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stbon_engine.evaluation.errors import EvaluationError

MAX_FILE_BYTES = 256 * 2**20
_SEPARATORS = ",;\t|"
_HEADER_SEARCH_ROWS = 20


@dataclass(frozen=True)
class Row:
    where: str
    """The file and line, for messages."""
    cells: dict[str, Any]
    """By `column_name`."""
    decimal_comma: bool = False
    """Whether the file's separator hints that its numbers are written as 3,5."""


def column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def read_rows(path: Path, header_names: Collection[str]) -> list[Row]:
    """The rows of a file. A table's header is its first row with one of `header_names`."""
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise EvaluationError(f"{path} has {size} bytes; the limit is {MAX_FILE_BYTES}.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise EvaluationError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise EvaluationError(
            f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8 CSV or JSONL."
        ) from None
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip().startswith("{"):
        return list(_json_rows(path, text))
    return list(_table_rows(path, text, header_names))


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another, on one line or several, or one array of them."""
    decoder, gap = json.JSONDecoder(object_pairs_hook=_cells), re.compile(r"[\s,\[\]]*+([^\s,])")
    position, counted, line = 0, 0, 1
    while found := gap.match(text, position):
        start = found.start(1)
        line, counted = line + text.count("\n", counted, start), start
        where = f"{path}, line {line}"
        try:
            cells, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise EvaluationError(
                f"{where}: not valid JSON ({getattr(error, 'msg', error)})."
            ) from None
        if not isinstance(cells, dict):
            raise EvaluationError(f"{where}: expected a JSON object, found {cells!r:.40}.")
        if cells:
            yield Row(where, {column_name(name): value for name, value in cells.items()})


def _cells(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := _repeated([name for name, _ in pairs]):
        raise ValueError(f"the key {repeated!r} appears twice")
    return dict(pairs)


def _repeated(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if name and count > 1), None)


def _table_rows(path: Path, text: str, header_names: Collection[str]) -> Iterator[Row]:
    lines = list(io.StringIO(text))
    start, separator, names = _find_header(path, lines, header_names)
    if repeated := _repeated(names):
        raise EvaluationError(f"{path}, line {start}: the column {repeated!r} appears twice.")
    # A cell can hold a whole document.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {start + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise EvaluationError(f"{where}: badly quoted cell ({error}).") from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(names) :]):
            raise EvaluationError(
                f"{where}: {len(cells)} cells under {len(names)} columns. "
                f"Put quotes around text that contains {separator!r}."
            )
        repeats_header = [column_name(cell) for cell in cells] == names
        if any(cell.strip() for cell in cells) and not repeats_header:
            named = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            yield Row(where, named, decimal_comma=separator == ";")


def _find_header(
    path: Path, lines: list[str], header_names: Collection[str]
) -> tuple[int, str, list[str]]:
    """The header's line number, the separator and the column names."""
    headers = []
    for number, line in enumerate(lines[:_HEADER_SEARCH_ROWS], start=1):
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True))
            names = [column_name(cell) for cell in cells]
            if known := len(set(names) & set(header_names)):
                headers.append((known, number, separator, names))
    if not headers:
        raise EvaluationError(
            f"{path} has no header row with one of these columns: {', '.join(header_names)}."
        )
    # A title such as "Question" may stand above the header, which names more known columns.
    return max(headers, key=lambda header: header[0])[1:]
