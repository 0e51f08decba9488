"""The scan of one file. It runs on a thread, or on a worker of a cluster.

A file with random access is only measured, and is later read where it is. Any other is copied
into an entry, unless an earlier scan has left one that was made in the same way.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from packprep.corpus.bundling import Bundling
from packprep.corpus.changes import Stamps, Watch
from packprep.corpus.encoders import load_encoder
from packprep.corpus.in_place import MAPPERS
from packprep.corpus.inputs import Input, read_lengths, read_samples
from packprep.corpus.mapped import MappedFile
from packprep.corpus.reading import Reading
from packprep.corpus.samples import Samples
from packprep.corpus.scan.prepare import StoredInput
from packprep.corpus.token_store.entries import Entry, read_entry, take_in, watch_entry
from packprep.corpus.token_store.recipes import Recipe, read_notes, recipe_of, write_notes
from packprep.errors import ConfigError, CorpusError
from packprep.settings.scan_config import ScanConfig
from packprep.storage.files import is_remote

_LENGTHS = 2**22  # at a time, which bounds their copy as int64


@dataclass(frozen=True)
class ScannedFile:
    entry: Entry
    lengths: np.ndarray  # with a bundling, of the branches
    bundling: Bundling | None
    images: Any  # their table, if it has any
    watches: list[Watch]  # the last is of the files that its tokens are now read from
    reading: Reading | None = None
    place: Path | None = None  # of its entry; None if the file is read where it is
    recipe: Recipe | None = None  # of an entry that this scan answers for
    reused: bool = False
    opened: MappedFile | None = None  # of a file that is read where it is
    follows: bool = False  # whether its samples follow the previous file's, in one entry

    @property
    def rows(self) -> int:
        return len(self.bundling.counts if self.bundling else self.lengths)


class _NeedsCopy(Exception):
    """The file's targets rest on a column that only the scan reads."""


@dataclass(frozen=True)
class ScanTask:
    settings: ScanConfig
    encoder: str | None  # its fingerprint
    folder: Path | None  # for entries; None if only lengths are wanted
    in_place: bool  # whether a file with random access needs no entry
    index_only: bool
    sync: bool = False  # whether each entry must be on the disk before the scan goes on
    keeps_open: bool = False  # whether it hands back such a file opened, which no cluster can
    report: Callable[[int], None] | None = None  # gets the tokens read, for the progress bar

    def __call__(self, given: Input | StoredInput) -> ScannedFile:
        if isinstance(given, StoredInput):
            return self._open_stored(given)
        stamps = given.stamps()
        with stamps.blamed():
            if self.folder is None:
                return self._measure(given, stamps, in_place=False)
            opened = self._open_in_place(given) if self.in_place else None
            if opened:
                with suppress(_NeedsCopy):
                    scanned = self._measure(given, stamps, in_place=True)
                    return replace(scanned, opened=opened) if self.keeps_open else scanned
            if self.index_only:
                self._measure(given, stamps, in_place=False)  # a bad row may have been the cause
                raise no_random_access(given)
            return self._store(given, stamps, self.folder)

    def _open_stored(self, given: StoredInput) -> ScannedFile:
        watch = watch_entry(given.entry)
        with watch.stamps.blamed():
            found = read_entry(given.entry, check_tokens=self.folder is not None)
        reading = read_notes(given.entry.parent, given.notes)[1] if given.notes else None
        return ScannedFile(*found, [watch], reading, given.entry, reused=True)

    def _measure(self, given: Input, stamps: Stamps, in_place: bool) -> ScannedFile:
        reading = Reading()
        found = take_in(self.read(given, reading, in_place), None)
        watch = self._watch_samples(given, stamps, found.entry.fingerprint)
        watch.check()
        return ScannedFile(*found, [watch], reading)

    def _store(self, given: Input, stamps: Stamps, folder: Path) -> ScannedFile:
        recipe = _recipe(given, self.settings, self.encoder)
        watches = []
        if given.format != "dataset" and not self.settings.processor:  # their keys are always new
            key_now = partial(_key_now, given, self.settings, self.encoder)
            watches.append(Watch(stamps, recipe.key, key_now))

        with suppress(CorpusError):  # no earlier scan has left a sound entry
            place, reading = read_notes(folder, recipe.key)
            all_watches = [*watches, watch_entry(place)]
            found = read_entry(place, check_tokens=True)
            if self.settings.on_error == "skip" or not found.entry.skipped:
                return ScannedFile(*found, all_watches, reading, place, recipe, reused=True)

        def check_unchanged(fingerprint: str) -> None:
            """Or else new content would be recorded under the old content's key."""
            for watch in *watches, self._watch_samples(given, stamps, fingerprint):
                watch.check()

        place = folder / recipe.key
        reading = Reading()
        found = take_in(self.read(given, reading), place, check_unchanged, self.sync)
        write_notes(folder, recipe.key, place.name, reading, self.sync)
        return ScannedFile(*found, [*watches, watch_entry(place)], reading, place, recipe)

    def _watch_samples(self, given: Input, stamps: Stamps, fingerprint: str) -> Watch:
        return Watch(stamps, fingerprint, partial(_fingerprint_now, given, self.settings))

    def _open_in_place(self, given: Input) -> MappedFile | None:
        if not may_be_mapped(given, self.encoder):
            return None
        return MAPPERS[given.format](given.origin, self.settings)

    def read(self, given: Input, reading: Reading, in_place: bool = False) -> Iterator[Samples]:
        self._check_encoder(given)
        for samples in read_samples(given, self.settings):
            if in_place and samples.has_other_mask:
                raise _NeedsCopy
            if samples.reading:
                reading.add(samples.reading)
            if self.report:
                self.report(len(samples.tokens))
            yield samples
        self._check_encoder(given)

    def _check_encoder(self, given: Input) -> None:
        if self.encoder and load_encoder(self.settings).fingerprint != self.encoder:
            raise ConfigError(
                f"{given.name}: the tokenizer or the chat template is not the one that the scan "
                "began with. Run again, and on a cluster give every worker the same files and "
                "the same release of transformers."
            )


def _recipe(given: Input, settings: ScanConfig, encoder: str | None) -> Recipe:
    """A file's bytes do not show whether the images that it names have changed."""
    content = None if settings.processor else given.content_hash()
    return recipe_of(content, given.format, settings, encoder)


def _key_now(given: Input, settings: ScanConfig, encoder: str | None) -> str:
    return _recipe(given, settings, encoder).key


def _fingerprint_now(given: Input, settings: ScanConfig) -> str:
    return take_in(read_samples(given, settings), None).entry.fingerprint


def scan_lengths_file(given: Input) -> ScannedFile:
    stamps = given.stamps()
    with stamps.blamed():
        entry, lengths = _measure_lengths(given)
    watch = Watch(stamps, entry.fingerprint, lambda: _measure_lengths(given)[0].fingerprint)
    watch.check()
    return ScannedFile(entry, lengths, None, None, [watch])


def _measure_lengths(given: Input) -> tuple[Entry, np.ndarray]:
    """Every token but a sample's first counts as a target."""
    lengths = read_lengths(given)
    digest = xxhash.xxh3_128()
    tally = {"targets": 0, "samples_without_targets": 0}
    for start in range(0, len(lengths), _LENGTHS):
        block = lengths[start : start + _LENGTHS].astype(np.int64)
        digest.update(block.data)
        tally["targets"] += int(block.sum() - np.count_nonzero(block))
        tally["samples_without_targets"] += int(np.count_nonzero(block == 1))
    entry = Entry(
        hashes={}, fingerprint=digest.hexdigest(), kept=[], tally=tally, largest_token=0, skipped=[]
    )
    return entry, lengths


def may_be_mapped(given: Input, encoder: str | None) -> bool:
    return given.format in MAPPERS and not encoder and not is_remote(given.origin)


def no_random_access(given: Input) -> ConfigError:
    return ConfigError(
        f"{given.name}: --index-only needs random access, which only token stores have, and token "
        "ids on a disk in uncompressed Arrow files, folders from save_to_disk, Megatron pairs or "
        "datatrove's files, if their masks have the usual names. Make a store with `packprep "
        "scan`, or leave --index-only out."
    )
