"""From the paths that a user gives to the files of a corpus, in the order that numbers samples."""

import glob
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from packprep.errors import CorpusError
from packprep.store.files import is_remote, locate, map_file
from packprep.store.folder import WORK
from packprep.store.manifest import MANIFEST, PACKS, STORE
from packprep.store.samples import IF_LENGTHS
from packprep.store.streams import COMPRESSED, unreadable
from packprep.store.tree import Tree

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    **dict.fromkeys([".idx", ".bin"], "megatron"),
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".txt", ".text"], "plain"),
}
LENGTH_FORMATS = {".npy": "npy", ".txt": "text", ".csv": "text", ".tsv": "text"}

_INFO = "dataset_info.json"
_METADATA = {_INFO, "dataset_infos.json", "dataset_dict.json", "state.json"}
_NOTICES = {"readme", "license", "licence", "copying", "notice"}
_NAMED_IN_WARNING = 5
_log = logging.getLogger("packprep")


def listed_paths(paths: Paths) -> list[str | os.PathLike[str]]:
    given: Iterable[object] = [paths]
    if isinstance(paths, Iterable) and not isinstance(paths, str | Mapping):
        given = paths
    listed = []
    for item in given:
        if not isinstance(item, str | os.PathLike):
            raise CorpusError(
                "A corpus is a path, a list of paths or one datasets.Dataset, "
                f"not {type(item).__name__}."
            )
        if item == "":
            raise CorpusError("A corpus path is empty. Pass . for the current folder.")
        listed.append(item)
    if not listed:
        raise CorpusError("No corpus was given. Pass at least one file or folder.")
    return listed


def find_files(
    paths: Paths,
    lengths: bool = False,
    text: bool = False,
    elsewhere: Callable[[str], list[Path] | None] = lambda name: None,
) -> list[tuple[Path, str, int]]:
    """Each file with its format, and the number of the path that led to it.

    A Megatron pair is listed once, by its `.idx`. A token store is one entry, of format "store".
    `text` says that there is a tokenizer, and `elsewhere` may know a name that is no path.
    """
    search = _Search(lengths, text)
    files: list[tuple[Path, int]] = []
    for number, item in enumerate(listed_paths(paths)):
        try:
            found = search.expand(locate(item))
        except OSError as error:
            raise unreadable(item, error) from None
        if found is None and isinstance(item, str) and not lengths:
            found = elsewhere(item)
        if found is None:
            raise CorpusError(
                f"{item}: no such file or folder, and no match as a glob. Check the path."
            )
        if not found:
            raise CorpusError(f"{item}: no corpus files here. {_known(lengths)}")
        files += [(file, number) for file in found]
    if not lengths:
        files = list(_pair_up(files, search.tree))
    seen: set[object] = set()
    for file, _ in files:
        if not search.tree.is_file(file):  # a broken link, or listed by a saved dataset
            raise CorpusError(f"{file}: no such file. Restore it.")
        if not _is_new(file, seen):
            _log.warning(f"{file} is given more than once, so its samples are repeated.")
    return [(file, _length_format(file) if lengths else _format(file), n) for file, n in files]


def parts_of(path: Path, form: str) -> tuple[Path, ...]:
    """Every file behind one entry of `find_files`."""
    return (path, path.with_suffix(".bin")) if form == "megatron" else (path,)


def format_by_name(path: Path) -> str | None:
    inner = _unpacked(path)
    form = FORMATS.get(inner.suffix.lower())
    return None if form == "megatron" and inner != path else form


class _Search:
    def __init__(self, lengths: bool, text: bool) -> None:
        self.lengths, self.text, self.tree = lengths, text, Tree()

    def expand(self, path: Path) -> list[Path] | None:
        """None if nothing has this name."""
        tree = self.tree
        if tree.is_dir(path):
            return self._one_kind(list(self._walk(path, {_identity(path)})))
        if tree.is_file(path):
            return [path]
        if not is_remote(path) and path.exists():
            raise CorpusError(
                f"{path}: not a regular file. Save its content to one, and pass that."
            )
        if tree.is_file(index := locate(f"{path}.idx")):  # Megatron names a pair by its prefix
            return [index]
        if not glob.has_magic(str(path)) or not (matches := tree.glob(path)):
            return None
        seen: set[object] = set()
        folders = {str(match) for match in matches if tree.is_dir(match)}
        # `**` matches a folder and its content too.
        tops = [match for match in matches if folders.isdisjoint(map(str, match.parents))]
        return self._one_kind([file for match in tops for file in self._visit(match, seen)])

    def _walk(self, folder: Path, seen: set[object]) -> Iterator[Path]:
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
                    splits = list(json.loads(map_file(folder / _INFO).to_pybytes())["splits"])
                _check_one_split(folder, splits or ["train"], "the files")
            for entry in entries:
                yield from self._visit(entry, seen)

    def _visit(self, entry: Path, seen: set[object]) -> Iterator[Path]:
        """What an entry that the user did not name adds to the corpus."""
        tree, name = self.tree, entry.name
        is_folder = tree.is_dir(entry)
        form = LENGTH_FORMATS.get(entry.suffix.lower()) if self.lengths else format_by_name(entry)
        if name.startswith(".") or name in _METADATA or entry.suffix.lower() == ".md":
            return
        if not is_folder and form in (None, "plain") and entry.stem.lower() in _NOTICES:
            if form and entry.stem.lower() != "readme":
                _leave_out(entry, "by its name, it is about the corpus. Name it, to read it.")
            return
        if is_folder and tree.is_file(entry / MANIFEST) and tree.is_dir(entry / PACKS):
            return
        if is_folder and tree.is_dir(entry / WORK):  # a stopped run's shards are Arrow files
            return
        if is_folder and tree.is_file(entry / STORE):
            return _leave_out(entry, "it is a token store. Name it, to plan it.")
        if not is_folder and not form:
            if not name.startswith("_"):
                _leave_out(entry, f"its format is not known. {_known(self.lengths)}")
        elif is_folder and name.startswith("_"):
            _leave_out(entry, "a folder whose name starts with _ holds a tool's own files.")
        elif name.startswith("cache-") and tree.is_file(entry.with_name(_INFO)):
            _leave_out(entry, "it is a cache of the dataset beside it.")
        elif not _is_new(entry, seen):
            _leave_out(entry, "through a link, it is already part of it.")
        elif is_folder:
            yield from self._walk(entry, seen)
        else:
            yield entry

    def _one_kind(self, files: list[Path]) -> list[Path]:
        """Without the notes, statistics and archives that are often kept beside a corpus."""
        if self.lengths or not files:
            return files
        ranks = list(map(self._rank, files))
        best = min(ranks)
        kept = [file for file, rank in zip(files, ranks, strict=True) if rank == best]
        others = [file for file, rank in zip(files, ranks, strict=True) if rank != best]
        reason = f"beside files such as {kept[0].name}, it is read only if it is named."
        for file in others[:_NAMED_IN_WARNING]:
            _leave_out(file, reason)
        if len(others) > _NAMED_IN_WARNING:
            _log.warning(f"So are {len(others) - _NAMED_IN_WARNING:,} more, up to {others[-1]}.")
        names = set(map(str, kept))
        twins = {str(file) for file in kept if _is_packed(file) and str(_unpacked(file)) in names}
        for twin in sorted(twins):
            _leave_out(twin, "the file beside it has the same name, and is not compressed.")
        return [file for file in kept if str(file) not in twins]

    def _rank(self, file: Path) -> tuple[int, bool]:
        # Beside token ids, a compressed file is more likely their source than more of them.
        doubt = {"csv": 1, "plain": 2}.get(format_by_name(file) or "", 0)
        return doubt, not self.text and _is_packed(file)


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSED


def _unpacked(path: Path) -> Path:
    return path.with_suffix("") if _is_packed(path) else path


def _leave_out(entry: object, reason: str) -> None:
    _log.warning(f"{entry} is left out of the corpus: {reason}")


def _identity(path: Path) -> object:
    if is_remote(path):
        return str(path)
    stat = path.stat() if path.exists() else path.lstat()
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
        items = json.loads(map_file(path).to_pybytes())[key]
        return [item if isinstance(item, str) else str(item["filename"]) for item in items]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise CorpusError(f"{path}: it has no readable {key!r}. Save the dataset again.") from None


def _pair_up(files: list[tuple[Path, int]], tree: Tree) -> Iterator[tuple[Path, int]]:
    named = {file for file, _ in files}
    for file, number in files:
        if file.suffix not in (".bin", ".idx"):
            yield file, number
            continue
        index = file.with_suffix(".idx")
        for half in parts_of(index, "megatron"):
            if not tree.is_file(half):
                raise CorpusError(f"{half}: no such file, and {file.name} needs it. Restore it.")
        if file == index or index not in named:
            yield index, number


def _length_format(file: Path) -> str:
    if format_by_name(file) not in (None, "csv", "plain"):
        raise CorpusError(
            f"{file}: --lengths reads a .npy or a text file of lengths. "
            "Leave --lengths out to plan a tokenized corpus."
        )
    return LENGTH_FORMATS.get(file.suffix.lower(), "text")


def _format(file: Path) -> str:
    if form := "store" if file.name == STORE else format_by_name(file):
        return form
    hint = IF_LENGTHS if file.suffix.lower() in LENGTH_FORMATS else ""
    raise CorpusError(f"{file}: its format is not known. {_known(False)}{hint}")


def _known(lengths: bool) -> str:
    if lengths:
        return f"packprep reads files that end in {', '.join(LENGTH_FORMATS)}."
    return f"packprep reads files that end in {', '.join(FORMATS)}, and perhaps .gz or .zst."
