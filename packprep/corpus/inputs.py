"""The files of a corpus, and the samples in each."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from packprep.corpus.changes import Stamps
from packprep.corpus.discovery.search import Search, sources_of
from packprep.corpus.formats import dataset
from packprep.corpus.formats.id_bundles import BundleRows, join_sides
from packprep.corpus.formats.lengths import line_of_sample, read_npy, read_text
from packprep.corpus.formats.records import Batch, TextRows
from packprep.corpus.formats.registry import BARE, FORMATS, parts_of
from packprep.corpus.reading import IDS, LeftOut, Reading
from packprep.corpus.samples import IF_LENGTHS, RawRows, Samples, clean_or_skip
from packprep.errors import ConfigError, CorpusError, PackprepError, RowError
from packprep.ragged import bounds_of
from packprep.schedule import check_range
from packprep.settings.scan_config import ScanConfig
from packprep.storage.files import is_remote, locate
from packprep.storage.streams import hash_files, unreadable
from packprep.storage.text import OR_SKIP
from packprep.tasks.workers import run_tasks

if TYPE_CHECKING:
    from packprep.corpus.text.encoder import Encoder

_USUAL = ScanConfig()


@dataclass(frozen=True)
class Input:
    """A file, or a dataset in memory."""

    origin: Any
    format: str  # a key of `FORMATS`, a value of `LENGTH_FORMATS`, or "store"
    source: int = 0  # the number of the source that led to it

    @property
    def name(self) -> str:
        return str(self.origin.name if self.format == "dataset" else self.origin)

    def stamps(self) -> Stamps:
        """Of every file that its samples are read from."""
        if self.format == "dataset":
            return Stamps.of(dataset.files_behind(self.origin))
        return Stamps.of(parts_of(self.origin, self.format))

    def content_hash(self) -> str | None:
        """Of the file's bytes, as they are stored. A dataset in memory has none."""
        return None if self.format == "dataset" else hash_files(parts_of(self.origin, self.format))


def place_of(path: str, format: str, row: int, settings: ScanConfig = _USUAL) -> str:
    """Where a user finds a row: by its line, in a file that has lines and is still there."""
    line = None
    row_lines = FORMATS[format].row_lines if format in FORMATS else None
    with suppress(OSError, PackprepError):
        if format == "text":
            line = line_of_sample(locate(path), row)
        elif row_lines:
            line = next(islice(row_lines(locate(path), settings), row, None), None)
    return f"{path}, {_place(format, row, line)}"


class Found(NamedTuple):
    inputs: list[Input]  # in the order that numbers samples
    names: list[str]  # of the sources
    left_out: list[LeftOut]


def find_inputs(corpus: Any, settings: ScanConfig, lengths: bool) -> Found:
    sources = [corpus] if dataset.is_dataset(corpus) else sources_of(corpus)
    inputs = []
    names = []
    paths = {}
    for number, source in enumerate(sources):
        if not dataset.is_dataset(source):
            paths[number] = source
            names.append(str(source))
        elif lengths:
            raise ConfigError("--lengths reads files. For lengths in memory, call make_schedule.")
        else:
            names.append(f"dataset {number + 1}" if len(sources) > 1 else "the dataset")
            inputs.append(Input(dataset.InMemory(source, names[-1]), "dataset", number))
    search = Search(settings, lengths)
    inputs += [Input(*file) for file in search.find(paths)]
    inputs.sort(key=lambda given: given.source)
    _check_settings(inputs, settings)
    return Found(inputs, names, search.left_out)


def _check_settings(inputs: list[Input], settings: ScanConfig) -> None:
    formats = {given.format for given in inputs}
    if settings.quoting != "auto" and not formats & {"csv", "store"}:
        raise ConfigError("--quoting has no effect without a CSV or TSV file. Leave it out.")
    if settings.eos_id is not None and not formats & {"flat", "store"}:
        raise ConfigError(
            "--eos-id parts only flat arrays: a .npy, or a .bin that has no .idx. Leave it out. "
            "To end each sample with an EOS, pass --append-eos."
        )
    if settings.column and formats <= BARE:
        raise ConfigError(f"{inputs[0].name}: this file has no columns. Leave --column out.")
    for given in inputs:
        if given.format in BARE and settings.keep_columns:
            raise ConfigError(f"{given.name}: this file has no columns. Leave --keep-column out.")
        if given.format in (*BARE, "plain") and settings.bundle_by:
            raise ConfigError(f"{given.name}: this file has no columns. Leave --bundle-by out.")
        if given.format == "plain" and not settings.tokenizer:
            raise CorpusError(f"{given.name}: plain text needs --tokenizer. Add it.{IF_LENGTHS}")


def read_lengths(given: Input) -> np.ndarray:
    read = read_npy if given.format == "npy" else read_text
    try:
        lengths = np.ascontiguousarray(read(given.origin))
        check_range(lengths)
    except RowError as error:
        place = place_of(given.name, given.format, error.row)
        raise CorpusError(f"{place}: {error.problem}") from None
    return lengths


def read_samples(given: Input, settings: ScanConfig) -> Iterator[Samples]:
    """One sample for each row, in order, in batches of bounded size.

    `skipped` numbers rows within the file. Its messages give the line, and not the file's name.
    """
    first = 0
    if settings.processor:
        from packprep.corpus.images.embedded import Locator

        locator = Locator(given.origin, given.format, given.name)
    for samples, lines in _converted(given, settings):
        skipped = []
        for row, problem in samples.skipped:
            place = _place(given.format, first + row, lines[row] if lines else None)
            if settings.on_error != "skip":
                raise CorpusError(f"{given.name}, {place}: {problem}{OR_SKIP}")
            skipped.append((first + row, f"{place}: {problem}"))
        if samples.images is not None:
            samples = replace(samples, images=locator.complete(samples.images, first))
        first += samples.rows
        yield replace(samples, skipped=tuple(skipped)) if skipped else samples


def _converted(given: Input, settings: ScanConfig) -> Iterator[tuple[Samples, Sequence[int]]]:
    encoder = None
    if settings.tokenizer and given.format not in BARE:
        from packprep.corpus.encoders import load_encoder

        is_local = isinstance(given.origin, Path) and not is_remote(given.origin)
        home = settings.image_root or (given.origin.parent if is_local else None)
        encoder = load_encoder(settings, os.path.abspath(home) if home else None)

    def convert(rows: Batch | CorpusError) -> tuple[Samples, Sequence[int]]:
        if isinstance(rows, CorpusError):
            raise rows
        if isinstance(rows, BundleRows):
            return join_sides(rows), rows.lines
        if isinstance(rows, RawRows):
            reading = rows.reading or Reading()
            samples = clean_or_skip(rows, settings.append_eos)
            reading.kinds[IDS] = int(np.count_nonzero(np.diff(samples.bounds)))
            return replace(samples, reading=reading), rows.lines
        assert encoder
        return _tokenized(rows, encoder), rows.lines

    return run_tasks(convert, _batches(given, settings), encoder.threads if encoder else 1)


def _batches(given: Input, settings: ScanConfig) -> Iterator[Batch | CorpusError]:
    """A fault of the file takes its turn, so that an earlier bad row is still reported first."""
    try:
        for rows in FORMATS[given.format].read(given.origin, settings):
            yield rows
            if rows.faults and settings.on_error != "skip":
                return  # the scan stops here, and reading ahead may take long
    except CorpusError as error:
        yield error
    except OSError as error:
        yield unreadable(given.name, error)


def _tokenized(batch: TextRows, encoder: "Encoder") -> Samples:
    """One sample for each row. A bad row is an empty one, and is listed in `skipped`."""
    samples, errors = encoder.encode([row for row in batch.rows if not isinstance(row, str)])
    if batch.reading and samples.reading:
        samples.reading.add(batch.reading)
    if not errors and not batch.faults:
        return samples
    places = np.delete(np.arange(len(batch.rows)), list(batch.faults))
    faults = batch.faults | {int(places[error.row]): error.problem for error in errors}
    gaps = np.searchsorted(places, list(batch.faults))
    if samples.images is not None:
        from packprep.corpus.images.table import renumbered

        rows = places[samples.images["sample"].to_numpy()]
        samples = replace(samples, images=renumbered(samples.images, rows))
    bundling = samples.bundling
    before = bounds_of(bundling.counts)[gaps] if bundling else gaps
    return replace(
        samples,
        bounds=bounds_of(np.insert(np.diff(samples.bounds), before, 0)),
        skipped=tuple(sorted(faults.items())),
        bundling=bundling and bundling.with_empty_rows(gaps),
    )


def _place(format: str, row: int, line: int | None) -> str:
    unit = "document" if format in BARE else "row"
    return f"line {line}" if line else f"{unit} {row} (counted from 0)"
