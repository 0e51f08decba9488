"""A remote Arrow file in memory, of which only the parts that are asked for are fetched.

Arrow reads the mirror as it reads a mapped file, without copying. So an array's address tells
where its bytes are in the remote file, before they have come.
"""

import mmap
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.store.files import read_ranges
from packprep.store.manifest import damaged, unreachable

_TAIL = 2**12  # holds most footers
_GAP = 2**9  # fewer bytes than the headers of another request
_LARGEST_REQUEST = 2**23
_BLOCK = np.dtype([("offset", "<i8"), ("metadata", "<i4"), ("", "<i4"), ("body", "<i8")])


class Mirror:
    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._memory = mmap.mmap(-1, size)  # pages cost nothing until they are written
        self.buffer = pa.py_buffer(self._memory)

    def fetch(self, starts: np.ndarray, stops: np.ndarray) -> None:
        starts, stops = np.clip(starts, 0, self.buffer.size), np.clip(stops, 0, self.buffer.size)
        firsts, lasts = _requests(starts[starts < stops], stops[starts < stops])
        try:
            parts = read_ranges(self._path, firsts, lasts)
        except OSError as error:
            raise unreachable(error) from error
        for start, stop, part in zip(firsts, lasts, parts, strict=True):
            if len(part) != stop - start:
                raise damaged(self._path, "its size has changed while it was read")
            self._memory[start:stop] = part

    def fetch_metadata(self) -> None:
        """The footer and each record batch's header, which is all that opening the file reads."""
        size = self.buffer.size
        self.fetch(np.array([0, size - _TAIL]), np.array([8, size]))
        footer = size - 10 - self._number("<i", size - 10)  # its length and "ARROW1" follow it
        self.fetch(np.array([footer]), np.array([size - _TAIL]))
        # pyarrow does not show the blocks. They are field 3 of the footer, which is a FlatBuffer.
        table = footer + self._number("<I", footer)
        field = table + self._number("<H", table - self._number("<i", table) + 4 + 2 * 3)
        vector = field + self._number("<I", field)
        blocks = np.frombuffer(self._memory, _BLOCK, self._number("<I", vector), vector + 4)
        self.fetch(blocks["offset"], blocks["offset"] + blocks["metadata"])

    def fetch_buffers(self, buffers: Iterable[pa.Buffer | None]) -> None:
        spans = np.array([(own.address, own.size) for own in buffers if own], np.int64)
        starts, sizes = spans.reshape(-1, 2).T
        self.fetch(starts - self.buffer.address, starts + sizes - self.buffer.address)

    def fetch_values(self, wanted: Iterable[tuple[pa.Array, np.ndarray, np.ndarray]]) -> None:
        """Of each flat array, the runs with these starts and sizes."""
        firsts, lasts = [], []
        for values, starts, sizes in wanted:
            if len(values):
                at, bits = values.buffers()[1].address - self.buffer.address, values.type.bit_width
                firsts.append(at + starts * bits // 8)
                lasts.append(at + ((starts + sizes) * bits + 7) // 8)
        if firsts:
            self.fetch(np.concatenate(firsts), np.concatenate(lasts))

    def _number(self, form: str, at: int) -> int:
        if not 0 <= at <= self.buffer.size - struct.calcsize(form):
            raise ValueError("the footer points outside the file")
        return struct.unpack_from(form, self._memory, at)[0]


def _requests(starts: np.ndarray, stops: np.ndarray) -> tuple[list[int], list[int]]:
    """Join runs that nearly touch, and cut long ones so that their parts travel side by side."""
    order = np.argsort(starts)
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    apart = np.flatnonzero(starts[1:] > stops[:-1] + _GAP)
    joined = zip([*starts[:1], *starts[apart + 1]], [*stops[apart], *stops[-1:]], strict=True)
    parts = [
        (at, min(at + _LARGEST_REQUEST, int(stop)))
        for start, stop in joined
        for at in range(start, stop, _LARGEST_REQUEST)
    ]
    return [start for start, _ in parts], [stop for _, stop in parts]
