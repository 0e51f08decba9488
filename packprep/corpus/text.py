"""Text files as any system saves them: with a byte-order mark, in UTF-16, with any line ends."""

import codecs
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

BLOCK = 2**23  # characters


def open_text(path: Path) -> TextIO:
    with open(path, "rb") as file:
        start = file.read(2)
    wide = start in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Only numbers are read, and a replaced byte in one of them is still an error.
    return open(path, encoding="utf-16" if wide else "utf-8-sig", errors="replace")


def blocks(path: Path) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, each with the number of its first."""
    number = 1
    with open_text(path) as file:
        while block := file.read(BLOCK) + file.readline():
            yield number, block
            number += block.count("\n")


def filled_lines(first: int, block: str) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(block.split("\n"), first) if line.strip())


def line_of_row(path: Path, row: int) -> int:
    """The number of a row's line. Blank lines are not rows."""
    lines = (number for block in blocks(path) for number, _ in filled_lines(*block))
    return next(islice(lines, row, None), row + 1)
