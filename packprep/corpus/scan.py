"""One pass over a corpus: check it, measure it, and give its tokens random access."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Event

import numpy as np
import pyarrow as pa
import xxhash

from packprep.config import PlanConfig
from packprep.corpus.inputs import Input, read_lengths, read_samples
from packprep.errors import ConfigError, CorpusError, RowError
from packprep.ragged import bounds_of, row_of
from packprep.scan_config import ScanConfig
from packprep.store.arrow_files import map_arrow
from packprep.store.indexed import MAPPERS, open_mapped, probe
from packprep.store.manifest import Source
from packprep.store.mapped import MappedCorpus, MappedFile, corpus_changed
from packprep.store.samples import Samples
from packprep.workers import run_tasks


@dataclass(frozen=True)
class Scanned:
    """What the scan learned of one input."""

    lengths: np.ndarray
    fingerprint: str
    tally: Counter[str]
    largest_token: int = 0
    opener: Callable[[], MappedFile] | None = None


@dataclass(frozen=True, kw_only=True)
class Corpus:
    inputs: list[Input]
    stamps: list[list[tuple[int, int]]]
    sources: list[Source]
    lengths: np.ndarray
    tally: Counter[str]  # targets, samples_without_targets, padding_stripped, eos_appended
    token_type: str | None
    tokens: MappedCorpus | None

    def fault(self, error: RowError) -> CorpusError:
        """Name the file and the row of an error about a sample."""
        bounds = bounds_of(np.array([source.samples for source in self.sources]))
        number = row_of(bounds, error.row)
        return self.inputs[number].fault(error.row - int(bounds[number]), error.problem)

    def check_unchanged(self) -> None:
        for given, stamp in zip(self.inputs, self.stamps, strict=True):
            if given.stamp() != stamp:
                raise corpus_changed(given.name)


def scan(
    inputs: list[Input],
    config: PlanConfig,
    work: Path,
    workers: int,
    advance: Callable[[int], None],
) -> Corpus:
    """Tokens without random access are copied into `work`, which must outlive the result."""
    for given in inputs:
        if config.index_only and given.format not in MAPPERS:
            raise _no_random_access(given)
    stamps, stop = [given.stamp() for given in inputs], Event()

    def report(tokens: int) -> None:
        if stop.is_set():
            raise CancelledError
        advance(tokens)

    def task(number: int) -> Scanned:
        given = inputs[number]
        try:
            if config.lengths:
                return _scan_lengths(given)
            return _scan_tokens(given, config, work / f"tokens-{number}.arrow", report)
        except RowError as error:
            raise given.fault(error.row, error.problem) from None

    parts = list(run_tasks(task, range(len(inputs)), workers, stop))
    lengths = np.concatenate([part.lengths for part in parts])
    if not lengths.any():
        name = inputs[0].name + (f" and {len(inputs) - 1} more" if len(inputs) > 1 else "")
        raise CorpusError(f"{name}: the corpus is empty, with no tokens to plan. Check the path.")
    sources = [
        Source(
            path=given.name if given.format == "dataset" else str(given.origin.absolute()),
            format=given.format,
            samples=len(part.lengths),
            tokens=int(part.lengths.sum()),
            fingerprint=part.fingerprint,
            probe=probe(given.origin, given.format, len(inputs)) if config.index_only else None,
        )
        for given, part in zip(inputs, parts, strict=True)
    ]
    openers = [part.opener for part in parts if part.opener]
    narrow = max(part.largest_token for part in parts) < 2**16
    return Corpus(
        inputs=inputs,
        stamps=stamps,
        sources=sources,
        lengths=lengths,
        tally=sum((part.tally for part in parts), Counter()),
        token_type=None if config.lengths else "uint16" if narrow else "int32",
        tokens=MappedCorpus(
            openers, [source.samples for source in sources], len(config.keep_columns)
        )
        if openers
        else None,
    )


def _scan_lengths(given: Input) -> Scanned:
    lengths = read_lengths(given)
    tally = Counter(
        targets=int(lengths.sum() - np.count_nonzero(lengths)),
        samples_without_targets=int(np.count_nonzero(lengths == 1)),
    )
    return Scanned(lengths, xxhash.xxh3_128_hexdigest(lengths.data), tally)


def _scan_tokens(
    given: Input, config: PlanConfig, copy: Path, report: Callable[[int], None]
) -> Scanned:
    mapper = MAPPERS.get(given.format)
    in_place = bool(mapper and mapper(given.origin, config))
    batches = read_samples(given, config)
    opener = partial(open_mapped, given.origin, given.format, config)
    if not in_place and not config.index_only:
        batches, opener = _copied(batches, copy), partial(_open_copy, copy, config.keep_columns)

    lengths, largest = [np.empty(0, np.int64)], 0
    tally: Counter[str] = Counter()
    tokens_hash, targets_hash = xxhash.xxh3_128(), xxhash.xxh3_128()
    for samples in batches:
        lengths.append(np.diff(samples.bounds))
        targets = samples.target_counts()
        largest = max(largest, int(samples.tokens.max(initial=0)))
        tokens_hash.update(samples.tokens.data)
        if samples.is_target is not None:
            targets_hash.update(samples.is_target.data)
        tally.update(
            targets=int(targets.sum()),
            samples_without_targets=int(np.count_nonzero((targets == 0) & (lengths[-1] > 0))),
            padding_stripped=samples.padding_stripped,
            eos_appended=samples.eos_appended,
        )
        report(len(samples.tokens))
    if config.index_only and not in_place:  # only now, as a bad row may have been the cause
        raise _no_random_access(given)
    joined = np.concatenate(lengths)
    digest = xxhash.xxh3_128(joined.data)
    digest.update(tokens_hash.digest() + targets_hash.digest())
    return Scanned(joined, digest.hexdigest(), tally, largest, opener)


def _no_random_access(given: Input) -> ConfigError:
    return ConfigError(
        f"{given.name}: --index-only needs random access, which only uncompressed Arrow files, "
        "folders from save_to_disk and Megatron pairs have. Convert it, or leave --index-only out."
    )


def _copied(batches: Iterable[Samples], path: Path) -> Iterator[Samples]:
    """Pass the samples on, and keep them in an Arrow file."""
    with ExitStack() as stack:
        writer = None
        for samples in batches:
            flat = {"input_ids": samples.tokens, "loss_mask": samples.is_target, **samples.extras}
            batch = pa.record_batch(
                {
                    name: pa.LargeListArray.from_arrays(samples.bounds, values)
                    for name, values in flat.items()
                    if values is not None
                }
            )
            if writer is None:
                file = stack.enter_context(pa.OSFile(str(path), "wb"))
                writer = stack.enter_context(pa.ipc.new_file(file, batch.schema))
            writer.write_batch(batch)
            yield samples


def _open_copy(path: Path, kept: tuple[str, ...]) -> MappedFile:
    file = map_arrow(path, ScanConfig(keep_columns=kept))
    assert file, "the copy is written uncompressed"
    return file
