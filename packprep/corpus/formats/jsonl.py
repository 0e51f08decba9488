"""JSON Lines and JSON, told apart by content."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from packprep.corpus.formats import plain
from packprep.corpus.formats.json_values import parse_line, read_values, spans_lines
from packprep.corpus.formats.records import (
    Batches,
    IdColumns,
    Record,
    as_batch,
    find_token_columns,
    read_records,
)
from packprep.corpus.formats.token_lines import parse_with_arrow
from packprep.settings.scan_config import ScanConfig
from packprep.storage.text import blocks, filled_lines, lines_not_blank


def read_jsonl(path: Path, settings: ScanConfig) -> Batches:
    if spans_lines(path):
        columns = find_token_columns(read_values(path), path, settings)
        return read_records(read_values(path), columns)
    columns = find_token_columns(_records(lines_not_blank(path)), path, settings)
    if columns is None:
        return read_records(_records(lines_not_blank(path)), columns)
    return _read_token_lines(path, columns)


def _read_token_lines(path: Path, columns: IdColumns) -> Batches:
    for first, block in blocks(path, mark_long=True):
        lines = list(filled_lines(first, block))
        if lines:
            rows = parse_with_arrow(block, lines, columns)
            yield rows or as_batch(list(_records(lines)), columns)


def row_lines(path: Path, settings: ScanConfig) -> Iterator[int]:
    if spans_lines(path):
        return (record.line for record in read_values(path))
    return plain.row_lines(path, settings)


def _records(lines: Iterable[tuple[int, str]]) -> Iterator[Record]:
    return (Record(number, line, parse_line(line)) for number, line in lines)
