"""One long array of ids, as OLMo and nanoGPT save a corpus. `--eos-id` parts it into samples.

OLMo's `.npy` and nanoGPT's `.bin` have no header, so `--id-type` must say how wide an id is. A real
`.npy` says so itself, and so does the `.bin` of llm.c, whose documents begin with the EOS.
"""

import io
import struct
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packprep.corpus.formats import arrow_files
from packprep.corpus.formats.back_to_back import Column, Layout, map_layout, read_layout, read_run
from packprep.corpus.mapped import MappedFile
from packprep.corpus.samples import IF_LENGTHS, TOKENS, RawRows
from packprep.errors import CorpusError
from packprep.settings.scan_config import ScanConfig
from packprep.storage.durable import size_of
from packprep.storage.streams import open_bytes, stamp_of

NEEDS_EOS = "If it is one flat array of token ids, as OLMo's and nanoGPT's are, pass --eos-id."

_START = 2**16  # bytes, which hold any header, and enough ids to show their width
_LLM_C = struct.Struct("<iii")  # magic, version, tokens
_LLM_C_SIZE = 1024
_LLM_C_TYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_MOST_IDS = 2**21  # far more than any vocabulary has
_ENOUGH = 256  # ids. Two narrow ones may pass for a wide one by chance, but not so many times


class _Header(NamedTuple):
    type: np.dtype
    size: int  # in bytes
    tokens: int | None = None
    eos_comes_first: bool = False


def read_flat(path: Path, settings: ScanConfig) -> Iterator[RawRows]:
    return read_layout(_layout(path, stamp_of(path), settings.eos_id, settings.id_type))


def map_flat(path: Path, settings: ScanConfig) -> MappedFile:
    layout = _layout(path, stamp_of(path), settings.eos_id, settings.id_type)
    return map_layout(path, layout, settings)


@lru_cache(maxsize=64)  # it reads the whole file, and a scan both maps and reads it
def _layout(path: Path, stamp: object, eos: int | None, id_type: str | None) -> Layout:
    if eos is None:
        raise CorpusError(f"{path}: nothing marks where its samples end. {NEEDS_EOS}{IF_LENGTHS}")
    _refuse_masks(path)
    with open_bytes(path) as file:
        header = _header(path, file.read(_START), id_type)
        width = header.type.itemsize
        tokens, rest = divmod(file.size() - header.size, width)
        if rest or header.size % width or header.tokens not in (None, tokens):
            raise CorpusError(
                f"{path}: its {file.size():,} bytes are no whole array of {header.type}. It is "
                "cut off, or of another type. Copy it again, or correct --id-type."
            )
        column = Column(path, pa.from_numpy_dtype(header.type))
        first = header.size // width
        stop = first + tokens
        places = [np.empty(0, np.int64)]
        for start in range(first, stop, arrow_files.SCAN_TOKENS):
            ids = read_run(file, column, start, min(arrow_files.SCAN_TOKENS, stop - start))
            places.append(np.flatnonzero(ids == eos) + start)
    cuts = np.concatenate(places) + (not header.eos_comes_first)
    if tokens and not len(cuts):
        raise CorpusError(
            f"{path}: none of its {tokens:,} tokens is --eos-id {eos}, so it would be one sample. "
            "Pass the id that its tokenizer puts between documents."
        )
    inner = cuts[(cuts > first) & (cuts < stop)]
    return Layout({TOKENS: column}, np.concatenate([[first], inner, [stop]]))


def _refuse_masks(path: Path) -> None:
    """OLMo keeps those of its chats in `labels_mask_part_0000.npy`, beside the ids."""
    mask = path.with_name(path.name.replace("token_ids", "labels_mask"))
    if "mask" in mask.name.lower() and size_of(mask) is not None:
        raise CorpusError(
            f"{mask}: by its name it is a mask, and a flat array's masks are not read. Plan from "
            "the chats themselves, or save ids and masks as columns of Parquet."
        )


def _header(path: Path, start: bytes, id_type: str | None) -> _Header:
    header = _npy_header(path, start) or _llm_c_header(start)
    if header and id_type not in (None, header.type.name):
        raise CorpusError(f"{path}: its header says {header.type}. Leave --id-type {id_type} out.")
    if header:
        return header
    as_wide = np.frombuffer(start, "<u4", len(start) // 4)
    likely = "uint32" if as_wide.max(initial=0) < _MOST_IDS else "uint16"
    if id_type is None:
        raise CorpusError(
            f"{path}: it has no header that says how wide an id is. Pass --id-type uint16 or "
            f"uint32: its start looks like {likely}."
        )
    if id_type != likely and np.count_nonzero(as_wide) >= _ENOUGH:
        raise CorpusError(f"{path}: its ids are {likely}, by their values. Correct --id-type.")
    return _Header(np.dtype(id_type), 0)


def _npy_header(path: Path, start: bytes) -> _Header | None:
    form = np.lib.format
    if not start.startswith(form.MAGIC_PREFIX):
        return None
    file = io.BytesIO(start)
    try:
        is_first = form.read_magic(file) == (1, 0)
        shape, _, kind = (form.read_array_header_1_0 if is_first else form.read_array_header_2_0)(
            file
        )
    except Exception:  # of many types, from Python's tokenizer and parser
        raise CorpusError(f"{path}: its .npy header is damaged. Copy or save it again.") from None
    if len(shape) != 1 or kind.kind not in "iu" or not kind.isnative:
        raise CorpusError(
            f"{path}: it holds {kind.str} of shape {shape}, and not one flat array of ids. Save it "
            "with one dimension, as little-endian integers."
        )
    return _Header(kind, file.tell(), shape[0])


def _llm_c_header(start: bytes) -> _Header | None:
    magic, version, tokens = _LLM_C.unpack(start[: _LLM_C.size].ljust(_LLM_C.size))
    kind = _LLM_C_TYPES.get((magic, version))
    return _Header(np.dtype(kind), _LLM_C_SIZE, tokens, eos_comes_first=True) if kind else None
