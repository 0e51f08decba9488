"""The rows of JSON, CSV and text files, from Python objects to batches."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packprep.corpus.columns import text_columns
from packprep.corpus.text import LONG_LINE, OR_SKIP, encoding_fault
from packprep.errors import CorpusError
from packprep.ragged import bounds_of
from packprep.scan_config import ScanConfig
from packprep.store.samples import (
    KEPT,
    OPTIONAL,
    PACKED,
    TOKENS,
    RawRows,
    choose_columns,
    folded,
    mask_prefix,
    missing,
    unequal,
)

BATCH_CHARACTERS = 2**21
BATCH_ROWS = 4096

_VOTERS = 100  # rows that settle a file's columns when bad rows are skipped
_PATIENCE = 10_000  # rows without usable columns, after which the fault is the file's

Cell = Callable[[str, Any], Any]  # from a column's name and a row's value to a list of numbers


class Record(NamedTuple):
    line: int
    text: str  # as the file has it
    row: dict[str, Any] | str  # or why it is not one


@dataclass(frozen=True)
class TextRows:
    """A batch to tokenize. `rows` lacks those that have a fault; the other fields count them."""

    rows: list[dict[str, Any]]
    faults: dict[int, str]
    lines: Sequence[int] = ()


@dataclass(frozen=True)
class Layout:
    """The columns of a file of token ids, as one of its first rows has them."""

    names: dict[str, str]  # by role
    absent: list[str]  # they would matter, so they must not go unseen in later rows
    line: int
    row: dict[str, Any]


def as_it_is(name: str, value: Any) -> Any:
    return value


def find_layout(records: Iterable[Record], path: Path, settings: ScanConfig) -> Layout | None:
    """The first row decides. If bad rows are skipped it may be one, so the first rows vote."""
    skip = settings.on_error == "skip"
    verdicts: dict[tuple[Any, ...], Layout | CorpusError | None] = {}
    votes: Counter[tuple[Any, ...]] = Counter()
    refused = 0
    for line, _, row in records:
        if isinstance(row, str):
            if not skip:
                raise CorpusError(f"{path}, line {line}: {row}{OR_SKIP}")
            continue
        kind = tuple((name, value is None) for name, value in row.items())
        if kind not in verdicts:
            try:
                verdicts[kind] = layout_of(row, line, path, settings)
            except CorpusError as error:
                verdicts[kind] = error
        if isinstance(verdict := verdicts[kind], CorpusError):
            refused += 1
        else:
            votes[tuple(verdict.names) if verdict else ()] += 1
        if not skip or votes.total() == _VOTERS or refused == _PATIENCE:
            break
    for roles, _ in votes.most_common(1):
        layouts = (own for own in verdicts.values() if isinstance(own, Layout))
        return next((own for own in layouts if tuple(own.names) == roles), None)
    for verdict in verdicts.values():
        if isinstance(verdict, CorpusError):
            raise verdict
    kept = {KEPT + name: name for name in settings.keep_columns}
    return Layout({TOKENS: TOKENS} | kept, [], 0, {})  # no row can be read


def read_records(
    records: Iterable[Record], layout: Layout | None, cell: Cell = as_it_is
) -> Iterator[RawRows | TextRows]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record.text)
        # The rest of a long line is not yet read, and need not be if the scan stops at it.
        if size >= BATCH_CHARACTERS or len(batch) == BATCH_ROWS or record.text == LONG_LINE:
            yield token_rows(batch, layout, cell) if layout else _text_rows(batch)
            batch, size = [], 0
    if batch:
        yield token_rows(batch, layout, cell) if layout else _text_rows(batch)


def token_rows(records: Iterable[Record], layout: Layout, cell: Cell = as_it_is) -> RawRows:
    parts = {role: [np.empty(0)] for role in layout.names}
    sizes, lines, faults = [], [], {}
    for number, (line, _, row) in enumerate(records):
        lines.append(line)
        columns = row if isinstance(row, str) else _columns(row, layout, cell)
        if isinstance(columns, str):
            faults[number] = columns
            sizes.append(0)
            continue
        for role, values in columns.items():
            parts[role].append(values)
        sizes.append(len(columns[TOKENS]))
    flat = {role: np.concatenate(own) for role, own in parts.items()}
    return RawRows(flat, bounds_of(np.array(sizes, np.int64)), faults, lines)


def _text_rows(records: list[Record]) -> TextRows:
    rows, faults = [], {}
    for number, (_, text, row) in enumerate(records):
        if isinstance(row, str):
            faults[number] = row
        elif fault := encoding_fault(text):
            faults[number] = fault
        else:
            rows.append(row)
    return TextRows(rows, faults, [record.line for record in records])


def layout_of(
    row: dict[str, Any], line: int, path: Path, settings: ScanConfig, cell: Cell = as_it_is
) -> Layout | None:
    """None if rows like this one are text or chat."""
    place = f"{path}, line {line}"
    if settings.tokenizer:
        listed = {key: own for key, own in row.items() if type(own) is not str or own[:1] == "["}
        numeric = [key for key, own in listed.items() if _is_numeric(cell(key, own))]
        if text_columns(list(row), numeric, settings, place):
            return None
    present = [key for key, value in row.items() if value is not None]
    # A first row without its tokens is a bad row, not a file without the column.
    wanted = folded(settings.column or TOKENS)
    if settings.column or "tokens" not in map(folded, present):
        present += [key for key in row if folded(key) == wanted and key not in present]
    names = choose_columns(present, settings, place)
    prefix = mask_prefix(names[TOKENS])
    absent = [*(prefix + role for role in OPTIONAL if role not in names), *PACKED]
    absent = [key for key in absent if folded(key) not in map(folded, present)]
    return Layout(names, absent, line, row)


def _is_numeric(value: object) -> bool:
    return type(value) is list and all(type(item) in (int, float) for item in value[:1])


def _columns(row: dict[str, Any], layout: Layout, cell: Cell) -> dict[str, np.ndarray] | str:
    """A row's values by role, or its fault."""
    loose = {folded(key): value for key, value in row.items()}
    columns: dict[str, np.ndarray] = {}
    for role, key in layout.names.items():
        value = cell(key, row[key] if key in row else loose.get(folded(key)))
        if value is None:
            return missing(role)
        numbers = _numbers(value, key, flags=role != TOKENS)
        if isinstance(numbers, str):
            return numbers
        columns[role] = numbers
        if len(numbers) != len(columns[TOKENS]):
            return unequal(role, len(numbers), len(columns[TOKENS]))
    for key in layout.absent:
        if cell(key, loose.get(folded(key))) is not None:
            return (
                f"it has {key}, and line {layout.line} does not. Give every row of the file a "
                "value, or keep the two kinds of row in separate files."
            )
    return columns


def _numbers(value: object, key: str, flags: bool) -> np.ndarray | str:
    allowed = {int, float, bool} if flags else {int, float}
    if type(value) is list:
        if set(map(type, value)) <= allowed:
            with suppress(OverflowError):
                return np.array(value, np.float64)
            return f"{key} has a number that is far too large. Correct it."
        value = next(item for item in value if type(item) not in allowed)
    if value is None:
        return f"{key} has a null among its values. Correct the row."
    other = ", name other token ids with --column, or pass --tokenizer for text or chat"
    return (
        f"{key} must be a list with one number per token, but has {json.dumps(value)[:40]}. "
        f"Correct the row{'' if flags else other}."
    )
