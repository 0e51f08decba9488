"""Write files whole or not at all, and list and remove them, on a disk or in object storage."""

import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import xxhash

from packprep.storage.files import file_size, is_remote, remotely, retrying, upload

PART = ".part"  # ends the name of a file that is being written
_STRIDE = 2**25  # bytes: enough that the disk writes in long runs


@contextmanager
def creating(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """A file that takes its name when the block ends well. Two may write the same one at once."""
    folder = Path(tempfile.gettempdir()) if is_remote(path) else path.parent
    part = folder / f"{uuid.uuid4().hex}{PART}"
    try:
        with open(part, "wb") as file:
            yield file
            if sync and not is_remote(path):
                file.flush()
                os.fsync(file.fileno())
        if is_remote(path):
            upload(part, path)
        else:
            os.replace(part, path)
    finally:
        part.unlink(missing_ok=True)


def start_writing_out(file: BinaryIO, before: int) -> None:
    """Have the disk take each stride that is filled, so that the sync at the end is short.

    `before` is where the file ended before the last write.
    """
    filled = file.tell() // _STRIDE * _STRIDE
    if filled > before and hasattr(os, "posix_fadvise"):
        with suppress(OSError):  # it is only advice
            os.posix_fadvise(file.fileno(), 0, filled, os.POSIX_FADV_DONTNEED)


def write_record(path: Path, fields: dict[str, Any], sync: bool = True) -> None:
    with creating(path, sync) as file:
        file.write(record_text(fields).encode())


def record_text(fields: dict[str, Any]) -> str:
    """A record is a JSON object whose last key is a checksum of the others."""
    return json.dumps(fields | {"checksum": digest(fields)}, indent=1) + "\n"


def read_record(path: Path) -> dict[str, Any] | None:
    """None if the file is missing, or is not as `write_record` left it."""
    with suppress(FileNotFoundError, ValueError, RecursionError):
        fields = json.loads(retrying(path.read_bytes, path))
        if isinstance(fields, dict) and fields.pop("checksum", None) == digest(fields):
            return fields
    return None


def digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def names_in(folder: Path) -> list[str]:
    """In name order. A folder that is not there holds nothing."""
    try:
        if not is_remote(folder):
            return sorted(os.listdir(folder))
        keys = remotely(folder, lambda fs, key: fs.ls(key, detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(PurePosixPath(key).name for key in keys)


def size_of(path: Path) -> int | None:
    try:
        return file_size(path)
    except FileNotFoundError:
        return None


def make_folder(folder: Path) -> None:
    if not is_remote(folder):  # object storage has only names
        folder.mkdir(parents=True, exist_ok=True)


def remove(path: Path) -> None:
    """A file or a whole folder, if it is there."""
    with suppress(FileNotFoundError):
        if is_remote(path):
            remotely(path, lambda fs, key: fs.rm(key, recursive=True))
        elif path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def sync_folder(folder: Path) -> None:
    if is_remote(folder):
        return
    with suppress(OSError):  # not every file system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
