"""Text for a terminal."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


def table(rows: Sequence[Sequence[str]], alignments: str) -> list[str]:
    """Indented lines. `alignments` has < or > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return [("  " + "  ".join(map(format, row, formats))).rstrip() for row in rows]


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence after a space, or nothing."""
    near = get_close_matches(word[:80].lower(), list(known), 1)
    return f" Did you mean {near[0]}?" if near else ""
