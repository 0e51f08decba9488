"""Put tokenized texts back to back, with their targets, and any BOS and EOS that they lack."""

import numpy as np

from packprep.corpus.samples import WEIGHT, Samples
from packprep.corpus.text.encoding import Encoding
from packprep.corpus.text.template.targets import SampleText
from packprep.corpus.text.tokenizer import Tokenizer
from packprep.errors import ConfigError

_NEAR = 8  # tokens of white space that may stand before a BOS or after an EOS
_NEAR_CHARACTERS = 256  # enough for that white space and the BOS
_NO_TOKENS = slice(0)


class Joiner:
    def __init__(self, tokenizer: Tokenizer, append_eos: int | None, trains_all: bool) -> None:
        if append_eos is not None and append_eos not in tokenizer.ids:
            raise ConfigError(
                f"--append-eos {append_eos} is not a token of {tokenizer.name}. "
                "Correct it, or leave it out for the tokenizer's own EOS."
            )
        self._tokenizer = tokenizer
        self._always_closes = append_eos is not None
        self._closing = tokenizer.closing if append_eos is None else [append_eos]
        self._trains_all = trains_all

    def join(self, texts: list[SampleText], encodings: list[Encoding]) -> Samples:
        opening = np.array(self._tokenizer.opening, np.int32)
        closing = np.array(self._closing, np.int32)
        parts = [opening[:0]]
        bounds = [0]
        own_places = []  # of each text's own tokens, without a BOS or an EOS that was added
        appended = 0
        for text, (ids, _) in zip(texts, encodings, strict=True):
            end = bounds[-1]
            if len(ids) and self._lacks_bos(text, ids):
                parts.append(opening)
                end += len(opening)
            parts.append(ids)
            own_places.append(slice(end, end + len(ids)))
            end += len(ids)
            if len(ids) and self._lacks_eos(text, ids):
                parts.append(closing)
                end += len(closing)
                appended += 1
            bounds.append(end)

        placed = list(zip(texts, encodings, own_places, bounds, bounds[1:], strict=False))
        is_target = None
        if not self._trains_all or any(text.targets is not None for text in texts):
            is_target = np.ones(bounds[-1], bool)
            for text, encoding, own, start, stop in placed:
                if text.targets is not None:
                    is_target[start : own.stop] = False
                    _mark_targets(is_target[own], text, encoding)
                    is_target[own.stop : stop] = text.trains_end
        extras = {}
        if bounds[-1] and any(text.weight != 1 or text.turn_weights for text in texts):
            weights = extras[WEIGHT] = np.empty(bounds[-1], np.float32)
            for text, encoding, own, start, stop in placed:
                if start < stop:
                    _set_weights(weights[own], text, encoding)
                    weights[start : own.start] = weights[own.start]
                    weights[own.stop : stop] = weights[own.stop - 1]
        tokens = np.concatenate(parts)
        return Samples(tokens, is_target, np.array(bounds, np.int64), 0, appended, extras)

    def _lacks_bos(self, text: SampleText, ids: np.ndarray) -> bool:
        opening = self._tokenizer.opening
        if not opening or ids[: len(opening)].tolist() == opening:
            return False
        # A template's file may start with a blank line.
        spelled = text.text[:_NEAR_CHARACTERS].lstrip().startswith(self._tokenizer.opening_text)
        return not (spelled and opening[0] in ids[:_NEAR])

    def _lacks_eos(self, text: SampleText, ids: np.ndarray) -> bool:
        closing = self._closing
        if not closing or (text.is_closed and not self._always_closes):
            return False
        tail = ids[-len(closing) - _NEAR :].tolist()
        if tail[-len(closing) :] == closing:
            return False
        # White space after it, as in ChatML's "<|im_end|>\n", does not call for a second one.
        backwards = tail[-_NEAR:][::-1]
        if closing[-1] not in backwards:
            return True
        after_eos = backwards[: backwards.index(closing[-1])][::-1]
        return bool(self._tokenizer.loaded.decode(after_eos).strip())


def _mark_targets(is_target: np.ndarray, text: SampleText, encoding: Encoding) -> None:
    for span in text.targets or ():
        is_target[encoding.places.get(span, _NO_TOKENS)] = True
    for span in text.words_kept_out():
        is_target[encoding.places.get(span, _NO_TOKENS)] = False


def _set_weights(weights: np.ndarray, text: SampleText, encoding: Encoding) -> None:
    weights[:] = text.weight
    for span, weight in text.turn_weights:
        weights[encoding.places.get(span, _NO_TOKENS)] = text.weight * weight
