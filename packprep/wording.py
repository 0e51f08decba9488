"""Numbers and users' text in sentences and tables."""

import logging
import os
import shlex
from collections.abc import Iterable, Sequence
from difflib import get_close_matches


def counted(number: int, noun: str) -> str:
    ending = "es" if noun.endswith("branch") else "s"
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def printable(name: object) -> str:
    """A user's text, with escapes for whatever a terminal would obey or UTF-8 cannot hold."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(name))


def printable_lines(text: str) -> str:
    """A message of several lines that may quote a user's text."""
    return "\n".join(map(printable, text.split("\n")))


def shell_word(word: str) -> str:
    """Quoted for a shell. A character that a terminal would obey is spelled as bash reads it."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(map(_shell_letter, word)) + "'"


def _shell_letter(letter: str) -> str:
    if letter.isprintable() and letter not in "\\'":
        return letter
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(letter))


def make_printable(record: logging.LogRecord) -> bool:
    """A filter for the log, whose messages name users' files."""
    record.msg = printable(record.getMessage())
    record.args = None
    return True


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Indented lines. `alignments` has < or > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return [("  " + "  ".join(map(format, row, formats))).rstrip() for row in rows]


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence after a space, or nothing."""
    near = get_close_matches(word[:80].lower(), list(known), 1)
    return f" Did you mean {near[0]}?" if near else ""
