"""One row of text or chat: which of its columns are wanted, and which have been used."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from packprep.corpus.keys import Meaning, Place, key_of, keys
from packprep.corpus.reading import Reading
from packprep.corpus.text.cells import BadRow, is_absent, one_of, quoted
from packprep.corpus.text.contents import KeyReader
from packprep.corpus.text.marks import filled, preference_fault
from packprep.settings.scan_config import Turns

CHATS = ("messages", "conversations", "conversation")
# The column that marks each kind, and the names of the answer that it needs beside it.
KINDS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(CHATS, ()),
    "prompt": ("completion", "response"),
    "instruction": ("output", "response"),
    "segments": (),
    "text": (),
}
# Where --column names an answer, the first of these that the row has is its prompt.
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs", *CHATS)
_ANSWER = re.compile(
    r"(?<![a-z])(chosen|rejected|preferred|completion|response|output|answer|solution|target)s?"
    r"(?![a-z])"
)


@dataclass(frozen=True)
class Rules:
    """The settings that say how to read a row."""

    column: str | None = None
    ignored: frozenset[str] = frozenset()
    trains_all: bool = False
    variables: frozenset[str] = frozenset()  # those that the chat template reads
    turns: Turns | None = None
    bundle_by: str | None = None
    needs_reference: bool = False  # --reference-tokenizer

    @property
    def is_by_turn(self) -> bool:
        return self.turns in ("each", "last")

    @property
    def names_answer(self) -> bool:
        return self.column is not None and bool(_ANSWER.search(key_of(self.column)))


@dataclass(frozen=True)
class Columns:
    kinds: tuple[str, ...]  # each by the column that marks it
    wanted: dict[str, str]  # from each key, as `key_of` spells it, to the row's name for it
    unused: list[str]
    ignored: list[str]


@lru_cache(maxsize=1024)
def find_columns(names: tuple[str, ...], rules: Rules) -> Columns:
    """The kinds that rows with these keys may be of, and the columns that may matter to those."""
    ignored = [key_of(name) for name in names if key_of(name) in rules.ignored]
    names = tuple(name for name in names if key_of(name) not in rules.ignored)
    found = list(map(key_of, names))
    if rules.column:
        kinds = tuple(kind for kind in [key_of(rules.column)] if kind in found)
    else:
        kinds = tuple(kind for kind in KINDS if kind in found and is_answered(kind, found))
    if not kinds:
        raise BadRow(_no_kind(names, found, rules.column))
    matter = {*kinds, *keys(Place.ROW), *map(key_of, rules.variables), "type"}
    if rules.names_answer:
        matter.update(PROMPTS)
    if "input_ids" in found and kinds != ("text",):  # the row itself says what its targets are
        matter.difference_update(keys(Place.ROW, Meaning.MASK))
    wanted: dict[str, str] = {}
    for key, name in zip(found, names, strict=True):
        if key not in matter:
            continue
        if key in wanted and rules.column not in (name, wanted[key]):
            raise BadRow(f"several columns are named {quoted(key)}. Keep one of them.")
        if key not in wanted or name == rules.column:
            wanted[key] = name
    needed = set(wanted.values())
    return Columns(kinds, wanted, [name for name in names if name not in needed], ignored)


def is_answered(kind: str, names: Sequence[str]) -> bool:
    return not KINDS[kind] or any(name in names for name in KINDS[kind])


def _no_kind(names: Sequence[str], found: list[str], column: str | None) -> str:
    has = f"(it has {', '.join(map(quoted, names[:12])) or 'none'})"
    if column:
        return f"no column {column!r} {has}. Correct --column."
    if "input_ids" in found or "tokens" in found:
        return f"no column of text {has}. If it is tokenized already, leave --tokenizer out."
    preferences = [name for name in keys(Place.ROW, Meaning.PREFERENCE) if name in found]
    if preferences:
        return preference_fault(preferences, may_ignore=False)
    return (
        "no column 'text', 'messages' or 'conversations', nor 'prompt' with 'completion', nor "
        f"'instruction' with 'output' {has}. Name the column of text or messages with --column."
    )


class Row:
    """Taking a value removes it from `fields`, so what is left at the end was not used."""

    def __init__(self, row: dict[str, Any], rules: Rules, reading: Reading) -> None:
        self.rules = rules
        self.columns = find_columns(tuple(row), rules)
        self.fields = {key: row[name] for key, name in self.columns.wanted.items()}
        self.reader = KeyReader(rules.ignored, reading)
        self._filled = [key for key, value in self.fields.items() if not is_absent(value)]

    def take(self, *names: str) -> Any:
        """The value that goes by any of these names, or None."""
        return one_of(self.fields, names, "the row") if self.fields else None

    def take_as(self, meaning: Meaning) -> Any:
        return self.take(*keys(Place.ROW, meaning))

    def filled(self, meaning: Meaning) -> list[str]:
        return filled(self.fields, Place.ROW, meaning) if self.fields else []

    def note_columns(self) -> None:
        reading = self.reader.reading
        reading.unused.update(self.columns.unused)
        reading.ignored.update(self.columns.ignored)
        for key in self._filled:
            names = reading.unused if key in self.fields else reading.used
            names.add(self.columns.wanted[key])
