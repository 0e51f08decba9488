"""A token store: a manifest, and an entry for each file of the corpus that was scanned into it."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import msgspec

from packprep.corpus.reading import LeftOut
from packprep.errors import CorpusError, PlanError
from packprep.settings.scan_config import ScanConfig, join_later, split_later, without_unset
from packprep.storage.claims import (
    Claim,
    claimed,
    is_part,
    list_skipped,
    refuse_others,
    remove_parts,
)
from packprep.storage.durable import (
    make_folder,
    names_in,
    read_record,
    remove,
    sync_folder,
    write_record,
)
from packprep.storage.files import is_remote, retrying
from packprep.storage.locks import LEASE
from packprep.storage.names import ENTRIES, SKIPPED, STORE
from packprep.wording import counted

STORE_VERSION = 2
_PLAIN_VERSION = 1  # of a store with no weights or bundles, which release 0.2 would pass over

_NOTES = ".notes"
_KEY = re.compile(r"[0-9a-f]{32}")

Key = Annotated[str, msgspec.Meta(pattern=rf"\A{_KEY.pattern}\Z")]


class StoredFile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    path: str
    format: str
    key: Key  # of its entry


class TokenStore(msgspec.Struct, frozen=True, kw_only=True):
    settings: ScanConfig
    vocabulary: str | None  # a fingerprint of what the token ids mean
    encoder: str | None = None  # one of the tokenizer and the template
    files: Annotated[list[StoredFile], msgspec.Meta(min_length=1)]
    # For each file, the key of the notes on how it was read. Release 0.2 has neither of these.
    notes: list[Key] = msgspec.field(default_factory=list)
    left_out: list[LeftOut] = msgspec.field(default_factory=list)


def read_store(path: Path) -> TokenStore:
    """`path` is the store's manifest. Only its version is the same in every format."""
    try:
        version = json.loads(retrying(path.read_bytes))["format_version"]
        if version in (_PLAIN_VERSION, STORE_VERSION):
            fields = read_record(path) or {}
            settings = ScanConfig(**join_later(fields))
            store = msgspec.convert(fields | {"settings": settings}, TokenStore)
            if len(store.notes) not in (0, len(store.files)):
                raise ValueError("each file has notes, or none has")
            return store
    except (msgspec.ValidationError, ValueError, LookupError, TypeError, RecursionError):
        raise CorpusError(
            f"{path}: the store's manifest is damaged. Copy the store again, or run its "
            "`packprep scan` again with --force, which keeps the tokens that are sound."
        ) from None
    raise CorpusError(
        f"{path}: the store has format version {version!r}, and this release reads "
        f"versions 1 to {STORE_VERSION}. Upgrade packprep."
    )


def entry_of(manifest: Path, file: StoredFile) -> Path:
    return manifest.parent / ENTRIES / file.key


def notes_name(key: str) -> str:
    return key + _NOTES


@contextmanager
def filling(folder: Path, paths: set[str], force: bool) -> Iterator[Claim]:
    """Claim a new store, or one that a scan of these files may bring up to date."""
    with claimed(folder, lambda folder: _check_free(folder, paths, force)) as claim:
        entries = claim.folder / ENTRIES
        make_folder(entries)
        remove_parts(entries)
        try:
            yield claim
        finally:
            if not is_remote(entries):
                with suppress(OSError):  # it holds finished work
                    entries.rmdir()


def is_unfinished_store(folder: Path) -> bool:
    """Whether a first scan into this folder was stopped, or is still running."""
    names = {name for name in names_in(folder) if not name.startswith(LEASE) and not is_part(name)}
    if ENTRIES not in names or not names <= {ENTRIES, SKIPPED}:
        return False
    return _has_only_entries(folder / ENTRIES)


def commit_store(
    claim: Claim,
    store: TokenStore,
    skipped: Iterable[dict[str, object]],
    spared: Collection[str],
    is_plain: bool,
) -> None:
    """Write the manifest, and then delete the entries that it does not list, but for `spared`."""
    entries = claim.folder / ENTRIES
    keys = {*(file.key for file in store.files), *spared}
    notes = {notes_name(key) for key in store.notes}
    claim.check()
    sync_folder(entries)
    list_skipped(claim.folder, skipped)
    fields = msgspec.to_builtins(store)
    settings = split_later(without_unset(fields.pop("settings")))
    version = _PLAIN_VERSION if is_plain else STORE_VERSION
    write_record(claim.folder / STORE, {"format_version": version, **settings, **fields})
    sync_folder(claim.folder)
    for name in names_in(entries):
        is_listed = name in notes if name.endswith(_NOTES) else name.partition(".")[0] in keys
        if _is_entry(name) and not is_listed:
            remove(entries / name)


def _is_entry(name: str) -> bool:
    return _KEY.fullmatch(name.partition(".")[0]) is not None


def _has_only_entries(folder: Path) -> bool:
    return all(_is_entry(name) or is_part(name) for name in names_in(folder))


def _check_free(folder: Path, paths: set[str], force: bool) -> None:
    if not (folder / STORE).is_file():
        entries = folder / ENTRIES
        unfinished = [ENTRIES, SKIPPED] if names_in(entries) else [ENTRIES]  # of a stopped scan
        is_ours = _has_only_entries(entries) and not entries.is_file()
        refuse_others(folder, unfinished if is_ours else [], "token store")
    elif not force:
        gone = [file for file in read_store(folder / STORE).files if file.path not in paths]
        if gone:
            raise PlanError(
                f"{folder}: the store holds {counted(len(gone), 'file')} that this corpus lacks, "
                f"such as {gone[0].path}. Name them too, or pass --force to drop what is not "
                "needed."
            )
