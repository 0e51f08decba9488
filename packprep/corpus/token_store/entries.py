"""One file's samples as flat files, which give random access on a disk and in object storage.

An entry is the files `KEY.lengths`, `KEY.input_ids`, perhaps `KEY.loss_mask` and `KEY.extra0` on,
those of its `Bundling`, and then `KEY.record`, which shows that they are whole. `docs/format.md`
specifies them.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from packprep.corpus.bundling import Bundling
from packprep.corpus.changes import Stamps, Watch, entry_damaged, file_changed, store_replaced
from packprep.corpus.mapped import MappedColumn, MappedFile
from packprep.corpus.samples import KEPT, TOKENS, WEIGHT, Samples
from packprep.errors import CorpusError
from packprep.ragged import bounds_of
from packprep.storage.durable import creating, read_record, size_of, write_record
from packprep.storage.files import is_remote, read_whole
from packprep.storage.guarded import GuardedFiles
from packprep.storage.streams import hash_files
from packprep.storage.values import RemoteFile
from packprep.storage.write_behind import Write, writing_behind

_LENGTHS = "lengths"
_MASK = "loss_mask"
_RECORD = "record"
_COUNTS = "branch_counts"
_KEYS = "bundle_keys"
_IMAGES = "images"
_VALUE = "value_"  # and its name
_BLOCK = 2**22  # values of a column that are made at a time


class Entry(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a scan learned of one file, but for its lengths."""

    hashes: dict[str, str]  # of each column's bytes
    fingerprint: str
    kept: list[str]
    tally: dict[str, int]  # targets, samples_without_targets, padding_stripped, eos_appended
    largest_token: int
    skipped: list[tuple[int, str]]


class Contents(NamedTuple):
    entry: Entry
    lengths: np.ndarray  # with a bundling, of the branches
    bundling: Bundling | None = None
    images: Any = None  # their table


def take_in(
    batches: Iterable[Samples],
    place: Path | None,
    check: Callable[[str], object] | None = None,
    sync: bool = False,
) -> Contents:
    """Measure the samples, and store them if there is a place.

    `check` gets their fingerprint, and may raise before any file takes its name. Without `sync`, a
    power cut may leave a damaged entry, which its hashes then show.
    """
    lengths = [np.empty(0, np.int64)]
    skipped: list[tuple[int, str]] = []
    bundlings: list[Bundling | int] = []
    tally: Counter[str] = Counter()
    largest = 0
    tables = []
    count = 0
    with ExitStack() as stack:
        columns = _Columns(place, stack, sync)
        for samples in batches:
            lengths.append(np.diff(samples.bounds))
            bundlings.append(samples.bundling or samples.rows)
            targets = samples.target_counts()
            largest = max(largest, int(samples.tokens.max(initial=0)))
            tally.update(
                targets=int(targets.sum()),
                samples_without_targets=int(np.count_nonzero((targets == 0) & (lengths[-1] > 0))),
                padding_stripped=samples.padding_stripped,
                eos_appended=samples.eos_appended,
            )
            skipped += samples.skipped
            if samples.images is not None and len(samples.images):
                tables.append((samples.images, count))
            count += len(lengths[-1])
            if len(samples.tokens):
                columns.add_samples(samples)
        all_lengths = np.concatenate(lengths)
        columns.add(_LENGTHS, all_lengths)
        bundling = Bundling.join(bundlings)
        if bundling:
            columns.add_bundling(bundling)
        images = columns.add_images(tables) if tables else None
        if check:
            check(columns.fingerprint())
    entry = Entry(
        hashes={name: digest.hexdigest() for name, digest in columns.hashes.items()},
        fingerprint=columns.fingerprint(),
        kept=columns.kept,
        tally=dict(tally),
        largest_token=largest,
        skipped=skipped,
    )
    if place:
        write_record(_file(place, _RECORD), msgspec.to_builtins(entry), sync)
    return Contents(entry, all_lengths, bundling, images)


class _Columns:
    """Hashes each column, and writes it if there is a place."""

    def __init__(self, place: Path | None, stack: ExitStack, sync: bool) -> None:
        self._sync = sync
        self._place = place
        self._stack = stack
        self._tokens = 0
        self._writers: dict[str, Write] = {}
        self.hashes: dict[str, xxhash.xxh3_128] = {}
        self.kept: list[str] = []
        self._of_bundles: list[str] = []  # the columns of a bundling that is needed
        self._of_images = b""  # what their table says, but for where they are
        self.add(TOKENS, np.empty(0, np.int32))  # even an empty entry has this file

    def add(self, name: str, values: np.ndarray) -> None:
        data = np.ascontiguousarray(values).data
        self.hashes.setdefault(name, xxhash.xxh3_128()).update(data)
        if self._place:
            if name not in self._writers:
                file = self._stack.enter_context(creating(_file(self._place, name), self._sync))
                self._writers[name] = self._stack.enter_context(writing_behind(file))
            self._writers[name](data)

    def add_samples(self, samples: Samples) -> None:
        self.add(TOKENS, samples.tokens)
        if samples.is_target is not None:
            if _MASK not in self.hashes:  # as when chats follow plain text
                self._add_ones(_MASK, self._tokens, bool)
            self.add(_MASK, samples.is_target)
        elif _MASK in self.hashes:
            self._add_ones(_MASK, len(samples.tokens), bool)
        for name, values in samples.extras.items():
            if name not in self.kept:  # the weights begin with the first row that has one
                self.kept.append(name)
                self._add_ones(self._extra(name), self._tokens, np.float32)
            self.add(self._extra(name), values)
        if WEIGHT in self.kept and WEIGHT not in samples.extras:
            self._add_ones(self._extra(WEIGHT), len(samples.tokens), np.float32)
        self._tokens += len(samples.tokens)

    def add_bundling(self, bundling: Bundling) -> None:
        columns = {_COUNTS: bundling.counts}
        columns |= {_VALUE + name: values for name, values in bundling.values.items()}
        if bundling.keys is not None:
            columns[_KEYS] = bundling.keys.ravel()
        for name, values in columns.items():
            self.add(name, values)
        self._of_bundles = list(columns) if bundling.is_needed else []

    def add_images(self, tables: list[tuple[Any, int]]) -> Any:
        from packprep.corpus.images import table

        images = table.join_tables(tables)
        self.add(_IMAGES, table.to_bytes(images))
        self._of_images = table.content_of(images)
        return images

    def fingerprint(self) -> str:
        digest = self.hashes[_LENGTHS].copy()
        names = [TOKENS, _MASK, *(name for name in self.hashes if name.startswith("extra"))]
        digest.update(b"".join(self.hashes.get(name, xxhash.xxh3_128()).digest() for name in names))
        for name in self._of_bundles:
            digest.update(name.encode() + self.hashes[name].digest())
        digest.update(self._of_images)
        return digest.hexdigest()

    def _extra(self, name: str) -> str:
        return f"extra{self.kept.index(name)}"

    def _add_ones(self, name: str, count: int, kind: type) -> None:
        for start in range(0, count, _BLOCK):
            self.add(name, np.ones(min(_BLOCK, count - start), kind))


def fingerprint_of_plain(lengths: np.ndarray, ids: np.ndarray, is_target: np.ndarray | None) -> str:
    """What `take_in` gives for samples without extras, bundles or images, in far less time."""
    digest = xxhash.xxh3_128(lengths.data)
    digest.update(xxhash.xxh3_128_digest(ids.data))
    digest.update(xxhash.xxh3_128_digest(b"" if is_target is None else is_target.data))
    return digest.hexdigest()


def read_entry(place: Path, check_tokens: bool) -> Contents:
    """`check_tokens` reads every byte."""
    entry = _read_record(place)
    if entry is None:
        raise entry_damaged(_file(place, _RECORD))
    lengths = _read_column(place, entry, _LENGTHS, "<i8")
    for name, _, kind in _columns(entry):
        path = _file(place, name)
        try:
            is_sound = size_of(path) == int(lengths.sum()) * kind.byte_width
            if not is_sound or (check_tokens and hash_files([path]) != entry.hashes.get(name)):
                raise entry_damaged(path)
        except FileNotFoundError:
            raise entry_damaged(path) from None
    images = None
    if _IMAGES in entry.hashes:
        from packprep.corpus.images.table import from_bytes

        images = from_bytes(_read_column(place, entry, _IMAGES, "u1"))
    return Contents(entry, lengths, _read_bundling(place, entry), images)


def _read_bundling(place: Path, entry: Entry) -> Bundling | None:
    if _COUNTS not in entry.hashes:
        return None
    read = partial(_read_column, place, entry)
    names = [name for name in entry.hashes if name.startswith(_VALUE)]
    values = {name.removeprefix(_VALUE): read(name, "<f4") for name in names}
    keys = read(_KEYS, "<u8").reshape(-1, 2) if _KEYS in entry.hashes else None
    return Bundling(read(_COUNTS, "<i4"), values, keys)


def _read_column(place: Path, entry: Entry, name: str, kind: str) -> np.ndarray:
    path = _file(place, name)
    try:
        data = read_whole(path)
    except FileNotFoundError:
        raise entry_damaged(path) from None
    if xxhash.xxh3_128_hexdigest(data) != entry.hashes.get(name):
        raise entry_damaged(path)
    return np.frombuffer(data, kind).copy()


def _read_record(place: Path) -> Entry | None:
    try:
        return msgspec.convert(read_record(_file(place, _RECORD)), Entry)
    except msgspec.ValidationError:
        return None


def fingerprint_of(place: Path) -> str | None:
    entry = _read_record(place)
    return entry.fingerprint if entry else None


def watch_entry(place: Path) -> Watch:
    """Call it before the entry is checked, so that no change falls between the two."""
    entry = _read_record(place)
    hashes = entry.hashes if entry else {}
    paths = [_file(place, name) for name in hashes]
    return Watch(Stamps.of(paths), "".join(hashes.values()), partial(_hash_each, paths))


def _hash_each(paths: list[Path]) -> str:
    return "".join(hash_files([path]) for path in paths)


def open_entry(place: Path, kept: tuple[str, ...]) -> MappedFile:
    """Of an entry that was found sound before."""
    try:
        entry, lengths, *_ = read_entry(place, check_tokens=False)
    except CorpusError as error:
        raise store_replaced(place) or error from None
    bounds = bounds_of(lengths)
    roles = [TOKENS, _MASK, *(KEPT + name for name in kept)]
    opened = {
        role: MappedColumn(_open_file(_file(place, name), kind, bounds[-1]), kind, bounds[:-1])
        for name, role, kind in _columns(entry)
    }
    columns = {role: opened[role] for role in roles if role in opened}
    return MappedFile(place, columns, lengths, None)


def _open_file(path: Path, kind: pa.DataType, count: int) -> GuardedFiles | RemoteFile:
    if is_remote(path):
        return RemoteFile(path, count * kind.byte_width)
    try:
        file = GuardedFiles.open(path)
    except FileNotFoundError:
        raise file_changed(path) from None
    if file.size != count * kind.byte_width:
        raise file_changed(path)
    return file


def _columns(entry: Entry) -> Iterator[tuple[str, str, pa.DataType]]:
    """The name, the role and the type of each column with a value per token."""
    yield TOKENS, TOKENS, pa.int32()
    if _MASK in entry.hashes:
        yield _MASK, _MASK, pa.uint8()
    for number, name in enumerate(entry.kept):
        yield f"extra{number}", KEPT + name, pa.float32()


def _file(place: Path, name: str) -> Path:
    return place.with_name(f"{place.name}.{name}")
