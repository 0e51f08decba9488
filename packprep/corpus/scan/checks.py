"""Refuse a corpus that does not suit the plan or the model, and warn of one that looks misread."""

import logging
import os
from contextlib import suppress

import numpy as np

from packprep.corpus.inputs import Input
from packprep.corpus.keys import Meaning, Place, ignored_keys, key_of, keys
from packprep.corpus.reading import IDS, PLAIN
from packprep.corpus.scan.one_file import may_be_mapped, no_random_access
from packprep.corpus.scan.prepare import PreparedScan
from packprep.corpus.scan.whole import Corpus
from packprep.corpus.text.rows import CHATS
from packprep.corpus.text.tokenizer import load_tokenizer
from packprep.corpus.vocabulary import (
    Needs,
    Vocabulary,
    context_warnings,
    tokenizer_conflicts,
    vocabulary_conflicts,
)
from packprep.costs.model_cost import ModelCost
from packprep.errors import ConfigError, CorpusError
from packprep.settings.config import PlanConfig
from packprep.wording import counted

FEW_TARGETS = 0.01  # of the tokens. Even short answers to long documents seldom have fewer

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model"
_log = logging.getLogger("packprep")


def check_sources(prepared: PreparedScan[PlanConfig]) -> None:
    """This needs no sample, so it comes before the scan."""
    weights = prepared.config.weights
    if weights and len(weights) != len(prepared.names):
        raise ConfigError(
            f"--weights has {counted(len(weights), 'number')} for "
            f"{counted(len(prepared.names), 'source')}. Give one for each path of the corpus, and "
            "quote a glob to keep it one source."
        )
    if prepared.config.index_only:
        for given in prepared.inputs:
            if not isinstance(given, Input):
                continue
            # Every rank would have to read all of a flat array, to find its samples.
            if given.format == "flat" or not may_be_mapped(given, prepared.encoder):
                raise no_random_access(given)


def check_tokenizer(prepared: PreparedScan[PlanConfig]) -> None:
    """Against that of --model. This too comes before the scan."""
    model = prepared.config.model
    home = model.limits.home if isinstance(model, ModelCost) else None
    if home is None or prepared.vocabulary is None or home == prepared.tokenizer:
        return
    needs = Needs(vocabulary=prepared.vocabulary, tokenizer=prepared.tokenizer)
    for conflict in tokenizer_conflicts(needs, _vocabulary_at(home)):
        raise ConfigError(
            f"--model {home}: {conflict} To take only its costs, give --model its config.json."
        )


def _vocabulary_at(home: str) -> Vocabulary | None:
    """None if the model comes without a tokenizer that loads."""
    if os.path.isdir(home) and not set(os.listdir(home)).intersection(_TOKENIZER_FILES):
        return None
    with suppress(ConfigError):
        return dict(load_tokenizer(home, trust_remote_code=False).loaded.get_vocab())
    _log.warning(f"--model {home}: its tokenizer cannot be loaded, so it is not checked.")
    return None


def longest_piece(corpus: Corpus, config: PlanConfig) -> int:
    """Of a bundle, what counts is the longest branch."""
    if corpus.fitted:
        return int(corpus.fitted.table.lengths.max())
    lengths = corpus.lengths
    if config.overlong == "drop":
        return int(lengths.max(initial=0, where=lengths <= config.longest_piece))
    return min(int(lengths.max()), config.longest_piece)


def check_samples(corpus: Corpus, config: PlanConfig) -> None:
    """They must suit --model, and have something to learn."""
    if isinstance(config.model, ModelCost):
        limits = config.model.limits
        longest = longest_piece(corpus, config)
        needs = Needs(largest_token=corpus.largest_token, longest_piece=longest)
        for conflict in vocabulary_conflicts(needs, limits.vocab_size):
            raise ConfigError(
                f"--model: {conflict} Then give --model a config with that vocab_size."
            )
        for warning in context_warnings(needs, limits.context):
            _log.warning(warning)
    if corpus.tokens and not corpus.tally["targets"]:
        raise _no_targets(corpus, "the corpus has no target", "Check its masks and its marks.")


def check_planned_targets(corpus: Corpus, targets: int, lost_tokens: int) -> None:
    """The corpus has targets, but the plan may hold none of them."""
    if targets:
        return
    if not lost_tokens:
        raise _no_targets(corpus, "the run draws no target", "Extend it.")
    cause = f"--overlong {corpus.prepared.config.overlong} leaves no target"
    raise _no_targets(corpus, cause, "Raise --seq-len, or pass --overlong split.")


def _no_targets(corpus: Corpus, cause: str, remedy: str) -> CorpusError:
    first, *others = corpus.prepared.names
    more = f" and {len(others)} more" if others else ""
    return CorpusError(f"{first}{more}: {cause}, so nothing would be learned. {remedy}")


def warn_of_doubts(corpus: Corpus, lost_tokens: int = 0, lost_targets: int = 0) -> None:
    """It was read without a fault, but likely not as its owner meant. --overlong loses tokens."""
    reading = corpus.reading
    settings = corpus.prepared.config
    tokens = corpus.token_count - lost_tokens
    targets = corpus.tally["targets"] - lost_targets
    if targets < FEW_TARGETS * tokens:
        _log.warning(
            f"Almost nothing is a target: {targets:,} of {counted(tokens, 'token')}. Check the "
            "masks and the marks with `packprep show`."
        )
    if reading.whole_chats:
        cause = "--targets all" if settings.targets == "all" else "the marks on its turns"
        _log.warning(
            f"Everything is a target in {counted(reading.whole_chats, 'chat')}, the user's words "
            f"too, because of {cause}. Check that this is meant."
        )
    unused = set(map(key_of, reading.unused))
    most_targets = tokens - np.count_nonzero(corpus.stored_lengths)  # a first token is never one
    if targets == most_targets and reading.kinds.keys() <= {IDS, PLAIN}:
        for name in sorted(unused.intersection(CHATS)):
            _log.warning(
                f"Every token is a target, although the column {name!r} shows that these are "
                f"chats. To learn only the answers, pass --tokenizer and --column {name}."
            )
    for name in sorted(unused.intersection(keys(Place.IDS, Meaning.SWITCH))):
        _log.warning(
            f"The column {name!r} does not weigh the loss. To hand it to the trainer, pass "
            f"--keep-column {name}."
        )
    for name in sorted(ignored_keys(settings.ignore_keys) - reading.ignored):
        _log.warning(
            f"--ignore-key {name} had no effect, as no row has that key. Check its spelling."
        )
