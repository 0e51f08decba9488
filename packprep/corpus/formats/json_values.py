"""JSON objects: one from a line, or each of an array, which is never in memory as a whole.

Python's own parser reads both. ijson knows no line numbers, refuses the NaN that Python writes, and
cannot go on past a bad row.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from packprep.corpus.formats.records import Record
from packprep.errors import CorpusError
from packprep.storage import text
from packprep.storage.json_limits import TOO_DEEP, size_fault

_FILLED = re.compile(r"[^ \t\n\ufeff]")
# An array of anything but numbers or lists, or an object whose first key has a line of its own.
_SPANS_LINES = re.compile(r'\s*(\[\s*([^\s\d\[-]|\Z)|\{[ \t]*\n\s*")')
_START = 4096  # characters, which are enough to show it
_LONGEST_WORD = 16  # more than -Infinity, or any other word that looks wrong when it is cut


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key appears twice")
    return fields


_STRICT = json.JSONDecoder(object_pairs_hook=_unique_keys)
_LENIENT = json.JSONDecoder(parse_int=len, strict=False)  # finds the end of a row that is refused


def parse_line(line: str) -> dict[str, Any] | str:
    """The line's object, or its fault."""
    if line == text.LONG_LINE:
        return text.over_the_limit()
    fault = _limit_fault(line)
    if fault:
        return fault
    try:
        row = _STRICT.decode(line)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg.removesuffix(' at')}, at column {error.colno})"
        fault = text.encoding_fault(line if "\0" in line else line[error.pos :][:1])
        if fault:
            return fault
        if error.pos == 0:
            problem = f"not valid JSON, as it begins with {line[:20]!r}"
    except ValueError as error:
        problem = f"not usable JSON ({error})"
    else:
        if isinstance(row, dict):
            return row
        problem = "not a JSON object"
    if line.lstrip().startswith("["):
        return 'a JSON array. Write one object a line, such as {"input_ids": [1, 2]}.'
    return f"{problem}. JSON Lines has one whole object on each line: correct or remove this one."


def _limit_fault(value: str) -> str | None:
    """An escape such as \\u00e9 is ASCII in the file, but one wide character once it is parsed."""
    escapes = value.count("\\u") if len(value) > text.MAX_WIDE_LINE else 0
    if escapes and len(value) - 5 * escapes > text.MAX_WIDE_LINE:
        return text.over_the_limit()
    return size_fault(value)


def spans_lines(path: Path) -> bool:
    """Whether the file is an array of objects, or objects printed over several lines each."""
    with text.open_text(path) as file:
        for _ in range(text.MAX_LINE // _START + 1):
            start = file.read(_START)
            if not start.isspace():
                break
        return bool(_SPANS_LINES.match(start + file.read(_START)))


def read_values(path: Path) -> Iterator[Record]:
    """No row can be found after broken syntax, so that is a fault of the whole file."""
    with text.open_text(path) as file:
        cursor = _Cursor(file, path)
        if not cursor.take("["):
            while cursor.peek():
                yield cursor.take_row()
            return
        while not cursor.take("]"):
            yield cursor.take_row()
            if not cursor.take(",") and cursor.peek() != "]":
                raise cursor.broken("a comma or ] is missing" if cursor.peek() else "it is cut off")
        if cursor.peek():
            raise cursor.fault(
                "more follows the end of the JSON array. Write one array of objects, or one "
                'object a line, such as {"messages": [...]}.'
            )


class _Cursor:
    """A place in a file, and a buffer of the text that follows it."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._buffer = ""
        self._at = 0  # in the buffer
        self._line = 1

    def peek(self) -> str:
        """Go to the next character that is not space. There is none at the end of the file."""
        spaces = 0
        while True:
            found = _FILLED.search(self._buffer, self._at)
            end = found.start() if found else len(self._buffer)
            spaces += end - self._at
            if spaces > text.MAX_LINE:
                raise self.fault(text.over_the_limit())
            self._go_to(end)
            if found or not self._read_more():
                return found[0] if found else ""

    def take(self, mark: str) -> bool:
        """Pass this character, if it comes next."""
        is_next = self.peek() == mark
        if is_next:
            self._at += 1
        return is_next

    def take_row(self) -> Record:
        """Parse the value here, and again with more text while it may go on past the buffer."""
        while True:
            is_open = (
                self._buffer.startswith("{", self._at) and self._buffer.find("}", self._at) < 0
            )
            if is_open and self._read_more():  # a long list of ids is then parsed only once
                continue
            try:
                row, end = _parse_row(self._buffer, self._at)
            except RecursionError:
                raise self.fault(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._buffer)
                if (is_cut or self._is_near_end(error.pos)) and self._read_more():
                    continue
                self._go_to(error.pos)
                raise self.broken("it is cut off" if is_cut else error.msg) from None
            # A number, unlike an object, may look whole when it is cut.
            if type(row) is dict or not self._is_near_end(end) or not self._read_more():
                break
        written = self._buffer[self._at : end]
        if len(written) > text.longest_line(written.isascii()):
            raise self.fault(text.over_the_limit())
        record = Record(self._line, written, size_fault(written) or row)
        self._go_to(end)
        return record

    def fault(self, problem: str) -> CorpusError:
        return CorpusError(f"{self._path}, line {self._line}: {problem}")

    def broken(self, cause: str) -> CorpusError:
        return self.fault(f"not valid JSON ({cause}). Correct the file, or write it again.")

    def _is_near_end(self, position: int) -> bool:
        return position > len(self._buffer) - _LONGEST_WORD

    def _go_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """False at the end of the file. Doubling keeps the work on a long row linear."""
        pending = len(self._buffer) - self._at
        room = text.longest_line(self._buffer.isascii()) + 1 - pending
        if room <= 0:
            raise self.fault(text.over_the_limit())
        more = self._file.read(min(max(pending, text.BLOCK), room, text.MAX_WIDE_LINE))
        if not more:
            return False
        self._buffer = self._buffer[self._at :] + more
        self._at = 0
        is_long_row = pending >= text.BLOCK and self._buffer[0] in "[{"
        fault = _limit_fault(self._buffer) if is_long_row else None
        if fault:
            raise self.fault(fault)
        return True


def _parse_row(buffer: str, start: int) -> tuple[dict[str, Any] | str, int]:
    """The object that starts here or its fault, and its end. Raises if it has no end."""
    try:
        row, end = _STRICT.raw_decode(buffer, start)
    except ValueError as error:
        cause = getattr(error, "msg", str(error)).removesuffix(" at")
        _, end = _LENIENT.raw_decode(buffer, start)
        return f"not usable JSON ({cause}). Correct or remove the row.", end
    if isinstance(row, dict):
        return row, end
    return 'not a JSON object. Write each row as one, such as {"text": "..."}.', end
