"""Files whose columns have types: Arrow, and the batches of Parquet and `datasets`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from packprep.corpus import records
from packprep.corpus.columns import text_columns
from packprep.corpus.records import TextRows
from packprep.errors import CorpusError
from packprep.scan_config import ScanConfig
from packprep.store.arrow_files import LISTS, holds_numbers, raw_rows, read_batches, select_columns
from packprep.store.samples import TOKENS, RawRows
from packprep.store.streams import open_seekable


def read_arrow(path: Path, settings: ScanConfig) -> Iterator[RawRows | TextRows]:
    with open_seekable(path) as file:
        batches = read_batches(file, path, lambda schema: choose(schema, settings, str(path)))
        yield from read_tables(batches)


def choose(schema: pa.Schema, settings: ScanConfig, place: str) -> dict[str, str]:
    """The columns to read: token ids and masks by role, or text by its own names."""
    numeric = [field.name for field in schema if holds_numbers(field.type)]
    if not (names := text_columns(schema.names, numeric, settings, place)):
        return select_columns(schema, settings, place)
    for name in names:
        if schema.names.count(name) > 1:
            raise CorpusError(f"{place}: several columns are named {name!r}. Keep one of them.")
    return {name: name for name in names}


def read_tables(batches: Iterable[pa.RecordBatch]) -> Iterator[RawRows | TextRows]:
    """Batches of the columns that `choose` gave. Small ones of text are joined."""
    held: list[dict[str, Any] | str] = []
    size = 0.0
    for batch in batches:
        if TOKENS in batch.schema.names:
            yield from raw_rows(batch)
            continue
        average = batch.nbytes / max(len(batch), 1) + 1
        step = min(int(records.BATCH_CHARACTERS / average) + 1, records.BATCH_ROWS)
        for start in range(0, len(batch), step):
            rows = _as_dicts(batch.slice(start, step))
            held, size = held + rows, size + average * len(rows)
            if size >= records.BATCH_CHARACTERS or len(held) >= records.BATCH_ROWS:
                yield _text_rows(held)
                held, size = [], 0
    if held:
        yield _text_rows(held)


def _text_rows(rows: list[dict[str, Any] | str]) -> TextRows:
    faults = {number: row for number, row in enumerate(rows) if isinstance(row, str)}
    return TextRows([row for row in rows if not isinstance(row, str)], faults)


def _as_dicts(batch: pa.RecordBatch) -> list[dict[str, Any] | str]:
    """Each row, or its fault."""
    try:
        rows = batch.to_pylist()
        for field in batch.schema:
            if _holds_objects(field.type):
                for row in rows:
                    row[field.name] = _with_objects(row[field.name], field.type)
    except (ValueError, OverflowError, RecursionError) as error:
        if len(batch) > 1:
            return [row for at in range(len(batch)) for row in _as_dicts(batch.slice(at, 1))]
        cause = "its text is not UTF-8" if isinstance(error, UnicodeError) else error
        return [f"it cannot be read ({cause}). Correct or remove the row."]
    return rows


def _holds_objects(kind: pa.DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return isinstance(kind, pa.JsonType | pa.MapType) or any(map(_holds_objects, inner))


def _with_objects(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives a map as pairs, and JSON, in which `datasets` keeps uneven rows, as text."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(kind, pa.MapType):
        return {str(key): _with_objects(item, kind.item_type) for key, item in value}
    if isinstance(kind, LISTS):
        return [_with_objects(item, kind.value_type) for item in value]
    if isinstance(kind, pa.StructType):
        return {field.name: _with_objects(value[field.name], field.type) for field in kind}
    return value
