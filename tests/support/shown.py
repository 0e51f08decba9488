"""What a row or a file trains on, as text with its targets marked."""

import re
from itertools import groupby, pairwise

from packprep.corpus.encoders import load_encoder
from packprep.settings.scan_config import ScanConfig
from support.corpora import read_batches


def _marked(decode, tokens, mask):
    runs = groupby(zip(mask, tokens, strict=True), lambda pair: pair[0])
    texts = ((on, decode([token for _, token in run])) for on, run in runs)
    return "".join(f"⟦{text}⟧" if on else text for on, text in texts)


def _each(samples, decode):
    for start, stop in pairwise(samples.bounds):
        mask = samples.is_target
        marks = [True] * (stop - start) if mask is None else mask[start:stop].tolist()
        yield _marked(decode, samples.tokens[start:stop].tolist(), marks)


def show_row(tokenizer, row, **settings):
    """The sample, or "Error: " and the cause."""
    encoder = load_encoder(ScanConfig(tokenizer=tokenizer, **settings))
    samples, errors = encoder.encode([row])
    if errors:
        return f"Error: {errors[0].problem}"
    return next(_each(samples, encoder._tokenizer.decode))


def show_file(corpus, **settings):
    """Each sample. Without a tokenizer, a token is shown as its id and a space."""

    def decode(ids):
        return "".join(f"{token} " for token in ids)

    if "tokenizer" in settings:
        decode = load_encoder(ScanConfig(**settings))._tokenizer.decode
    return [text for batch in read_batches(corpus, **settings) for text in _each(batch, decode)]


def targets(text):
    assert not text.startswith("Error: "), text
    return re.findall("⟦(.*?)⟧", text, re.DOTALL)
