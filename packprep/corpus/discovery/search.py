"""From the paths that a user gives to the files of a corpus, in the order that numbers samples."""

import glob
import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from packprep.corpus.discovery.companions import join_companions
from packprep.corpus.discovery.hub import hub_files
from packprep.corpus.discovery.splits import refuse_mixed_splits, warn_of_named_splits
from packprep.corpus.discovery.strays import find_strays
from packprep.corpus.formats.flat import NEEDS_EOS
from packprep.corpus.formats.registry import LENGTH_FORMATS, format_by_name, known_endings
from packprep.corpus.reading import LeftOut
from packprep.corpus.token_store.manifest import is_unfinished_store
from packprep.errors import CorpusError
from packprep.settings.scan_config import ScanConfig
from packprep.storage.files import is_remote, locate, read_whole
from packprep.storage.names import MANIFEST, PACKS, STORE, WORK
from packprep.storage.streams import unreadable
from packprep.storage.tree import Tree

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_INFO = "dataset_info.json"
_METADATA = {_INFO, "dataset_infos.json", "dataset_dict.json", "state.json"}
_DATATROVE_LOGS = {"executor.json", "stats.json", "completions", "logs", "stats"}
_NOTICES = {"readme", "license", "licence", "copying", "notice"}
_UNFINISHED = "a token store whose scan has not finished. Run its `packprep scan` again"
_WARNED_OF = 5  # files for one reason. The summary lists the others
_log = logging.getLogger("packprep")


def sources_of(corpus: Any) -> list[Any]:
    """A corpus is one source, or a list of them."""
    is_list = isinstance(corpus, Iterable) and not isinstance(corpus, str | Mapping)
    sources = list(corpus) if is_list else [corpus]
    if not sources:
        raise CorpusError("No corpus was given. Pass at least one file or folder.")
    return sources


def find_files(paths: Paths) -> list[tuple[Path, str, int]]:
    """The files of a corpus that has been planned, and has moved since."""
    return Search(settings=None).find(dict(enumerate(sources_of(paths))))


class Search:
    """Finds a corpus's files, and notes in `left_out` what else its folders hold.

    A corpus that was planned before is sought without `settings`. It is not sought on the hub, and
    its splits are not checked again.
    """

    def __init__(self, settings: ScanConfig | None, lengths: bool = False) -> None:
        self.settings = settings
        self.lengths = lengths
        self.tree = Tree()
        self.left_out: list[LeftOut] = []
        self._warnings: Counter[str] = Counter()
        self._reads_flat = settings is not None and settings.eos_id is not None

    def find(self, sources: dict[int, Any]) -> list[tuple[Path, str, int]]:
        """Each file with its format and the number of its source.

        Files that belong together are listed once. A token store has the format "store".
        """
        files = [(file, n) for n, source in sources.items() for file in self._files_of(source)]
        if not self.lengths:
            files = list(join_companions(files, self.tree, self._reads_flat))
        seen: set[object] = set()
        for file, _ in files:
            if not self.tree.is_file(file):  # a broken link, or listed by a saved dataset
                raise CorpusError(f"{file}: no such file. Restore it.")
            if not _is_new(file, seen):
                _log.warning(f"{file} is given more than once, so its samples are repeated.")
        if self.settings:
            warn_of_named_splits([file for file, _ in files])
        # A file that a folder left out may be named beside it.
        if self.left_out:
            read = {str(part) for file, _ in files for part in (file, file.parent)}
            self.left_out = [entry for entry in self.left_out if entry.path not in read]
        find_format = _length_format if self.lengths else _format
        return [(file, find_format(file), number) for file, number in files]

    def _files_of(self, given: Any) -> list[Path]:
        if not isinstance(given, str | os.PathLike):
            raise CorpusError(
                "A corpus is a path, a datasets.Dataset or a list of those, "
                f"not {type(given).__name__}."
            )
        if given == "":
            raise CorpusError("A corpus path is empty. Pass . for the current folder.")
        try:
            found = self._expand(locate(given))
        except OSError as error:
            raise unreadable(given, error) from None
        if found is None and isinstance(given, str) and self.settings and not self.lengths:
            found = hub_files(given)
        if found is None:
            raise CorpusError(
                f"{given}: no such file or folder, and no match as a glob. Check the path."
            )
        if not found:
            raise CorpusError(f"{given}: no corpus files here. {known_endings(self.lengths)}")
        return found

    def _expand(self, path: Path) -> list[Path] | None:
        """None if nothing has this name."""
        tree = self.tree
        if tree.is_dir(path):
            if is_unfinished_store(path):
                raise CorpusError(f"{path}: it is {_UNFINISHED}, which keeps what is done.")
            return self._corpus_among(list(self._walk(path, {_identity(path)})), path)
        if tree.is_file(path):
            return [path]
        if not is_remote(path) and path.exists():
            raise CorpusError(
                f"{path}: not a regular file. Save its content to one, and pass that."
            )
        index = locate(f"{path}.idx")  # Megatron names a pair by its prefix
        if tree.is_file(index):
            return [index]
        matches = tree.glob(path) if glob.has_magic(str(path)) else []
        if not matches:
            return None
        seen: set[object] = set()
        folders = {str(match) for match in matches if tree.is_dir(match)}
        # `**` matches a folder and its content too.
        tops = [match for match in matches if folders.isdisjoint(map(str, match.parents))]
        return self._corpus_among([file for top in tops for file in self._visit(top, seen)], path)

    def _walk(self, folder: Path, seen: set[object]) -> Iterator[Path]:
        """A token store, or what `datasets` has saved, lists its files. Other folders do not."""
        entries = self.tree.entries(folder)
        files = {entry.name for entry in entries if self.tree.is_file(entry)}
        if STORE in files:
            yield folder / STORE
        elif "dataset_dict.json" in files:
            splits = _listed(folder / "dataset_dict.json", "splits")
            _check_one_split(folder, splits, "the folder")
            yield from self._walk(folder / splits[0], seen)
        elif {"state.json", _INFO} <= files:
            yield from (folder / name for name in _listed(folder / "state.json", "_data_files"))
        else:
            if _INFO in files:  # the cache of load_dataset
                splits = []
                with suppress(ValueError, LookupError, TypeError, RecursionError):
                    splits = list(json.loads(read_whole(folder / _INFO).to_pybytes())["splits"])
                _check_one_split(folder, splits or ["train"], "the files")
            for entry in entries:
                yield from self._visit(entry, seen)

    def _visit(self, entry: Path, seen: set[object]) -> Iterator[Path]:
        """What an entry that the user did not name adds to the corpus."""
        tree = self.tree
        name = entry.name
        is_folder = tree.is_dir(entry)
        form = LENGTH_FORMATS.get(entry.suffix.lower()) if self.lengths else format_by_name(entry)
        is_notice = not is_folder and form in (None, "plain") and entry.stem.lower() in _NOTICES
        if name.startswith("."):
            self._pass_over(entry, "it is hidden.")
        elif name in _METADATA:
            self._pass_over(entry, "it is the metadata of a dataset.")
        elif is_notice and form and entry.stem.lower() != "readme":
            self._leave_out(entry, "by its name, it is about the corpus. Name it, to read it.")
        elif is_notice or entry.suffix.lower() == ".md":
            self._pass_over(entry, "by its name, it is about the corpus.")
        elif is_folder and self._is_plan(entry):
            return  # unlisted, or a rerun would list its own output and write another manifest
        elif is_folder and tree.is_file(entry / STORE):
            self._leave_out(entry, "it is a token store. Name it, to plan it.")
        elif is_folder and is_unfinished_store(entry):
            self._pass_over(entry, f"it is {_UNFINISHED}.")
        elif is_folder and _holds_only_logs(entry, tree):
            self._pass_over(entry, "it holds the logs of a datatrove pipeline.")
        elif not is_folder and not form and name.startswith("_"):
            self._pass_over(entry, "it is a tool's marker.")
        elif not is_folder and not form:
            self._leave_out(entry, f"its format is not known. {known_endings(self.lengths)}")
        elif not is_folder and form == "flat" and not self._reads_flat:
            self._leave_out(entry, f"it is an array. {NEEDS_EOS}")
        elif self._reads_flat and _describes_array(entry, tree):
            self._pass_over(entry, "it lists the documents of the array beside it.")
        elif is_folder and name.startswith("_"):
            self._leave_out(entry, "a folder whose name starts with _ holds a tool's own files.")
        elif name.startswith("cache-") and tree.is_file(entry.with_name(_INFO)):
            self._leave_out(entry, "it is a cache of the dataset beside it.")
        elif not _is_new(entry, seen):
            self._leave_out(entry, "through a link, it is already part of it.")
        elif is_folder:
            yield from self._walk(entry, seen)
        else:
            yield entry

    def _is_plan(self, folder: Path) -> bool:
        """Or what a stopped run left of one, whose shards are Arrow files."""
        is_whole = self.tree.is_file(folder / MANIFEST) and self.tree.is_dir(folder / PACKS)
        return is_whole or self.tree.is_dir(folder / WORK)

    def _corpus_among(self, files: list[Path], given: Path) -> list[Path]:
        """`given` is the folder or the glob that holds these files."""
        if files and not self.lengths:
            strays = list(find_strays(files, self.settings))
            for stray in strays:
                self._leave_out(stray.path, stray.reason)
            paths = {stray.path for stray in strays}
            files = [file for file in files if str(file) not in paths]
        if self.settings:
            is_pattern = [glob.has_magic(part) for part in given.parts]
            depth = len(given.parts) if self.tree.is_dir(given) else is_pattern.index(True)
            refuse_mixed_splits(given, depth, files)
        return files

    def _leave_out(self, entry: object, reason: str) -> None:
        self.left_out.append(LeftOut(str(entry), reason))
        self._warnings[reason] += 1
        if self._warnings[reason] <= _WARNED_OF:
            _log.warning(f"{entry} is left out of the corpus: {reason}")
        elif self._warnings[reason] == _WARNED_OF + 1:
            _log.warning(f"More files are left out for the same reason, from {entry} on.")

    def _pass_over(self, entry: Path, reason: str) -> None:
        """Nobody takes such an entry for samples, so it is listed without a warning."""
        self.left_out.append(LeftOut(str(entry), reason, may_hold_samples=False))


def _identity(path: Path) -> object:
    """The same for every name and link of one file."""
    if is_remote(path):
        return str(path)
    try:
        stat = path.stat()
    except OSError:  # a broken link
        stat = path.lstat()
    return (stat.st_dev, stat.st_ino) if stat.st_ino else path.resolve()


def _is_new(path: Path, seen: set[object]) -> bool:
    before = len(seen)
    seen.add(_identity(path))
    return len(seen) > before


def _check_one_split(folder: Path, splits: list[str], what: str) -> None:
    if len(splits) != 1:
        raise CorpusError(
            f"{folder}: it holds the splits {', '.join(splits)}. Pass {what} of one of them."
        )


def _listed(path: Path, key: str) -> list[str]:
    try:
        items = json.loads(read_whole(path).to_pybytes())[key]
        return [item if isinstance(item, str) else str(item["filename"]) for item in items]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise CorpusError(f"{path}: it has no readable {key!r}. Save the dataset again.") from None


def _holds_only_logs(folder: Path, tree: Tree) -> bool:
    if not tree.is_file(folder / "executor.json"):
        return False
    return {entry.name for entry in tree.entries(folder)} <= _DATATROVE_LOGS


def _describes_array(file: Path, tree: Tree) -> bool:
    """OLMo has part-0.csv.gz beside part-0.npy."""
    name = file.name
    return name.endswith(".csv.gz") and tree.is_file(file.with_name(name[: -len("csv.gz")] + "npy"))


def _length_format(file: Path) -> str:
    if format_by_name(file) not in (None, "csv", "plain", "flat"):
        raise CorpusError(
            f"{file}: --lengths reads a .npy or a text file of lengths. "
            "Leave --lengths out to plan a tokenized corpus."
        )
    return LENGTH_FORMATS.get(file.suffix.lower(), "text")


def _format(file: Path) -> str:
    if file.suffix == ".bin":  # its .idx would stand for it
        return "flat"
    form = "store" if file.name == STORE else format_by_name(file)
    if form:
        return form
    raise CorpusError(f"{file}: its format is not known. {known_endings(False)}")
