"""Text files as any system saves them: with a byte-order mark, in UTF-16, with any line ends."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from packprep.errors import CorpusError
from packprep.store.streams import open_stream

BLOCK = 2**22  # characters
MAX_LINE = 2**27  # characters, also of a row that has several lines
LONG_LINE = "\0\udfff"  # stands for a line over the limit. No UTF-8 file decodes to this
OR_SKIP = " To go on past bad rows, pass --on-error skip."

_MARKS = {  # in this order, as the first begins with the third
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """A byte that is not UTF-8 is kept as a surrogate, which `encoding_fault` finds."""
    with open_stream(path) as stream:
        start = stream.peek(4)[:4]
        wide = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
        if not wide and 0 in start:
            raise CorpusError(
                f"{path}: it begins with zero bytes, so it is UTF-16 without a byte-order mark, "
                "or not text. Save it as UTF-8."
            )
        errors = "strict" if wide else "surrogateescape"
        try:
            with io.TextIOWrapper(stream, wide or "utf-8-sig", errors) as file:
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


def over_the_limit() -> str:
    return f"it is over the limit of {MAX_LINE:,} characters for a line or a row. Split it."


def blocks(path: Path, mark_long: bool = False) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, each with the number of its first.

    A line over the limit is an error. With `mark_long` it is a block of its own, `LONG_LINE`.
    """
    number = 1
    with open_text(path) as file:
        while block := file.read(BLOCK):
            last = block.rfind("\n") + 1
            room = MAX_LINE - (len(block) - last)
            rest = file.readline(room + 1)
            if len(rest) <= room or rest.endswith("\n"):
                block += rest
                yield number, block
                number += block.count("\n")
                continue
            del rest
            yield number, block[:last]
            number += block.count("\n")
            if not mark_long:
                raise CorpusError(f"{path}, line {number}: {over_the_limit()}")
            yield number, LONG_LINE
            while (passed := file.readline(BLOCK)) and not passed.endswith("\n"):
                pass
            number += 1


def filled_lines(first: int, block: str) -> Iterator[tuple[int, str]]:
    # Files that were joined keep their byte-order marks.
    lines = (line.lstrip("\ufeff") for line in block.split("\n"))
    return ((n, line) for n, line in enumerate(lines, first) if line and not line.isspace())
