"""JSON Lines. Arrow parses them; Python reads only the blocks that Arrow refuses, to say why."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from packprep.corpus.text import blocks, filled_lines
from packprep.errors import CorpusError, RowError
from packprep.scan_config import ScanConfig
from packprep.store.arrow_files import by_role, raw_rows
from packprep.store.samples import OPTIONAL, PACKED, TOKENS, RawRows, choose_columns, mask_prefix


def read_jsonl(path: Path, settings: ScanConfig) -> Iterator[RawRows]:
    return raw_rows(_batches(path, settings))


def _batches(path: Path, settings: ScanConfig) -> Iterator[pa.RecordBatch]:
    names: dict[str, str] = {}
    done = 0
    for block in blocks(path):
        lines = list(filled_lines(*block))
        if not lines:
            continue
        first = _parse(path, *lines[0])
        if not names:
            present = [key for key, value in first.items() if value is not None]
            names = choose_columns(present, settings, f"{path}, line {lines[0][0]}")
            # A column that matters must not go unseen because only later rows have it.
            prefix = mask_prefix(names[TOKENS])
            absent = [*(prefix + role for role in OPTIONAL if role not in names), *PACKED]
            absent = [key for key in absent if key not in present]
        keys = [*names.values(), *absent]
        batch = _parse_fast(block[1], len(lines), {key: _guess(first.get(key)) for key in keys})
        if batch is None:
            batch = _parse_slowly(path, lines, keys)
        for key in absent:
            if batch[key].null_count < len(batch):
                raise RowError(
                    done + batch[key].is_valid().to_numpy(zero_copy_only=False).argmax(),
                    f"it has {key}, and the file's first row does not. Give every row of the "
                    "file a value, or keep the two kinds of row in separate files.",
                )
        yield by_role(batch, names)
        done += len(batch)


def _guess(value: object) -> pa.DataType:
    first = value[0] if isinstance(value, list) and value else 0
    return pa.list_({bool: pa.bool_(), float: pa.float64()}.get(type(first), pa.int64()))


def _parse_fast(block: str, rows: int, kinds: dict[str, pa.DataType]) -> pa.RecordBatch | None:
    data = block.encode()
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(block_size=len(data) + 1, use_threads=False),
            pyarrow.json.ParseOptions(pa.schema(kinds), unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)
    except (pa.ArrowException, OverflowError):
        return None
    # Arrow also takes two objects on one line, or one on two, and line numbers would be wrong.
    return table.combine_chunks().to_batches()[0] if len(table) == rows else None


def _parse_slowly(path: Path, lines: list[tuple[int, str]], keys: list[str]) -> pa.RecordBatch:
    columns: dict[str, list[list[float] | None]] = {key: [] for key in keys}
    for number, line in lines:
        row = _parse(path, number, line)
        for key, values in columns.items():
            place = f"{path}, line {number}: {key}"
            values.append(_numbers(row.get(key), place, flags=key != keys[0]))
    kind = pa.large_list(pa.float64())
    return pa.record_batch({key: pa.array(values, kind) for key, values in columns.items()})


def _numbers(value: object, place: str, flags: bool) -> list[float] | None:
    if value is None:
        return None
    allowed = {int, float, bool} if flags else {int, float}
    wrong = (
        [item for item in value if type(item) not in allowed] if type(value) is list else [value]
    )
    if wrong or not isinstance(value, list):
        raise CorpusError(
            f"{place} must be a list with one number per token, but has "
            f"{json.dumps(wrong[0])[:40]}. Correct the line, or name other token ids with --column."
        )
    try:
        return list(map(float, value))
    except OverflowError:
        raise CorpusError(f"{place} has a number that is far too large. Correct it.") from None


def _parse(path: Path, number: int, line: str) -> dict[str, Any]:
    remedy = "JSON Lines has one whole object on each line: correct or remove this one."
    try:
        row = json.loads(line, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg}, at column {error.colno})"
    except (ValueError, RecursionError) as error:
        problem = f"not usable JSON ({error})"
    else:
        if isinstance(row, dict):
            return row
        problem = "not a JSON object"
    if line.lstrip().startswith("["):
        problem, remedy = "a JSON array", 'Write one object a line, such as {"input_ids": [1, 2]}.'
    raise CorpusError(f"{path}, line {number}: {problem}. {remedy}")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key appears twice")
    return fields
