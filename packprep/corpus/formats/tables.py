"""Files whose columns have types: Arrow, and the batches of Parquet and `datasets`."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from packprep.corpus.formats import arrow_files, records
from packprep.corpus.formats.arrow_files import (
    LISTS,
    flatten,
    holds_numbers,
    read_batches,
    row_lengths,
    select_columns,
    sides_of,
    view_of,
)
from packprep.corpus.formats.columns import text_columns
from packprep.corpus.formats.id_bundles import BundleRows, Sides, require_key
from packprep.corpus.formats.records import Batches, TextRows
from packprep.corpus.formats.side_columns import (
    SideColumns,
    Use,
    row_weight,
    unread_masks,
    with_verdicts,
)
from packprep.corpus.keys import ignored_keys, key_of
from packprep.corpus.reading import Reading
from packprep.corpus.samples import TOKENS, RawRows
from packprep.corpus.text.cells import BadRow
from packprep.errors import CorpusError
from packprep.ragged import bounds_of, runs
from packprep.settings.scan_config import ScanConfig
from packprep.storage.streams import open_seekable

# With a column's name, these are the roles of those beside token ids that are only looked at.
SIDE = "list:"
VALUE = "value:"
_NOTE = "note:"  # in a file of bundles, where every other role begins with its side's number


def read_arrow(path: Path, settings: ScanConfig) -> Batches:
    table = TableReader(settings, str(path))
    with open_seekable(path) as file:
        yield from table.read(read_batches(file, path, table.choose))


class TableReader:
    """Of one file. `choose` is called with its schema before `read` gets a batch."""

    def __init__(self, settings: ScanConfig, place: str) -> None:
        self._settings = settings
        self._place = place
        self._names: list[str] = []
        self._lists: list[str] = []
        self._sides: SideColumns | None = None  # if it holds token ids
        self._unread = Reading()  # if it holds text
        self._bundles: tuple[Sides, list[TableReader]] | None = None  # and a reader for each side

    def choose(self, schema: pa.Schema) -> dict[str, str]:
        """The columns to read: token ids and what is beside them by role, or text by name."""
        settings = self._settings
        self._names = schema.names
        self._lists = [field.name for field in schema if holds_numbers(field.type)]
        texts = text_columns(self._names, self._lists, settings, self._place)
        sides = None if texts else sides_of(schema, settings)
        if sides:
            chosen = self._choose_sides(schema, sides)
        else:
            chosen = {name: name for name in texts} or self._choose_ids(schema)
        for name in chosen.values():
            if self._names.count(name) > 1:
                raise CorpusError(
                    f"{self._place}: several columns are named {name!r}. Keep one of them."
                )
        ignored = ignored_keys(settings.ignore_keys)
        self._unread.ignored = set(map(key_of, self._names)) & ignored
        self._unread.unused = {
            name for name in self._names if name not in texts and key_of(name) not in ignored
        }
        return chosen

    def _choose_sides(self, schema: pa.Schema, sides: Sides) -> dict[str, str]:
        require_key(sides, self._names, self._place)
        chosen = {_NOTE + name: name for name in filter(sides.is_note, self._names)}
        readers = [TableReader(sides.settings_for(side), self._place) for side in sides.all]
        for number, (side, reader) in enumerate(zip(sides.all, readers, strict=True)):
            view, own_names = view_of(schema, sides, side)
            roles = reader._choose_ids(view)
            chosen |= {f"{number}/{role}": own_names[name] for role, name in roles.items()}
        self._bundles = sides, readers
        return chosen

    def _choose_ids(self, schema: pa.Schema) -> dict[str, str]:
        self._names = schema.names
        self._lists = [field.name for field in schema if holds_numbers(field.type)]
        chosen = select_columns(schema, self._settings, self._place)
        self._sides = SideColumns(chosen, self._names, self._settings)
        chosen |= self._sides.masks(self._lists)
        for name in self._names:
            use = self._sides.use_of(name, name in self._lists)
            if use in (Use.LIST, Use.VALUE):
                chosen[(SIDE if use is Use.LIST else VALUE) + name] = name
        return chosen

    def read(self, batches: Iterable[pa.RecordBatch]) -> Batches:
        """Batches of the columns that `choose` gave. Small ones of text are joined."""
        rows: list[dict[str, Any] | str] = []
        size = 0.0
        for batch in batches:
            if self._sides or self._bundles:
                yield from self._id_rows(batch)
                continue
            row_size = batch.nbytes / max(len(batch), 1) + 1
            at_a_time = min(int(records.BATCH_CHARACTERS / row_size) + 1, records.BATCH_ROWS)
            for start in range(0, len(batch), at_a_time):
                part = batch.slice(start, at_a_time)
                rows += _as_dicts(part)
                size += row_size * len(part)
                if size >= records.BATCH_CHARACTERS or len(rows) >= records.BATCH_ROWS:
                    yield TextRows(rows, reading=self._unread)
                    rows = []
                    size = 0
        if rows:
            yield TextRows(rows, reading=self._unread)

    def _id_rows(self, batch: pa.RecordBatch) -> Batches:
        ids = [role for role in batch.schema.names if role.rpartition("/")[2] == TOKENS]
        lengths = sum(row_lengths(batch[role]) for role in ids)
        for start, stop in runs(bounds_of(np.asarray(lengths)), arrow_files.SCAN_TOKENS):
            part = batch.slice(start, stop - start)
            yield self._bundle_rows(part, *self._bundles) if self._bundles else self._raw_rows(part)

    def _raw_rows(self, batch: pa.RecordBatch) -> RawRows:
        assert self._sides
        return replace(checked_rows(batch), reading=self._sides.reading(self._names, self._lists))

    def _bundle_rows(
        self, batch: pa.RecordBatch, sides: Sides, readers: list["TableReader"]
    ) -> BundleRows:
        raws = [reader._raw_rows(_with_prefix(batch, f"{n}/")) for n, reader in enumerate(readers)]
        notes = _with_prefix(batch, _NOTE)
        return BundleRows(sides, raws, _as_dicts(notes) if notes.num_columns else None, self._names)


def _with_prefix(batch: pa.RecordBatch, prefix: str) -> pa.RecordBatch:
    """The columns whose roles begin so, named by the rest."""
    roles = [role for role in batch.schema.names if role.startswith(prefix)]
    return batch.select(roles).rename_columns([role.removeprefix(prefix) for role in roles])


def checked_rows(batch: pa.RecordBatch) -> RawRows:
    """Flatten a batch of token ids whose columns are named by role, and look at those beside."""
    roles = batch.schema.names
    lists = [role for role in roles if role.startswith(SIDE)]
    values = [role for role in roles if role.startswith(VALUE)]
    if not lists and not values:
        return flatten(batch)
    raw = flatten(batch.drop_columns(lists + values))
    faults: dict[int, str] = {}
    weights = np.ones(len(batch))
    for role in lists:
        sizes = row_lengths(batch[role])
        if sizes.any():
            flat = batch[role].flatten().to_numpy(zero_copy_only=False)
            faults |= unread_masks(role.removeprefix(SIDE), flat, sizes, np.diff(raw.bounds))
    names = [role.removeprefix(VALUE) for role in values]
    rows = _as_dicts(batch.select(values).rename_columns(names)) if values else []
    for number, row in enumerate(rows):
        tokens = raw.columns[TOKENS][raw.bounds[number] : raw.bounds[number + 1]]
        try:
            if isinstance(row, str):
                raise BadRow(row)
            weights[number] = row_weight(row, tokens)
        except BadRow as fault:
            faults[number] = str(fault)
    return with_verdicts(raw, faults, weights)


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
