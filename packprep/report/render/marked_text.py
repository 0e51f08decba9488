"""Tokens as text, with their targets marked and nothing in them that could steer a terminal."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from packprep.wording import counted

Decode = Callable[[list[int]], str]

_MARKS = "⟦⟧"  # around targets
_BAR = "| "  # starts each line of a sample, so that no text can pass for a boundary
_LINE_START = re.compile(r"(\n *\| )")
_CONTEXT = 8  # tokens: what a token decodes to depends on those before it
_UNUSUAL = re.compile(r"[^\t\n -~\u200c\u200d]")  # the two joiners are part of many words


def as_ids(ids: list[int]) -> str:
    return "".join(f" {token}" for token in ids)


def text_lines(
    ids: np.ndarray, is_target: np.ndarray, decode: Decode, first: int = 0
) -> Iterator[str]:
    """Of the tokens from `first` on. Those before it only help to decode them."""
    runs = _runs(ids.tolist(), is_target, decode, first)
    text = "".join(marked(text) if is_target else inert(text) for text, is_target in runs)
    return (_BAR + line for line in text.split("\n"))


def for_terminal(text: str, encoding: str, paint: Callable[[str], str]) -> str:
    """The text of `pack_lines` with its targets painted, in characters that the encoding has.

    A sample's own ⟦ and ⟧ were escaped, so all that are left are marks.
    """
    opens, closes = tuple(_MARKS) if _MARKS.encode(encoding, "ignore") else ("[[", "]]")

    def painted(targets: re.Match[str]) -> str:
        parts = _LINE_START.split(targets[1])
        parts[::2] = [line and paint(line) for line in parts[::2]]
        return opens + "".join(parts) + closes

    text = re.sub("⟦([^⟧]*)⟧", painted, text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def sizes(tokens: int, targets: int) -> str:
    return f"{counted(tokens, 'token')}, {counted(targets, 'target')}"


def marked(text: str) -> str:
    return f"⟦{inert(text)}⟧"


def inert(text: str) -> str:
    """With escapes for whatever could steer a terminal, hide text or pass for a mark."""

    def escape(found: re.Match[str]) -> str:
        is_plain = found[0].isprintable() and found[0] not in _MARKS
        return found[0] if is_plain else ascii(found[0])[1:-1]

    return _UNUSUAL.sub(escape, text)


def _runs(
    ids: list[int], is_target: np.ndarray, decode: Decode, first: int
) -> list[tuple[str, bool]]:
    """The text of each run of targets, and of each run between them.

    A run's text is what it adds to the text of the few tokens before it.
    """
    cuts = [first, *(np.flatnonzero(np.diff(is_target[first:])) + first + 1).tolist(), len(ids)]
    texts: list[str] = []
    for start, stop in pairwise(cuts):
        lead = max(start - _CONTEXT, 0)
        without_run = decode(ids[lead:start])
        with_run = decode(ids[lead:stop])
        shared = len(without_run)
        while not with_run.startswith(without_run[:shared]):
            shared -= 1
        # If the cut is inside a character, that goes to the later run.
        if texts and shared < len(without_run):
            texts[-1] = texts[-1].removesuffix(without_run[shared:])
        texts.append(with_run[shared:])
    return list(zip(texts, is_target[cuts[:-1]].tolist(), strict=True))
