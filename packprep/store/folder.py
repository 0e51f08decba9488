"""A plan's folder: it holds the old plan, or none, until the new one is whole."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from packprep.errors import CorpusError, PackprepError, PlanError
from packprep.store.durable import PART, creating, make_folder, names_in, remove, sync_folder
from packprep.store.files import is_remote, retrying
from packprep.store.locks import LEASE, locked
from packprep.store.manifest import MANIFEST, PACKS, SHARD_NAME, SKIPPED, Manifest, is_manifest

WORK = ".packprep-work"
RECORD = ".record"  # ends the name of a file that vouches for finished work

_log = logging.getLogger("packprep")


@dataclass(frozen=True)
class Claim:
    folder: Path
    check: Callable[[], None]  # that it still holds

    @property
    def work(self) -> Path:
        """For files that are not part of a plan yet. What a stopped run finished is still here."""
        return self.folder / WORK

    @property
    def new_shards(self) -> Path:
        """Object storage cannot rename, so there shards wait beside those of the old plan."""
        return self.folder / PACKS if is_remote(self.folder) else self.work


@contextmanager
def claimed(folder: Path, check_free: Callable[[Path], None]) -> Iterator[Claim]:
    """Keep other runs out. A folder that this made is removed if it stays empty."""
    created = []
    if not is_remote(folder):
        folder = Path(os.path.realpath(folder))
        created = [path for path in (folder, *folder.parents) if not path.exists()]
    if retrying(folder.is_file, folder):
        raise PlanError(f"{folder}: a file is in the way. Choose a new or empty folder.")
    check_free(folder)
    make_folder(folder)
    try:
        with locked(folder) as check:
            check_free(folder)  # another run may have finished since
            remove_parts(folder)
            yield Claim(folder, check)
    finally:
        for path in created:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def working_in(folder: Path, force: bool, costly: bool = False) -> Iterator[Claim]:
    """Finished work outlasts a stop, and if it is `costly` also a fault in the corpus."""
    with claimed(folder, lambda folder: _check_free(folder, force)) as claim:
        make_folder(claim.work)
        remove_parts(claim.work)
        try:
            yield claim
        except BaseException as error:
            with suppress(OSError, PackprepError):  # the first error says more
                claim.check()
                is_wanted = costly or not isinstance(error, CorpusError)
                if is_wanted and any(name.endswith(RECORD) for name in names_in(claim.work)):
                    _log.info(f"Finished work is kept for the next run in {claim.work}")
                else:
                    remove(claim.work)
            raise
        remove(claim.work)


def commit(claim: Claim, manifest: Manifest, skipped: Iterable[dict[str, object]]) -> None:
    """Put the synced shards in place, then the manifest, and then delete the old shards."""
    folder, packs = claim.folder, claim.folder / PACKS
    names = {shard.name for shard in manifest.shards}
    claim.check()
    if not is_remote(folder):
        make_folder(packs)
        for name in names:
            os.replace(claim.work / name, packs / name)
        sync_folder(packs)
    with creating(folder / MANIFEST) as file:
        file.write(manifest.to_text().encode())
        file.flush()  # so that a full disk fails before the list of skipped rows is replaced
        list_skipped(folder, skipped)
    sync_folder(folder)
    for name in names_in(packs):
        if SHARD_NAME.fullmatch(name) and name not in names:
            remove(packs / name)


def list_skipped(folder: Path, skipped: Iterable[dict[str, object]]) -> None:
    if not (lines := [json.dumps(row).encode() + b"\n" for row in skipped]):
        return remove(folder / SKIPPED)
    with creating(folder / SKIPPED) as file:
        file.writelines(lines)


def remove_parts(folder: Path) -> None:
    for name in filter(is_part, names_in(folder)):
        remove(folder / name)


def is_part(name: str) -> bool:
    """Whether this is a file that a killed run was writing."""
    return re.fullmatch(f"[0-9a-f]{{32}}{re.escape(PART)}", name) is not None


def refuse_others(folder: Path, own: Iterable[str], what: str) -> None:
    for name in sorted(set(names_in(folder)) - set(own)):
        if not name.startswith(LEASE) and not is_part(name):
            raise PlanError(
                f"{folder}: it holds {name} and is not a {what}, so not even --force writes "
                "here. Choose a new or empty folder."
            )


def _check_free(folder: Path, force: bool) -> None:
    names = names_in(folder / PACKS)
    only_shards = all(map(SHARD_NAME.fullmatch, names)) and not (folder / PACKS).is_file()
    has_damaged_manifest = names and only_shards and (folder / MANIFEST).is_file()
    if not has_damaged_manifest and not is_manifest(folder / MANIFEST):
        left = [PACKS, *[SKIPPED] * bool(names)] if only_shards else []
        refuse_others(folder, [WORK, *left], "plan")
    elif not force:
        raise PlanError(f"{folder}: a plan is already here. Pass --force to replace it.")
