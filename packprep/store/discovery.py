"""From the paths that a user gives to the files of a corpus, in the order that numbers samples."""

import glob
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from packprep.errors import CorpusError
from packprep.store.manifest import MANIFEST, PACKS, STORE

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".idx": "megatron",
    ".bin": "megatron",
}
LENGTH_FORMATS = {".npy": "npy", ".txt": "text", ".csv": "text", ".tsv": "text"}

_INFO = "dataset_info.json"
_METADATA = {_INFO, "dataset_infos.json", "dataset_dict.json", "state.json"}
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


def find_files(paths: Paths, lengths: bool = False) -> list[tuple[Path, str, int]]:
    """Each file with its format, and the number of the path that led to it.

    A Megatron pair is listed once, by its `.idx`. A token store is one entry, of format "store".
    """
    formats = LENGTH_FORMATS if lengths else FORMATS
    files: list[tuple[Path, int]] = []
    for number, item in enumerate(listed_paths(paths)):
        found = list(_expand(Path(os.path.expanduser(item)), formats))
        if not found:
            raise CorpusError(f"{item}: no corpus files here. {_known(formats)}")
        files += [(file, number) for file in found]
    if lengths:
        _not_tokens([file for file, _ in files])
    else:
        files = list(_pair_up(files))
    seen: set[object] = set()
    for file, _ in files:
        if not file.is_file():  # a broken link, or listed by a saved dataset
            raise CorpusError(f"{file}: no such file. Restore it.")
        if not _is_new(file, seen):
            _log.warning(f"{file} is given more than once, so its samples are repeated.")
    if lengths:
        return [(file, formats.get(file.suffix.lower(), "text"), n) for file, n in files]
    return [(file, "store" if file.name == STORE else _format(file), n) for file, n in files]


def parts_of(path: Path, form: str) -> tuple[Path, ...]:
    """Every file behind one entry of `find_files`."""
    return (path, path.with_suffix(".bin")) if form == "megatron" else (path,)


def _expand(path: Path, formats: dict[str, str]) -> Iterator[Path]:
    index = Path(f"{path}.idx")
    if path.is_dir():
        yield from _walk(path, formats, {_identity(path)})
    elif path.is_file():
        yield path
    elif path.exists():
        raise CorpusError(f"{path}: not a regular file. Save its content to one, and pass that.")
    elif index.is_file():  # Megatron names a pair by its prefix
        yield index
    elif matches := sorted(map(Path, glob.glob(str(path), recursive=True))):
        seen: set[object] = set()
        folders = {match for match in matches if match.is_dir()}
        for match in matches:
            if folders.isdisjoint(match.parents):  # `**` matches a folder and its content too
                yield from _visit(match, formats, seen)
    else:
        raise CorpusError(
            f"{path}: no such file or folder, and no match as a glob. Check the path."
        )


def _walk(folder: Path, formats: dict[str, str], seen: set[object]) -> Iterator[Path]:
    if (folder / STORE).is_file():
        yield folder / STORE
    elif (folder / "dataset_dict.json").is_file():
        splits = _listed(folder / "dataset_dict.json", "splits")
        _check_one_split(folder, splits, "the folder")
        yield from _walk(folder / splits[0], formats, seen)
    elif (folder / "state.json").is_file() and (folder / _INFO).is_file():
        yield from (folder / name for name in _listed(folder / "state.json", "_data_files"))
    else:
        if (folder / _INFO).is_file():  # the cache of load_dataset
            splits = []
            with suppress(ValueError, LookupError, TypeError):
                splits = list(json.loads((folder / _INFO).read_bytes())["splits"])
            _check_one_split(folder, splits or ["train"], "the files")
        for entry in sorted(folder.iterdir()):
            yield from _visit(entry, formats, seen)


def _visit(entry: Path, formats: dict[str, str], seen: set[object]) -> Iterator[Path]:
    """What an entry that the user did not name adds to the corpus."""
    name, is_folder = entry.name, entry.is_dir()
    is_data = is_folder or entry.suffix.lower() in formats
    if name.startswith(".") or name in _METADATA or entry.suffix.lower() == ".md":
        return
    if (entry / MANIFEST).is_file() and (entry / PACKS).is_dir():
        return
    if is_folder and (entry / STORE).is_file():
        return _leave_out(entry, "it is a token store. Name it, to plan it.")
    if not is_data:
        if not name.startswith("_"):
            _leave_out(entry, f"its format is not known. {_known(formats)}")
    elif is_folder and name.startswith("_"):
        _leave_out(entry, "a folder whose name starts with _ holds a tool's own files.")
    elif name.startswith("cache-") and entry.with_name(_INFO).is_file():
        _leave_out(entry, "it is a cache of the dataset beside it.")
    elif not _is_new(entry, seen):
        _leave_out(entry, "through a link, it is already part of it.")
    elif is_folder:
        yield from _walk(entry, formats, seen)
    else:
        yield entry


def _leave_out(entry: Path, reason: str) -> None:
    _log.warning(f"{entry} is left out of the corpus: {reason}")


def _identity(path: Path) -> object:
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
        items = json.loads(path.read_bytes())[key]
        return [item if isinstance(item, str) else str(item["filename"]) for item in items]
    except (ValueError, LookupError, TypeError):
        raise CorpusError(f"{path}: it has no readable {key!r}. Save the dataset again.") from None


def _pair_up(files: list[tuple[Path, int]]) -> Iterator[tuple[Path, int]]:
    named = {file for file, _ in files}
    for file, number in files:
        if file.suffix not in (".bin", ".idx"):
            yield file, number
            continue
        index = file.with_suffix(".idx")
        for half in parts_of(index, "megatron"):
            if not half.is_file():
                raise CorpusError(f"{half}: no such file, and {file.name} needs it. Restore it.")
        if file == index or index not in named:
            yield index, number


def _not_tokens(files: list[Path]) -> None:
    for file in files:
        if file.suffix.lower() in FORMATS:
            raise CorpusError(
                f"{file}: --lengths reads a .npy or a text file of lengths. "
                "Leave --lengths out to plan a tokenized corpus."
            )


def _format(file: Path) -> str:
    suffix = file.suffix.lower()
    if suffix not in FORMATS:
        hint = " If it holds only lengths, pass --lengths." if suffix in LENGTH_FORMATS else ""
        raise CorpusError(f"{file}: its format is not known. {_known(FORMATS)}{hint}")
    return FORMATS[suffix]


def _known(formats: dict[str, str]) -> str:
    return f"packprep reads files that end in {', '.join(formats)}."
