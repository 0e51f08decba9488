"""The files of a folder that are no part of its corpus, although their format is known."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from packprep.corpus.formats.registry import FORMATS, format_by_name, is_packed, unpacked
from packprep.corpus.reading import LeftOut
from packprep.errors import CorpusError, NoSamples
from packprep.settings.scan_config import ScanConfig

# Any text is a sample, so only its name tells a note from a part of the corpus.
_NOTES = re.compile(
    r"(readme|licen[cs]e|notes?|changes|changelog|todo|about|info|description|authors|citation"
    r"|version|stats|statistics|logs?|manifest|index|files|filelist|urls|sources|requirements"
    r"|checksums?|(md5|sha\d*)(sums?)?|vocab|merges)(?![a-z]).*"
)
_log = logging.getLogger("packprep")


def find_strays(files: list[Path], settings: ScanConfig | None) -> Iterator[LeftOut]:
    """Without `settings` no file is opened, and every doubtful one is a stray."""
    by_name: dict[str, Path] = {}
    for file in sorted(files, key=is_packed):
        twin = by_name.setdefault(str(unpacked(file)), file)
        if twin is not file:
            yield LeftOut(str(file), f"it is the compressed twin of {twin.name}.")

    reads_text = bool(settings and settings.tokenizer)
    doubts = {file: _doubt(file, reads_text) for file in by_name.values()}
    least_doubt = min(doubts.values())
    by_stem: dict[str, Path] = {}
    for file, doubt in sorted(doubts.items(), key=lambda pair: pair[1]):
        reason = _why_stray(file, reads_text, settings) if doubt > least_doubt else None
        if reason:
            yield LeftOut(str(file), f"{reason} Name it, to read it.")
            continue
        other = by_stem.setdefault(os.path.splitext(str(unpacked(file)))[0], file)
        if other is not file and format_by_name(other) != format_by_name(file):
            _log.warning(f"{other} and {file} are both read. If one is a copy, pass only one.")


def _doubt(file: Path, reads_text: bool) -> tuple[int, bool]:
    """Its format's, and then whether it may be the raw text that people keep beside their ids."""
    form = format_by_name(file)
    return FORMATS[form].doubt if form else 0, is_packed(file) and not reads_text


def _why_stray(file: Path, reads_text: bool, settings: ScanConfig | None) -> str | None:
    """Why a file is not read, where others are more likely to be the corpus."""
    form = format_by_name(file)
    if form == "datatrove":
        return "it may be the other files once more, as tokens."
    if form != "plain":
        if form and settings and _holds_samples(file, form, settings):
            return None
        return f"it has no column of {'text, messages or ' if reads_text else ''}token ids."
    if _NOTES.fullmatch(file.name.lower()):
        return "by its name, it is about the corpus."
    if not reads_text:
        return "it is plain text, which needs --tokenizer."
    _log.warning(f"{file} is read as one sample a line. If it is a note, move it away.")
    return None


def _holds_samples(file: Path, form: str, settings: ScanConfig) -> bool:
    try:
        return next(FORMATS[form].read(file, settings), None) is not None
    except NoSamples:
        return False
    except CorpusError:  # a fault other than its columns is for the scan to report
        return True
