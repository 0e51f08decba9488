"""Corpora in Arrow's memory layout: IPC files and streams, and the batches of any other format."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.corpus.changes import corpus_changed
from packprep.corpus.formats.id_bundles import Sides, find_sides
from packprep.corpus.mapped import MappedColumn, MappedFile, interleaved
from packprep.corpus.samples import (
    KEPT,
    TOKENS,
    RawRows,
    choose_columns,
    emptied,
    missing,
    rows_with,
    unequal,
)
from packprep.errors import CorpusError
from packprep.ragged import bounds_of
from packprep.settings.scan_config import ScanConfig
from packprep.storage.flatbuffer import FILE_MAGIC
from packprep.storage.guarded import GuardedFiles
from packprep.storage.hollow import HollowFile, is_number
from packprep.storage.streams import is_compressed, open_bytes

SCAN_TOKENS = 2**21  # at a time
SCAN_BYTES = 2**25  # of a record batch at a time. Few files have larger batches
_CHEAP_BYTES = 2**16  # a batch that is quicker to read whole than in parts

LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def map_arrow(path: Path, settings: ScanConfig) -> MappedFile | None:
    """Find where each row lies in the file. None if that is nowhere, as when it is compressed."""
    if is_compressed(path):
        return None
    found: list[Sides] = []

    def choose(answer: int, schema: pa.Schema) -> dict[str, str]:
        sides = sides_of(schema, settings)
        if sides is None:
            return select_columns(schema, settings, str(path))
        found.append(sides)
        side = sides.answers[answer]
        view, own_names = view_of(schema, sides, side)
        roles = select_columns(view, sides.settings_for(side), str(path))
        return {role: own_names[name] for role, name in roles.items()}

    first = _map_columns(path, settings, partial(choose, 0))
    if first is None or not found or len(found[0].all) == 1:
        return first
    second = None if found[0].prompt else _map_columns(path, settings, partial(choose, 1))
    return second and interleaved(first, second)


def sides_of(schema: pa.Schema, settings: ScanConfig) -> Sides | None:
    switches = [field.name for field in schema if pa.types.is_boolean(field.type)]
    return find_sides(schema.names, switches, settings)


def view_of(schema: pa.Schema, sides: Sides, side: str | None) -> tuple[pa.Schema, dict[str, str]]:
    """What this side has under plain names, and from those back to the file's own."""
    view = sides.view(schema.names, side)
    fields = [field.with_name(view[field.name]) for field in schema if field.name in view]
    return pa.schema(fields), {plain: name for name, plain in view.items()}


def _map_columns(
    path: Path, settings: ScanConfig, choose: Callable[[pa.Schema], dict[str, str]]
) -> MappedFile | None:
    file = GuardedFiles.open(path)
    starts: dict[str, list[np.ndarray]] = {}
    kinds = {}
    lengths = [np.empty(0, np.int64)]
    with open_bytes(path) as source:
        if source.size() != file.size:
            raise corpus_changed(path)
        hollow = HollowFile(source, _CHEAP_BYTES)
        for batch in _checked_batches(hollow, path, choose):
            for role, rows in zip(batch.schema.names, batch.columns, strict=True):
                found = _starts_in(hollow, rows)
                if found is None:
                    return None
                starts.setdefault(role, []).append(found)
                kinds[role] = rows.type.value_type
            lengths.append(row_lengths(batch[TOKENS]))
            # A row that the scan skipped is never read.
            if settings.on_error != "skip" and any(
                (row_lengths(rows) != lengths[-1]).any() for rows in batch.columns[1:]
            ):
                return None
    columns = {
        role: MappedColumn(file, kinds[role], np.concatenate(parts))
        for role, parts in starts.items()
    }
    return MappedFile(path, columns, np.concatenate(lengths), settings.append_eos)


def read_batches(
    source: pa.NativeFile, path: Path, choose: Callable[[pa.Schema], dict[str, str]]
) -> Iterator[pa.RecordBatch]:
    """The chosen columns of an IPC file or stream, named by role. A large batch comes in parts."""
    hollow = HollowFile(source, SCAN_BYTES)
    for batch in _checked_batches(hollow, path, choose):
        if not hollow.is_hollow:
            yield batch
            continue
        rows = max(SCAN_BYTES * len(batch) // max(batch.get_total_buffer_size(), 1), 1)
        for start in range(0, len(batch), rows):
            columns = [hollow.solid(column) for column in batch.slice(start, rows).columns]
            yield pa.record_batch(columns, names=batch.schema.names)


def _checked_batches(
    hollow: HollowFile, path: Path, choose: Callable[[pa.Schema], dict[str, str]]
) -> Iterator[pa.RecordBatch]:
    """Of a hollow batch, only the outline is filled."""
    source = pa.PythonFile(hollow, "r")
    try:
        size = source.size()
        is_stream = source.read(len(FILE_MAGIC)) != FILE_MAGIC
        source.seek(0)
        if is_stream:
            batches = reader = pa.ipc.open_stream(source)
        else:
            reader = pa.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        names = choose(reader.schema)
        for batch in batches:
            chosen = by_role(batch, names)
            for column in chosen.columns:
                if hollow.is_hollow:
                    hollow.fill_outline(column)
                column.validate()
                plain = column.type if holds_numbers(column.type) else _as_bytes(column.type)
                (column if plain == column.type else column.view(plain)).validate(full=True)
            yield chosen
        # Arrow silently reads a stream that is cut between two batches, or the first of two.
        if is_stream and (source.tell() < size or source.read_at(8, size - 8) != _END_OF_STREAM):
            raise CorpusError(
                f"{path}: the Arrow stream does not end where the file does, so rows would be "
                "missed. Copy it again, or write it again and close the writer."
            )
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise CorpusError(
            f"{path}: not a readable Arrow file ({error}). Copy or write it again."
        ) from None


def select_columns(schema: pa.Schema, settings: ScanConfig, place: str) -> dict[str, str]:
    """`choose_columns`, for a file whose columns have types."""
    names = choose_columns(schema.names, settings, place)
    for role, name in names.items():
        kind = schema.field(name).type
        if not holds_numbers(kind):
            remedy = "Name the token ids with --column, or pass --tokenizer for text or chat"
            raise CorpusError(
                f"{place}: column {name!r} holds {kind}, not a list with one number per token. "
                f"{remedy if role == TOKENS else 'Remove or rename it'}."
            )
    return names


def holds_numbers(kind: pa.DataType) -> bool:
    """Whether each row of such a column is a list of numbers."""
    kind = getattr(kind, "storage_type", kind)
    if not isinstance(kind, LISTS):
        return False
    item = kind.value_type
    item = item.value_type if pa.types.is_dictionary(item) else item
    return is_number(item) or pa.types.is_null(item)


def by_role(batch: pa.RecordBatch, names: dict[str, str]) -> pa.RecordBatch:
    """The chosen columns, named by role. Lists of numbers lose their extension types."""
    columns = []
    for name in names.values():
        column = batch[name]
        columns.append(getattr(column, "storage", column) if holds_numbers(column.type) else column)
    return pa.record_batch(columns, names=list(names))


def flatten(batch: pa.RecordBatch) -> RawRows:
    """The values are not copied, unless a row is bad."""
    sizes = {role: row_lengths(batch[role]) for role in batch.schema.names}
    wanted = sizes[TOKENS]
    columns = {}
    faults: dict[int, str] = {}
    for role, lengths in sizes.items():
        rows = batch[role]
        if rows.null_count:
            for row in np.flatnonzero(_nulls(rows)).tolist():
                faults.setdefault(row, missing(role))
        for row in np.flatnonzero(lengths != wanted).tolist():
            faults.setdefault(row, unequal(role, lengths[row], wanted[row]))
        flat = rows.flatten()
        if pa.types.is_dictionary(flat.type):
            flat = flat.dictionary_decode()
        if flat.null_count:
            problem = f"{role.removeprefix(KEPT)} has a null among its values. Correct the row."
            faults = dict.fromkeys(rows_with(_nulls(flat), bounds_of(lengths))[0], problem) | faults
            flat = flat.cast(pa.float64(), safe=False).fill_null(0)
        columns[role] = flat.to_numpy(zero_copy_only=False) if len(flat) else lengths[:0]
    if faults:
        columns = {role: emptied(flat, sizes[role], faults) for role, flat in columns.items()}
        wanted[list(faults)] = 0
    return RawRows(columns, bounds_of(wanted), faults)


def _as_bytes(kind: pa.DataType) -> pa.DataType:
    """The same layout without strings, as text that is not UTF-8 is a fault of its row alone."""
    if pa.types.is_list(kind):
        return pa.list_(_as_bytes(kind.value_type))
    if pa.types.is_large_list(kind):
        return pa.large_list(_as_bytes(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _as_bytes(field.type)) for field in kind])
    if pa.types.is_large_string(kind):
        return pa.large_binary()
    return pa.binary() if pa.types.is_string(kind) else kind


def _nulls(values: pa.Array) -> np.ndarray:
    return values.is_null().to_numpy(zero_copy_only=False)


def row_lengths(rows: pa.Array) -> np.ndarray:
    lengths = rows.value_lengths()
    return (lengths.fill_null(0) if rows.null_count else lengths).to_numpy().astype(np.int64)


def _starts_in(file: HollowFile, rows: pa.Array) -> np.ndarray | None:
    """The `starts` of a `MappedColumn`. None if the values are not in the file as they are."""
    values = rows.values
    if not is_number(values.type):
        return None
    if not len(values):
        return np.zeros(len(rows), np.int64)
    place = file.place_of(values.buffers()[1])
    if place is None or place * 8 % values.type.bit_width:
        return None
    if pa.types.is_fixed_size_list(rows.type):
        offsets = (rows.offset + np.arange(len(rows))) * rows.type.list_size
    else:
        offsets = rows.offsets.to_numpy()[: len(rows)].astype(np.int64)
    return offsets + (place * 8 // values.type.bit_width + values.offset)
