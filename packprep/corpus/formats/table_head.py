"""Find a table's header, below any title, empty rows or Excel's `sep=` line."""

import csv
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from packprep.corpus.formats.id_bundles import find_sides
from packprep.corpus.keys import Place, keys
from packprep.corpus.samples import OPTIONAL, TOKENS
from packprep.corpus.text.branch_rows import wanted_columns
from packprep.corpus.text.cells import BadRow
from packprep.corpus.text.rows import KINDS, Rules
from packprep.settings.scan_config import ScanConfig, folded
from packprep.storage import text

QUOTED = re.compile(r'"[^"]*"')

_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)  # as Excel reads it
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9]")
_MOST_LINES = 12  # that are not empty, among which the header is sought
_LONGEST_HEADER = 2**16  # characters. A longer line is data
_KNOWN = {*KINDS, *keys(Place.ROW), *keys(Place.IDS), *OPTIONAL, TOKENS, "id", "length", "count"}


class Head(NamedTuple):
    line: int
    text: str
    separator: str
    names: list[str]  # in lower case
    title: str = ""  # the first line above it that has words


def find_head(path: Path, settings: ScanConfig) -> Head:
    return find_head_by(path, partial(_names_samples, settings=settings), bool(settings.column))


def find_head_by(
    path: Path, is_header: Callable[[list[str]], bool], is_named: bool = False
) -> Head:
    """The first line whose names, in lower case, are a header's. Or else the very first.

    `is_named` says that the user has named the column, so its name is no chance word.
    """
    heads: list[Head] = []
    for head in _first_lines(path):
        heads.append(head)
        if len(heads) == 1 and is_header(head.names) and (is_named or _width(head) > 1):
            return head
    if not heads:
        return Head(sys.maxsize, "", ",", [])
    # A title may be a word such as "Messages", so a line of several known names comes first.
    for head in sorted(heads, key=_has_known_names, reverse=True):
        if not is_header(head.names):
            continue
        if head is heads[0]:
            break
        if is_named or _follows_title(head, heads):
            return head._replace(title=heads[0].text.strip())
    return heads[0]


def _first_lines(path: Path) -> Iterator[Head]:
    """The lines that may be the header, each split at the separator that it has most of."""
    separators = "\t,;|" if ".tsv" in map(str.lower, path.suffixes) else ",;\t|"  # ties go left
    declared = None
    lines = ((number, line.lstrip("\ufeff")) for number, line in text.lines(path))
    filled = (pair for pair in lines if pair[1].strip(' \t\n,;|"'))
    for number, line in islice(filled, _MOST_LINES):
        found = _DECLARED.fullmatch(line.strip("\n "))
        if found and not declared:
            declared = found[1]
            continue
        line = line[:_LONGEST_HEADER]
        separator = declared or max(separators, key=QUOTED.sub("", line).count)
        yield Head(number, line, separator, list(map(folded, cells_of(line, separator))))
        if line == text.LONG_LINE or len(line) == _LONGEST_HEADER:
            return


def cells_of(line: str, separator: str) -> list[str]:
    """Without the spaces around them. A line that is not CSV has none."""
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        return [cell.strip() for cell in cells]
    return []


def _follows_title(head: Head, heads: list[Head]) -> bool:
    """Whether this is a header below a title, and not a row with a word such as "text" in it."""
    above = [other for other in heads if other.line < head.line]
    below = [other for other in heads if other.line > head.line]
    if any(map(_NUMBER.fullmatch, head.names)):
        return False
    if _has_known_names(head):
        return True
    for row in below:  # a value may recur in its column, and a name does not
        if any(name and name == cell for name, cell in zip(head.names, row.names, strict=False)):
            return False
    widths = list(map(_width, above))
    is_set_apart = head.line > above[-1].line + 1
    is_lone_column = _width(head) == 1 and widths in ([1], [1, 1])
    return is_set_apart or is_lone_column or _width(head) > max(widths)


def _has_known_names(head: Head) -> bool:
    return len(_KNOWN.intersection(head.names)) > 1


def _width(head: Head) -> int:
    return sum(map(bool, head.names))


def _names_samples(names: list[str], settings: ScanConfig) -> bool:
    if settings.column:
        return folded(settings.column) in names
    sides = find_sides(names, (), settings)
    if TOKENS in names or "tokens" in names or (sides and sides.answers[0]):
        return True
    with suppress(BadRow):
        return bool(wanted_columns(list(dict.fromkeys(names)), Rules()))
    return False
