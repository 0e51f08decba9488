"""CSV and TSV. The first row names the columns, and shows the separator."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from packprep.corpus import text
from packprep.corpus.records import Record, TextRows, layout_of, read_records
from packprep.errors import CorpusError
from packprep.scan_config import ScanConfig
from packprep.store.samples import RawRows, folded
from packprep.wording import counted

_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)  # as Excel reads it
_QUOTED = re.compile(r'"[^"]*"')
_QUOTING = "Put a cell in quotes if it has a separator, a quote or a line break; double its quotes."
_SPACES = (
    "several spaces follow a separator, and may or may not belong to the cell. Remove the spaces "
    "after the separators, also in the header, or put the cell in quotes."
)
_EXAMPLES = 100  # rows


def read_csv(path: Path, settings: ScanConfig) -> Iterator[RawRows | TextRows]:
    line, header, records = _open(path)
    if not header:
        return iter(())
    # Only its cells show whether a column holds text or numbers.
    example = dict.fromkeys(filter(None, header), "?")
    for record in islice(records, _EXAMPLES):
        if isinstance(record.row, dict):
            example |= {key: own for key, own in record.row.items() if example[key] == "?" and own}
        if "?" not in example.values() or record.text == text.LONG_LINE:
            break
    try:
        layout = layout_of(example, line, path, settings, _as_numbers)
    except CorpusError as error:
        raise CorpusError(f"{error} The first row must name the columns.") from None
    return read_records(_open(path)[2], layout, _as_numbers)


def row_lines(path: Path) -> Iterator[int]:
    return (record.line for record in _open(path)[2])


def _open(path: Path) -> tuple[int, list[str], Iterator[Record]]:
    """The header's line, its names, and the rows after it."""
    rows = _rows(path)
    line, _, cells = next(rows, (0, "", []))
    if isinstance(cells, str):
        raise CorpusError(f"{path}, line {line}: {cells}")
    header = [name.strip() for name in cells]
    while header and not header[-1]:
        header.pop()
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise CorpusError(
                f"{path}, line {line}: several columns are named {name[:40]!r}. Give each its own "
                "name, in the first row."
            )
    return line, header, (Record(n, whole, _named(own, header)) for n, whole, own in rows)


def _named(cells: list[str] | str, header: list[str]) -> dict[str, Any] | str:
    if isinstance(cells, str):
        return cells
    if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
        return f"it has {counted(len(cells), 'cell')}, and the header has {len(header)}. {_QUOTING}"
    if len(header) > 1 and [cell.strip() for cell in cells[: len(header)]] == header:
        return "it repeats the names of the columns, as where files were joined. Remove it."
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _rows(path: Path) -> Iterator[tuple[int, str, list[str] | str]]:
    """Each row that is not blank: its first line, its text, and its cells or its fault."""
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_LINE))  # there is only one
    lines = _Lines(path)
    source: Iterator[str] = iter(lines)
    first = next(source, "")
    if declared := _DECLARED.fullmatch(first.rstrip("\n")):
        separator = declared[1]
        lines.begin_row()
    else:
        separator, source = _separator(first, path), chain(filter(None, [first]), source)
    # Where the header has a space after each separator, such spaces are not part of the text.
    spaced = 0 < first.count(separator) == first.count(f"{separator} ")
    reader = csv.reader(source, delimiter=separator, skipinitialspace=spaced, strict=True)
    begun = False
    while True:
        try:
            cells: list[str] | str | None = next(reader, None)
        except csv.Error as error:
            cause = "a quote is never closed" if "end of data" in str(error) else error
            cells = f"not valid CSV ({cause}). {_QUOTING}"
            if len(lines.row) > 1:  # where the next row starts is now unknown
                raise CorpusError(f"{path}, line {lines.start}: {cells}") from None
        if cells is None:
            return
        whole = "".join(lines.row)
        if whole == text.LONG_LINE:
            yield lines.start, whole, text.over_the_limit()
        # A lone "" is how a writer keeps an empty text from becoming a blank line.
        elif isinstance(cells, str) or any(map(str.strip, cells)) or (len(cells) == 1 and begun):
            begun = True
            is_unclear = spaced and f"{separator}  " in _QUOTED.sub("", whole)
            yield lines.start, whole, _SPACES if is_unclear else cells
        lines.begin_row()


class _Lines:
    """A file's lines, and those of them that the current row has used."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.row: list[str] = []
        self.start = self.size = 0

    def begin_row(self) -> None:
        self.row, self.size = [], 0

    def __iter__(self) -> Iterator[str]:
        for first, block in text.blocks(self.path, mark_long=True):
            for number, line in enumerate(re.findall(r".*\n|.+", block), first):
                if not self.row:
                    self.start, line = number, line.lstrip("\ufeff")
                    if not line or line.isspace():
                        continue
                self.size += len(line)
                if self.row and (self.size > text.MAX_LINE or line == text.LONG_LINE):
                    raise CorpusError(
                        f"{self.path}, line {self.start}: a quote is never closed, or "
                        + text.over_the_limit()
                    )
                self.row.append(line)
                yield line


def _separator(header: str, path: Path) -> str:
    marks = "\t,;|" if ".tsv" in map(str.lower, path.suffixes) else ",;\t|"
    return max(marks, key=_QUOTED.sub("", header).count)


def _as_numbers(name: str, cell: str | None) -> Any:
    """From [1, 2], [1 2], 1,2 or 1 2. Anything else stays text, which is then refused."""
    inner = (cell or "").strip()
    if not inner:
        return None
    if inner[0] == "[" and inner[-1] == "]":
        inner = inner[1:-1]
    elif inner.isdigit() and folded(name) == "tokens":  # more likely their number
        return cell
    if "[" in inner or "{" in inner:
        return cell
    try:
        return json.loads(f"[{(inner if ',' in inner else ','.join(inner.split())).lower()}]")
    except ValueError:
        return cell
