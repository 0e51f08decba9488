"""Tokenize with fastokens, and keep watch that it agrees with `tokenizers`, the reference.

It does not say where its tokens stand. But each token of byte-level BPE has a fixed number of
bytes, so their running sum does. A text whose tokens do not add up to its bytes is left to the
reference: something in it was normalized or stripped, or has no token.
"""

import json
import random
import unicodedata
from collections.abc import Sequence
from importlib.metadata import version
from itertools import pairwise
from typing import Any

import numpy as np

from packprep.corpus.text.encoding import Encoding
from packprep.corpus.text.fast.kinds import normalizers_of, unproven_part
from packprep.corpus.text.marks import Span
from packprep.errors import ConfigError
from packprep.ragged import bounds_of, row_sums

LONGEST = 2**23  # characters of a text. One that is a single word takes 100 bytes for each
WINDOW = 2**10  # characters that both engines tokenize, to be compared
ONE_WINDOW_IN = 2**19  # characters. The reference is 25 times slower, so this costs 5%

_NEVER = 2**30  # as the size of a token, so that no text with it adds up
_LONG_S = "\u017f"  # the reference takes it for an s after an apostrophe, and fastokens does not


class NotUsable(Exception):
    """Why the reference must do all the work."""


class FastEngine:
    """Safe to call from several threads."""

    def __init__(self, reference: Any) -> None:
        config = json.loads(reference.to_str())
        part = "split_special_tokens" if reference.encode_special_tokens else unproven_part(config)
        if part:
            raise NotUsable(f"the fast engine does not take {part}")
        try:
            import fastokens
        except ImportError:
            raise NotUsable('for a far faster engine: pip install "fastokens<0.4"') from None
        self.name = f"fastokens {version('fastokens')}"
        self._reference = reference
        self._normalizes = bool(normalizers_of(config))
        self._token_bytes = _complete_and_measure(config)
        try:
            self._engine = fastokens.Tokenizer.from_json_str(json.dumps(config))
        except ValueError:
            raise NotUsable("the fast engine cannot load it") from None
        for token in config["added_tokens"]:
            if self._engine.token_to_id(token["content"]) != token["id"]:
                raise NotUsable("the fast engine numbers its added tokens otherwise")

    def encode(self, texts: list[str], spans: Sequence[list[Span]]) -> list[Encoding | None]:
        """None for a text that is left to the reference."""
        self._compare_windows(texts)
        ids, bounds, token_bytes = self._run(texts)
        starts = bounds_of(row_sums(token_bytes, bounds)).tolist()
        encodings: list[Encoding | None] = []
        wanted = []  # each span's encoding, and the number of its text's first token
        byte_spans = []
        for number, (first, stop) in enumerate(pairwise(bounds.tolist())):
            text = texts[number]
            own = spans[number]
            if not self._adds_up(text, starts[number + 1] - starts[number], bool(own)):
                encodings.append(None)
                continue
            encoding = Encoding(ids[first:stop], {})
            encodings.append(encoding)
            if own:
                wanted += [(span, encoding, first) for span in own]
                byte_spans += _in_bytes(text, own, starts[number])
        if not wanted:
            return encodings
        edges = np.array(byte_spans, np.int64)
        byte_bounds = bounds_of(token_bytes)
        firsts = np.searchsorted(byte_bounds, edges[:, 0], side="right") - 1
        stops = np.searchsorted(byte_bounds, edges[:, 1])
        found = zip(wanted, firsts.tolist(), stops.tolist(), strict=True)
        for (span, encoding, before), first, stop in found:
            encoding.places[span] = slice(first - before, stop - before)
        return encodings

    def _run(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ids back to back, the texts' bounds among them, and each token's number of bytes."""
        flat, offsets = self._engine.encode_batch_flat(texts)
        ids = np.frombuffer(flat, "<i4")
        return ids, np.frombuffer(offsets, "<i8"), self._token_bytes.take(ids)

    def _adds_up(self, text: str, size: int, needs_places: bool) -> bool:
        if text.isascii():
            return size == len(text)
        if _LONG_S in text:
            return False
        if not self._normalizes:
            return size == len(text.encode())
        if needs_places:  # which normalizing would move
            return size == len(text.encode()) and unicodedata.is_normalized("NFC", text)
        return size == len(text.encode()) or size == len(
            unicodedata.normalize("NFC", text).encode()
        )

    def _compare_windows(self, texts: list[str]) -> None:
        """At least one of every batch, drawn evenly from its characters."""
        sizes = list(map(len, texts))
        total = sum(sizes)
        if not total:
            return
        draws = random.Random(total)
        windows = []
        for text in draws.choices(texts, sizes, k=1 + total // ONE_WINDOW_IN):
            start = draws.randrange(0, len(text), WINDOW)
            windows.append(text[start : start + WINDOW])
        expected = self._reference.encode_batch_fast(windows, add_special_tokens=False)
        for window, encoding in zip(windows, expected, strict=True):
            ids, _, token_bytes = self._run([window])
            if not self._adds_up(window, token_bytes.sum(), needs_places=False):
                continue
            if ids.tolist() != encoding.ids:
                raise ConfigError(
                    f"{self.name} and the tokenizer's own engine give different ids for the text "
                    f"{window[:200]!a}, so its other ids cannot be trusted. Run again with "
                    "--reference-tokenizer."
                )


def _complete_and_measure(config: dict[str, Any]) -> np.ndarray:
    """The bytes of each token. It also gives the config a token for each byte that has none.

    fastokens refuses a vocabulary that lacks a byte, as SmolLM2's does.
    """
    from tokenizers.pre_tokenizers import ByteLevel

    vocabulary = config["model"]["vocab"]
    sizes = {number: len(token) for token, number in vocabulary.items()}  # a letter for each byte
    for token in config["added_tokens"]:
        takes_spaces = token["lstrip"] or token["rstrip"]
        sizes[token["id"]] = _NEVER if takes_spaces else len(token["content"].encode())
    lacking = sorted(set(ByteLevel.alphabet()).difference(vocabulary))
    if lacking:  # added tokens are numbered on from the vocabulary's end, which is about to move
        for token in config["added_tokens"]:
            vocabulary.setdefault(token["content"], token["id"])
    for number, letter in enumerate(lacking, max(sizes) + 1):
        vocabulary[letter] = number
        sizes[number] = _NEVER
    table = np.full(max(sizes) + 1, _NEVER, np.int32)
    table[list(sizes)] = list(sizes.values())
    return table


def _in_bytes(text: str, spans: list[Span], first_byte: int) -> list[Span]:
    """Spans of the text's characters, as spans of the batch's bytes."""
    if text.isascii():
        return [(first_byte + start, first_byte + stop) for start, stop in spans]
    byte_at = {0: first_byte}
    for before, edge in pairwise(sorted({0}.union(*spans))):
        byte_at[edge] = byte_at[before] + len(text[before:edge].encode())
    return [(byte_at[start], byte_at[stop]) for start, stop in spans]
