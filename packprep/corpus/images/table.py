"""A corpus's images as one Arrow table, in the order of their samples and tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

SCHEMA = pa.schema(
    {
        "sample": pa.int64(),
        "start": pa.int64(),  # its tokens in the sample, with the marks around them
        "stop": pa.int64(),
        "runs": pa.int32(),
        "tokens": pa.int32(),  # in each run
        "checksum": pa.uint64(),
        "kind": pa.string(),
        "path": pa.large_string(),
        "offset": pa.int64(),
        "size": pa.int64(),
    }
)
CONTENT = "sample", "start", "stop", "runs", "tokens", "checksum"  # wherever the files are
STORED = "stored"  # until `embedded` has placed it: an image as the corpus file holds it

_FACTS = b"packprep"


class Facts(NamedTuple):
    """Of one file's images."""

    rule: str  # a hash of the processor's settings
    kind: str  # of the processor
    token_id: int
    stand_in_tokens: int
    processor: str  # where to load it from
    min_pixels: int | None
    max_pixels: int | None
    home: str  # the folder that paths were relative to


def with_facts(table: pa.Table, facts: Facts) -> pa.Table:
    return table.replace_schema_metadata({_FACTS: msgspec.json.encode(facts)})


def facts_of(table: pa.Table) -> Facts:
    return msgspec.json.decode(table.schema.metadata[_FACTS], type=Facts)


def renumbered(table: pa.Table, samples: np.ndarray) -> pa.Table:
    return table.set_column(0, "sample", pa.array(samples, pa.int64()))


def join_tables(parts: Sequence[tuple[pa.Table, int]]) -> pa.Table:
    """Each comes with the number of its first sample. The result has the first one's facts."""
    moved = [renumbered(table, table["sample"].to_numpy() + first) for table, first in parts]
    return pa.concat_tables(moved).combine_chunks()


def content_of(table: pa.Table) -> bytes:
    columns = [table[name].to_numpy().astype("<u8").tobytes() for name in CONTENT]
    return b"".join(columns) + facts_of(table).rule.encode()


def to_bytes(table: pa.Table) -> np.ndarray:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def from_bytes(data: np.ndarray) -> pa.Table:
    return pa.ipc.open_file(pa.py_buffer(data)).read_all()
