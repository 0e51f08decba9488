"""Files that hold their samples' ids back to back: Megatron's, datatrove's and flat arrays."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packprep.corpus.changes import corpus_changed
from packprep.corpus.formats import arrow_files
from packprep.corpus.mapped import MappedColumn, MappedFile
from packprep.corpus.samples import MAX_TOKENS, TOKENS, RawRows, too_long
from packprep.ragged import runs
from packprep.settings.scan_config import ScanConfig
from packprep.storage.guarded import GuardedFiles
from packprep.storage.streams import open_bytes


class Column(NamedTuple):
    path: Path
    type: pa.DataType


class Layout(NamedTuple):
    columns: dict[str, Column]  # by role
    bounds: np.ndarray  # of the samples, as if each whole file were one array of its type


def read_layout(layout: Layout) -> Iterator[RawRows]:
    bounds = layout.bounds
    with ExitStack() as stack:
        files = {
            role: stack.enter_context(open_bytes(c.path)) for role, c in layout.columns.items()
        }
        for start, stop in runs(bounds, arrow_files.SCAN_TOKENS):
            rows = bounds[start : stop + 1] - bounds[start]
            if rows[-1] > MAX_TOKENS:  # such a sample stands alone in its run
                yield RawRows({TOKENS: np.empty(0, np.int32)}, rows * 0, {0: too_long(rows[-1])})
                continue
            values = {
                role: read_run(files[role], column, int(bounds[start]), int(rows[-1]))
                for role, column in layout.columns.items()
            }
            yield RawRows(values, rows)


def read_run(file: pa.NativeFile, column: Column, first: int, count: int) -> np.ndarray:
    width = column.type.byte_width
    file.seek(first * width)
    data = file.read_buffer(count * width)
    if data.size != count * width:
        raise corpus_changed(column.path)
    return np.frombuffer(data, column.type.to_pandas_dtype())


def map_layout(path: Path, layout: Layout, settings: ScanConfig) -> MappedFile:
    columns = {
        role: MappedColumn(GuardedFiles.open(column.path), column.type, layout.bounds[:-1])
        for role, column in layout.columns.items()
    }
    return MappedFile(path, columns, np.diff(layout.bounds), settings.append_eos)
