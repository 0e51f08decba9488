"""Rows with images to samples. An image's tokens follow from its header, and are no targets."""

import copy
import os
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import xxhash

from packprep.corpus.images import table
from packprep.corpus.images.families import Expansion
from packprep.corpus.images.files import (
    BadImage,
    checksum_of,
    from_base64,
    read_file,
    upright_size,
)
from packprep.corpus.images.processor import load_processor
from packprep.corpus.images.rows import Source, take_images
from packprep.corpus.reading import Reading
from packprep.corpus.samples import MAX_TOKENS, Samples, too_long
from packprep.corpus.text.branch_rows import RowBranches
from packprep.corpus.text.cells import BadRow, quoted
from packprep.corpus.text.encoder import Encoder
from packprep.corpus.text.encoding import Encoding
from packprep.corpus.text.messages import IMAGE
from packprep.corpus.text.rows import Rules
from packprep.corpus.text.template.render import ChatTemplate
from packprep.corpus.text.template.targets import SampleText
from packprep.corpus.text.tokenizer import Tokenizer
from packprep.errors import ConfigError
from packprep.ragged import bounds_of, ranges
from packprep.wording import counted

_OTHER_MARKS = "<|video_pad|>", "<video>", "<audio>"


class Seen(NamedTuple):
    expansion: Expansion
    checksum: int
    kind: str
    path: str
    size: int
    stored: bytes | None


class ImageEncoder(Encoder):
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        rules: Rules,
        append_eos: int | None,
        pixels: tuple[int | None, int | None],
    ) -> None:
        self._processor = load_processor(tokenizer.name, *pixels)
        family = self._family = self._processor.family
        self._expansion = lru_cache(2**14)(family.expand)
        self._pixels = pixels
        self._home: str | None = None
        added = tokenizer.loaded.get_added_vocab()
        self._ids = {"": -1} | added
        for token in {family.token, family.mark, family.opener, family.closer} - {*self._ids}:
            raise ConfigError(
                f"{tokenizer.name}: its tokenizer lacks the special token {token}, which its "
                "processor writes. Save the two together."
            )
        self._other_marks = [mark for mark in _OTHER_MARKS if mark in added]
        super().__init__(tokenizer, template, rules, append_eos)

    def at(self, home: str | None) -> Self:
        """For a file whose paths are relative to this folder, if it has one."""
        placed = copy.copy(self)
        placed._home = home
        return placed

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest((super().fingerprint + self._rule).encode())

    @cached_property
    def _rule(self) -> str:
        return xxhash.xxh3_64_hexdigest(self._processor.describe().encode())

    def _own_templates(self) -> Any:
        return self._processor.templates or super()._own_templates()

    def _make_template(self, text: str) -> ChatTemplate:
        return ChatTemplate(text, self._tokenizer, self._origin, self._family.written)

    def _plain(self, sample: Any) -> SampleText:
        text = super()._plain(sample)
        return _replaced(text, IMAGE, [self._family.written] * text.text.count(IMAGE))

    def _read(self, row: dict[str, Any], reading: Reading) -> tuple[RowBranches, list[SampleText]]:
        row, sources = take_images(row, self._rules, reading)
        read, texts = super()._read(row, reading)
        if len(texts) > 1 or 0 in read.values.get("label", ()):
            raise BadRow(
                "it is a bundle, and bundles cannot go with --processor. To train on one answer, "
                "name it with --column."
            )
        return read, [self._with_images(texts[0], sources)]

    def _with_images(self, text: SampleText, sources: list[Source]) -> SampleText:
        family = self._family
        for mark in filter(text.text.__contains__, self._other_marks):
            raise BadRow(f"it has the mark {mark}. Audio and video cannot be packed: remove it.")
        marks = text.text.count(family.mark)
        if marks != len(sources):
            names = ", ".join(map(_name, sources[:3]))
            raise BadRow(
                f"it has {counted(len(sources), 'image')}{f' ({names})' if names else ''}, and "
                f"{counted(marks, 'mark')} for one once it is rendered. Give each image one "
                f"{IMAGE} or one part."
            )
        if family.token != family.mark and family.token in text.text:
            raise BadRow(f"it spells out {family.token}. Write {IMAGE} for each image.")
        seen = tuple(map(self._look_at, sources))
        tokens = sum(one.expansion.runs * one.expansion.tokens for one in seen)
        if tokens > MAX_TOKENS:
            raise BadRow(too_long(tokens))
        expanded = _replaced(text, family.mark, [one.expansion.text for one in seen])
        return replace(expanded, images=seen)

    def _look_at(self, source: Source) -> Seen:
        path = ""
        stored = None
        try:
            if isinstance(source, bytes):
                kind = "bytes"
                data = stored = source
            elif source[:5].lower() == "data:":
                kind = "base64"
                stored = "".join(source.partition(",")[2].split()).encode(errors="replace")
                data = from_base64(stored)
            else:
                kind = "file"
                path = self._path_of(source)
                data = read_file(path)
            width, height = upright_size(data)
        except BadImage as fault:
            remedy = (
                "Correct the path, or --image-root." if "missing" in str(fault) else "Replace it."
            )
            raise BadRow(f"the image {_name(path or source)} {fault}. {remedy}") from None
        try:
            expansion = self._expansion(width, height)
        except ValueError as error:
            raise BadRow(
                f"the processor refuses the image {_name(source)}, of {width:,} by {height:,} "
                f"pixels ({error}). Crop or pad it."
            ) from None
        if not expansion.runs * expansion.tokens:
            raise BadRow(f"the image {_name(source)} is too thin to give any token. Pad it.")
        return Seen(expansion, checksum_of(data), kind, path, len(data), stored)

    def _path_of(self, source: str) -> str:
        if self._home is None and not os.path.isabs(source):
            raise BadRow(
                f"the image {_name(source)} has a relative path, and its corpus no local folder. "
                "Pass --image-root."
            )
        return os.path.normpath(os.path.join(self._home or "", source))

    @property
    def threads(self) -> int:
        """One reads images' headers while the other renders."""
        return 2

    def _tokenize(self, texts: list[SampleText], long_encodings: dict[int, Encoding]) -> Samples:
        """So far each run of image tokens is one token, which spares the tokenizer most work."""
        short = super()._tokenize(texts, long_encodings)
        seen: list[Seen] = [one for text in texts for one in text.images]
        runs = np.array([one.expansion.runs for one in seen], np.int64)
        tokens = np.array([one.expansion.tokens for one in seen], np.int64)
        places = np.flatnonzero(short.tokens == self._ids[self._family.token])
        if len(places) != runs.sum():
            raise ConfigError(
                f"{self._tokenizer.name}: its tokenizer does not keep {self._family.token} whole. "
                "Turn split_special_tokens off."
            )
        owners = np.repeat(np.arange(len(texts)), [len(text.images) for text in texts])
        starts, stops = self._spans(short, places, runs, owners)
        is_target = np.ones(len(short.tokens), bool) if short.is_target is None else short.is_target
        is_target[ranges(starts, stops - starts)] = False

        repeats = np.ones(len(short.tokens), np.int64)
        repeats[places] = np.repeat(tokens, runs)
        moved = bounds_of(repeats)
        firsts = moved[short.bounds[owners]]
        columns = [owners, moved[starts] - firsts, moved[stops] - firsts, runs, tokens]
        return replace(
            short,
            tokens=np.repeat(short.tokens, repeats),
            is_target=np.repeat(is_target, repeats),
            bounds=moved[short.bounds],
            extras={name: np.repeat(values, repeats) for name, values in short.extras.items()},
            images=self._table(columns, seen),
        )

    def _spans(
        self, short: Samples, places: np.ndarray, runs: np.ndarray, owners: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of each image, from its opener to its closer where it has them."""
        bounds = bounds_of(runs)
        firsts = places[bounds[:-1]]
        stops = places[bounds[1:] - 1] + 1
        is_closed = np.append(short.tokens, -2)[stops] == self._ids[self._family.closer]
        stops += is_closed & (stops < short.bounds[owners + 1])
        openers = np.append(-1, np.flatnonzero(short.tokens == self._ids[self._family.opener]))
        starts = openers[np.searchsorted(openers, firsts) - 1]
        earliest = np.maximum(short.bounds[owners], np.append(0, stops)[:-1])
        return np.where(starts >= earliest, starts, firsts), stops

    def _table(self, numbers: list[np.ndarray], seen: list[Seen]) -> pa.Table:
        columns: dict[str, Any] = dict(zip(table.SCHEMA.names, numbers, strict=False))
        for name in "checksum", "kind", "path", "size":
            columns[name] = [getattr(one, name) for one in seen]
        found = pa.table(columns | {"offset": np.zeros(len(seen), np.int64)}, table.SCHEMA)
        stored = pa.array([one.stored for one in seen], pa.large_binary())
        facts = table.Facts(
            rule=self._rule,
            kind=self._processor.kind,
            token_id=self._ids[self._family.token],
            stand_in_tokens=self._family.stand_in_tokens(),
            processor=self._tokenizer.name,
            min_pixels=self._pixels[0],
            max_pixels=self._pixels[1],
            home=self._home or "",
        )
        return table.with_facts(found.append_column(table.STORED, stored), facts)


def _name(source: Source) -> str:
    if isinstance(source, bytes):
        return f"of {len(source):,} bytes in the row"
    return quoted(source) if source[:5].lower() == "data:" else repr(source[:4096])


def _replaced(text: SampleText, mark: str, replacements: list[str]) -> SampleText:
    """Each mark in turn, with the spans moved along."""
    if not replacements:
        return text
    between = text.text.split(mark)
    ends = np.cumsum([len(part) + len(mark) for part in between[:-1]])
    growth = bounds_of(np.array([len(new) - len(mark) for new in replacements]))

    def moved(span: tuple[int, int]) -> tuple[int, int]:
        start, stop = (span + growth[np.searchsorted(ends, span, side="right")]).tolist()
        return start, stop

    return replace(
        text,
        text="".join(part + new for part, new in zip(between, [*replacements, ""], strict=True)),
        targets=text.targets and list(map(moved, text.targets)),
        off=list(map(moved, text.off)),
        turn_weights=tuple((moved(span), weight) for span, weight in text.turn_weights),
    )


cached_encoder = lru_cache(maxsize=4)(ImageEncoder)
