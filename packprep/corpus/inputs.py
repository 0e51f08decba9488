"""The files of a corpus, and the samples in each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from packprep.corpus import dataset, delimited, jsonl, plain
from packprep.corpus.hub import hub_files
from packprep.corpus.lengths import line_of_sample, read_npy, read_text
from packprep.corpus.parquet import read_parquet
from packprep.corpus.records import TextRows
from packprep.corpus.tables import read_arrow
from packprep.corpus.text import OR_SKIP
from packprep.errors import ConfigError, CorpusError, PackprepError, RowError
from packprep.ragged import bounds_of
from packprep.scan_config import ScanConfig
from packprep.schedule import check_range
from packprep.store.discovery import find_files, listed_paths, parts_of
from packprep.store.files import locate
from packprep.store.megatron import read_megatron
from packprep.store.samples import IF_LENGTHS, RawRows, Samples, clean_or_skip
from packprep.store.streams import hash_files, stamp_of, unreadable
from packprep.workers import run_tasks

if TYPE_CHECKING:
    from packprep.corpus.encoder import Encoder

READERS: dict[str, Callable[[Any, ScanConfig], Iterator[RawRows | TextRows]]] = {
    "jsonl": jsonl.read_jsonl,
    "csv": delimited.read_csv,
    "plain": plain.read_plain,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "megatron": read_megatron,
    "dataset": dataset.read_dataset,
}
LENGTH_READERS = {"npy": read_npy, "text": read_text}
ROW_LINES = {"jsonl": jsonl.row_lines, "csv": delimited.row_lines, "plain": plain.row_lines}


@dataclass(frozen=True)
class Input:
    """A file, or a dataset in memory."""

    origin: Any
    format: str
    group: int = 0  # which of the corpus's paths led to it

    @property
    def name(self) -> str:
        return dataset.NAME if self.format == "dataset" else str(self.origin)

    def fault(self, row: int, problem: str) -> CorpusError:
        return CorpusError(f"{place_of(self.name, self.format, row)}: {problem}")

    def stamp(self) -> list[tuple[int, int]]:
        """Something that changes when the file is written to."""
        paths = () if self.format == "dataset" else parts_of(self.origin, self.format)
        return list(map(stamp_of, paths))

    def content_hash(self) -> str | None:
        """Of the file's bytes, as they are stored. A dataset in memory has none."""
        return None if self.format == "dataset" else hash_files(parts_of(self.origin, self.format))


def place_of(path: str, format: str, row: int) -> str:
    """Where a user finds a row: by its line, in a file that has lines and is still there."""
    line = None
    with suppress(OSError, PackprepError):
        if format == "text":
            line = line_of_sample(locate(path), row)
        elif format in ROW_LINES:
            line = next(islice(ROW_LINES[format](locate(path)), row, None), None)
    return f"{path}, {_place(format, row, line)}"


def find_inputs(corpus: Any, settings: ScanConfig, lengths: bool) -> tuple[list[Input], list[str]]:
    """The inputs in the order that numbers samples, and the name of each of the corpus's paths."""
    if not dataset.is_dataset(corpus):
        paths = listed_paths(corpus)
        files = find_files(paths, lengths, bool(settings.tokenizer), hub_files)
        inputs, names = [Input(*file) for file in files], list(map(str, paths))
    elif lengths:
        raise ConfigError("--lengths reads files. For lengths in memory, call make_schedule.")
    else:
        inputs, names = [Input(corpus, "dataset")], [dataset.NAME]
    if settings.column and all(given.format == "megatron" for given in inputs):
        raise ConfigError("A Megatron .bin file has no columns. Leave --column out.")
    for given in inputs:
        if given.format == "megatron" and settings.keep_columns:
            raise ConfigError(
                f"{given.name}: a Megatron pair has no columns. Leave --keep-column out."
            )
        if given.format == "plain" and not settings.tokenizer:
            raise CorpusError(f"{given.name}: plain text needs --tokenizer. Add it.{IF_LENGTHS}")
    return inputs, names


def read_lengths(given: Input) -> np.ndarray:
    try:
        lengths = np.ascontiguousarray(LENGTH_READERS[given.format](given.origin))
        check_range(lengths)
    except RowError as error:
        raise given.fault(error.row, error.problem) from None
    return lengths


def read_samples(given: Input, settings: ScanConfig) -> Iterator[Samples]:
    """One sample for each row, in order, in batches of bounded size.

    `skipped` numbers rows within the file. Its messages give the line, and not the file's name.
    """
    first = 0
    for samples, lines in _converted(given, settings):
        skipped = []
        for row, problem in samples.skipped:
            place = _place(given.format, first + row, lines[row] if lines else None)
            if settings.on_error != "skip":
                raise CorpusError(f"{given.name}, {place}: {problem}{OR_SKIP}")
            skipped.append((first + row, f"{place}: {problem}"))
        first += len(samples.bounds) - 1
        yield replace(samples, skipped=tuple(skipped)) if skipped else samples


def _converted(given: Input, settings: ScanConfig) -> Iterator[tuple[Samples, Sequence[int]]]:
    """Two batches of text overlap, so that the tokenizer's threads never wait for Python."""
    encoder = None
    if settings.tokenizer and given.format != "megatron":
        from packprep.corpus.encoder import load_encoder

        encoder = load_encoder(settings)

    def convert(rows: RawRows | TextRows | CorpusError) -> tuple[Samples, Sequence[int]]:
        if isinstance(rows, CorpusError):
            raise rows
        if isinstance(rows, RawRows):
            return clean_or_skip(rows, settings.append_eos), rows.lines
        assert encoder
        return _tokenized(rows, encoder), rows.lines

    return run_tasks(convert, _batches(given, settings), 2 if encoder else 1)


def _batches(given: Input, settings: ScanConfig) -> Iterator[RawRows | TextRows | CorpusError]:
    """A fault of the file takes its turn, so that an earlier bad row is still reported first."""
    try:
        for rows in READERS[given.format](given.origin, settings):
            yield rows
            if rows.faults and settings.on_error != "skip":
                return  # the scan stops here, and reading ahead may take long
    except CorpusError as error:
        yield error
    except OSError as error:
        yield unreadable(given.name, error)


def _tokenized(batch: TextRows, encoder: "Encoder") -> Samples:
    samples, errors = encoder.encode(batch.rows)
    if not errors and not batch.faults:
        return samples
    lengths = np.zeros(len(batch.rows) + len(batch.faults), np.int64)
    places = np.delete(np.arange(len(lengths)), list(batch.faults))
    lengths[places] = np.diff(samples.bounds)
    faults = batch.faults | {int(places[error.row]): error.problem for error in errors}
    return replace(samples, bounds=bounds_of(lengths), skipped=tuple(sorted(faults.items())))


def _place(format: str, row: int, line: int | None) -> str:
    unit = "document" if format == "megatron" else "row"
    return f"line {line}" if line else f"{unit} {row} (counted from 0)"
