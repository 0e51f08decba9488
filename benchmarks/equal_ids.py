"""Compare the fast engine's ids with those of `tokenizers`. Exits 1 if any differ.

Real tokenizers get mixed text: code, with words of other scripts, emoji, combining marks, runs of
spaces and special tokens strewn in. Then each kind of pre-tokenizer gets every character of Unicode
beside letters, digits, marks and spaces, with a vocabulary in which every cut between words shows.
"""

import argparse
import random
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from texts import documents
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from packprep.corpus.text.fast.engine import FastEngine
from packprep.corpus.text.fast.kinds import SPLITS
from packprep.corpus.text.tokenizer import load_tokenizer

TOKENIZERS = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-70m"
# Chinese, kana, Hangul, Arabic, Cyrillic, Thai, emoji and combining marks.
SCRIPTS = [
    *((0x4E00, 0x9FA5), (0x4E00, 0x4FFF), (0x3041, 0x30FF), (0xAC00, 0xD7A3), (0x0621, 0x0669)),
    *((0x0621, 0x064A), (0x0410, 0x044F), (0x0E01, 0x0E4E), (0x1F300, 0x1F64F), (0x0300, 0x036F)),
]
SPACES = " ", "\t", "\n", "\r\n", "\xa0", "\u3000"
PLANES = range(0xD800), range(0xE000, 0x34000), range(0xE0000, 0xE0200)  # all that Unicode uses
BESIDE = "aB1.' \n"
BATCH = 1000


def mixed_texts(megabytes: float, specials: list[str]) -> Iterator[str]:
    rng = random.Random(0)
    size = 0
    for document in documents(megabytes, 2000):
        lines = document.splitlines(keepends=True)
        for _ in range(len(lines) // 2):
            letters = range(*rng.choice(SCRIPTS))
            word = "".join(map(chr, rng.choices(letters, k=rng.randint(1, 12))))
            special = rng.choice(specials) if rng.random() < 0.1 else ""
            lines.insert(rng.randrange(len(lines)), word + rng.choice(SPACES) * rng.randrange(6))
            lines.insert(rng.randrange(len(lines)), special)
        yield "".join(lines)
        size += len("".join(lines).encode())
        if size >= megabytes * 1e6:
            return


def every_character() -> Iterator[str]:
    for plane in PLANES:
        for letter in map(chr, plane):
            yield letter + letter.join(["", *BESIDE, ""]) + f"a'{letter}a"


def showing_cuts(patterns: tuple[str, ...]) -> Tokenizer:
    """Each of `BESIDE` merges with any other byte, so that a cut between the two shows."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    beside = in_bytes.pre_tokenize_str(BESIDE)[0][0]
    others = [letter for letter in alphabet if letter not in beside]
    merges = [pair for a in beside for b in others for pair in ((a, b), (b, a))]
    tokens = alphabet + ["".join(pair) for pair in merges]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    splits: list[Any] = [pre_tokenizers.Split(Regex(one), "isolated") for one in patterns]
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if splits:
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, in_bytes])
    return backend


def compare(name: str, backend: Tokenizer, texts: Iterable[str]) -> bool:
    engine = FastEngine(backend)
    size = left = 0
    differing = []
    texts = iter(texts)
    while True:
        batch = list(islice(texts, BATCH))
        if not batch:
            break
        found = engine.encode(batch, [[]] * len(batch))
        expected = backend.encode_batch_fast(batch, add_special_tokens=False)
        for text, own, other in zip(batch, found, expected, strict=True):
            size += len(text.encode())
            if own is None:
                left += len(text.encode())
            elif not np.array_equal(own.ids, other.ids):
                differing.append(text)
    shown = [ascii(text[:30]) for text in differing[:3]]
    print(f"{name:40} {size / 1e6:5.1f} MB, {left / size:.1%} left to the reference, ", end="")
    print(f"{len(differing)} texts differ", *shown, flush=True)
    return not differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizers", nargs="*", default=TOKENIZERS)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--kinds", nargs="*", default=list(SPLITS))
    arguments = parser.parse_args()
    holds = True
    for name in arguments.tokenizers if arguments.megabytes else ():
        tokenizer = load_tokenizer(name, trust_remote_code=False)
        texts = mixed_texts(arguments.megabytes, sorted(tokenizer.specials))
        holds &= compare(name, tokenizer.loaded.backend_tokenizer, texts)
    for kind in arguments.kinds:
        holds &= compare(f"every character, {kind}", showing_cuts(SPLITS[kind]), every_character())
    sys.exit(not holds)


if __name__ == "__main__":
    main()
