"""What turns texts into ids: a tokenizer's own engine, and beside it perhaps a faster one."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, Protocol

import numpy as np

from packprep.corpus.text import long_texts
from packprep.corpus.text.cells import BadRow
from packprep.corpus.text.encoding import Encoding
from packprep.corpus.text.fast import engine as fast
from packprep.corpus.text.marks import Span


class Engine(Protocol):
    """Safe to call from several threads."""

    name: str
    is_fast: bool

    def encode(self, texts: list[str], spans: Sequence[list[Span]]) -> list[Encoding]:
        """Each text has its own spans, whose tokens are wanted."""

    def encode_long(self, text: str, spans: list[Span]) -> Encoding:
        """For a text that might take too much memory in `encode`."""


def fastest_engine(backend: Any) -> Engine:
    try:
        return _FastFirst(fast.FastEngine(backend), RustEngine(backend))
    except fast.NotUsable as reason:
        return RustEngine(backend, f" ({reason})")


class RustEngine:
    """That of `tokenizers`, which is the reference."""

    is_fast = False

    def __init__(self, backend: Any, remark: str = "") -> None:
        self.name = f"tokenizers {version('tokenizers')}{remark}"
        self._backend = backend

    def encode(self, texts: list[str], spans: Sequence[list[Span]]) -> list[Encoding]:
        encode = self._backend.encode_batch if any(spans) else self._backend.encode_batch_fast
        encodings = []
        for found, own in zip(encode(texts, add_special_tokens=False), spans, strict=True):
            places = {span: _tokens_of(found, *span) for span in own}
            encodings.append(Encoding(np.array(found.ids, np.int32), places))
        return encodings

    def encode_long(self, text: str, spans: list[Span]) -> Encoding:
        return long_texts.encode_in_sections(self._backend, text, spans)


def _tokens_of(found: Any, start: int, stop: int) -> slice:
    tokens = range(len(found))
    place = found.token_to_chars
    first = bisect_right(tokens, start, key=lambda token: place(token)[1])
    return slice(first, bisect_left(tokens, stop, first, key=lambda token: place(token)[0]))


class _FastFirst:
    """The reference gets the texts that the fast engine leaves."""

    is_fast = True

    def __init__(self, engine: fast.FastEngine, reference: RustEngine) -> None:
        self.name = engine.name
        self._fast = engine
        self._reference = reference

    def encode(self, texts: list[str], spans: Sequence[list[Span]]) -> list[Encoding]:
        encodings = self._fast.encode(texts, spans)
        left = [number for number, encoding in enumerate(encodings) if encoding is None]
        redone = iter(self._reference.encode([texts[n] for n in left], [spans[n] for n in left]))
        return [encoding or next(redone) for encoding in encodings]

    def encode_long(self, text: str, spans: list[Span]) -> Encoding:
        encoding = self._fast.encode([text], [spans])[0] if len(text) <= fast.LONGEST else None
        return encoding or self._reference.encode_long(text, spans)


class PythonEngine:
    """Of a tokenizer that is written in Python, which does not say where its tokens are.

    So the text is tokenized again up to a position, and tokens that stay the same lie before it.
    """

    name = "the tokenizer's own Python code"
    is_fast = False

    def __init__(self, loaded: Any) -> None:
        self._loaded = loaded

    def encode(self, texts: list[str], spans: Sequence[list[Span]]) -> list[Encoding]:
        encodings = []
        for text, own in zip(texts, spans, strict=True):
            ids = self._ids(text)
            places = {span: self._tokens_of(text, ids, *span) for span in own}
            encodings.append(Encoding(np.array(ids, np.int32), places))
        return encodings

    def encode_long(self, text: str, spans: list[Span]) -> Encoding:
        raise BadRow(
            f"it has {len(text):,} characters, over the limit of {long_texts.LONGEST_WHOLE:,} "
            "for a tokenizer that is written in Python. Split it."
        )

    def _ids(self, text: str) -> list[int]:
        return list(self._loaded.encode(text, add_special_tokens=False, verbose=False))

    def _tokens_of(self, text: str, ids: list[int], start: int, stop: int) -> slice:
        through = self._ids(text[:stop])
        last = _shared(through, ids)
        return slice(_shared(self._ids(text[:start]), ids), last + (last < len(through)))


def _shared(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(first), len(second)))
