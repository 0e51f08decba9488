"""Rows of text and chat to tokens and targets."""

import json
from array import array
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
from packprep.corpus.tokenizer import Tokenizer, load_tokenizer
from packprep.errors import ConfigError, CorpusError, RowError
from packprep.scan_config import ScanConfig, Targets
from packprep.store.samples import Samples

MAX_TEXT = 2**25  # characters, each of which takes over 100 bytes while it is tokenized

_LOADING = Lock()
_EMPTY = Rendered("", None, True, False)


def load_encoder(settings: ScanConfig) -> "Encoder":
    """Loaded once in each process, and again if the tokenizer's folder or the template changes."""
    assert settings.tokenizer, "only text needs an encoder"
    template = settings.chat_template and read_template(settings.chat_template)
    with _LOADING:
        tokenizer = load_tokenizer(settings.tokenizer, settings.trust_remote_code)
        return _cached(tokenizer, template, settings.column, settings.targets, settings.append_eos)


@lru_cache(maxsize=4)
def _cached(*arguments: Any) -> "Encoder":
    return Encoder(*arguments)


class Encoder:
    """Safe to call from several threads."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None,
        column: str | None,
        targets: Targets,
        append_eos: int | None,
    ) -> None:
        self.location = tokenizer.name  # where to load the tokenizer from
        self._tokenizer, self._column, self._masks = tokenizer, column, targets != "all"
        self._origin = "--chat-template" if template else tokenizer.name
        self._always_closes = append_eos is not None
        self._closing = tokenizer.closing
        if append_eos is not None:
            if append_eos not in tokenizer.ids:
                raise ConfigError(
                    f"--append-eos {append_eos} is not a token of {tokenizer.name}. "
                    "Correct it, or leave it out for the tokenizer's own EOS."
                )
            self._closing = [append_eos]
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
            return list(find_layout(tuple(names), self._column).columns.values())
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
        sample, masks = read_row(row, self._column), self._masks
        if isinstance(sample, Chat):
            rendered = self._template(bool(sample.tools)).apply(sample, masks)
        else:
            targets = [(sample.prompt, len(sample.text))] if masks and sample.prompt else None
            rendered = Rendered(sample.text, targets, False, True)
        if len(rendered.text) > MAX_TEXT:
            raise BadRow(
                f"it has {len(rendered.text):,} characters, over the limit of {MAX_TEXT:,} for a "
                "sample of text. Split it."
            )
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
                f"{self.location} has no default chat template, which chats and Alpaca "
                "rows need. Pass --chat-template, or the tokenizer of an instruction-tuned model."
            )
        if name not in self._templates:
            made = ChatTemplate(self._sources[name], self._tokenizer, self._origin)
            self._templates.setdefault(name, made)
        return self._templates[name]

    def _tokenize(self, texts: list[Rendered]) -> Samples:
        tokenizer, opening = self._tokenizer, self._tokenizer.opening
        encodings = tokenizer.encode([t.text for t in texts], any(t.targets for t in texts))
        tokens, marks, bounds, appended = array("I"), bytearray(), [0], 0
        for text, encoding in zip(texts, encodings, strict=True):
            if ids := encoding.ids:
                before = opening if opening and self._lacks_bos(text, ids) else []
                after = self._closing if self._lacks_eos(text, ids) else []
                for part in before, ids, after:
                    tokens.fromlist(part)
                own = bytearray([text.targets is None]) * len(ids)
                for start, stop in text.targets or ():
                    span = tokenizer.overlapping(encoding, start, stop)
                    own[span.start : span.stop] = b"\1" * len(span)
                marks += bytes([text.targets is None] * len(before)) + own
                marks += bytes([text.targets is None or text.trains_end] * len(after))
                appended += bool(after)
            bounds.append(len(tokens))
        # Even where all are targets: the batches of one file must agree on having a mask.
        is_target = np.frombuffer(marks, bool) if self._masks else None
        flat = np.frombuffer(tokens, np.int32)
        return Samples(flat, is_target, np.array(bounds, np.int64), eos_appended=appended)

    def _lacks_bos(self, text: Rendered, ids: list[int]) -> bool:
        opening = self._tokenizer.opening
        if ids[: len(opening)] == opening:
            return False
        # A template's file may start with a blank line.
        spelled = text.text[:256].lstrip().startswith(self._tokenizer.opening_text)
        return not (spelled and opening[0] in ids[:8])

    def _lacks_eos(self, text: Rendered, ids: list[int]) -> bool:
        closing = self._closing
        if not closing or (text.is_closed and not self._always_closes):
            return False
        if ids[-len(closing) :] == closing:
            return False
        # White space after it, as in ChatML's "<|im_end|>\n", does not call for a second one.
        last = ids[-8:][::-1]
        if closing[-1] not in last:
            return True
        return bool(self._tokenizer.loaded.decode(last[: last.index(closing[-1])][::-1]).strip())
