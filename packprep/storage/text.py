"""Text files as any system saves them: with a byte-order mark, in UTF-16, with any line ends."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from packprep.errors import CorpusError
from packprep.storage.streams import open_stream

BLOCK = 2**22  # characters at a time: enough for Arrow's parser to pay off
_LINES_BLOCK = 2**17  # where they are only cut into lines, which is quicker within the cache
MAX_LINE = 2**27  # characters, also of a row that has several lines
# Python takes up to four bytes for every character of a line that has one beyond ASCII.
MAX_WIDE_LINE = 5 * 2**23
LONG_LINE = "\0\udfff"  # stands for a line over the limit. No UTF-8 file decodes to this
OR_SKIP = " To go on past bad rows, pass --on-error skip."


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file as UTF-8, or as its byte-order mark says. A guess could change a sample unseen.

    A byte that is not UTF-8 is kept as a surrogate, which `encoding_fault` finds.
    """
    with open_stream(path) as stream:
        start = stream.peek(4)[:4]
        encoding = json.detect_encoding(start)
        is_wide = encoding in ("utf-16", "utf-32")
        if not is_wide and 0 in start:
            raise CorpusError(
                f"{path}: it begins with zero bytes, so it is UTF-16 without a byte-order mark, "
                "or not text. Save it as UTF-8."
            )
        errors = "strict" if is_wide else "surrogateescape"
        try:
            with io.TextIOWrapper(stream, encoding, errors) as file:
                yield file
        except UnicodeDecodeError as error:
            raise CorpusError(
                f"{path}: it is not valid {error.encoding.upper()} ({error.reason}). Copy it "
                "again, or save it as UTF-8."
            ) from None


def encoding_fault(text: str) -> str | None:
    if "\0" in text:
        return (
            "it has a zero byte, so the file is damaged, or is UTF-16 without a byte-order mark. "
            "Save it as UTF-8."
        )
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        return (
            f"the byte 0x{ord(text[error.start]) & 0xFF:02X} is not UTF-8, so the file has another "
            "encoding, such as Windows-1252. Save it as UTF-8."
        )
    return None


def longest_line(is_ascii: bool) -> int:
    return MAX_LINE if is_ascii else min(MAX_LINE, MAX_WIDE_LINE)


def over_the_limit() -> str:
    return (
        f"it is over the limit of {MAX_LINE:,} characters for a line or a row, or of "
        f"{longest_line(False):,} if not all are ASCII. Split it."
    )


def blocks(path: Path, mark_long: bool = False, size: int = 0) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, each with the number of its first.

    A line over the limit is an error. With `mark_long` it is a block of its own, `LONG_LINE`.
    """
    number = 1
    with open_text(path) as file:
        for block in iter(partial(file.read, size or BLOCK), ""):
            last = block.rfind("\n") + 1
            line, has_ended = _finish_line(file, block[last:])
            # A long line stands alone, or it would be copied, and as wide as its neighbours.
            if line is not None and len(line) <= 2 * BLOCK:
                block = block[:last] + line
                yield number, block
                number += block.count("\n")
                continue
            yield number, block[:last]
            number += block.count("\n")
            if line is None and not mark_long:
                raise CorpusError(f"{path}, line {number}: {over_the_limit()}")
            yield number, line or LONG_LINE
            while not has_ended:
                has_ended = file.readline(BLOCK)[-1:] in ("", "\n")
            number += 1


def _finish_line(file: TextIO, start: str) -> tuple[str | None, bool]:
    """The line, or None once it is over the limit, and whether its end has been read."""
    pieces = [start]
    size = len(start)
    is_ascii = start.isascii()
    while True:
        piece = file.readline(BLOCK)
        pieces.append(piece)
        size += len(piece.removesuffix("\n"))
        is_ascii = is_ascii and piece.isascii()
        has_ended = piece[-1:] in ("", "\n")
        if size > longest_line(is_ascii):
            return None, has_ended
        if has_ended:
            return "".join(pieces), True


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Every line, with its number and its line end."""
    for first, block in blocks(path, mark_long=True):
        yield from enumerate(re.findall(r".*\n|.+", block), first)


def lines_not_blank(path: Path) -> Iterator[tuple[int, str]]:
    for first, block in blocks(path, mark_long=True, size=min(BLOCK, _LINES_BLOCK)):
        yield from filled_lines(first, block)


def filled_lines(first: int, block: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, less the byte-order marks of files that were joined."""
    lines = (line.lstrip("\ufeff") for line in block.split("\n"))
    return ((n, line) for n, line in enumerate(lines, first) if line and not line.isspace())
