"""What a row says of its branches beside their tokens: values, a verdict and a key."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash

from packprep.corpus.bundling import Key, RowValues
from packprep.corpus.keys import VALUES, key_of, or_ignore
from packprep.corpus.text.cells import BadRow, is_absent, parsed, quoted, without_nulls
from packprep.corpus.text.marks import as_number, refuse_thousands

_LARGEST = float(np.finfo(np.float32).max)
_VERDICTS: dict[float | None, float] = {1: 1.0, 0: 0.0, -1: 0.0}


def value_columns(names: Iterable[str]) -> list[str]:
    return [name for name in names if key_of(name) in VALUES]


def read_values(
    row: Mapping[str, Any], columns: Iterable[str], count: int, is_pair: bool, used: set[str]
) -> RowValues:
    """For a row of so many branches. The columns that gave one are added to `used`."""
    values: RowValues = {}
    for column in columns:
        name, side = VALUES[key_of(column)]
        if is_absent(row.get(column)) or (side is not None and not is_pair):
            continue
        try:
            numbers = _numbers(row[column], column, count if side is None else 1)
        except BadRow:
            if name == "score" and side is None:  # people keep all kinds of things under that name
                continue
            raise
        known = values.setdefault(name, [np.nan] * count)
        for index, number in enumerate(numbers, side or 0):
            if not np.isnan(known[index]) and known[index] != number:
                raise BadRow(f"it has two values for its {name}, one in {column!r}. Keep one.")
            known[index] = number
        used.add(column)
    return values


def _numbers(given: Any, column: str, count: int) -> list[float]:
    """A lone number is every branch's."""
    if isinstance(given, str) and given.lstrip().startswith("["):
        given = parsed(given, repr(column))
    if not isinstance(given, list):
        return [_number(given, column)] * count
    if len(given) != count:
        raise BadRow(
            f"its {column!r} has {len(given):,} values, and needs {count:,}: one for each answer. "
            f"If it has one for each token id, pass --keep-column {column}. {or_ignore(column)}"
        )
    return [_number(value, column) for value in given]


def _number(value: Any, column: str) -> float:
    number = as_number(value)
    if number is None or not abs(number) <= _LARGEST:
        raise BadRow(
            f"its {column!r} has {quoted(value)}, not a finite number. Correct it. "
            + or_ignore(column)
        )
    refuse_thousands(value, column, "it")
    return number


def as_verdict(value: Any) -> float | None:
    """1 for an answer to learn, 0 for one to avoid, and None for anything else."""
    return _VERDICTS.get(as_number(value))


def bundle_key(value: Any, column: str) -> Key:
    """The same for 7, 7.0 and "7", as formats differ in how they keep a number."""
    if is_absent(value):
        raise BadRow(f"it has no value for --bundle-by {column}. Add one, or correct the flag.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    is_nested = isinstance(value, list | dict)
    text = json.dumps(without_nulls(value), sort_keys=True, default=str) if is_nested else value
    return divmod(xxhash.xxh3_128_intdigest(str(text).encode(errors="surrogatepass")), 2**64)
