"""Files that hold only lengths: a `.npy`, one number per line, or a `length,count` table."""

import io
import re
from pathlib import Path

import numpy as np

from packprep.corpus.text import blocks, filled_lines, line_of_row
from packprep.errors import CorpusError
from packprep.ragged import bounds_of, row_of

MAX_SAMPLES = 2**32

_SEPARATOR = re.compile(r"\s*[,;\t]\s*|\s+")
_WHOLE = re.compile(r"\+?([0-9]{1,15})(\.0{1,2})?")  # not 1.000, which may mean a thousand
_HEADERS = (["length"], ["lengths"], ["length", "count"])
_FORMS = "Give one whole number a line, or a table whose first line is length,count."


def read_npy(path: Path) -> np.ndarray:
    try:
        lengths = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, SyntaxError, TypeError, OverflowError) as error:
        raise CorpusError(
            f"{path}: not a readable .npy file of integers ({error}). Save it with numpy.save."
        ) from None
    if lengths.ndim != 1 or (lengths.size and lengths.dtype.kind not in "iu"):
        raise CorpusError(
            f"{path}: it holds {lengths.dtype} of shape {lengths.shape}. "
            "Save a one-dimensional array of integers."
        )
    return np.array(lengths, np.int64)


def read_text(path: Path) -> np.ndarray:
    _, table = _read_table(path)
    if table.shape[1] == 1:
        return table[:, 0]
    if table[:, 1].sum(dtype=np.float64) >= MAX_SAMPLES:
        raise CorpusError(f"{path}: the counts add up to over {MAX_SAMPLES:,} samples. Lower them.")
    return np.repeat(table[:, 0], table[:, 1])


def line_of_sample(path: Path, sample: int) -> int:
    headers, table = _read_table(path)
    row = sample if table.shape[1] == 1 else row_of(bounds_of(table[:, 1]), sample)
    return line_of_row(path, headers + row)


def _read_table(path: Path) -> tuple[int, np.ndarray]:
    """The number of header lines, and the numbers in one column or two."""
    headers, width, parts = 0, 0, []
    for first, block in blocks(path):
        if not width and block.strip():
            number, line = next(filled_lines(first, block))
            names = [field.lower() for field in _fields(line)]
            # Without its header, a table's 1,024 could as well be one length.
            headers, width = (1, len(names)) if names in _HEADERS else (0, 1)
            if headers:
                first, block = number + 1, block.partition(line)[2][1:]
        if block.strip():
            parts.append(_parse(path, first, block, width))
    return headers, np.concatenate(parts) if parts else np.empty((0, 1), np.int64)


def _parse(path: Path, first: int, block: str, width: int) -> np.ndarray:
    try:
        table = np.loadtxt(io.StringIO(block), np.int64, comments=None, delimiter=",", ndmin=2)
        if table.shape[1] == width and table.min() >= 0:
            return table
    except (ValueError, OverflowError):
        pass
    rows = []
    for number, line in filled_lines(first, block):
        matches = [_WHOLE.fullmatch(field) for field in _fields(line)]
        if len(matches) != width or not all(matches):
            wanted = "a length" if width == 1 else "a length and a count"
            raise CorpusError(
                f"{path}, line {number}: {line.strip()[:40]!r} is not {wanted}. {_FORMS}"
            )
        rows.append([int(match[1]) for match in matches if match])
    return np.array(rows, np.int64)


def _fields(line: str) -> list[str]:
    return [field.strip('"') for field in _SEPARATOR.split(line.strip())]
