"""Sort a corpus's tokens into shards with large reads and writes, however large the corpus is.

The first pass reads the corpus in order, a chunk a task, and each task writes one spill file whose
slices belong to at most `FAN_OUT` buckets of shards. Further passes split each bucket in the same
way, until a bucket is one shard. So the mean slice holds `CHUNK / FAN_OUT` tokens or more, and n
shards take log(n) / log(`FAN_OUT`) passes. The driver handles only where the slices lie.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash

from packprep.errors import PlanError
from packprep.ragged import bounds_of, runs
from packprep.schedule import Schedule
from packprep.store.durable import creating, make_folder, remove
from packprep.store.files import is_remote, read_ranges
from packprep.store.mapped import MappedCorpus
from packprep.store.pieces import PieceTokens, join_tokens, select_tokens
from packprep.workers import Workers, run_tasks

CHUNK = 2**25  # tokens
FAN_OUT = 256
_REQUESTS = 16  # at a time, to object storage

_FILE, _START, _STOP, _TOKENS, _HASH = range(5)


@dataclass(frozen=True)
class _Pieces:
    numbers: np.ndarray  # in the order of the plan
    lengths: np.ndarray
    tokens: PieceTokens

    def select(self, own: np.ndarray) -> "_Pieces":
        tokens = select_tokens(self.tokens, self.lengths, own)
        return _Pieces(self.numbers[own], self.lengths[own], tokens)


@dataclass(frozen=True)
class Slices:
    """Some pieces, in the spill files of one pass."""

    folder: Path
    table: np.ndarray  # a row for each slice: its file, start, stop, tokens and hash
    token_type: str
    kept: int

    def in_order(self) -> PieceTokens:
        pieces = self.load()
        return select_tokens(pieces.tokens, pieces.lengths, np.argsort(pieces.numbers))

    def load(self) -> _Pieces:
        threads = _REQUESTS if is_remote(self.folder) else 1
        parts = list(run_tasks(self._fetch, self.table.tolist(), threads))
        numbers, lengths, tokens = zip(*(vars(part).values() for part in parts), strict=True)
        return _Pieces(np.concatenate(numbers), np.concatenate(lengths), join_tokens(tokens))

    def _fetch(self, row: list[int]) -> _Pieces:
        path, start, stop = self.folder / str(row[_FILE]), row[_START], row[_STOP]
        if is_remote(path):
            (data,) = read_ranges(path, [start], [stop])
        else:
            with open(path, "rb") as file:
                file.seek(start)
                data = file.read(stop - start)
        if _hash(data) != row[_HASH]:
            raise PlanError(f"{path}: this temporary file has changed. Run again.")
        return self._decode(data, row[_TOKENS])

    def _decode(self, data: bytes, tokens: int) -> _Pieces:
        at = 0

        def take(kind: str, count: int) -> np.ndarray:
            nonlocal at
            values = np.frombuffer(data, kind, count, at)
            at += values.nbytes
            return values

        count = int(take("i8", 1)[0])
        numbers, lengths, last_labels = take("i8", count), take("i8", count), take("i4", count)
        extras = [take("f4", self.kept * n).reshape(-1, n) for n in (tokens, count) if self.kept]
        ids = take(self.token_type, tokens)
        mask = np.unpackbits(take("u1", -(-tokens // 8)), count=tokens).view(bool)
        return _Pieces(numbers, lengths, PieceTokens(ids, mask, last_labels, *extras))


def _encode(pieces: _Pieces) -> bytes:
    own = pieces.tokens
    extras = [values for values in (own.extras, own.last_extras) if values is not None]
    arrays = [np.array([len(pieces.numbers)], np.int64), pieces.numbers, pieces.lengths]
    arrays += [own.last_labels, *extras, own.input_ids, np.packbits(own.loss_mask)]
    return b"".join(np.ascontiguousarray(values).data for values in arrays)


def shuffle(
    shards: list[Schedule],
    corpus: MappedCorpus,
    token_type: str,
    folder: Path,
    workers: Workers,
    advance: Callable[[int], None],
) -> list[Slices]:
    """Where each shard's pieces lie. `advance` gets the tokens of each task that ends."""
    firsts = bounds_of(np.array([len(shard.lengths) for shard in shards]))
    empty = Slices(folder, np.empty((0, 5), np.int64), token_type, corpus.kept)
    buckets, loads = [(0, len(shards))], [_chunks(shards, corpus, token_type, workers)]
    for number in range(passes(len(shards))):
        place = folder / str(number)
        make_folder(place)
        cuts = [np.unique(np.linspace(*bucket, FAN_OUT + 1).astype(np.int64)) for bucket in buckets]
        spills = _spill_all(loads, [firsts[own] for own in cuts], place, workers, advance)
        buckets = [bucket for own in cuts for bucket in pairwise(own.tolist())]
        slices = [replace(empty, folder=place, table=table) for table in spills]
        loads = list(map(_loads, slices))
        remove(folder / str(number - 1))
    return slices


def passes(shards: int) -> int:
    return 1 if shards <= FAN_OUT else 1 + passes(-(-shards // FAN_OUT))


Load = Callable[[], _Pieces]


def _chunks(
    shards: list[Schedule], corpus: MappedCorpus, token_type: str, workers: Workers
) -> Iterator[Load]:
    ids, offsets, lengths = (
        np.concatenate([getattr(shard, name) for shard in shards])
        for name in ("sample_ids", "sample_offsets", "lengths")
    )
    order = np.lexsort((offsets, ids))
    for start, stop in runs(bounds_of(lengths[order]), CHUNK):
        own = order[start:stop]
        part = corpus.part_for(ids[own]) if workers.executor else corpus
        yield partial(_read, part, token_type, own, ids[own], offsets[own], lengths[own])


def _read(
    corpus: MappedCorpus,
    token_type: str,
    numbers: np.ndarray,
    ids: np.ndarray,
    offsets: np.ndarray,
    lengths: np.ndarray,
) -> _Pieces:
    parts = [
        corpus.read(ids[own], offsets[own], lengths[own], token_type)
        for own in (slice(*run) for run in runs(bounds_of(lengths), CHUNK // 8))
    ]
    return _Pieces(numbers.astype(np.int64), lengths.astype(np.int64), join_tokens(parts))


def _loads(slices: Slices) -> Iterator[Load]:
    for start, stop in runs(bounds_of(slices.table[:, _TOKENS]), CHUNK):
        yield replace(slices, table=slices.table[start:stop]).load


def _spill_all(
    loads: list[Iterator[Load]],
    cuts: list[np.ndarray],
    folder: Path,
    workers: Workers,
    advance: Callable[[int], None],
) -> list[np.ndarray]:
    """Split each bucket at its cuts, which number pieces. Returns each new bucket's slices."""
    owners: list[int] = []

    def tasks() -> Iterator[partial[np.ndarray]]:
        for bucket, own in enumerate(loads):
            for load in own:
                owners.append(bucket)
                yield partial(_spill, load, cuts[bucket], folder, len(owners) - 1)

    tables: list[list[np.ndarray]] = [[] for _ in loads]
    for number, table in enumerate(workers.run(tasks())):
        tables[owners[number]].append(table)
        advance(int(table[:, _TOKENS].sum()))
    return [rows[rows[:, _TOKENS] > 0] for own in tables for rows in np.stack(own, axis=1)]


def _spill(load: Load, cuts: np.ndarray, folder: Path, number: int) -> np.ndarray:
    pieces, table = load(), np.zeros((len(cuts) - 1, 5), np.int64)
    order = np.argsort(pieces.numbers)
    ends = np.searchsorted(pieces.numbers[order], cuts)
    with creating(folder / str(number), sync=False) as file:
        for row, (first, last) in enumerate(pairwise(ends)):
            if first < last:
                own, start = pieces.select(order[first:last]), file.tell()
                file.write(data := _encode(own))
                table[row] = number, start, file.tell(), own.lengths.sum(), _hash(data)
    return table


def _hash(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1
