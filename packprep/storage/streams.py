"""A corpus file's bytes, wherever it is and however it is compressed."""

import hashlib
import io
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

import pyarrow as pa
import xxhash

from packprep.errors import CorpusError
from packprep.storage.files import is_remote, open_file, remotely

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd")

# The last is a frame that decoders pass over. pzstd begins with one.
_CODECS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_BUFFER = 2**20  # bytes
_VERSIONS = "ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified", "updated", "created"


@contextmanager
def open_stream(path: Path) -> Iterator[io.BufferedReader]:
    """The content, to read from start to end. Its first bytes tell whether it is compressed."""
    codec = None
    try:
        with open_file(path) as file:
            codec = _codec(file, path)
            if not codec:
                yield cast(io.BufferedReader, file)
                return
            with io.BufferedReader(pa.CompressedInputStream(file, codec), _BUFFER) as stream:
                yield stream
    except (OSError, pa.ArrowException) as error:
        if codec and re.search("compress|zlib|zstd", str(error).replace(str(path), ""), re.I):
            raise _cut_off(path, f"the {codec} stream is cut off or damaged ({error})") from None
        raise unreadable(path, error) from None


@contextmanager
def open_bytes(path: Path) -> Iterator[pa.NativeFile]:
    """The bytes as they are stored, copied or fetched as they are read."""
    if is_remote(path):
        with open_file(path) as file:
            yield pa.PythonFile(file, "r")
    else:
        with pa.OSFile(str(path)) as file:
            yield file


@contextmanager
def open_seekable(path: Path) -> Iterator[pa.NativeFile]:
    """The content, in any order. A compressed file is first unpacked into a temporary one."""
    if not is_compressed(path):
        with open_bytes(path) as file:
            yield file
        return
    with tempfile.TemporaryFile() as unpacked:
        with open_stream(path) as stream:
            shutil.copyfileobj(stream, unpacked, _BUFFER)
        unpacked.seek(0)
        yield pa.PythonFile(unpacked, "r")


def is_compressed(path: Path) -> bool:
    with open_file(path) as file:
        return _codec(file, path) is not None


def stamp_of(path: Path) -> tuple[int, int]:
    """The size, and a number that changes when the file is written to."""
    if not is_remote(path):
        stat = path.stat()
        # `cp -p` and `rsync -t` put the time of writing back, and cannot put the other back.
        return stat.st_size, hash((stat.st_mtime_ns, stat.st_ctime_ns))
    info = remotely(path, lambda fs, key: fs.info(key))
    version = next(filter(None, map(info.get, _VERSIONS)), "")
    return info["size"] or 0, xxhash.xxh3_64_intdigest(str(version).encode()) >> 1


def hash_files(paths: Iterable[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        try:
            _add_file(digest, path)
        except OSError as error:
            raise unreadable(path, error) from None
    return digest.hexdigest()


def checksum_of(path: Path) -> str:
    return _add_file(xxhash.xxh3_64(), path).hexdigest()


def _add_file(digest: Any, path: Path) -> Any:
    with open_file(path) as file:
        return hashlib.file_digest(cast(Any, file), lambda: digest)


def unreadable(path: object, error: Exception) -> CorpusError:
    return CorpusError(f"{path}: it cannot be read ({error}). Check the path and its permissions.")


def _codec(file: BinaryIO, path: Path) -> str | None:
    start = file.read(4)
    file.seek(0)
    if len(start) < 4 and path.suffix.lower() in COMPRESSED:
        raise _cut_off(path, "the compressed stream is cut off inside its header")
    return next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)


def _cut_off(path: Path, problem: str) -> CorpusError:
    return CorpusError(f"{path}: {problem}. Copy or write it again.")
