"""Scan a corpus into a token store, and keep the entries that index-only plans point at."""

import os
from contextlib import suppress
from pathlib import Path

from packprep.corpus.scan.one_file import ScannedFile
from packprep.corpus.scan.prepare import PreparedScan, StoredInput, portable
from packprep.corpus.scan.whole import Corpus, recorded_path, scan
from packprep.corpus.token_store.entries import fingerprint_of, read_entry
from packprep.corpus.token_store.manifest import (
    StoredFile,
    TokenStore,
    commit_store,
    filling,
    read_store,
)
from packprep.corpus.token_store.recipes import write_notes
from packprep.errors import ConfigError, CorpusError
from packprep.settings.scan_config import ScanConfig
from packprep.storage.files import is_remote, retrying
from packprep.storage.names import ENTRIES, STORE
from packprep.tasks.workers import Workers

_MANY_FILES = 256


def scan_into_store(
    prepared: PreparedScan[ScanConfig], folder: Path, force: bool, workers: Workers
) -> Corpus:
    paths = set()
    for given in prepared.inputs:
        if isinstance(given, StoredInput):
            raise ConfigError(
                f"{given.entry.parent.parent} is a token store already. Pass it to "
                "`packprep plan`, alone or beside other sources."
            )
        paths.add(recorded_path(given))
    with filling(folder, paths, force) as claim:
        # One sync of the whole disk is far quicker than four for each of very many files.
        syncs_once = len(paths) >= _MANY_FILES and not workers.executor
        corpus = scan(prepared, claim.folder / ENTRIES, workers, sync=not syncs_once)
        if syncs_once and not is_remote(claim.folder):
            os.sync()
        corpus.check_unchanged()
        recipes = [part.recipe for part in corpus.parts if part.recipe]
        store = TokenStore(
            settings=portable(prepared.config),
            vocabulary=prepared.vocabulary,
            encoder=prepared.encoder,
            files=_stored_files(corpus, claim.folder),
            notes=[recipe.key for recipe in recipes],
            left_out=prepared.left_out,
        )
        outdated = {key for recipe in recipes for key in recipe.earlier_keys}
        is_plain = not (corpus.has_row_weights or corpus.bundling or prepared.config.processor)
        commit_store(claim, store, corpus.skipped_rows(), outdated, is_plain)
    return corpus


def _stored_files(corpus: Corpus, folder: Path) -> list[StoredFile]:
    """A file that gives what an old entry holds gets that entry, and its new one is not needed."""
    old_keys = _old_keys(folder) if corpus.reused < len(corpus.parts) else {}
    new_keys = []
    adopted = {}  # from a new key to an old one
    for file, part in zip(corpus.files, corpus.parts, strict=True):
        assert part.place and part.recipe and part.reading
        new_keys.append(part.place.name)
        candidates = [] if part.reused else [old_keys.get(file.path), *part.recipe.earlier_keys]
        for key in filter(None, candidates):
            if key != part.place.name and _has_same_content(folder / ENTRIES / key, part):
                adopted[part.place.name] = key
                write_notes(folder / ENTRIES, part.recipe.key, key, part.reading)
                break
    return [
        StoredFile(path=file.path, format=file.format, key=adopted.get(key, key))
        for file, key in zip(corpus.files, new_keys, strict=True)
    ]


def _old_keys(folder: Path) -> dict[str, str]:
    with suppress(CorpusError):  # a damaged manifest, which --force replaces
        if retrying((folder / STORE).is_file, folder):
            return {file.path: file.key for file in read_store(folder / STORE).files}
    return {}


def _has_same_content(place: Path, part: ScannedFile) -> bool:
    if fingerprint_of(place) != part.entry.fingerprint:  # far cheaper than what follows
        return False
    with suppress(CorpusError):
        return read_entry(place, check_tokens=True).entry == part.entry
    return False
