"""Tokenize a long text a section at a time, as tokenizing takes over 100 bytes a character.

Neighbouring sections overlap. Near its edges a section's tokens may differ from those of the whole
text, so two sections are joined in the middle of their overlap, and only if they agree there.
"""

from array import array
from typing import Any

import numpy as np

from packprep.corpus.text.cells import BadRow
from packprep.corpus.text.encoding import Encoding
from packprep.corpus.text.marks import Span

LONGEST_WHOLE = 2**20  # characters that are tokenized at once
SECTION = 2**18  # characters: small beside a whole text, and large beside the overlap
OVERLAP = 2**14  # far more than any token, or any word that decides one
_STARTS = 4  # that are tried for a section. Tokenizers cut a number into runs of up to 3 digits


class _Joined:
    """A text's ids so far. Of where its tokens stand, only what its spans need is kept."""

    def __init__(self, spans: list[Span]) -> None:
        self._ids = array("i")
        self._spans = spans
        self._edges = np.unique(np.array(spans, np.int64))
        self._ended = np.zeros(len(self._edges), np.int64)  # the tokens that end by each edge
        self._begun = np.zeros(len(self._edges), np.int64)  # and those that begin before it

    def add(self, tokens: np.ndarray) -> None:
        ids, starts, stops = tokens
        self._ids.frombytes(ids.tobytes())
        self._ended += np.searchsorted(stops, self._edges, side="right")
        self._begun += np.searchsorted(starts, self._edges)

    def whole(self) -> Encoding:
        places = {}
        for span in self._spans:
            first, last = np.searchsorted(self._edges, span)
            places[span] = slice(self._ended[first], self._begun[last])
        return Encoding(np.frombuffer(self._ids, np.int32), places)


def encode_in_sections(backend: Any, text: str, spans: list[Span]) -> Encoding:
    joined = _Joined(spans)
    start = 0
    tokens = _encode(backend, text, start)
    while start + SECTION < len(text):
        end = start + SECTION
        middle = range(end - OVERLAP * 3 // 4, end - OVERLAP // 4)
        start, following = _next_section(backend, text, tokens, end - OVERLAP, middle)
        joined.add(_between(tokens, 0, middle.start))
        tokens = _between(following, middle.start, len(text) + 1)
    joined.add(tokens)
    return joined.whole()


def _next_section(
    backend: Any, text: str, tokens: np.ndarray, near: int, middle: range
) -> tuple[int, np.ndarray]:
    """It starts where a token does. In a run such as 999..., only some of those fit."""
    expected = _between(tokens, middle.start, middle.stop)
    starts = np.unique(_between(tokens, near, middle.start)[1])[:_STARTS].tolist()
    for start in starts or [near]:
        following = _encode(backend, text, start)
        if np.array_equal(_between(following, middle.start, middle.stop), expected):
            return start, following
    raise BadRow(
        f"it has over {LONGEST_WHOLE:,} characters, and near character {near:,} no place where "
        "it can be tokenized in parts, as in a very long word. Split it."
    )


def _encode(backend: Any, text: str, start: int) -> np.ndarray:
    """Three rows: the ids, and where each token starts and stops in the whole text."""
    encoding = backend.encode(text[start : start + SECTION], add_special_tokens=False)
    places = np.array(encoding.offsets, np.int32).reshape(-1, 2) + start
    return np.vstack([np.array(encoding.ids, np.int32), places.T])


def _between(tokens: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The tokens that start in this range of characters."""
    return tokens[:, np.searchsorted(tokens[1], start) : np.searchsorted(tokens[1], stop)]
