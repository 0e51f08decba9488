"""The fast way to read JSON Lines of token ids.

numpy or Arrow parses the lists of numbers, and Python the *outlines*: the little around them.
Python reads all of a block that holds anything unusual, so both ways accept the same rows.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.json

from packprep.corpus.formats.arrow_files import by_role
from packprep.corpus.formats.id_bundles import BundleRows
from packprep.corpus.formats.json_values import parse_line
from packprep.corpus.formats.records import BundleColumns, IdColumns, TokenColumns, with_notes
from packprep.corpus.formats.side_columns import Use
from packprep.corpus.formats.tables import SIDE, checked_rows
from packprep.corpus.formats.whole_numbers import parse_lists
from packprep.corpus.reading import Reading
from packprep.corpus.samples import KEPT, OTHER_MASK, TOKENS, RawRows
from packprep.settings.scan_config import folded
from packprep.storage.json_limits import MAX_VALUES
from packprep.storage.text import filled_lines

_NUMBERS = re.compile(r"(\[ *+[-0-9tf][-+0-9.Eaeflrstu, ]*+\])")  # or booleans
_WHOLE_VALUE = re.compile(r'": ?+[1-9][0-9]{0,17}+(?=[,}])')  # such as a row's id
_STAND_IN = [0]  # for any list of numbers
_LEAST_PART = 2**18  # bytes
_MOST_LISTS = 16  # of unused numbers, for each of which Arrow keeps a place in every row

Lines = list[tuple[int, str]]  # each with its number
Outline = dict[str, Any]


class _Wanted(NamedTuple):
    names: dict[str, str]  # by role
    types: dict[str, pa.DataType]  # by name
    reading: Reading


def parse_with_arrow(block: str, lines: Lines, columns: IdColumns) -> RawRows | BundleRows | None:
    """None if Python has to read the block."""
    if len(block) > 2 * MAX_VALUES:  # a shorter block has no line that is over a limit
        return None
    parts = _NUMBERS.split(block)
    outlined = str(_STAND_IN).join(parts[::2])
    if isinstance(columns, BundleColumns):
        return _parse_bundles(block, outlined, lines, columns)
    alike = {line for _, line in filled_lines(1, _WHOLE_VALUE.sub('":1', outlined))}
    outlines = _outlines(alike)
    wanted = None if outlines is None else _wanted(outlines.values(), columns)
    if outlines is None or wanted is None:
        return None
    batch = _whole_numbers(parts[1::2], outlines, wanted) or _any_numbers(block, lines, [wanted])
    raws = _as_rows(batch, lines, [wanted])
    return raws[0] if raws else None


def _parse_bundles(
    block: str, outlined: str, lines: Lines, columns: BundleColumns
) -> BundleRows | None:
    sides = columns.sides
    texts = [line for _, line in filled_lines(1, outlined)]
    outlines = _outlines(set(texts))
    if outlines is None:
        return None
    notes = [value for row in outlines.values() for key, value in row.items() if sides.is_note(key)]
    if str(_STAND_IN) in str(notes):  # a note's own numbers are gone
        return None
    names = {name for row in outlines.values() for name in row}
    by_side = []
    for side, flat in zip(sides.all, columns.by_side, strict=True):
        view = sides.view(sorted(names), side)
        own_names = {plain: name for name, plain in view.items()}
        seen = ({view[key]: row[key] for key in row if key in view} for row in outlines.values())
        wanted = _wanted(seen, flat)
        if wanted is None or len(own_names) < len(view) or not own_names.keys() >= {*wanted.types}:
            return None
        roles = {role: own_names[plain] for role, plain in wanted.names.items()}
        types = {own_names[plain]: kind for plain, kind in wanted.types.items()}
        by_side.append(_Wanted(roles, types, wanted.reading))
    raws = _as_rows(_any_numbers(block, lines, by_side), lines, by_side)
    return with_notes(sides, raws, [outlines[text] for text in texts]) if raws else None


def _outlines(lines: set[str]) -> dict[str, Outline] | None:
    parsed = {line: parse_line(line) for line in lines}
    rows = {line: row for line, row in parsed.items() if not isinstance(row, str)}
    return rows if len(rows) == len(lines) else None


def _wanted(outlines: Iterable[Outline], columns: TokenColumns) -> _Wanted | None:
    found = _keys(outlines, columns)
    if found is None:
        return None
    keys, lists = found
    unknown = [key for key in lists if columns.sides.use_of(key, True) is Use.LIST]
    if len(unknown) > _MOST_LISTS:
        return None
    names = columns.names | {SIDE + key: key for key in unknown}
    types = {key: _list_type(role, columns.item_types.get(key)) for role, key in names.items()}
    return _Wanted(names, types, columns.sides.reading(keys, lists))


def _whole_numbers(
    lists: list[str], outlines: dict[str, Outline], wanted: _Wanted
) -> pa.RecordBatch | None:
    """If every line has the same lists in the same order, a list's place tells its key."""
    orders = set()
    for text, row in outlines.items():
        order = tuple(key for key, value in row.items() if value == _STAND_IN)
        if not len(order) == text.count(str(_STAND_IN)) == text.count("["):
            return None
        orders.add(order)
    order, *others = orders
    if others or not wanted.types.keys() <= set(order):
        return None
    columns = {}
    for place, key in enumerate(order):  # all, since each must be valid JSON
        columns[key] = parse_lists(lists[place :: len(order)])
        if columns[key] is None:
            return None
    return pa.record_batch(columns)


def _any_numbers(block: str, lines: Lines, by_side: list[_Wanted]) -> pa.RecordBatch | None:
    types = {name: kind for wanted in by_side for name, kind in wanted.types.items()}
    data = block.encode(errors="replace")  # only numbers are read, and ? is none
    # Arrow's threads share the block, in parts that must each hold its longest line.
    part = max(_LEAST_PART, 4 * max(len(line) for _, line in lines) + 8)
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(block_size=part, use_threads=part < len(data)),
            pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    return table.combine_chunks().to_batches()[0] if len(table) else None


def _as_rows(
    batch: pa.RecordBatch | None, lines: Lines, by_side: list[_Wanted]
) -> list[RawRows] | None:
    if batch is None or len(batch) != len(lines):
        return None
    numbers = [number for number, _ in lines]
    raws = [
        replace(checked_rows(by_role(batch, wanted.names)), lines=numbers, reading=wanted.reading)
        for wanted in by_side
    ]
    return None if any(raw.faults for raw in raws) else raws


def _keys(outlines: Iterable[Outline], columns: TokenColumns) -> tuple[set[str], set[str]] | None:
    """The lines' keys, and those that hold lists of numbers. None if a line needs a closer look."""
    keys: set[str] = set()
    lists: set[str] = set()
    others: set[str] = set()  # the keys that hold anything else but null
    for row in outlines:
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
