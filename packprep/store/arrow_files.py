"""Corpora in Arrow's memory layout: IPC files and streams, and the batches of any other format."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.errors import CorpusError, RowError
from packprep.ragged import bounds_of, row_of, runs
from packprep.scan_config import ScanConfig
from packprep.store.files import map_file
from packprep.store.mapped import MappedColumn, MappedFile, as_values
from packprep.store.samples import TOKENS, RawRows, choose_columns

SCAN_TOKENS = 2**21  # at a time

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read_arrow(path: Path, settings: ScanConfig) -> Iterator[RawRows]:
    return raw_rows(_batches(map_file(path), path, settings))


def map_arrow(path: Path, settings: ScanConfig) -> MappedFile | None:
    """Find where each row lies in the file. None if that is nowhere, as when it is compressed."""
    file = map_file(path)
    starts: dict[str, list[np.ndarray]] = {}
    kinds, lengths = {}, [np.empty(0, np.int64)]
    for batch in _batches(file, path, settings):
        for role, rows in zip(batch.schema.names, batch.columns, strict=True):
            if (found := _starts_in(file, rows)) is None:
                return None
            starts.setdefault(role, []).append(found)
            kinds[role] = rows.type.value_type
        lengths.append(_row_lengths(batch[TOKENS]))
        if any((_row_lengths(rows) != lengths[-1]).any() for rows in batch.columns):
            return None
    columns = {
        role: MappedColumn(as_values(file, kinds[role]), np.concatenate(parts))
        for role, parts in starts.items()
    }
    return MappedFile(path, columns, np.concatenate(lengths), settings.append_eos)


def select_columns(schema: pa.Schema, settings: ScanConfig, place: str) -> dict[str, str]:
    """`choose_columns`, for a file whose columns have types."""
    names = choose_columns(schema.names, settings, place)
    for role, name in names.items():
        kind = schema.field(name).type
        is_list = isinstance(kind, _LISTS)
        if not is_list or not (_is_number(kind.value_type) or pa.types.is_null(kind.value_type)):
            remedy = "Name the token ids with --column" if role == TOKENS else "Remove or rename it"
            raise CorpusError(
                f"{place}: column {name!r} holds {kind}, not a list with one number per token. "
                f"{remedy}."
            )
    return names


def by_role(batch: pa.RecordBatch, names: dict[str, str]) -> pa.RecordBatch:
    return pa.record_batch([batch[name] for name in names.values()], names=list(names))


def raw_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[RawRows]:
    """Flatten batches whose columns are named by role. An error's row counts from the first."""
    first = 0
    for batch in batches:
        lengths = _row_lengths(batch[TOKENS])
        _check_rows(batch, lengths, first)
        bounds = bounds_of(lengths)
        for start, stop in runs(bounds, SCAN_TOKENS):
            own, columns = bounds[start : stop + 1] - bounds[start], {}
            for role in batch.schema.names:
                flat = batch[role].slice(start, stop - start).flatten()
                if flat.null_count:
                    at = flat.is_null().to_numpy(zero_copy_only=False).argmax()
                    problem = f"{role} has a null among its values. Correct or remove the row."
                    raise RowError(first + start + row_of(own, at), problem)
                columns[role] = flat.to_numpy(zero_copy_only=False) if len(flat) else own[:0]
            yield RawRows(columns, own)
        first += len(batch)


def _check_rows(batch: pa.RecordBatch, wanted: np.ndarray, first: int) -> None:
    for role, rows in zip(batch.schema.names, batch.columns, strict=True):
        if rows.null_count:
            raise RowError(
                first + rows.is_null().to_numpy(zero_copy_only=False).argmax(),
                f"{role} is missing or null. Give every row of the file one, or remove the row.",
            )
        lengths = _row_lengths(rows)
        if (lengths != wanted).any():
            row = (lengths != wanted).argmax()
            raise RowError(
                first + row,
                f"{role} has {lengths[row]:,} values for {wanted[row]:,} tokens. "
                "Give it one value per token.",
            )


def _batches(file: pa.Buffer, path: Path, settings: ScanConfig) -> Iterator[pa.RecordBatch]:
    source = pa.BufferReader(file)
    is_stream = file[:6].to_pybytes() != b"ARROW1"
    try:
        if is_stream:
            batches = reader = pa.ipc.open_stream(source)
        else:
            reader = pa.ipc.open_file(source)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        names = select_columns(reader.schema, settings, str(path))
        for batch in batches:
            chosen = by_role(batch, names)
            chosen.validate(full=True)
            yield chosen
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise CorpusError(
            f"{path}: not a readable Arrow file ({error}). Copy or write it again."
        ) from None
    # Arrow reads a stream that is cut between two batches, or the first of two, without a word.
    if is_stream and (source.tell() < file.size or file[-8:].to_pybytes() != _END_OF_STREAM):
        raise CorpusError(
            f"{path}: the Arrow stream does not end where the file does, so rows would be missed. "
            "Copy it again, or write it again and close the writer."
        )


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def _row_lengths(rows: pa.Array) -> np.ndarray:
    return rows.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def _starts_in(file: pa.Buffer, rows: pa.Array) -> np.ndarray | None:
    values = rows.values
    if not _is_number(values.type):
        return None
    if not len(values):
        return np.zeros(len(rows), np.int64)
    place = values.buffers()[1].address - file.address
    if not 0 <= place < file.size or place * 8 % values.type.bit_width:
        return None
    if pa.types.is_fixed_size_list(rows.type):
        offsets = (rows.offset + np.arange(len(rows))) * rows.type.list_size
    else:
        offsets = rows.offsets.to_numpy()[: len(rows)].astype(np.int64)
    return offsets + (place * 8 // values.type.bit_width + values.offset)
