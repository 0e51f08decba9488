"""Copy runs of typed values out of a file, on a disk or in object storage."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from packprep.ragged import bounds_of
from packprep.storage.files import read_ranges
from packprep.storage.guarded import FileChanged

_LARGEST_REQUEST = 2**23  # bytes. A longer run is cut, so that its parts travel side by side


class Copier(Protocol):
    """`GuardedFiles`, a `RemoteFile`, or something that passes one on."""

    size: int

    def copy(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """These runs of bytes, back to back, in a new array."""


class Runs(NamedTuple):
    """Runs of values, counted as if the whole file were one array of their type."""

    type: pa.DataType
    starts: np.ndarray
    sizes: np.ndarray


class RemoteFile:
    """A file in object storage. Runs that are at most `gap` bytes apart are fetched as one."""

    def __init__(self, path: Path, size: int, gap: int = 2**16) -> None:
        self.paths = [path]
        self.size = size
        self._gap = gap
        self._whole: np.ndarray | None = None

    def fetch_all(self) -> None:
        """Keep the whole file in memory, so that no later copy needs a request."""
        if self._whole is None:
            self._whole = self._fetch([0], [self.size])

    def copy(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        starts = starts[sizes > 0]
        sizes = sizes[sizes > 0]
        if (starts < 0).any() or (starts + sizes > self.size).any():
            raise FileChanged(self.paths[0])
        if self._whole is not None:
            return take(self._whole, starts, sizes)
        lows, highs = merge_runs(starts, starts + sizes, self._gap)
        fetched = self._fetch(lows.tolist(), highs.tolist())
        merged = np.searchsorted(lows, starts, side="right") - 1
        return take(fetched, bounds_of(highs - lows)[merged] + starts - lows[merged], sizes)

    def _fetch(self, starts: list[int], stops: list[int]) -> np.ndarray:
        firsts = []
        lasts = []
        for start, stop in zip(starts, stops, strict=True):
            for first in range(start, stop, _LARGEST_REQUEST):
                firsts.append(first)
                lasts.append(min(first + _LARGEST_REQUEST, stop))
        data = b"".join(read_ranges(self.paths[0], firsts, lasts))
        if len(data) != sum(stops) - sum(starts):
            raise FileChanged(self.paths[0])
        return np.frombuffer(data, np.uint8)


def read_values(file: Copier, wanted: Sequence[Runs]) -> list[np.ndarray]:
    """An array for each of `wanted`. All come in one copy, and so in one round of requests."""
    # The widest values come first, so that every array is aligned.
    order = sorted(range(len(wanted)), key=lambda number: -wanted[number].type.bit_width)
    starts, sizes = zip(*(_in_bytes(wanted[number]) for number in order), strict=True)
    copied = file.copy(np.concatenate(starts), np.concatenate(sizes))
    arrays = {}
    for number, byte_counts in zip(order, sizes, strict=True):
        kind, value_starts, value_sizes = wanted[number]
        bounds = bounds_of(byte_counts)
        data = copied[: bounds[-1]]
        copied = copied[bounds[-1] :]
        if kind.bit_width > 1:
            arrays[number] = data.view(kind.to_pandas_dtype())
        else:  # Arrow packs 8 flags into a byte, so a run starts and ends anywhere in one
            bits = np.unpackbits(data, bitorder="little")
            arrays[number] = take(bits, 8 * bounds[:-1] + value_starts % 8, value_sizes).view(bool)
    return [arrays[number] for number in range(len(wanted))]


def _in_bytes(runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """The starts and the sizes of the runs of bytes that hold these values."""
    starts = runs.starts.astype(np.int64, copy=False)
    firsts = starts * runs.type.bit_width // 8
    return firsts, ((starts + runs.sizes) * runs.type.bit_width + 7) // 8 - firsts


def merge_runs(starts: np.ndarray, stops: np.ndarray, gap: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort runs, drop the empty ones, and join those that overlap or are at most `gap` apart.

    With a gap of 1, the runs 7-9, 0-3 and 4-5 give the starts [0, 7] and the stops [5, 9].
    """
    filled = np.flatnonzero(starts < stops)
    order = filled[np.argsort(starts[filled])]
    starts = starts[order]
    stops = np.maximum.accumulate(stops[order])
    is_apart = starts[1:] > stops[:-1] + gap
    return np.append(starts[:1], starts[1:][is_apart]), np.append(stops[:-1][is_apart], stops[-1:])


def take_rows(flat: np.ndarray, bounds: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """These rows, back to back. Arrow copies strings with much less work for each than lists."""
    data = np.ascontiguousarray(flat)
    buffers = [None, pa.py_buffer(bounds.astype(np.int64) * data.itemsize), pa.py_buffer(data)]
    _, offsets, taken = (
        pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers).take(rows).buffers()
    )
    size = np.frombuffer(offsets, np.int64)[len(rows)]
    return np.frombuffer(taken, data.dtype, size // data.itemsize) if size else data[:0]


def take(flat: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`flat[start:start + size]` for each run, back to back. Arrow copies them."""
    if flat.dtype == bool:  # Arrow would pack them into bits
        return take(flat.view(np.uint8), starts, sizes).astype(bool)
    runs = pa.LargeListViewArray.from_arrays(starts, sizes, pa.array(flat))
    return runs.flatten().to_numpy(zero_copy_only=False)
