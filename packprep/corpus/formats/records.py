"""The rows of JSON, CSV and text files, from Python objects to batches."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from packprep.corpus.formats.columns import text_columns
from packprep.corpus.formats.id_bundles import BundleRows, Sides, find_sides, require_key
from packprep.corpus.formats.side_columns import (
    SideColumns,
    Use,
    row_weight,
    unread_masks,
    with_verdicts,
)
from packprep.corpus.reading import Reading
from packprep.corpus.samples import (
    KEPT,
    OPTIONAL,
    PACKED,
    TOKENS,
    RawRows,
    choose_columns,
    mask_prefix,
    missing,
    unequal,
)
from packprep.corpus.text.cells import BadRow
from packprep.errors import CorpusError
from packprep.ragged import bounds_of
from packprep.settings.scan_config import ScanConfig, folded
from packprep.storage.text import LONG_LINE, OR_SKIP, encoding_fault

# A batch ends at either. That is enough for the tokenizer's threads, and takes little memory.
BATCH_CHARACTERS = 2**21
BATCH_ROWS = 4096

_VOTERS = 100  # rows that settle a file's columns when bad rows are skipped
_PATIENCE = 10_000  # rows without usable columns, after which the fault is the file's
_FLAG_TYPES = {int, float, bool}
_SWITCHES = "true", "false"

# From a column's name and a row's value to a list of numbers, in a format that writes it as text.
CellParser = Callable[[str, Any], Any]


class Record(NamedTuple):
    line: int
    text: str  # as the file has it
    row: dict[str, Any] | str  # or why it is not one


@dataclass(frozen=True)
class TextRows:
    """A batch to tokenize."""

    rows: list[dict[str, Any] | str]  # each row, or why it is not one
    lines: Sequence[int] = ()
    reading: Reading | None = None  # of the columns that were not read

    @property
    def faults(self) -> dict[int, str]:
        return {number: row for number, row in enumerate(self.rows) if isinstance(row, str)}


Batch = RawRows | BundleRows | TextRows
Batches = Iterator[Batch]  # what the reader of any format gives


def _as_it_is(name: str, value: Any) -> Any:
    return value


@dataclass(frozen=True)
class TokenColumns:
    """The columns of a file of token ids, as one of its first rows has them."""

    names: dict[str, str]  # by role
    absent: list[str]  # they would matter, so they must not go unseen in later rows
    line: int  # of that row
    item_types: dict[str, type]  # of each list's first value
    sides: SideColumns
    parse: CellParser = _as_it_is


@dataclass(frozen=True)
class BundleColumns:
    """The same for a file of bundles."""

    sides: Sides
    by_side: list[TokenColumns]

    @property
    def names(self) -> dict[str, str]:
        views = zip(self.sides.all, self.by_side, strict=True)
        return {f"{side}/{role}": n for side, view in views for role, n in view.names.items()}


IdColumns = TokenColumns | BundleColumns


def find_token_columns(
    records: Iterable[Record], path: Path, settings: ScanConfig
) -> IdColumns | None:
    """None if the file's rows are text or chat.

    The first row decides. If bad rows are skipped it may be one, so the first rows vote.
    """
    skip = settings.on_error == "skip"
    verdicts: dict[tuple[Any, ...], IdColumns | CorpusError | None] = {}  # by a row's keys
    candidates: dict[tuple[str, ...], IdColumns | None] = {}  # by their roles
    votes: Counter[tuple[str, ...]] = Counter()
    refusals = []
    for line, _, row in records:
        if isinstance(row, str):
            if not skip:
                raise CorpusError(f"{path}, line {line}: {row}{OR_SKIP}")
            continue
        keys = tuple((name, value is None) for name, value in row.items())
        if keys not in verdicts:
            try:
                verdicts[keys] = token_columns_of(row, line, path, settings)
            except CorpusError as error:
                verdicts[keys] = error
        verdict = verdicts[keys]
        if isinstance(verdict, CorpusError):
            refusals.append(verdict)
        else:
            roles = tuple(verdict.names) if verdict else ()
            candidates.setdefault(roles, verdict)
            votes[roles] += 1
        if not skip or votes.total() == _VOTERS or len(refusals) == _PATIENCE:
            break
    if votes:
        return candidates[max(votes, key=lambda roles: votes[roles])]
    if refusals:
        raise refusals[0]
    names = {TOKENS: TOKENS} | {KEPT + name: name for name in settings.keep_columns}
    return TokenColumns(names, [], 0, {}, SideColumns(names, [], settings))  # no row can be read


def token_columns_of(
    row: dict[str, Any], line: int, path: Path, settings: ScanConfig, parse: CellParser = _as_it_is
) -> IdColumns | None:
    """None if rows like this one are text or chat."""
    place = f"{path}, line {line}"
    if text_columns(list(row), _lists_in(row, parse), settings, place):
        return None
    words = {key: folded(value) for key, value in row.items() if isinstance(value, bool | str)}
    sides = find_sides(list(row), [key for key in words if words[key] in _SWITCHES], settings)
    if sides is None:
        return _flat_columns(row, line, place, settings, parse)
    require_key(sides, row, place)
    by_side = [
        _flat_columns(_seen_by(side, row, sides), line, place, sides.settings_for(side), parse)
        for side in sides.all
    ]
    return BundleColumns(sides, by_side)


def _seen_by(side: str | None, row: dict[str, Any], sides: Sides) -> dict[str, Any]:
    return {plain: row[name] for name, plain in sides.view(row, side).items()}


def _flat_columns(
    row: dict[str, Any], line: int, place: str, settings: ScanConfig, parse: CellParser
) -> TokenColumns:
    lists = _lists_in(row, parse)
    present = [key for key, value in row.items() if value is not None]
    # A first row without its tokens is a bad row, not a file without the column.
    wanted = folded(settings.column or TOKENS)
    if settings.column or "tokens" not in map(folded, present):
        present += [key for key in row if folded(key) == wanted and key not in present]
    names = choose_columns(present, settings, place)
    with suppress(BadRow):
        tokens = parse(names[TOKENS], row[names[TOKENS]])
        if isinstance(tokens, list):
            lists = _lists_in(row, parse, len(tokens))
    names |= SideColumns(names, present, settings).masks(lists)
    prefix = mask_prefix(names[TOKENS])
    absent = [*(prefix + role for role in OPTIONAL if role not in names), *PACKED]
    accounted_for = {*map(folded, present), *settings.ignored}
    absent = [key for key in absent if folded(key) not in accounted_for]
    types = {key: type(values[0]) for key, values in lists.items() if values}
    return TokenColumns(names, absent, line, types, SideColumns(names, present, settings), parse)


def read_records(records: Iterable[Record], columns: IdColumns | None) -> Batches:
    """Batches of token ids, or without `columns` of text."""
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record.text)
        # The rest of a long line is not yet read, and need not be if the scan stops at it.
        if size >= BATCH_CHARACTERS or len(batch) == BATCH_ROWS or record.text == LONG_LINE:
            yield as_batch(batch, columns)
            batch = []
            size = 0
    if batch:
        yield as_batch(batch, columns)


def as_batch(records: list[Record], columns: IdColumns | None) -> Batch:
    if isinstance(columns, BundleColumns):
        return bundle_rows(records, columns)
    return token_rows(records, columns) if columns else _text_rows(records)


def bundle_rows(records: Sequence[Record], columns: BundleColumns) -> BundleRows:
    sides = columns.sides
    raws = []
    for side, view in zip(sides.all, columns.by_side, strict=True):
        seen = [
            Record(line, text, row if isinstance(row, str) else _seen_by(side, row, sides))
            for line, text, row in records
        ]
        raws.append(token_rows(seen, view))
    return with_notes(sides, raws, [record.row for record in records])


def with_notes(sides: Sides, raws: list[RawRows], rows: list[dict[str, Any] | str]) -> BundleRows:
    names = {name for row in rows if not isinstance(row, str) for name in row}
    wanted = sorted(filter(sides.is_note, names))
    if not wanted and not sides.settings.bundle_by:
        return BundleRows(sides, raws, None, sorted(names))
    notes = [row if isinstance(row, str) else {n: row.get(n) for n in wanted} for row in rows]
    return BundleRows(sides, raws, list(notes), sorted(names))


def token_rows(records: Sequence[Record], columns: TokenColumns) -> RawRows:
    """Join the rows' lists into one flat array for each role. A bad row stays empty."""
    parts = {role: [np.empty(0)] for role in columns.names}
    sizes = np.zeros(len(records), np.int64)
    faults = {}
    weights = np.ones(len(records))
    keys: set[str] = set()
    list_keys: set[str] = set()
    for number, (_, _, row) in enumerate(records):
        try:
            if isinstance(row, str):
                raise BadRow(row)
            arrays = _arrays_by_role(row, columns)
            others = {key: value for key, value in row.items() if key not in columns.names.values()}
            lists = _lists_in(others, columns.parse, len(arrays[TOKENS]))
            weights[number] = _weight(others, lists, arrays[TOKENS], columns)
        except BadRow as fault:
            faults[number] = str(fault)
            continue
        keys.update(row)
        list_keys.update(lists)
        for role, values in arrays.items():
            parts[role].append(values)
        sizes[number] = len(arrays[TOKENS])
    flat = {role: np.concatenate(parts[role]) for role in parts}
    lines = [record.line for record in records]
    raw = RawRows(flat, bounds_of(sizes), faults, lines, columns.sides.reading(keys, list_keys))
    return with_verdicts(raw, {}, weights)


def _text_rows(records: list[Record]) -> TextRows:
    rows: list[dict[str, Any] | str] = []
    for _, text, row in records:
        fault = row if isinstance(row, str) else encoding_fault(text)
        rows.append(fault or row)
    return TextRows(rows, [record.line for record in records])


def _lists_in(row: dict[str, Any], parse: CellParser, tokens: int = 0) -> dict[str, list[Any]]:
    """The row's lists of numbers.

    In a table, 0,5 may be a number, so a list without brackets must be as long as the `tokens`.
    """
    lists = {}
    for key, given in row.items():
        is_bare = isinstance(given, str) and given[:1] != "["
        if is_bare and tokens < 2:
            continue
        with suppress(BadRow):
            value = parse(key, given)
            is_numeric = type(value) is list and all(type(v) in _FLAG_TYPES for v in value[:1])
            if is_numeric and (not is_bare or len(value) == tokens):
                lists[key] = value
    return lists


def _arrays_by_role(row: dict[str, Any], columns: TokenColumns) -> dict[str, np.ndarray]:
    in_any_case = {folded(key): value for key, value in row.items()}
    arrays: dict[str, np.ndarray] = {}
    for role, key in columns.names.items():
        value = columns.parse(key, row[key] if key in row else in_any_case.get(folded(key)))
        if value is None:
            raise BadRow(missing(role))
        arrays[role] = _numbers(value, key, flags=role != TOKENS)
        if len(arrays[role]) != len(arrays[TOKENS]):
            raise BadRow(unequal(role, len(arrays[role]), len(arrays[TOKENS])))
    for key in columns.absent:
        if columns.parse(key, in_any_case.get(folded(key))) is not None:
            raise _unexpected(key, columns)
    return arrays


def _weight(
    others: dict[str, Any], lists: dict[str, Any], tokens: np.ndarray, columns: TokenColumns
) -> float:
    """By a row's other columns, among which are these `lists`. 0 if it is not to be trained on."""
    values = {}
    for key, value in others.items():
        use = columns.sides.use_of(key, key in lists)
        if use is Use.MASK:
            raise _unexpected(key, columns)
        if use is Use.VALUE:
            values[key] = lists.get(key, value)
        if use is Use.LIST and len(lists[key]) == len(tokens):
            try:
                numbers = _numbers(lists[key], key, flags=True)
            except BadRow:
                continue  # then it is no mask
            size = np.array([len(tokens)])
            faults = unread_masks(key, numbers, size, size)
            if faults:
                raise BadRow(faults[0])
    return row_weight(values, tokens) if values else 1.0


def _unexpected(key: str, columns: TokenColumns) -> BadRow:
    return BadRow(
        f"it has {key}, and line {columns.line} does not. Give every row of the file a value, or "
        "keep the two kinds of row in separate files."
    )


def _numbers(value: object, key: str, flags: bool) -> np.ndarray:
    """With `flags`, true and false count as numbers."""
    allowed = _FLAG_TYPES if flags else {int, float}
    if type(value) is list:
        if set(map(type, value)) <= allowed:
            with suppress(OverflowError):
                return np.array(value, np.float64)
            raise BadRow(f"{key} has a number that is far too large. Correct it.")
        value = next(item for item in value if type(item) not in allowed)
    if value is None:
        raise BadRow(f"{key} has a null among its values. Correct the row.")
    shown = json.dumps(value[:40] if isinstance(value, str) else value)[:40]
    other = ", name other token ids with --column, or pass --tokenizer for text or chat"
    raise BadRow(
        f"{key} must be a list with one number per token, but has {shown}. "
        f"Correct the row{'' if flags else other}."
    )
