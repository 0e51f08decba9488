"""Rows of unequal length, held as one flat array and the bounds of the rows in it."""

from collections.abc import Iterator

import numpy as np


def bounds_of(sizes: np.ndarray) -> np.ndarray:
    """0, then the running sums: row i is `flat[bounds[i]:bounds[i + 1]]`."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=bounds[1:])
    return bounds


def sizes_of(bounds: np.ndarray) -> np.ndarray:
    """`np.diff`, in a fifth of its time on a small array."""
    return bounds[1:] - bounds[:-1]


def stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of keys from 0 up. Sorting keys that end in their index is faster."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    joined = keys.astype(np.int64) << bits | np.arange(len(keys))
    joined.sort()
    return joined & (2**bits - 1)


def row_sums(flat: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The exact sum of each row, and 0 for an empty one."""
    return _reduce(np.add, flat, bounds)


def row_maxima(flat: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The largest value of each row, and 0 for an empty one."""
    return _reduce(np.maximum, flat, bounds)


def _reduce(operation: np.ufunc, flat: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    filled = bounds[1:] > bounds[:-1]
    if filled.all() and len(filled):
        return operation.reduceat(flat[: bounds[-1]], bounds[:-1], dtype=np.int64)
    result = np.zeros(len(filled), np.int64)
    result[filled] = operation.reduceat(flat[: bounds[-1]], bounds[:-1][filled], dtype=np.int64)
    return result


def ranges(starts: np.ndarray | int, sizes: np.ndarray) -> np.ndarray:
    """`arange(start, start + size)` for each row, back to back."""
    bounds = bounds_of(sizes)
    values = np.repeat(starts - bounds[:-1], sizes)
    values += np.arange(bounds[-1])
    return values


def row_of(bounds: np.ndarray, position: int | np.integer) -> int:
    """The row that holds a position of the flat array."""
    return int(np.searchsorted(bounds, position, side="right")) - 1


def runs(bounds: np.ndarray, limit: int) -> Iterator[tuple[int, int]]:
    """Cut rows into (start, stop) runs of at most `limit` values. A larger row stands alone."""
    start = 0
    while start < len(bounds) - 1:
        stop = max(row_of(bounds, bounds[start] + limit), start + 1)
        yield start, stop
        start = stop


def aligned(lengths: np.ndarray, alignment: int) -> np.ndarray:
    """Each length, rounded up to a multiple of `alignment`. A power of two needs no division."""
    padded = lengths + (alignment - 1)
    if alignment & (alignment - 1):
        padded //= alignment
        padded *= alignment
    elif alignment > 1:
        padded &= -alignment
    return padded
