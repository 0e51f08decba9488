"""Rows to samples: render each as text, tokenize them all at once, and mark the targets."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import starmap
from typing import Any

import numpy as np
import xxhash

from packprep.corpus.bundling import NO_KEY, Bundling
from packprep.corpus.reading import Reading
from packprep.corpus.samples import Samples
from packprep.corpus.text import long_texts
from packprep.corpus.text.branch_rows import (
    PAIR,
    Branch,
    RowBranches,
    read_branches,
    wanted_columns,
)
from packprep.corpus.text.cells import BadRow
from packprep.corpus.text.encoding import Encoding
from packprep.corpus.text.engines import Engine
from packprep.corpus.text.joining import Joiner
from packprep.corpus.text.marks import subtract
from packprep.corpus.text.messages import CONTENT, REASONING, Chat
from packprep.corpus.text.row_kinds import Text
from packprep.corpus.text.rows import Rules
from packprep.corpus.text.template.jinja import variables_of
from packprep.corpus.text.template.render import ChatTemplate
from packprep.corpus.text.template.targets import SampleText
from packprep.corpus.text.tokenizer import Tokenizer
from packprep.errors import ConfigError, NoSamples, RowError
from packprep.ragged import bounds_of, runs

MAX_TEXT = 2**25  # characters
MAX_BUNDLE_TEXT = 2**28  # of all a row's branches, which under --turns each repeat their history

_AT_ONCE = 2**22  # characters to tokenize, which bounds the memory of the tokenizer's results
_EMPTY = SampleText("", None, [], is_closed=True, trains_end=False)
_NO_BRANCHES = RowBranches("", [Branch(Text(""), 1.0)])


class Encoder:
    """Safe to call from several threads."""

    def __init__(
        self, tokenizer: Tokenizer, template: str | None, rules: Rules, append_eos: int | None
    ) -> None:
        self._tokenizer = tokenizer
        self._origin = "--chat-template" if template else tokenizer.name
        self._joiner = Joiner(tokenizer, append_eos, rules.trains_all)
        given = template or self._own_templates()
        self._jinja: dict[str, str] = {"default": given} if isinstance(given, str) else given
        variables = frozenset().union(*map(variables_of, self._jinja.values()))
        self._rules = replace(rules, variables=variables)
        self._templates: dict[str, ChatTemplate] = {}
        if template:  # so that a mistake in it shows before the first chat
            self._template(has_tools=False)

    @cached_property
    def fingerprint(self) -> str:
        """Of the tokenizer's and the template's content, wherever they are."""
        content = json.dumps([self._tokenizer.fingerprint(), self._jinja], sort_keys=True)
        return xxhash.xxh3_128_hexdigest(content.encode())

    @property
    def vocabulary(self) -> str:
        """A hash of the table from ids to tokens alone."""
        return self._tokenizer.vocabulary

    @cached_property
    def _engine(self) -> Engine:
        return self._tokenizer.engine(self._rules.needs_reference)

    @property
    def threads(self) -> int:
        """Two batches overlap, so that a slow engine's threads never wait for Python.

        With the fast one, most of the work is Python's, and two threads would only hinder it.
        """
        return 1 if self._engine.is_fast else 2

    def columns(self, names: Sequence[str], place: str) -> list[str]:
        """Those of a file's columns that `encode` needs."""
        try:
            return wanted_columns(names, self._rules)
        except BadRow as error:
            raise NoSamples(f"{place}: {error}") from None

    def encode(self, rows: Sequence[dict[str, Any]]) -> tuple[Samples, list[RowError]]:
        """One sample for each row, or for each of its branches. A bad row's sample is empty."""
        texts: list[SampleText] = []
        found = []
        errors = []
        long_encodings: dict[int, Encoding] = {}
        reading = Reading(engines={self._engine.name})
        for number, row in enumerate(rows):
            try:
                read, own = self._read(row, reading)
                long_encodings |= self._encode_long(own, len(texts))
            except (BadRow, RecursionError) as error:
                deep = isinstance(error, RecursionError)
                problem = "the row is nested too deeply. Remove it." if deep else str(error)
                errors.append(RowError(number, problem))
                read = _NO_BRANCHES
                own = [_EMPTY]
            texts += own
            found.append(read)
            if own[0].text:
                reading.kinds[read.kind] += 1
        samples = self._tokenize(texts, long_encodings)
        return replace(_as_bundles(samples, found), reading=reading), errors

    def _encode_long(self, texts: list[SampleText], first: int) -> dict[int, Encoding]:
        """Of those that are too long for `_tokenize`, by their numbers."""
        encodings = {}
        for number, text in enumerate(texts, first):
            if len(text.text) > long_texts.LONGEST_WHOLE:
                encodings[number] = self._engine.encode_long(text.text, text.spans())
        return encodings

    def _tokenize(self, texts: list[SampleText], long_encodings: dict[int, Encoding]) -> Samples:
        short = [_EMPTY if number in long_encodings else one for number, one in enumerate(texts)]
        strings = [one.text for one in short]
        spans = [one.spans() for one in short]
        encodings = []
        for run in starmap(slice, runs(bounds_of(np.array(list(map(len, strings)))), _AT_ONCE)):
            encodings += self._engine.encode(strings[run], spans[run])
        for number, encoding in long_encodings.items():
            encodings[number] = encoding
        return self._joiner.join(texts, encodings)

    def _read(self, row: dict[str, Any], reading: Reading) -> tuple[RowBranches, list[SampleText]]:
        read = read_branches(row, self._rules, reading)
        texts = []
        size = 0
        for branch in read.branches:
            text = self._render(branch, reading)
            texts.append(_to_the_end(text) if read.is_judged else text)
            size += len(text.text)
            if size > MAX_BUNDLE_TEXT:
                raise BadRow(
                    f"its branches have over {MAX_BUNDLE_TEXT:,} characters, the limit for one "
                    "row. Split it, or pass --turns last."
                )
        return read, texts

    def _render(self, branch: Branch, reading: Reading) -> SampleText:
        sample, weight = branch
        if isinstance(sample, Chat):
            messages = sample.messages
            _check_size(sum(len(m[CONTENT]) + len(m.get(REASONING, "")) for m in messages))
            rendered = self._template(bool(sample.tools)).apply(sample, self._rules, reading)
        else:
            rendered = self._plain(sample)
        _check_size(len(rendered.text))
        _check_characters(rendered.text)
        if not weight:
            return replace(rendered, targets=[], trains_end=False, turn_weights=())
        if isinstance(sample, Chat) and _trains_every_speaker(sample):
            reading.whole_chats += 1
        return rendered if weight == 1 else replace(rendered, weight=weight)

    def _plain(self, sample: Text) -> SampleText:
        first = 0 if self._rules.trains_all else sample.prompt
        size = len(sample.text)
        if not sample.off:
            return SampleText(sample.text, [(first, size)] if first else None, [])
        targets = subtract([(first, size)], sample.off)
        trains_end = bool(targets) and targets[-1][1] == size
        return SampleText(sample.text, targets, sample.off, trains_end=trains_end)

    def _template(self, has_tools: bool) -> ChatTemplate:
        name = "tool_use" if has_tools and "tool_use" in self._jinja else "default"
        if name not in self._jinja:
            raise ConfigError(
                f"{self._tokenizer.name} has no default chat template, which chats and Alpaca "
                "rows need. Pass --chat-template, or the tokenizer of an instruction-tuned model."
            )
        if name not in self._templates:
            self._templates.setdefault(name, self._make_template(self._jinja[name]))
        return self._templates[name]

    def _own_templates(self) -> Any:
        return self._tokenizer.loaded.chat_template or {}

    def _make_template(self, text: str) -> ChatTemplate:
        return ChatTemplate(text, self._tokenizer, self._origin)


def _to_the_end(text: SampleText) -> SampleText:
    """With the white space after the last target, such as ChatML's last line break."""
    if not text.targets or text.text[text.targets[-1][1] :].strip():
        return text
    return replace(text, targets=[*text.targets[:-1], (text.targets[-1][0], len(text.text))])


def _as_bundles(samples: Samples, found: list[RowBranches]) -> Samples:
    if not any(read.branches[1:] or read.values or read.key != NO_KEY for read in found):
        return samples
    counts = [len(read.branches) for read in found]
    for read, first in zip(found, bounds_of(np.array(counts)).tolist(), strict=False):
        sample = read.branches[0].sample
        if read.kind == PAIR and isinstance(sample, Text) and samples.is_target is not None:
            _start_together(samples.is_target, *samples.bounds[first : first + 3])
    values = [read.values for read in found]
    return replace(samples, bundling=Bundling.of_rows(counts, values, [r.key for r in found]))


def _start_together(is_target: np.ndarray, start: int, middle: int, stop: int) -> None:
    """A prompt's last letters may merge with one answer's first. Then both begin at that token."""
    both = is_target[start:middle], is_target[middle:stop]
    if all(mask.any() for mask in both):
        first = min(mask.argmax() for mask in both)
        for mask in both:
            mask[first:] = True


def _check_size(characters: int) -> None:
    if characters > MAX_TEXT:
        raise BadRow(
            f"it has {characters:,} characters, over the limit of {MAX_TEXT:,} for a sample of "
            "text. Split it."
        )


def _check_characters(text: str) -> None:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"the text has {error.object[error.start]!a}, half of a surrogate pair, which is "
            "no character. It may have been cut inside an emoji: remove that half."
        ) from None


def _trains_every_speaker(chat: Chat) -> bool:
    spoken = [turn for turn in chat.turns if turn.message["role"] in ("user", "assistant")]
    return all(turn.is_trained for turn in spoken) and not all(t.is_assistant for t in spoken)
