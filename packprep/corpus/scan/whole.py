"""Scan every file of a corpus, and join the results."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from packprep.branches import Parts
from packprep.bundles.fitting import Fitted
from packprep.corpus.bundling import Bundling
from packprep.corpus.in_place import open_mapped, probe
from packprep.corpus.inputs import Input, place_of
from packprep.corpus.mapped import MappedCorpus, MappedFile
from packprep.corpus.reading import CorpusFile, LeftOut, Reading
from packprep.corpus.samples import WEIGHT
from packprep.corpus.scan.one_file import ScannedFile, ScanTask, scan_lengths_file
from packprep.corpus.scan.prepare import PreparedScan, StoredInput, portable
from packprep.corpus.scan.small_files import in_groups
from packprep.corpus.scan.spread import scan_groups
from packprep.corpus.token_store.entries import open_entry
from packprep.errors import CorpusError, RowError
from packprep.ragged import bounds_of, row_of, row_sums
from packprep.settings.scan_config import ScanConfig
from packprep.tasks.workers import Workers

if TYPE_CHECKING:
    from packprep.corpus.images.pieces import CorpusImages

_NO_LENGTHS = np.empty(0, np.int64)


@dataclass(frozen=True, kw_only=True)
class Corpus:
    """What a scan has found."""

    prepared: PreparedScan[Any]
    parts: list[ScannedFile]  # without their lengths, which are joined
    files: list[CorpusFile]  # the same files, as a plan's manifest lists them
    lengths: np.ndarray  # by sample. Once bundles are `fitted`, the slots that they take
    stored_lengths: np.ndarray  # of what `tokens` numbers: the samples, or else their branches
    bundling: Bundling | None
    source_bounds: np.ndarray  # of each source's samples
    tally: Counter[str]  # the sum of the entries' tallies, and skipped_rows
    reading: Reading
    largest_token: int | None  # None if the files hold only lengths
    tokens: MappedCorpus | None  # None then too, and if the scan only measured
    fitted: Fitted | None = None
    images: "CorpusImages | None" = None
    cuts: Parts | None = None  # around images, where some sample is overlong
    overlong: int = 0  # the samples that were cut so, or dropped

    @property
    def planner_parts(self) -> Parts | None:
        return self.fitted.parts if self.fitted else self.cuts

    @property
    def token_type(self) -> str | None:
        if self.largest_token is None:
            return None
        return "uint16" if self.largest_token < 2**16 else "int32"

    @property
    def has_row_weights(self) -> bool:
        return _any_weights(self.parts)

    @property
    def left_out(self) -> list[LeftOut]:
        return self.prepared.left_out

    @property
    def token_count(self) -> int:
        return sum(file.tokens for file in self.files)

    @property
    def reused(self) -> int:
        """The files that an earlier scan has read. A copy of one that this scan read is not one."""
        new = {part.place for part in self.parts if not part.reused}
        return sum(part.reused and part.place not in new for part in self.parts)

    def fault(self, error: RowError) -> CorpusError:
        """Name the file and the row of an error about a sample."""
        bounds = bounds_of(np.array([file.samples for file in self.files]))
        number = row_of(bounds, error.row)
        given = self.prepared.inputs[number]
        row = error.row - int(bounds[number])
        place = place_of(given.name, given.format, row, portable(self.prepared.config))
        return CorpusError(f"{place}: {error.problem}")

    def skipped_rows(self) -> Iterator[dict[str, object]]:
        first = 0
        for file, part in zip(self.files, self.parts, strict=True):
            for row, problem in part.entry.skipped:
                yield {"sample": first + row, "file": file.path, "row": row, "error": problem}
            first += file.samples

    def check_unchanged(self) -> None:
        for part in self.parts:
            for watch in part.watches:
                watch.check()


def scan(
    prepared: PreparedScan[Any],
    folder: Path | None,
    workers: Workers,
    in_place: bool = False,
    index_only: bool = False,
    sync: bool = False,
) -> Corpus:
    """Entries go to `folder`, which must outlive the result. With none, the scan only measures.

    With `in_place` they serve one plan alone, so a file may have none, or share one with others.
    """
    inputs: list[Any] = prepared.inputs
    settings = portable(prepared.config)
    if prepared.lengths:
        parts = list(workers.local().map(scan_lengths_file, inputs))
    else:
        task = ScanTask(settings, prepared.encoder, folder, in_place, index_only, sync)
        may_group = in_place and not index_only and not settings.processor
        groups = in_groups(inputs) if may_group else [[given] for given in inputs]
        parts = scan_groups(task, groups, workers)
    probed_files = len(inputs) if index_only else 0
    files = [_listed(given, part, probed_files) for given, part in zip(inputs, parts, strict=True)]
    if not any(file.tokens for file in files):
        raise _empty(inputs[0].name, files, parts)

    tally: Counter[str] = Counter()
    reading = Reading()
    heads = [number for number, part in enumerate(parts) if not part.follows]
    for part in map(parts.__getitem__, heads):
        tally += Counter(part.entry.tally)
        tally += Counter(skipped_rows=len(part.entry.skipped))
        if part.reading:
            reading.add(part.reading)
    samples = [file.samples for file in files]
    source_samples = np.bincount([given.source for given in inputs], samples).astype(np.int64)
    stored = np.concatenate([part.lengths for part in parts]) if parts[1:] else parts[0].lengths
    bundling = Bundling.join([part.bundling or part.rows for part in parts])
    if bundling and not bundling.is_needed:
        bundling = None
    tokens = None
    if folder and not prepared.lengths:
        openers = [_opener(inputs[head], parts[head], settings) for head in heads]
        watches = [parts[head].watches[-1] for head in heads]
        counts = np.add.reduceat([len(part.lengths) for part in parts], heads).tolist()
        kept = len(settings.keep_columns) + _any_weights(parts)
        tokens = MappedCorpus(openers, counts, kept, watches)
        tokens.adopt([parts[head].opened for head in heads])
    return Corpus(
        prepared=prepared,
        parts=list(map(_without_arrays, parts)),
        images=_join_images(parts),
        files=files,
        lengths=row_sums(stored, bounds_of(bundling.counts)) if bundling else stored,
        stored_lengths=stored,
        bundling=bundling,
        source_bounds=bounds_of(source_samples),
        tally=tally,
        reading=reading,
        largest_token=None if prepared.lengths else max(part.entry.largest_token for part in parts),
        tokens=tokens,
    )


def _without_arrays(part: ScannedFile) -> ScannedFile:
    return replace(part, lengths=_NO_LENGTHS, bundling=None, images=None, opened=None)


def _join_images(parts: list[ScannedFile]) -> "CorpusImages | None":
    if all(part.images is None for part in parts):
        return None
    from packprep.corpus.images.pieces import CorpusImages

    firsts = bounds_of(np.array([part.rows for part in parts])).tolist()
    pairs = zip(parts, firsts, strict=False)
    return CorpusImages.join([(part.images, first) for part, first in pairs if part.images])


def _any_weights(parts: list[ScannedFile]) -> bool:
    return any(WEIGHT in part.entry.kept for part in parts)


def recorded_path(given: Input) -> str:
    return str(given.origin.absolute()) if isinstance(given.origin, Path) else given.name


def _listed(given: Input | StoredInput, part: ScannedFile, probed_files: int) -> CorpusFile:
    """An index-only plan also records how to know the tokens again. Others have no probed files."""
    file = CorpusFile(
        path=recorded_path(given) if isinstance(given, Input) else given.name,
        format=given.format,
        samples=part.rows,
        tokens=int(part.lengths.sum(dtype=np.int64)),
        fingerprint=part.entry.fingerprint,
    )
    if not probed_files:
        return file
    if isinstance(given, StoredInput):
        return replace(file, stored=str(given.entry))
    return replace(file, probe=probe(given.origin, given.format, probed_files))


def _opener(given: Any, part: ScannedFile, settings: ScanConfig) -> Callable[[], MappedFile]:
    if part.place:
        return partial(open_entry, part.place, (*settings.keep_columns, WEIGHT))
    return partial(open_mapped, given.origin.absolute(), given.format, settings)


def _empty(name: str, files: list[CorpusFile], parts: list[ScannedFile]) -> CorpusError:
    if len(files) > 1:
        name += f" and {len(files) - 1} more"
    for file, part in zip(files, parts, strict=True):
        for _, problem in part.entry.skipped:
            return CorpusError(
                f"{name}: every row with tokens was skipped. The first: {file.path}, {problem}"
            )
    return CorpusError(f"{name}: the corpus is empty, with no tokens to plan. Check the path.")
