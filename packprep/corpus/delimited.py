"""CSV and TSV. The first row names the columns, and shows the separator."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from packprep.corpus import text
from packprep.corpus.records import Record, TextRows, find_layout, read_records
from packprep.errors import CorpusError
from packprep.scan_config import ScanConfig
from packprep.store.samples import RawRows, folded

_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*', re.IGNORECASE)  # as Excel reads it
_QUOTED = re.compile(r'"[^"]*"')
_QUOTING = "Put a cell in quotes if it has a separator, a quote or a line break, and double quotes"


def read_csv(path: Path, settings: ScanConfig) -> Iterator[RawRows | TextRows]:
    layout = find_layout(_records(path), path, settings, _as_numbers)
    return read_records(_records(path), layout, _as_numbers)


def row_lines(path: Path) -> Iterator[int]:
    return (record.line for record in _records(path))


def _records(path: Path) -> Iterator[Record]:
    header: list[str] = []
    for line, whole, cells in _rows(path):
        if header:
            yield Record(line, whole, cells if isinstance(cells, str) else _named(cells, header))
            continue
        if isinstance(cells, str):
            raise CorpusError(f"{path}, line {line}: {cells}")
        header = [name.strip() for name in cells]
        while not header[-1]:
            header.pop()
        name, count = Counter(filter(None, header)).most_common(1)[0]
        if count > 1:
            raise CorpusError(
                f"{path}, line {line}: several columns are named {name[:40]!r}. Give each its own "
                "name, in the first row."
            )


def _named(cells: list[str], header: list[str]) -> dict[str, Any] | str:
    if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
        return (
            f"it has {len(cells)} cells, and the first row, which must name the columns, has "
            f"{len(header)}. {_QUOTING} inside it."
        )
    if len(header) > 1 and [cell.strip() for cell in cells[: len(header)]] == header:
        return "it repeats the names of the columns, as where files were joined. Remove it."
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _rows(path: Path) -> Iterator[tuple[int, str, list[str] | str]]:
    """Each row that is not blank: its first line, its text, and its cells or its fault."""
    csv.field_size_limit(max(csv.field_size_limit(), text.MAX_LINE))  # there is only one
    lines = _Lines(path)
    source: Iterator[str] = iter(lines)
    first = next((line for line in source if not line.isspace()), "")
    if declared := _DECLARED.fullmatch(first.rstrip("\n")):
        separator = declared[1]
        lines.begin_row()
    else:
        separator, source = _separator(first, path), chain([first], source)
    reader = csv.reader(source, delimiter=separator, strict=True)
    while True:
        try:
            cells: list[str] | str | None = next(reader, None)
        except csv.Error as error:
            cause = "a quote is never closed" if "end of data" in str(error) else error
            cells = f"not valid CSV ({cause}). {_QUOTING} inside it."
            if len(lines.row) > 1:  # where the next row starts is now unknown
                raise CorpusError(f"{path}, line {lines.start}: {cells}") from None
        if cells is None:
            return
        if lines.row == [text.LONG_LINE]:
            yield lines.start, text.LONG_LINE, text.over_the_limit()
        elif isinstance(cells, str) or any(map(str.strip, cells)):
            yield lines.start, "".join(lines.row), cells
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
