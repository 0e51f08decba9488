"""Folders and globs, on a local disk or in object storage."""

import glob
import os
from pathlib import Path, PurePosixPath
from typing import Any

from packprep.storage.files import is_remote, remotely


class Tree:
    """It remembers what a listing said, which saves several requests for each file."""

    def __init__(self) -> None:
        self._kinds: dict[str, str | None] = {}

    def is_file(self, path: Path) -> bool:
        return self._kind(path) == "file"

    def is_dir(self, path: Path) -> bool:
        return self._kind(path) == "directory"

    def entries(self, folder: Path) -> list[Path]:
        """In name order."""
        if not is_remote(folder):
            with os.scandir(folder) as listing:
                found = sorted(listing, key=lambda entry: entry.name)
            paths = [folder / entry.name for entry in found]
            for path, entry in zip(paths, found, strict=True):
                if entry.is_file(follow_symlinks=False):
                    self._kinds[str(path)] = "file"
            return paths
        name: str = folder.path  # type: ignore[attr-defined]
        infos = remotely(folder, lambda fs, key: fs.ls(key, detail=True))
        # Some tools store an empty object under the name of the folder itself.
        inner = [info for info in infos if info["name"].strip("/") != name.strip("/")]
        return self._note([(folder / PurePosixPath(info["name"]).name, info) for info in inner])

    def glob(self, pattern: Path) -> list[Path]:
        if not is_remote(pattern):
            return sorted(map(Path, glob.glob(str(pattern), recursive=True)))
        remote: Any = pattern
        infos = remotely(pattern, lambda fs, key: fs.glob(key, detail=True))
        return self._note([(remote.with_segments(key), info) for key, info in infos.items()])

    def _note(self, found: list[tuple[Path, dict[str, Any]]]) -> list[Path]:
        self._kinds |= {str(path): info["type"] for path, info in found}
        return sorted({path for path, _ in found}, key=lambda path: tuple(path.parts))

    def _kind(self, path: Path) -> str | None:
        name = str(path)
        if name in self._kinds:
            return self._kinds[name]
        if not is_remote(path):
            return "file" if path.is_file() else "directory" if path.is_dir() else None
        try:
            self._kinds[name] = remotely(path, lambda fs, key: fs.info(key))["type"]
        except FileNotFoundError:
            self._kinds[name] = None
        return self._kinds[name]
