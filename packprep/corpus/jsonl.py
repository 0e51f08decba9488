"""JSON Lines and JSON, told apart by content.

Arrow parses lines of token ids. Python reads only the blocks that Arrow refuses, to say why.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.json

from packprep.corpus import plain
from packprep.corpus.json_values import is_too_deep, parse_line, read_values, spans_lines
from packprep.corpus.records import Layout, Record, TextRows, find_layout, read_records, token_rows
from packprep.corpus.text import blocks, filled_lines
from packprep.scan_config import ScanConfig
from packprep.store.arrow_files import by_role, flatten
from packprep.store.samples import KEPT, TOKENS, RawRows


def read_jsonl(path: Path, settings: ScanConfig) -> Iterator[RawRows | TextRows]:
    read = read_values if spans_lines(path) else _read_lines
    layout = find_layout(read(path), path, settings)
    if layout is None or read is read_values:
        yield from read_records(read(path), layout)
        return
    for first, block in blocks(path, mark_long=True):
        if lines := list(filled_lines(first, block)):
            yield _parse_fast(block, lines, layout) or token_rows(_records(lines), layout)


def row_lines(path: Path) -> Iterator[int]:
    if spans_lines(path):
        return (record.line for record in read_values(path))
    return plain.row_lines(path)


def _read_lines(path: Path) -> Iterator[Record]:
    for block in blocks(path, mark_long=True):
        yield from _records(filled_lines(*block))


def _records(lines: Iterable[tuple[int, str]]) -> Iterator[Record]:
    return (Record(number, line, parse_line(line)) for number, line in lines)


def _parse_fast(block: str, lines: list[tuple[int, str]], layout: Layout) -> RawRows | None:
    # Arrow would also take two objects on one line, one on two, or a bare null.
    if any(line.lstrip()[:1] != "{" or is_too_deep(line) for _, line in lines):
        return None
    data = block.encode(errors="replace")  # only numbers are read, and ? is none
    if _has_other_case(data, layout):
        return None
    kinds = dict.fromkeys(layout.absent, pa.list_(pa.int64()))
    kinds |= {key: _guess(role, layout.row.get(key)) for role, key in layout.names.items()}
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(block_size=len(data) + 1, use_threads=False),
            pyarrow.json.ParseOptions(pa.schema(kinds), unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return None
    if len(table) != len(lines) or any(table[key].null_count < len(table) for key in layout.absent):
        return None
    raw = flatten(by_role(table.combine_chunks().to_batches()[0], layout.names))
    return None if raw.faults else replace(raw, lines=[number for number, _ in lines])


def _has_other_case(data: bytes, layout: Layout) -> bool:
    """Whether a row may have, as "Labels", a column that Arrow looks for as "labels"."""
    if (lower := data.lower()) == data:
        return False
    keys = (f'"{key}"'.encode(errors="replace") for key in layout.absent)
    return any((count := lower.count(key.lower())) and count > data.count(key) for key in keys)


def _guess(role: str, value: object) -> pa.DataType:
    first = value[0] if isinstance(value, list) and value else 0
    if type(first) is bool and role != TOKENS:
        return pa.list_(pa.bool_())
    return pa.list_(pa.float64() if type(first) is float or role.startswith(KEPT) else pa.int64())
