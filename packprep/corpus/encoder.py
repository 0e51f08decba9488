"""Rows of text and chat to tokens and targets."""

import json
import os
from collections.abc import Sequence
from functools import cached_property, lru_cache
from threading import Lock
from typing import Any

import numpy as np
import xxhash

from packprep.corpus.cells import BadRow
from packprep.corpus.chat_template import ChatTemplate, Rendered, read_template
from packprep.corpus.messages import Chat
from packprep.corpus.row_kinds import find_layout, read_row
from packprep.corpus.tokenizer import Tokenizer, locate_tokenizer
from packprep.errors import ConfigError, CorpusError, RowError
from packprep.ragged import bounds_of
from packprep.scan_config import ScanConfig
from packprep.store.samples import Samples

_LOADING = Lock()
_EMPTY = Rendered("", None, True, False)


def load_encoder(settings: ScanConfig) -> "Encoder":
    """Loaded once in each process, and again if the tokenizer's folder or the template changes."""
    assert settings.tokenizer, "only text needs an encoder"
    template = settings.chat_template and read_template(settings.chat_template)
    with _LOADING:
        own = ScanConfig(**settings.scan_settings())
        return _encoder(own, template, _stamp(locate_tokenizer(settings.tokenizer)))


def _stamp(place: str) -> tuple[object, ...]:
    entries = os.scandir(place) if os.path.isdir(place) else ()
    stats = sorted((entry.name, entry.stat()) for entry in entries if entry.is_file())
    return place, *((name, stat.st_size, stat.st_ctime_ns) for name, stat in stats)


@lru_cache(maxsize=4)
def _encoder(settings: ScanConfig, template: str | None, stamp: object) -> "Encoder":
    return Encoder(settings, template)


class Encoder:
    """Safe to call from several threads."""

    def __init__(self, settings: ScanConfig, template: str | None) -> None:
        assert settings.tokenizer
        self.location = locate_tokenizer(settings.tokenizer)  # where to load the tokenizer from
        self._settings = settings
        self._tokenizer = tokenizer = Tokenizer(settings.tokenizer, settings.trust_remote_code)
        self._closing = tokenizer.closing
        if settings.append_eos is not None:
            if settings.append_eos not in tokenizer.ids:
                raise ConfigError(
                    f"--append-eos {settings.append_eos} is not a token of {settings.tokenizer}. "
                    "Correct it, or leave it out for the tokenizer's own EOS."
                )
            self._closing = [settings.append_eos]
        sources = template or tokenizer.loaded.chat_template or {}
        self._sources: dict[str, str] = (
            {"default": sources} if isinstance(sources, str) else sources
        )
        self._templates: dict[str, ChatTemplate] = {}
        if template:  # so that a mistake in it shows before the first chat
            self._template(has_tools=False)

    @cached_property
    def fingerprint(self) -> str:
        """Of the tokenizer's and the template's content, wherever they are."""
        content = json.dumps([self._tokenizer.fingerprint(), self._sources], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(content.encode())

    @property
    def vocabulary(self) -> str:
        """A hash of the table from ids to tokens alone."""
        return self._tokenizer.vocabulary

    def columns(self, names: Sequence[str], place: str) -> list[str]:
        """Those of a file's columns that `encode` needs."""
        try:
            return list(find_layout(tuple(names), self._settings.column).columns.values())
        except BadRow as error:
            raise CorpusError(f"{place}: {error}") from None

    def encode(self, rows: Sequence[dict[str, Any]]) -> tuple[Samples, list[RowError]]:
        """One sample for each row, which may differ in kind. A bad row's sample is empty."""
        texts, errors = [], []
        for number, row in enumerate(rows):
            try:
                texts.append(self._render(row))
            except (BadRow, RecursionError) as error:
                deep = isinstance(error, RecursionError)
                problem = "the row is nested too deeply. Remove it." if deep else str(error)
                errors.append(RowError(number, problem))
                texts.append(_EMPTY)
        return self._tokenize(texts), errors

    def _render(self, row: dict[str, Any]) -> Rendered:
        sample, masks = read_row(row, self._settings.column), self._settings.targets != "all"
        if isinstance(sample, Chat):
            rendered = self._template(bool(sample.tools)).apply(sample, masks)
        else:
            targets = [(sample.prompt, len(sample.text))] if masks and sample.prompt else None
            rendered = Rendered(sample.text, targets, False, True)
        try:
            if not rendered.text.isascii():
                rendered.text.encode()
        except UnicodeEncodeError as error:
            raise BadRow(
                f"the text has {error.object[error.start]!a}, half of a surrogate pair, which is "
                "no character. It may have been cut inside an emoji: remove that half."
            ) from None
        return rendered

    def _template(self, has_tools: bool) -> ChatTemplate:
        name = "tool_use" if has_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise ConfigError(
                f"{self._settings.tokenizer} has no default chat template, which chats and Alpaca "
                "rows need. Pass --chat-template, or the tokenizer of an instruction-tuned model."
            )
        if name not in self._templates:
            given = "--chat-template" if self._settings.chat_template else self.location
            made = ChatTemplate(self._sources[name], self._tokenizer, given)
            self._templates.setdefault(name, made)
        return self._templates[name]

    def _tokenize(self, texts: list[Rendered]) -> Samples:
        tokenizer, opening = self._tokenizer, self._tokenizer.opening
        encodings = tokenizer.encode([t.text for t in texts], any(t.targets for t in texts))
        rows, shifts, ends = [], [], []
        for text, encoding in zip(texts, encodings, strict=True):
            ids = encoding.ids
            before = opening if ids and ids[: len(opening)] != opening else []
            after = self._closing if ids and self._lacks_eos(text, ids) else []
            rows.append(np.array(before + ids + after, np.int32))
            shifts.append(len(before))
            ends.append(len(after))
        bounds = bounds_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        tokens = np.concatenate([np.empty(0, np.int32), *rows])
        is_target = None if self._settings.targets == "all" else np.ones(len(tokens), bool)
        for number, text in enumerate(texts):
            if is_target is not None and text.targets is not None:
                row = is_target[bounds[number] : bounds[number + 1]]
                row[:] = False
                row[len(row) - ends[number] :] = text.trains_end
                for start, stop in text.targets:
                    if start < stop:
                        span = tokenizer.overlapping(encodings[number], start, stop)
                        row[shifts[number] :][span] = True
        return Samples(tokens, is_target, bounds, eos_appended=int(np.count_nonzero(ends)))

    def _lacks_eos(self, text: Rendered, ids: list[int]) -> bool:
        closing = self._closing
        if not closing or (text.is_closed and self._settings.append_eos is None):
            return False
        if ids[-len(closing) :] == closing:
            return False
        # White space after it, as in ChatML's "<|im_end|>\n", does not call for a second one.
        last = ids[-8:][::-1]
        if closing[-1] not in last:
            return True
        return bool(self._tokenizer.decode(last[: last.index(closing[-1])][::-1]).strip())
