"""Megatron-LM's `.bin`/`.idx` pair. A sample is a document, which may have several sequences.

The `.idx` is a header, the sequences' lengths (int32) and byte positions (int64), the documents'
bounds among the sequences (int64) and, for multimodal data, one byte per sequence.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.corpus.formats.back_to_back import Column, Layout, map_layout, read_layout
from packprep.corpus.mapped import MappedFile
from packprep.corpus.samples import TOKENS, RawRows
from packprep.errors import CorpusError
from packprep.ragged import bounds_of
from packprep.settings.scan_config import ScanConfig
from packprep.storage.files import file_size, read_whole

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, token type, sequences, document bounds
_MAGIC = b"MMIDIDX\0\0"
_TOKEN_TYPES = {
    1: pa.uint8(),
    2: pa.int8(),
    3: pa.int16(),
    4: pa.int32(),
    5: pa.int64(),
    6: pa.float64(),
    7: pa.float32(),
    8: pa.uint16(),
}


def read_megatron(path: Path, settings: ScanConfig) -> Iterator[RawRows]:
    return read_layout(_layout(path))


def map_megatron(path: Path, settings: ScanConfig) -> MappedFile:
    return map_layout(path, _layout(path), settings)


def _layout(path: Path) -> Layout:
    kind, bounds = parse_index(read_whole(path), path)
    data = path.with_suffix(".bin")
    size = file_size(data)
    wanted = int(bounds[-1]) * kind.byte_width
    if size != wanted:
        raise CorpusError(
            f"{data}: it has {size:,} bytes, but {path.name} describes {wanted:,}. It is cut off, "
            "or belongs to another index. Copy or write the pair again."
        )
    return Layout({TOKENS: Column(data, kind)}, bounds)


def parse_index(index: pa.Buffer, path: object) -> tuple[pa.DataType, np.ndarray]:
    """The tokens' type, and the documents' bounds among the tokens."""

    def require(holds: object, problem: str) -> None:
        if not holds:
            raise CorpusError(f"{path}: {problem}. Copy or write the .bin and .idx pair again.")

    require(index.size >= _HEADER.size, "the index is cut off inside its header")
    magic, version, code, sequences, documents = _HEADER.unpack_from(index)
    require(magic == _MAGIC, "not a Megatron index, as it does not begin with MMIDIDX")
    require(version == 1, f"the index has version {version}, and only version 1 is known")
    require(code in _TOKEN_TYPES, f"the token type {code} is not known")
    size = _HEADER.size + 12 * sequences + 8 * documents
    require(index.size >= size, f"the index is cut off at {index.size:,} of {size:,} bytes")
    require(index.size in (size, size + sequences), "the index is longer than its header says")

    lengths = np.frombuffer(index, "<i4", sequences, _HEADER.size)
    positions = np.frombuffer(index, "<i8", sequences, _HEADER.size + 4 * sequences)
    firsts = np.frombuffer(index, "<i8", documents, _HEADER.size + 12 * sequences)
    kind = _TOKEN_TYPES[code]
    bounds = bounds_of(lengths)
    require(lengths.min(initial=0) >= 0, "a sequence has a negative length")
    require(
        np.array_equal(positions, bounds[:-1] * kind.byte_width),
        "the sequences' positions do not follow from their lengths",
    )
    spans_all = documents and firsts[0] == 0 and firsts[-1] == sequences
    is_rising = np.all(firsts[1:] >= firsts[:-1])
    require(spans_all and is_rising, "the documents do not cover every sequence once")
    return kind, bounds[firsts]
