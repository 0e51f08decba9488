"""datatrove's `NAME.ds`, which holds ids of two or four bytes.

`NAME.ds.index` has each document's end among the tokens, as uint64. `NAME.ds.loss`, if there is
one, has a byte for each token that says whether it is a target.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.corpus.formats.back_to_back import Column, Layout, map_layout, read_layout
from packprep.corpus.mapped import MappedFile
from packprep.corpus.samples import TOKENS, RawRows
from packprep.errors import CorpusError
from packprep.settings.scan_config import ScanConfig
from packprep.storage.durable import size_of
from packprep.storage.files import file_size, read_whole

_COMPANIONS = ".index", ".loss", ".metadata"
_TYPES = pa.uint16(), pa.uint32()
_REMEDY = "Copy or write the files again."


def read_datatrove(path: Path, settings: ScanConfig) -> Iterator[RawRows]:
    return read_layout(_layout(path))


def map_datatrove(path: Path, settings: ScanConfig) -> MappedFile:
    return map_layout(path, _layout(path), settings)


def parts_of(path: Path) -> tuple[Path, ...]:
    """The tokens, their index, and their mask if they have one."""
    index = path.with_name(path.name + ".index")
    mask = path.with_name(path.name + ".loss")
    return (path, index) if size_of(mask) is None else (path, index, mask)


def tokens_beside(path: Path) -> Path | None:
    """The `.ds` file that this one belongs to, if it is such a companion."""
    is_companion = path.suffix in _COMPANIONS and path.stem.lower().endswith(".ds")
    return path.with_suffix("") if is_companion else None


def _layout(path: Path) -> Layout:
    _, index, *masks = parts_of(path)
    data = read_whole(index)
    bounds = np.append(0, np.frombuffer(data, "<i8", data.size // 8))
    if data.size % 8 or (bounds[1:] < bounds[:-1]).any():
        raise CorpusError(f"{index}: it is cut off, or is no list of documents' ends. {_REMEDY}")
    tokens = int(bounds[-1])
    size = file_size(path)
    kinds = [kind for kind in _TYPES if tokens * kind.byte_width == size]
    if not kinds or _stated_width(path) not in (None, kinds[0].byte_width if tokens else None):
        raise CorpusError(
            f"{path}: its {size:,} bytes are not the {tokens:,} tokens that {index.name} "
            f"describes. One of them is cut off. {_REMEDY}"
        )
    columns = {TOKENS: Column(path, kinds[0])}
    for mask in masks:
        if file_size(mask) != tokens:
            raise CorpusError(f"{mask}: it lacks a byte for each of {tokens:,} tokens. {_REMEDY}")
        columns["loss_mask"] = Column(mask, pa.uint8())
    return Layout(columns, bounds)


def _stated_width(path: Path) -> int | None:
    """The metadata's first line may end in `|2` or `|4`. It shows a file that is cut in half."""
    metadata = path.with_name(path.name + ".metadata")
    if not size_of(metadata) or not file_size(path):
        return None
    line = read_whole(metadata).to_pybytes().splitlines()[0]
    return {b"|2": 2, b"|4": 4}.get(line[-2:])
