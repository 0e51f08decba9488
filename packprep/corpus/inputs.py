"""The files of a corpus, and the samples in each."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from packprep.corpus import dataset
from packprep.corpus.jsonl import read_jsonl
from packprep.corpus.lengths import line_of_sample, read_npy, read_text
from packprep.corpus.parquet import read_parquet
from packprep.corpus.text import line_of_row
from packprep.errors import ConfigError, CorpusError, PackprepError, RowError
from packprep.scan_config import ScanConfig
from packprep.schedule import check_range
from packprep.store.arrow_files import read_arrow
from packprep.store.discovery import find_files, listed_paths, parts_of
from packprep.store.files import locate
from packprep.store.megatron import read_megatron
from packprep.store.samples import RawRows, Samples, clean
from packprep.store.streams import hash_files, stamp_of

READERS: dict[str, Callable[[Any, ScanConfig], Iterator[RawRows]]] = {
    "jsonl": read_jsonl,
    "parquet": read_parquet,
    "arrow": read_arrow,
    "megatron": read_megatron,
    "dataset": dataset.read_dataset,
}
LENGTH_READERS = {"npy": read_npy, "text": read_text}
LINE_FINDERS = {"jsonl": line_of_row, "text": line_of_sample}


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
    if find_line := LINE_FINDERS.get(format):
        with suppress(OSError, PackprepError):
            return f"{path}, line {find_line(locate(path), row)}"
    return f"{path}, {'document' if format == 'megatron' else 'row'} {row} (counted from 0)"


def find_inputs(corpus: Any, settings: ScanConfig, lengths: bool) -> tuple[list[Input], list[str]]:
    """The inputs in the order that numbers samples, and the name of each of the corpus's paths."""
    if not dataset.is_dataset(corpus):
        paths = listed_paths(corpus)
        inputs = [Input(*file) for file in find_files(paths, lengths)]
        names = list(map(str, paths))
    elif lengths:
        raise ConfigError("--lengths reads files. For lengths in memory, call make_schedule.")
    else:
        inputs, names = [Input(corpus, "dataset")], [dataset.NAME]
    if settings.column and all(given.format == "megatron" for given in inputs):
        raise ConfigError("A Megatron .bin file has no columns. Leave --column out.")
    return inputs, names


def read_lengths(given: Input) -> np.ndarray:
    try:
        lengths = np.ascontiguousarray(LENGTH_READERS[given.format](given.origin))
        check_range(lengths)
    except RowError as error:
        raise given.fault(error.row, error.problem) from None
    return lengths


def read_samples(given: Input, settings: ScanConfig) -> Iterator[Samples]:
    """One sample for each row, in order, in batches of bounded size."""
    try:
        yield from _cleaned(READERS[given.format](given.origin, settings), settings.append_eos)
    except RowError as error:
        raise given.fault(error.row, error.problem) from None


def _cleaned(batches: Iterable[RawRows], append_eos: int | None) -> Iterator[Samples]:
    first = 0
    for raw in batches:
        try:
            samples = clean(raw, append_eos)
        except RowError as error:
            raise RowError(first + error.row, error.problem) from None
        first += len(raw.bounds) - 1
        yield samples
