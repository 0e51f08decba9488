"""How a corpus was read: what its rows were taken for, and which of their keys counted."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

# Rows may bring new keys without end, and nobody reads more names than this.
MOST_NAMES = 100
LONGEST_NAME = 80

IDS = "token ids"
PLAIN = "text"


@dataclass
class Reading:
    kinds: Counter[str] = field(default_factory=Counter)  # of rows
    used: set[str] = field(default_factory=set)  # columns
    unused: set[str] = field(default_factory=set)
    unused_in_turns: set[str] = field(default_factory=set)  # keys of turns and of their parts
    ignored: set[str] = field(default_factory=set)  # by --ignore-key
    whole_chats: int = 0  # those in which the user's words are targets too
    engines: set[str] = field(default_factory=set)  # that tokenized it

    def add(self, other: "Reading") -> None:
        """The result does not depend on the order of the parts, nor on how they were cut."""
        self.kinds += other.kinds
        self.used = _first(self.used | other.used)
        self.unused = _first(self.unused | other.unused)
        self.unused_in_turns = _first(self.unused_in_turns | other.unused_in_turns)
        self.ignored = _first(self.ignored | other.ignored)
        self.whole_chats += other.whole_chats
        self.engines = self.engines | other.engines

    def to_json(self) -> dict[str, Any]:
        return msgspec.to_builtins(self, order="deterministic")

    @classmethod
    def from_json(cls, stored: object) -> Self:
        return msgspec.convert(stored, cls, dec_hook=_as_counter)


def _first(names: Iterable[str]) -> set[str]:
    return set(sorted({name[:LONGEST_NAME] for name in names})[:MOST_NAMES])


def _as_counter(kind: type, stored: object) -> Counter[str]:
    return Counter(msgspec.convert(stored, dict[str, int]))


@dataclass(frozen=True)
class LeftOut:
    """A file or a subfolder that is not part of the corpus."""

    path: str
    reason: str
    may_hold_samples: bool = True  # unlike a README or a hidden file


@dataclass(frozen=True, kw_only=True)
class CorpusFile:
    """One file of the corpus."""

    path: str
    format: str
    samples: int
    tokens: int
    fingerprint: str  # of its tokens and targets, whatever the format
    probe: str | None = None  # of its bytes, in an index-only plan
    stored: str | None = None  # its tokens in a token store, if they were read from one
