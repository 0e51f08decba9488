"""Images that lie in a corpus's own files: note where each is, and fetch it from there.

In JSON, CSV and Arrow an image is one run of the file's bytes. Parquet encodes it, so there the
place is its row.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from packprep.corpus.images.files import BadImage, checksum_of, from_base64, read_file
from packprep.corpus.images.table import STORED
from packprep.corpus.text.cells import BadRow, parsed
from packprep.errors import CorpusError
from packprep.piece_images import Image
from packprep.ragged import bounds_of, row_of
from packprep.storage.files import is_remote
from packprep.storage.streams import COMPRESSED

_WINDOW = 2**16  # bytes that are searched at a time, beside the image's own length
_ROWS = 16  # of Parquet at a time
_LARGE_GROUP = 2**28  # bytes
_log = logging.getLogger("packprep")


class Locator:
    """For one file's batches in their order, in which a search never has far to go."""

    def __init__(self, origin: Any, format: str, name: str) -> None:
        self._origin = origin
        self._format = format
        self._name = name
        self._position = 0
        self._escapes_slashes = False
        self._is_checked = False

    def complete(self, images: pa.Table, first_row: int) -> pa.Table:
        stored = images[STORED]
        images = images.drop_columns(STORED)
        if stored.null_count == len(stored):
            return images
        self._check()
        rows = images.to_pylist()
        for row, data in zip(rows, stored.to_pylist(), strict=True):
            if data is None:
                continue
            row["path"] = str(self._origin.absolute())
            if self._format == "parquet":
                row |= {"kind": "parquet", "offset": first_row + row["sample"]}
            else:
                row["offset"], row["size"] = self._find(data, row["kind"] == "base64")
        return pa.Table.from_pylist(rows, images.schema)

    def _check(self) -> None:
        if self._is_checked:
            return
        self._is_checked = True
        origin = self._origin
        if not isinstance(origin, Path) or is_remote(origin) or origin.suffix.lower() in COMPRESSED:
            raise self._unreachable()
        if self._format == "parquet":
            metadata = pq.read_metadata(origin)
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            largest = max(group.total_byte_size for group in groups)
            if largest > _LARGE_GROUP:
                _log.warning(
                    f"{self._name}: training will read a row group of up to {largest / 1e6:,.0f} "
                    "MB for each image. Write smaller groups, or save the dataset as Arrow."
                )

    def _find(self, data: bytes, is_text: bool) -> tuple[int, int]:
        forms = {False: data} | ({True: data.replace(b"/", rb"\/")} if is_text else {})
        for is_escaped in sorted(forms, key=lambda form: form != self._escapes_slashes):
            for start in self._position, 0:
                offset = _search(self._origin, forms[is_escaped], start)
                if offset is not None:
                    self._position = offset
                    self._escapes_slashes = is_escaped
                    return offset, len(forms[is_escaped])
        raise self._unreachable()

    def _unreachable(self) -> CorpusError:
        return CorpusError(
            f"{self._name}: it holds images that a reader could not fetch from it, and a plan does "
            "not copy them. Save it to a disk as Parquet, or as Arrow or UTF-8 JSON Lines with no "
            "compression, or save the images as files."
        )


def _search(path: Path, wanted: bytes, start: int) -> int | None:
    stride = len(wanted) + _WINDOW
    with open(path, "rb") as file:
        while True:
            file.seek(start)
            window = file.read(stride + len(wanted))
            found = window.find(wanted)
            if found >= 0:
                return start + found
            if len(window) <= stride:
                return None
            start += stride


def fetch(image: Image, path: str) -> bytes:
    """The bytes that were scanned, from where its `path` is now."""
    if image.kind == "parquet":
        candidates = _bytes_in(_parquet_row(path, image.offset))
    else:
        data = read_file(path, image.offset, None if image.kind == "file" else image.size)
        candidates = iter([from_base64(data) if image.kind == "base64" else data])
    for data in candidates:
        if checksum_of(data) == image.checksum:
            return data
    raise BadImage("has changed since the corpus was scanned")


def _parquet_row(path: str, row: int) -> Any:
    read_file(path, 0, 1)  # for its errors
    try:
        with pq.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            bounds = bounds_of(np.array([group.num_rows for group in groups]))
            group = row_of(bounds, row)
            row -= int(bounds[group])
            for batch in file.iter_batches(_ROWS, [group], use_threads=False):
                if row < len(batch):
                    return batch.slice(row, 1).to_pylist()
                row -= len(batch)
    except (pa.ArrowException, OSError) as error:
        raise BadImage(f"cannot be read ({error})") from None
    return None


def _bytes_in(value: Any) -> Iterator[bytes]:
    """Whatever in a row may be an image."""
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _bytes_in(item)
    elif isinstance(value, str):
        with suppress(BadImage, BadRow):
            if value.lstrip().startswith(("[", "{")):
                yield from _bytes_in(parsed(value, "a cell"))
            else:
                yield from_base64(value.rpartition(",")[2].encode(errors="replace"))
