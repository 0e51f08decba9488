"""A plan's folder: it holds the old plan, or none, until the new one is whole."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from packprep.errors import CorpusError, PackprepError, PlanError
from packprep.plan.manifest import SHARD_NAME, Manifest, is_manifest, read_manifest
from packprep.storage.claims import Claim, claimed, list_skipped, refuse_others, remove_parts
from packprep.storage.durable import creating, make_folder, names_in, remove, sync_folder
from packprep.storage.files import is_remote
from packprep.storage.names import HISTORY, HOLDOUT, MANIFEST, PACKS, SKIPPED, WORK, history_name

RECORD = ".record"  # ends the name of a file that vouches for finished work

_HISTORY_NAME = re.compile(f"[0-9a-f]{{16}}{re.escape(HISTORY)}")
_log = logging.getLogger("packprep")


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


def new_shards(claim: Claim) -> Path:
    """Object storage cannot rename, so there shards wait beside those of the old plan."""
    return claim.folder / PACKS if is_remote(claim.folder) else claim.work


def commit(
    claim: Claim,
    manifest: Manifest,
    skipped: Iterable[dict[str, object]],
    history: bytes | None = None,
) -> None:
    """Put the synced shards in place, then the manifest, and then delete the old shards."""
    folder = claim.folder
    packs = folder / PACKS
    names = {shard.name for shard in manifest.shards}
    claim.check()
    if not is_remote(folder):
        make_folder(packs)
        for name in names:
            os.replace(claim.work / name, packs / name)
        sync_folder(packs)
    if history:
        with creating(folder / history_name(manifest.plan_id)) as file:
            file.write(history)
    with creating(folder / MANIFEST) as file:
        file.write(manifest.to_text().encode())
        file.flush()  # so that a full disk fails before the list of skipped rows is replaced
        list_skipped(folder, skipped)
    sync_folder(folder)
    for name in names_in(packs):
        if SHARD_NAME.fullmatch(name) and name not in names:
            remove(packs / name)
    for name in filter(_HISTORY_NAME.fullmatch, names_in(folder)):
        if name != history_name(manifest.plan_id):
            remove(folder / name)
    if _has_holdout(folder) and not (manifest.stage and manifest.stage.held_out):
        remove(folder / HOLDOUT)


def _has_holdout(folder: Path) -> bool:
    """As against another plan that a user has put there."""
    with suppress(PlanError):
        stage = read_manifest(folder / HOLDOUT).stage if HOLDOUT in names_in(folder) else None
        return bool(stage and stage.holdout_of)
    return False


def check_holdout_is_free(folder: Path) -> None:
    if is_manifest(folder / HOLDOUT / MANIFEST) and not _has_holdout(folder):
        raise PlanError(f"{folder / HOLDOUT}: another plan is here. Move it away.")


def _check_free(folder: Path, force: bool) -> None:
    names = names_in(folder / PACKS)
    only_shards = all(map(SHARD_NAME.fullmatch, names)) and not (folder / PACKS).is_file()
    has_damaged_manifest = names and only_shards and (folder / MANIFEST).is_file()
    if not has_damaged_manifest and not is_manifest(folder / MANIFEST):
        unfinished = [PACKS, SKIPPED] if names else [PACKS]  # of a run that stopped in `commit`
        unfinished += filter(_HISTORY_NAME.fullmatch, names_in(folder))
        if HOLDOUT in names_in(folder) and (_has_holdout(folder) or (folder / WORK).exists()):
            unfinished.append(HOLDOUT)
        refuse_others(folder, [WORK, *unfinished] if only_shards else [WORK], "plan")
    elif not force:
        raise PlanError(f"{folder}: a plan is already here. Pass --force to replace it.")
