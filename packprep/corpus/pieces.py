"""The tokens of some pieces, and how to join, choose and cut them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from packprep.corpus.samples import IGNORE
from packprep.ragged import bounds_of
from packprep.storage.values import take


@dataclass(frozen=True)
class PieceTokens:
    """The token columns of a plan, flat, for some pieces."""

    input_ids: np.ndarray
    loss_mask: np.ndarray
    last_labels: np.ndarray
    # A row for each kept column: its value at each token, and at each piece's last label.
    extras: np.ndarray | None = None
    last_extras: np.ndarray | None = None


def with_columns(tokens: PieceTokens, count: int) -> PieceTokens:
    """If it lacks the last of so many kept columns, that is the weights, and they are all 1."""
    if count == (0 if tokens.extras is None else len(tokens.extras)):
        return tokens
    extras = np.ones((count, len(tokens.input_ids)), np.float32)
    last_extras = np.empty((count, len(tokens.last_labels)), np.float32)
    last_extras[-1] = tokens.last_labels != IGNORE
    if tokens.extras is not None:
        extras[:-1] = tokens.extras
        last_extras[:-1] = tokens.last_extras
    return replace(tokens, extras=extras, last_extras=last_extras)


def join_tokens(parts: Sequence[PieceTokens]) -> PieceTokens:
    if len(parts) == 1:
        return parts[0]
    names = [name for name, value in vars(parts[0]).items() if value is not None]
    joined = {name: np.concatenate([getattr(p, name) for p in parts], axis=-1) for name in names}
    return PieceTokens(**joined)


def select_tokens(tokens: PieceTokens, lengths: np.ndarray, pieces: np.ndarray) -> PieceTokens:
    """Some of the pieces, which have these lengths, in any order."""
    starts = bounds_of(lengths)[pieces]
    sizes = lengths[pieces].astype(np.int64)
    ids = take(tokens.input_ids, starts, sizes)
    mask = take(tokens.loss_mask, starts, sizes)
    if tokens.extras is None or tokens.last_extras is None:
        return PieceTokens(ids, mask, tokens.last_labels[pieces])
    extras = np.stack([take(row, starts, sizes) for row in tokens.extras])
    return PieceTokens(ids, mask, tokens.last_labels[pieces], extras, tokens.last_extras[:, pieces])


def slice_tokens(tokens: PieceTokens, pieces: slice, slots: slice) -> PieceTokens:
    """A run of the pieces, which fill these slots."""
    columns = tokens.input_ids[slots], tokens.loss_mask[slots], tokens.last_labels[pieces]
    if tokens.extras is None or tokens.last_extras is None:
        return PieceTokens(*columns)
    return PieceTokens(*columns, tokens.extras[:, slots], tokens.last_extras[:, pieces])
