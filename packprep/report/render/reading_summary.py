"""The lines with which `scan` and `plan` say how the corpus was read."""

from collections.abc import Iterable, Iterator, Sequence

from packprep.corpus.reading import MOST_NAMES, LeftOut, Reading
from packprep.wording import counted, printable

_MOST_FILES = 200  # a folder of images must not bury the summary


def reading_lines(
    reading: Reading | None,
    left_out: Sequence[LeftOut],
    tokens: int,
    targets: int | None,
    file: str,
) -> Iterator[str]:
    """`targets` is None for lengths alone, and `file` is the manifest that records all this."""
    if reading and reading.kinds:
        kinds = sorted(reading.kinds.items(), key=lambda pair: (-pair[1], pair[0]))
        yield "Rows: " + ", ".join(f"{rows:,} of {printable(kind)}" for kind, rows in kinds) + "."
        lists = [
            ("Columns used", reading.used),
            ("Columns not used", reading.unused - reading.used),
            ("Keys of turns not used", reading.unused_in_turns),
            ("Ignored by --ignore-key", reading.ignored),
            ("Tokenized by", reading.engines),
        ]
        yield from (f"{label}: {_names(names)}." for label, names in lists if names)
    if targets is not None:
        yield f"Targets: {targets:,} of {counted(tokens, 'token')} ({targets / tokens:.1%})."
    ordered = sorted(left_out, key=lambda entry: not entry.may_hold_samples)
    for entry in ordered[:_MOST_FILES]:
        yield printable(f"Left out {entry.path}: {entry.reason}")
    if ordered[_MOST_FILES:]:
        yield f"Left out {len(ordered) - _MOST_FILES:,} more, which {file} lists."


def nothing_changed(left_out: Sequence[LeftOut], verbs: str) -> str:
    is_whole = not any(entry.may_hold_samples for entry in left_out)
    return (
        f"Nothing was {verbs}." if is_whole else f"In the files that were read, no row was {verbs}."
    )


def _names(names: Iterable[str]) -> str:
    listed = sorted(names)
    more = ", and perhaps more" if len(listed) >= MOST_NAMES else ""
    return ", ".join(map(printable, listed)) + more
