"""Rows to samples: render each as text, tokenize them all at once, and mark the targets."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import starmap
from typing import Any

import numpy as np
import xxhash

from packprep.corpus.bundling import NO_KEY, Bundling
from packprep.corpus.reading import Reading
from packprep.corpus.samples import WEIGHT, Samples, join_samples
from packprep.corpus.text import long_texts
from packprep.corpus.text.branch_rows import (
    PAIR,
    Branch,
    RowBranches,
    read_branches,
    wanted_columns,
)
from packprep.corpus.text.cells import BadRow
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
_NEAR = 8  # tokens of white space that may stand before a BOS or after an EOS
_NEAR_CHARACTERS = 256  # enough for that white space and the BOS
_EMPTY = SampleText("", None, [], is_closed=True, trains_end=False)
_NO_BRANCHES = RowBranches("", [Branch(Text(""), 1.0)])


class Encoder:
    """Safe to call from several threads."""

    def __init__(
        self, tokenizer: Tokenizer, template: str | None, rules: Rules, append_eos: int | None
    ) -> None:
        self._tokenizer = tokenizer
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
        long_encodings: dict[int, Any] = {}
        reading = Reading()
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

    def _encode_long(self, texts: list[SampleText], first: int) -> dict[int, Any]:
        """Of those that are too long for `_tokenize`, by their numbers."""
        encodings = {}
        for number, text in enumerate(texts, first):
            if len(text.text) > long_texts.LONGEST_WHOLE:
                spans = [*(text.targets or ()), *text.words_kept_out()]
                spans += [span for span, _ in text.turn_weights]
                encodings[number] = self._tokenizer.encode_long(text.text, spans)
        return encodings

    def _tokenize(self, texts: list[SampleText], long_encodings: dict[int, Any]) -> Samples:
        short = ["" if number in long_encodings else one.text for number, one in enumerate(texts)]
        parts = []
        for span in starmap(slice, runs(bounds_of(np.array(list(map(len, short)))), _AT_ONCE)):
            needs_places = any(text.targets or text.turn_weights for text in texts[span])
            encodings = enumerate(self._tokenizer.encode(short[span], needs_places), span.start)
            parts.append(self._join(texts[span], [long_encodings.get(*pair) for pair in encodings]))
        return join_samples(parts or [self._join([], [])])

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

    def _join(self, texts: list[SampleText], encodings: Sequence[Any]) -> Samples:
        """Put the samples back to back, each with a BOS and an EOS where its text has none."""
        opening = self._tokenizer.opening
        tokens = array("i")
        marks = bytearray()
        bounds = [0]
        appended = 0
        weights = array("f") if any(t.weight != 1 or t.turn_weights for t in texts) else None
        for text, encoding in zip(texts, encodings, strict=True):
            ids = encoding.ids
            if len(ids):
                head = list(ids[: len(opening) + _NEAR])
                tail = list(ids[-len(self._closing) - _NEAR :])
                before = opening if opening and self._lacks_bos(text, head) else []
                after = self._closing if self._lacks_eos(text, tail) else []
                tokens.fromlist(before)
                tokens.extend(array("i", ids) if isinstance(ids, list) else ids)
                tokens.fromlist(after)
                marks += bytes([text.targets is None] * len(before))
                marks += self._marks(text, encoding, len(ids))
                marks += bytes([text.targets is None or text.trains_end] * len(after))
                appended += bool(after)
                if weights is not None:
                    own = self._weights(text, encoding, len(ids))
                    weights += own[:1] * len(before) + own + own[-1:] * len(after)
            bounds.append(len(tokens))
        has_mask = not self._rules.trains_all or any(text.targets is not None for text in texts)
        is_target = np.frombuffer(marks, bool) if has_mask else None
        flat = np.frombuffer(tokens, np.int32)
        extras = {WEIGHT: np.frombuffer(weights, np.float32)} if weights else {}
        return Samples(flat, is_target, np.array(bounds, np.int64), 0, appended, extras)

    def _weights(self, text: SampleText, encoding: Any, count: int) -> "array[float]":
        weights = array("f", [text.weight]) * count
        for (start, stop), weight in text.turn_weights:
            span = self._tokenizer.overlapping(encoding, start, stop)
            weights[span.start : span.stop] = array("f", [text.weight * weight]) * len(span)
        return weights

    def _marks(self, text: SampleText, encoding: Any, count: int) -> bytearray:
        """For each token, whether it is a target."""
        marks = bytearray([text.targets is None]) * count
        for start, stop in text.targets or ():
            span = self._tokenizer.overlapping(encoding, start, stop)
            marks[span.start : span.stop] = b"\1" * len(span)
        for start, stop in text.words_kept_out() if text.targets else ():
            span = self._tokenizer.overlapping(encoding, start, stop)
            marks[span.start : span.stop] = bytes(len(span))
        return marks

    def _lacks_bos(self, text: SampleText, ids: list[int]) -> bool:
        opening = self._tokenizer.opening
        if ids[: len(opening)] == opening:
            return False
        # A template's file may start with a blank line.
        spelled = text.text[:_NEAR_CHARACTERS].lstrip().startswith(self._tokenizer.opening_text)
        return not (spelled and opening[0] in ids[:_NEAR])

    def _lacks_eos(self, text: SampleText, ids: list[int]) -> bool:
        closing = self._closing
        if not closing or (text.is_closed and not self._always_closes):
            return False
        if ids[-len(closing) :] == closing:
            return False
        # White space after it, as in ChatML's "<|im_end|>\n", does not call for a second one.
        backwards = ids[-_NEAR:][::-1]
        if closing[-1] not in backwards:
            return True
        after_eos = backwards[: backwards.index(closing[-1])][::-1]
        return bool(self._tokenizer.loaded.decode(after_eos).strip())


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
