"""The scan of one input. It runs on a thread, or on a worker of a cluster."""

import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from packprep import __version__
from packprep.corpus.encoder import load_encoder
from packprep.corpus.inputs import Input, read_lengths, read_samples
from packprep.corpus.stores import StoredInput
from packprep.errors import ConfigError, CorpusError
from packprep.scan_config import ScanConfig
from packprep.store.entries import Entry, read_entry, take_in
from packprep.store.files import is_remote
from packprep.store.indexed import MAPPERS
from packprep.store.mapped import corpus_changed
from packprep.store.samples import Samples

_LENGTHS = 2**22  # at a time


@dataclass(frozen=True)
class Scanned:
    entry: Entry
    lengths: np.ndarray
    place: Path | None = None  # of its entry; None if the input is read where it is
    reused: bool = False


@dataclass(frozen=True, kw_only=True)
class ScanTask:
    settings: ScanConfig
    encoder: str | None  # its fingerprint
    folder: Path | None  # for entries; None if only lengths are wanted
    in_place: bool = False  # whether an input with random access needs no entry
    index_only: bool = False
    report: Callable[[int], None] | None = None

    def __call__(self, given: Input | StoredInput) -> Scanned:
        if isinstance(given, StoredInput):
            return Scanned(*read_entry(given.entry, self.folder is not None), given.entry, True)
        batches = self._read(given, given.stamp())
        if self.folder is None or (self.in_place and self._has_random_access(given)):
            return Scanned(*take_in(batches, None))
        if self.index_only:
            take_in(batches, None)  # first, as a bad row may have been the cause
            raise no_random_access(given)
        place = self.folder / self._key(given)
        with suppress(CorpusError):
            entry, lengths = read_entry(place, check_tokens=True)
            if self.settings.on_error == "skip" or not entry.skipped:
                return Scanned(entry, lengths, place, True)
        return Scanned(*take_in(batches, place), place)

    def _has_random_access(self, given: Input) -> bool:
        if not may_be_mapped(given, self.encoder):
            return False
        return MAPPERS[given.format](given.origin, self.settings) is not None

    def _key(self, given: Input) -> str:
        """Of all that decides the entry. A tokenizer counts by its content, not by its name."""
        settings = self.settings.scan_settings() | {
            "tokenizer": self.encoder,
            "chat_template": None,
            "on_error": "stop",  # it changes nothing in a file without bad rows
        }
        content = given.content_hash() or uuid.uuid4().hex  # a dataset in memory is always new
        parts = [content, given.format, settings, __version__]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())

    def _read(self, given: Input, stamp: object) -> Iterator[Samples]:
        self._check_encoder(given)
        for samples in read_samples(given, self.settings):
            if self.report:
                self.report(len(samples.tokens))
            yield samples
        if given.stamp() != stamp:  # before the entry is recorded under the old content's key
            raise corpus_changed(given.name)
        self._check_encoder(given)

    def _check_encoder(self, given: Input) -> None:
        if self.encoder and load_encoder(self.settings).fingerprint != self.encoder:
            raise ConfigError(
                f"{given.name}: the tokenizer or the chat template is not the one that the scan "
                "began with. Run again, and on a cluster give every worker the same files and "
                "the same release of transformers."
            )


def scan_lengths_file(given: Input) -> Scanned:
    lengths, digest = read_lengths(given), xxhash.xxh3_128()
    tally = {"targets": 0, "samples_without_targets": 0}
    for start in range(0, len(lengths), _LENGTHS):
        own = lengths[start : start + _LENGTHS].astype(np.int64)
        digest.update(own.data)
        tally["targets"] += int(own.sum() - np.count_nonzero(own))
        tally["samples_without_targets"] += int(np.count_nonzero(own == 1))
    entry = Entry(
        hashes={}, fingerprint=digest.hexdigest(), kept=[], tally=tally, largest_token=0, skipped=[]
    )
    return Scanned(entry, lengths)


def may_be_mapped(given: Input, encoder: str | None) -> bool:
    return given.format in MAPPERS and not encoder and not is_remote(given.origin)


def no_random_access(given: Input) -> ConfigError:
    return ConfigError(
        f"{given.name}: --index-only needs random access, which only token stores have, and token "
        "ids on a disk in uncompressed Arrow files, folders from save_to_disk or Megatron pairs. "
        "Make a store with `packprep scan`, or leave --index-only out."
    )
