"""The corpus of an index-only plan: find it, and notice when it has changed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import xxhash

from packprep.errors import CorpusError
from packprep.scan_config import ScanConfig
from packprep.store.arrow_files import map_arrow
from packprep.store.discovery import Paths, find_files, parts_of
from packprep.store.files import map_file
from packprep.store.manifest import Manifest
from packprep.store.mapped import MappedCorpus, MappedFile, corpus_changed
from packprep.store.megatron import map_megatron

MAPPERS: dict[str, Callable[[Path, ScanConfig], MappedFile | None]] = {
    "arrow": map_arrow,
    "megatron": map_megatron,
}

PROBE_BYTES = 2**26  # of a whole corpus. Every rank reads this much when it opens the plan
_BLOCK = 2**14


def probe(path: Path, form: str, files: int) -> str:
    """A hash of a file's size and of evenly spaced blocks, which in a small corpus are all."""
    digest = xxhash.xxh3_64()
    blocks = max(PROBE_BYTES // _BLOCK // files, 4)
    for part in parts_of(path, form):
        data = map_file(part)
        digest.update(data.size.to_bytes(8, "little"))
        if data.size <= blocks * _BLOCK:
            digest.update(data)
            continue
        for block in range(blocks):
            digest.update(data.slice((data.size - _BLOCK) * block // (blocks - 1), _BLOCK))
    return digest.hexdigest()


def open_mapped(path: Path, form: str, config: ScanConfig) -> MappedFile:
    """Open a file that had random access when it was scanned."""
    file = MAPPERS[form](path, config)
    if file is None:
        raise corpus_changed(path)
    return file


def open_corpus(manifest: Manifest, moved_to: Paths | None) -> MappedCorpus:
    sources = manifest.sources
    paths = [Path(source.path) for source in sources]
    if moved_to is not None:
        paths = [path for path, _, _ in find_files(moved_to)]
        if len(paths) != len(sources):
            raise CorpusError(
                f"{moved_to}: it has {len(paths)} corpus files, and the plan was made from "
                f"{len(sources)}. Pass the same files in the same order."
            )
    openers = []
    for path, source in zip(paths, sources, strict=True):
        try:
            if probe(path, source.format, len(sources)) != source.probe:
                raise corpus_changed(path)
        except FileNotFoundError:
            raise CorpusError(
                f"{path}: this index-only plan's corpus is not there. If it has moved, say where "
                "to: corpus= for PackedReader, or --corpus for `packprep verify`."
            ) from None
        openers.append(partial(open_mapped, path.absolute(), source.format, manifest.settings))
    kept = len(manifest.settings.keep_columns)
    return MappedCorpus(openers, [source.samples for source in sources], kept)
