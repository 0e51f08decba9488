"""Parquet files."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from packprep.errors import CorpusError
from packprep.scan_config import ScanConfig
from packprep.store.arrow_files import by_role, raw_rows, select_columns
from packprep.store.samples import RawRows

_ROWS = 512  # at a time: few enough for long documents


def read_parquet(path: Path, settings: ScanConfig) -> Iterator[RawRows]:
    return raw_rows(_batches(path, settings))


def _batches(path: Path, settings: ScanConfig) -> Iterator[pa.RecordBatch]:
    try:
        with pyarrow.parquet.ParquetFile(
            path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        ) as file:
            names = select_columns(file.schema_arrow, settings, str(path))
            for batch in file.iter_batches(_ROWS, columns=list(names.values()), use_threads=False):
                yield by_role(batch, names)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise CorpusError(
            f"{path}: not a readable Parquet file ({error}). Copy or write it again."
        ) from None
