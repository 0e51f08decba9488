"""A plan's folder: it holds the old plan, or none, until the new one is whole."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from packprep.errors import PlanError
from packprep.store.manifest import MANIFEST, PACKS, SHARD_NAME, Manifest, is_manifest

WORK = ".packprep-work"


@contextmanager
def working_in(folder: Path, force: bool) -> Iterator[Path]:
    """Claim the folder, and give a place in it for files that are not part of a plan yet."""
    folder = Path(os.path.realpath(folder))
    _check_free(folder, force)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _check_free(folder, force)  # another run may have finished since
        work = folder / WORK
        shutil.rmtree(work, ignore_errors=True)  # left by a run that was killed
        try:
            work.mkdir()
            yield work
        finally:
            shutil.rmtree(work, ignore_errors=True)
            for path in created:
                with suppress(OSError):  # it holds the plan
                    path.rmdir()


def commit(work: Path, manifest: Manifest) -> None:
    """Move the synced shards into place, then the manifest, and then delete the old shards."""
    folder, packs = work.parent, work.parent / PACKS
    with open(work / MANIFEST, "w", encoding="utf-8") as file:
        file.write(manifest.to_text())
        file.flush()
        os.fsync(file.fileno())
    packs.mkdir(exist_ok=True)
    names = {shard.name for shard in manifest.shards}
    for name in names:
        os.replace(work / name, packs / name)
    _sync(packs)
    os.replace(work / MANIFEST, folder / MANIFEST)
    _sync(folder)
    for path in packs.iterdir():
        if SHARD_NAME.fullmatch(path.name) and path.name not in names:
            path.unlink()


def _check_free(folder: Path, force: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise PlanError(f"{folder}: a file is in the way. Choose a new or empty folder.")
    names = os.listdir(folder / PACKS) if (folder / PACKS).is_dir() else None
    only_shards = names is not None and all(map(SHARD_NAME.fullmatch, names))
    has_damaged_manifest = names and only_shards and (folder / MANIFEST).is_file()
    if has_damaged_manifest or is_manifest(folder / MANIFEST):
        if not force:
            raise PlanError(f"{folder}: a plan is already here. Pass --force to replace it.")
        return
    for entry in sorted(folder.iterdir()):
        if entry.name != WORK and not (entry.name == PACKS and only_shards):
            raise PlanError(
                f"{folder}: it holds {entry.name} and is not a plan, so not even --force writes "
                "here. Choose a new or empty folder."
            )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PlanError(
                f"{folder}: another run is writing a plan here. Wait, or choose another folder."
            ) from None
        except OSError:  # some cluster file systems have no locks
            pass
        yield
    finally:
        os.close(descriptor)


def _sync(folder: Path) -> None:
    with suppress(OSError):  # not every file system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
