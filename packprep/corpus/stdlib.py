"""A real corpus that every machine has: the source of Python's standard library."""

import os
import sysconfig
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.errors import CorpusError
from packprep.ragged import bounds_of

_NOT_STDLIB = {"site-packages", "dist-packages", "__pycache__"}


def read_stdlib() -> list[bytes]:
    root = sysconfig.get_path("stdlib")
    paths = []
    for folder, folders, names in os.walk(root):
        folders[:] = set(folders) - _NOT_STDLIB
        paths += [Path(folder, name) for name in names if name.endswith(".py")]
    if not paths:
        raise CorpusError(f"{root}: this Python has no source files. Run the demo with another.")
    return [path.read_bytes() for path in sorted(paths) if path.is_file()]


def write_bytes_corpus(files: list[bytes], path: Path) -> None:
    """One sample per file, and one token per byte."""
    bounds = bounds_of(np.array([len(file) for file in files]))
    tokens = np.frombuffer(b"".join(files), np.uint8)
    table = pa.table({"input_ids": pa.LargeListArray.from_arrays(bounds, tokens)})
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table)
