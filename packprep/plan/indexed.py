"""The corpus of an index-only plan: find it, and notice when it has changed."""

from functools import partial
from pathlib import Path

from packprep.corpus.discovery.search import Paths, find_files
from packprep.corpus.in_place import MAPPERS, open_mapped, probe
from packprep.corpus.mapped import MappedCorpus, corpus_changed
from packprep.corpus.reading import CorpusFile
from packprep.corpus.token_store.entries import fingerprint_of, open_entry
from packprep.corpus.token_store.manifest import entry_of, read_store
from packprep.errors import CorpusError
from packprep.plan.manifest import Manifest
from packprep.storage.files import locate, retrying
from packprep.storage.names import STORE


def open_corpus(manifest: Manifest, moved_to: Paths | None) -> MappedCorpus:
    files = manifest.files
    settings = manifest.settings
    paths = [locate(file.stored or file.path) for file in files]
    if moved_to is not None:
        paths = [path for found in find_files(moved_to) for path in _places(*found[:2])]
        if len(paths) != len(files):
            raise CorpusError(
                f"{moved_to}: it has {len(paths)} corpus files, and the plan was made from "
                f"{len(files)}. Pass the same files in the same order."
            )
        paths = list(map(_planned_entry, paths, files))
    openers = []
    for path, file in zip(paths, files, strict=True):
        try:
            _check(path, file, len(files))
        except FileNotFoundError:
            raise CorpusError(
                f"{path}: this index-only plan's corpus is not there. If it has moved, say where "
                "to: corpus= for PackedReader, or --corpus for `packprep verify`."
            ) from None
        if file.stored:
            openers.append(partial(open_entry, path.absolute(), manifest.extra_columns))
        else:
            openers.append(partial(open_mapped, path.absolute(), file.format, settings))
    return MappedCorpus(openers, [file.samples for file in files], len(manifest.extra_columns))


def _places(path: Path, form: str) -> list[Path]:
    return [entry_of(path, file) for file in read_store(path).files] if form == "store" else [path]


def _planned_entry(path: Path, file: CorpusFile) -> Path:
    """A store that was scanned again may keep the plan's entry beside the one that it lists."""
    if file.stored:
        planned = path.with_name(locate(file.stored).name)
        if fingerprint_of(planned) == file.fingerprint:
            return planned
    return path


def _check(path: Path, file: CorpusFile, file_count: int) -> None:
    if not file.stored:
        same = file.format in MAPPERS and probe(path, file.format, file_count) == file.probe
    else:
        retrying((path.parent.parent / STORE).stat)
        same = fingerprint_of(path) == file.fingerprint
    if not same:
        raise corpus_changed(file.path if file.stored else path)
