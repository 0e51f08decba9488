"""The table of corpus formats, and what a file's name says about its format.

A new format is one file in this folder and one line in `FORMATS`.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from packprep.corpus.formats import (
    arrow_files,
    dataset,
    datatrove,
    delimited,
    flat,
    jsonl,
    megatron,
    plain,
)
from packprep.corpus.formats.parquet import read_parquet
from packprep.corpus.formats.records import Batches
from packprep.corpus.formats.tables import read_arrow
from packprep.corpus.mapped import MappedFile
from packprep.settings.scan_config import ScanConfig
from packprep.storage.streams import COMPRESSED


class Format(NamedTuple):
    endings: str  # of its files' names, in lower case, with spaces between them
    read: Callable[[Any, ScanConfig], Batches]
    # The line on which each row starts, if its files have lines.
    row_lines: Callable[[Path, ScanConfig], Iterator[int]] | None = None
    # Opens a file for random access, if its token ids can be read in place.
    mapper: Callable[[Path, ScanConfig], MappedFile | None] | None = None
    # People keep statistics and notes beside a corpus. In a folder, a file of more doubt than
    # another is read only if it seems to hold samples.
    doubt: int = 0
    is_bare: bool = False  # whether it holds only ids, with no columns and never compressed


# Plans and token stores record these keys.
FORMATS = {
    "jsonl": Format(".jsonl .ndjson .json", jsonl.read_jsonl, jsonl.row_lines),
    "parquet": Format(".parquet .pq", read_parquet),
    "arrow": Format(".arrow .arrows .feather .ipc", read_arrow, mapper=arrow_files.map_arrow),
    "megatron": Format(
        ".idx .bin", megatron.read_megatron, mapper=megatron.map_megatron, is_bare=True
    ),
    # A .bin that has no .idx is one too.
    "flat": Format(".npy", flat.read_flat, mapper=flat.map_flat, is_bare=True),
    "datatrove": Format(
        ".ds", datatrove.read_datatrove, mapper=datatrove.map_datatrove, doubt=1, is_bare=True
    ),
    "csv": Format(".csv .tsv", delimited.read_csv, delimited.row_lines, doubt=2),
    "plain": Format(".txt .text", plain.read_plain, plain.row_lines, doubt=3),
    "dataset": Format("", dataset.read_dataset),
}
# With --lengths, files hold no samples, and their endings mean this instead.
LENGTH_FORMATS = {".npy": "npy", ".txt": "text", ".csv": "text", ".tsv": "text"}
BARE = {key for key, row in FORMATS.items() if row.is_bare}


def format_by_name(path: Path) -> str | None:
    ending = path.suffix.lower()
    if ending in COMPRESSED:
        form = _format_with(unpacked(path).suffix.lower())
        return None if form in BARE else form
    return _format_with(ending) or ("datatrove" if datatrove.tokens_beside(path) else None)


def _format_with(ending: str) -> str | None:
    for key, row in FORMATS.items():
        if ending in row.endings.split():
            return key
    return None


def parts_of(path: Path, form: str) -> tuple[Path, ...]:
    """The files that are read for this one: a Megatron index has its tokens beside it."""
    if form == "datatrove":
        return datatrove.parts_of(path)
    return (path, path.with_suffix(".bin")) if form == "megatron" else (path,)


def is_packed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSED


def unpacked(path: Path) -> Path:
    return path.with_suffix("") if is_packed(path) else path


def known_endings(lengths: bool) -> str:
    if lengths:
        return f"packprep reads files that end in {', '.join(LENGTH_FORMATS)}."
    endings = [ending for row in FORMATS.values() for ending in row.endings.split()]
    return f"packprep reads files that end in {', '.join(endings)}, and perhaps .gz or .zst."
