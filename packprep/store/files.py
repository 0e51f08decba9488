"""Files on a local disk, or in object storage through fsspec."""

import os
from pathlib import Path
from typing import Any, BinaryIO, cast

import pyarrow as pa


def locate(path: str | os.PathLike[str]) -> Path:
    """A local path, or for a URL an object with the same methods."""
    if "://" not in str(path):
        return Path(os.path.expanduser(path))
    from upath import UPath

    return cast(Path, UPath(path))


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def open_file(path: Path) -> BinaryIO:
    """To read mostly from start to end. It can seek."""
    return path.open("rb")


def map_file(path: Path) -> pa.Buffer:
    """A file's bytes. The mapping outlives the descriptor, so no file stays open.

    A remote file is fetched whole.
    """
    if is_remote(path):
        return pa.py_buffer(path.read_bytes())
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


def read_ranges(path: Path, starts: list[int], stops: list[int]) -> list[bytes]:
    """Runs of a remote file's bytes, fetched at the same time."""
    remote: Any = path
    return remote.fs.cat_ranges([remote.path] * len(starts), starts, stops, on_error="raise")


def upload(local: Path, path: Path) -> None:
    """Store a local file's content at a remote path, whole or not at all."""
    remote: Any = path
    remote.fs.put_file(str(local), remote.path)
