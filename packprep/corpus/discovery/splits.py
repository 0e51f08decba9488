"""Tell by their names which files hold the splits that are not for training."""

import logging
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from packprep.errors import CorpusError

TRAIN = "train"

_SPLITS = {
    TRAIN: "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|devtest|eval|evaluation|hold ?out|held ?out",
}
# Of letters. "test" is a word of test_0.jsonl and of myTest.jsonl, and not of latest.jsonl.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_log = logging.getLogger("packprep")


def splits_of(names: Sequence[str]) -> tuple[str, ...]:
    """Those that the names of a file and of its folders speak of."""
    return _splits_in(" ".join(_WORD.findall("/".join(names))).lower())


@lru_cache(maxsize=1024)  # most files' names differ only in their numbers
def _splits_in(words: str) -> tuple[str, ...]:
    patterns = ((split, rf"\b({known})(s|set|split|data)?\b") for split, known in _SPLITS.items())
    return tuple(split for split, pattern in patterns if re.search(pattern, words))


def refuse_mixed_splits(given: object, depth: int, files: Sequence[Path]) -> None:
    """`files` are what one folder or glob holds. Their paths share the first `depth` parts."""
    examples: dict[tuple[str, ...], str] = {}
    for file in files:
        names = file.parts[depth:]
        examples.setdefault(splits_of(names), "/".join(names))
    if len(examples) > 1 and any(map(_is_held_out, examples)):
        order = sorted(examples, key=lambda splits: (_is_held_out(splits), splits))
        listed = ", ".join(f"{('unnamed', *key)[-1]} ({examples[key]})" for key in order)
        raise CorpusError(
            f"{given}: by its files' names it holds the splits {listed}, and all would be trained "
            "on. Pass only the files to train on. To read several splits, give each a path or a "
            "glob of its own."
        )


def _is_held_out(splits: tuple[str, ...]) -> bool:
    return splits not in ((), (TRAIN,))


def warn_of_named_splits(files: Sequence[Path]) -> None:
    """A shell expands data/*.jsonl into paths that the user never saw."""
    splits = {file: splits_of([file.name]) for file in files}
    held_out = [file for file in files if _is_held_out(splits[file])]
    if held_out and (TRAIN,) in splits.values():
        _log.warning(
            f"{held_out[0]} is trained on, although by its name it is not for training. If that "
            "is not meant, leave it out."
        )
