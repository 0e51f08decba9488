"""Bundles as a caller of `make_schedule` has them: each a list of lengths, or of token ids."""

from collections.abc import Sized
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from packprep.bundles.fitting import Fitted, check_plannable, fit
from packprep.bundles.sharing import Slots, share_prefixes
from packprep.bundles.table import Table
from packprep.errors import ConfigError, CorpusError, RowError
from packprep.ragged import bounds_of
from packprep.schedule import check_range
from packprep.settings.run import Run

_FORMS = "Give every bundle as a list of its branches' lengths, or of their token ids."


def are_bundles(samples: Any) -> bool:
    if isinstance(samples, list | tuple):
        return bool(samples) and _is_list(samples[0])
    return np.ndim(samples) > 1


class Given(NamedTuple):
    bounds: np.ndarray  # where each bundle's branches start, and then their number
    lengths: np.ndarray
    tokens: np.ndarray | None


def read_given(bundles: Any) -> Given:
    bounds, branches = _flatten(bundles)
    has_tokens = len(branches) > 0 and _is_list(branches[0])
    try:
        lengths = np.array(list(map(len, branches))) if has_tokens else np.asarray(branches)
        tokens = np.concatenate(list(filter(len, branches))) if has_tokens else lengths
    except (TypeError, ValueError):
        raise CorpusError(f"The bundles differ in their form, or are empty. {_FORMS}") from None
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or not lengths.any():
        raise CorpusError(f"The bundles must hold whole numbers, and some tokens. {_FORMS}")
    return Given(bounds, np.ascontiguousarray(lengths, np.int64), tokens if has_tokens else None)


def fit_given(given: Given, run: Run) -> Fitted:
    bounds, lengths, tokens = given
    owners = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    try:
        check_range(lengths)
    except RowError as error:
        raise RowError(owners[error.row], error.problem) from None
    if not lengths.all():
        raise RowError(owners[lengths.argmin()], "a branch is empty. Remove it from the bundle.")
    table = Table.of(owners, lengths, {})
    check_plannable(table, run)
    if run.config.share_prefixes:
        if tokens is None:
            raise ConfigError("share_prefixes needs each branch's token ids, not its length.")
        table, _ = share_prefixes(table, Slots(tokens, np.zeros(len(tokens), np.float32)))
    return fit(table, len(bounds) - 1, run)


def _flatten(bundles: Any) -> tuple[np.ndarray, Any]:
    """The bundles' bounds, and the branches."""
    if not isinstance(bundles, list | tuple):
        array = np.asarray(bundles)
        bounds = np.arange(len(array) + 1) * array.shape[1]
        return bounds, array.reshape(bounds[-1], *array.shape[2:])
    try:
        counts = np.fromiter(map(len, bundles), np.int64, len(bundles))
    except TypeError:
        raise CorpusError(f"Only some of the samples are lists. {_FORMS}") from None
    return bounds_of(counts), list(chain.from_iterable(bundles))


def _is_list(value: Any) -> bool:
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0
