"""JSON Lines and JSON, told apart by content.

In lines of token ids, Arrow parses the lists of numbers, and Python the little that is around them.
Python reads all of a block that holds anything unusual, so both ways accept the same rows.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.json

from packprep.corpus.formats import plain
from packprep.corpus.formats.arrow_files import by_role
from packprep.corpus.formats.json_values import parse_line, read_values, spans_lines
from packprep.corpus.formats.records import (
    Batches,
    Record,
    TokenColumns,
    find_token_columns,
    read_records,
    token_rows,
)
from packprep.corpus.formats.side_columns import Use
from packprep.corpus.formats.tables import SIDE, checked_rows
from packprep.corpus.samples import KEPT, OTHER_MASK, TOKENS, RawRows
from packprep.settings.scan_config import ScanConfig, folded
from packprep.storage.json_limits import MAX_VALUES
from packprep.storage.text import blocks, filled_lines, lines_not_blank

_NUMBERS = re.compile(r"\[ *+[-0-9tf][-+0-9.Eaeflrstu, ]*+\]")  # or booleans
_WHOLE_VALUE = re.compile(r'": ?+[1-9][0-9]{0,17}+(?=[,}])')  # such as a row's id
_STAND_IN = [0]  # for any list of numbers
_MOST_LISTS = 16  # of unused numbers, for each of which Arrow keeps a place in every row


def read_jsonl(path: Path, settings: ScanConfig) -> Batches:
    if spans_lines(path):
        columns = find_token_columns(read_values(path), path, settings)
        return read_records(read_values(path), columns)
    columns = find_token_columns(_records(lines_not_blank(path)), path, settings)
    if not isinstance(columns, TokenColumns):
        return read_records(_records(lines_not_blank(path)), columns)
    return _read_token_lines(path, columns)


def _read_token_lines(path: Path, columns: TokenColumns) -> Batches:
    for first, block in blocks(path, mark_long=True):
        lines = list(filled_lines(first, block))
        if lines:
            rows = _parse_with_arrow(block, lines, columns)
            yield rows or token_rows(list(_records(lines)), columns)


def row_lines(path: Path, settings: ScanConfig) -> Iterator[int]:
    if spans_lines(path):
        return (record.line for record in read_values(path))
    return plain.row_lines(path, settings)


def _records(lines: Iterable[tuple[int, str]]) -> Iterator[Record]:
    return (Record(number, line, parse_line(line)) for number, line in lines)


def _parse_with_arrow(
    block: str, lines: list[tuple[int, str]], columns: TokenColumns
) -> RawRows | None:
    """None if Python has to read the block."""
    # A shorter block has no line that is over a limit.
    found = _keys(block, columns) if len(block) <= 2 * MAX_VALUES else None
    if found is None:
        return None
    keys, lists = found
    unknown = [key for key in lists if columns.sides.use_of(key, True) is Use.LIST]
    if len(unknown) > _MOST_LISTS:
        return None
    names = columns.names | {SIDE + key: key for key in unknown}
    types = {key: _list_type(role, columns.item_types.get(key)) for role, key in names.items()}
    data = block.encode(errors="replace")  # only numbers are read, and ? is none
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(block_size=len(data) + 1, use_threads=False),
            pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    if len(table) != len(lines):
        return None
    raw = checked_rows(by_role(table.combine_chunks().to_batches()[0], names))
    if raw.faults:
        return None
    reading = columns.sides.reading(keys, lists)
    return replace(raw, lines=[number for number, _ in lines], reading=reading)


def _keys(block: str, columns: TokenColumns) -> tuple[set[str], set[str]] | None:
    """The lines' keys, and those that hold lists of numbers. None if a line needs a closer look."""
    keys: set[str] = set()
    lists: set[str] = set()
    others: set[str] = set()  # the keys that hold anything else but null
    # Without their numbers, most lines are alike.
    outlines = _WHOLE_VALUE.sub('":1', _NUMBERS.sub(str(_STAND_IN), block))
    for outline in {line for _, line in filled_lines(1, outlines)}:
        row = parse_line(outline)
        if isinstance(row, str):
            return None
        keys.update(row)
        for key, value in row.items():
            if value == _STAND_IN:
                lists.add(key)
            elif isinstance(value, list) and value and isinstance(value[0], int | float):
                return None
            elif value is not None:
                others.add(key)
    expected = set(map(folded, [*columns.names.values(), *columns.absent]))
    for key in (lists | others) - set(columns.names.values()):
        # A key may hold a list in one line and something else in the next.
        uses = {
            columns.sides.use_of(key, key in lists),
            columns.sides.use_of(key, key not in others),
        }
        if folded(key) in expected or not uses <= {Use.LIST, Use.NONE}:
            return None
    return keys, lists


def _list_type(role: str, item_type: type | None) -> pa.DataType:
    """Going by the first row. If a later one differs, Arrow fails, and Python reads its block."""
    if item_type is bool and role != TOKENS:
        return pa.list_(pa.bool_())
    is_float = item_type is float or role.startswith((KEPT, SIDE, OTHER_MASK))
    return pa.list_(pa.float64() if is_float else pa.int64())
