"""Parse JSON's lists of whole numbers, in a third of the time that a parser of all JSON takes."""

import numpy as np
import pyarrow as pa

from packprep.ragged import bounds_of

_LARGEST = 2**53  # beyond it, Python's way of reading rounds


def parse_lists(lists: list[str]) -> pa.LargeListArray | None:
    """None unless all are written as JSON's writers do: as `[1, -2]` or `[1,-2]`."""
    text = ",".join([one[1:-1] for one in lists])
    data = text.encode()
    if not _is_plain(data):
        return None
    values = np.fromstring(data, np.int64, sep=",")
    if max(values.max(), -int(values.min())) > _LARGEST:  # numpy would clip a huge one
        return None
    ends = bounds_of(np.array([len(one) - 1 for one in lists]))
    commas = np.flatnonzero(np.frombuffer(data, np.uint8) == ord(","))
    bounds = np.append(commas.searchsorted(ends[:-1]), len(values))
    return pa.LargeListArray.from_arrays(bounds, values)


def _is_plain(data: bytes) -> bool:
    """Whether it is whole numbers that JSON allows, with a comma and perhaps a space between."""
    letters = np.frombuffer(b"," + data + b",", np.uint8)
    is_digit = letters - np.uint8(ord("0")) < 10
    is_comma = letters == ord(",")
    is_space = letters == ord(" ")
    is_minus = letters == ord("-")
    is_gap = is_comma | is_space
    # Each character that is no digit needs the right one before it.
    follows_well = is_comma[1:] & is_digit[:-1]
    follows_well |= is_space[1:] & is_comma[:-1]
    follows_well |= is_minus[1:] & is_gap[:-1]
    follows_well |= is_digit[1:]
    has_leading_zero = ~is_digit[:-2] & (letters[1:-1] == ord("0")) & is_digit[2:]
    return bool(follows_well.all() and not has_leading_zero.any())
