"""From the paths that a user gives to the files of a corpus, in the order that numbers samples."""

import glob
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from packprep.errors import CorpusError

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

_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_log = logging.getLogger("packprep")


def find_files(paths: Paths, lengths: bool = False) -> list[tuple[Path, str]]:
    """Each file with its format. A Megatron pair is listed once, by its `.idx`."""
    given: Iterable[object] = [paths]
    if isinstance(paths, Iterable) and not isinstance(paths, str | Mapping):
        given = paths
    formats = LENGTH_FORMATS if lengths else FORMATS
    files: list[Path] = []
    for item in given:
        if not isinstance(item, str | os.PathLike):
            raise CorpusError(
                "A corpus is a path, a list of paths or one datasets.Dataset, "
                f"not {type(item).__name__}."
            )
        found = list(_expand(Path(item).expanduser(), formats))
        if not found:
            raise CorpusError(f"{item}: no corpus files here. {_known(formats)}")
        files += found
    if not files:
        raise CorpusError("No corpus was given. Pass at least one file or folder.")
    if lengths:
        return [(file, formats.get(file.suffix.lower(), "text")) for file in _not_tokens(files)]
    return [(file, _format(file)) for file in _pair_up(files)]


def _expand(path: Path, formats: dict[str, str]) -> Iterator[Path]:
    index = Path(f"{path}.idx")
    if path.is_dir():
        yield from _walk(path, formats)
    elif path.is_file():
        yield path
    elif path.exists():
        raise CorpusError(f"{path}: not a regular file. Save its content to one, and pass that.")
    elif index.is_file():  # Megatron names a pair by its prefix
        yield index
    elif matches := sorted(map(Path, glob.glob(str(path), recursive=True))):
        # `**` matches a folder and its files too.
        walked = (file for match in matches for file in _visit(match, formats))
        yield from dict.fromkeys(walked)
    else:
        raise CorpusError(
            f"{path}: no such file or folder, and no match as a glob. Check the path."
        )


def _walk(folder: Path, formats: dict[str, str]) -> Iterator[Path]:
    if (folder / "dataset_dict.json").is_file():
        splits = _listed(folder / "dataset_dict.json", "splits")
        if len(splits) != 1:
            raise CorpusError(
                f"{folder}: it holds the splits {', '.join(splits)}. Pass the folder of the one "
                f"to train on, such as {folder / next(iter(splits), 'train')}."
            )
        yield from _walk(folder / splits[0], formats)
    elif (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        yield from (folder / name for name in _listed(folder / "state.json", "_data_files"))
    else:
        for entry in sorted(folder.iterdir()):
            yield from _visit(entry, formats)


def _visit(entry: Path, formats: dict[str, str]) -> Iterator[Path]:
    """What an entry that the user did not name adds to the corpus."""
    name = entry.name
    if name.startswith(".") or name in _METADATA or entry.suffix.lower() == ".md":
        return
    if entry.is_dir():
        if not ((entry / "manifest.json").is_file() and (entry / "packs").is_dir()):
            yield from _walk(entry, formats)
    elif entry.suffix.lower() in formats:
        yield entry
    elif not name.startswith("_"):
        _log.warning(f"{entry} is left out of the corpus. {_known(formats)}")


def _listed(path: Path, key: str) -> list[str]:
    try:
        items = json.loads(path.read_bytes())[key]
        return [item if isinstance(item, str) else str(item["filename"]) for item in items]
    except (ValueError, LookupError, TypeError):
        raise CorpusError(f"{path}: it has no readable {key!r}. Save the dataset again.") from None


def _pair_up(files: list[Path]) -> Iterator[Path]:
    named = set(files)
    for file in files:
        if file.suffix not in (".bin", ".idx"):
            yield file
            continue
        index = file.with_suffix(".idx")
        for half in (index, file.with_suffix(".bin")):
            if not half.is_file():
                raise CorpusError(f"{half}: no such file, and {file.name} needs it. Restore it.")
        if file == index or index not in named:
            yield index


def _not_tokens(files: list[Path]) -> list[Path]:
    for file in files:
        if file.suffix.lower() in FORMATS:
            raise CorpusError(
                f"{file}: --lengths reads a .npy or a text file of lengths. "
                "Leave --lengths out to plan a tokenized corpus."
            )
    return files


def _format(file: Path) -> str:
    suffix = file.suffix.lower()
    if suffix not in FORMATS:
        hint = " If it holds only lengths, pass --lengths." if suffix in LENGTH_FORMATS else ""
        raise CorpusError(f"{file}: its format is not known. {_known(FORMATS)}{hint}")
    return FORMATS[suffix]


def _known(formats: dict[str, str]) -> str:
    return f"packprep reads files that end in {', '.join(formats)}."
