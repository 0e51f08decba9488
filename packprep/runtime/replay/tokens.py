"""Where pieces' tokens come from: the plan, or the trainer's own dataset.

Both give *values*: an int32 array with a column for each token, piece after piece. Its rows are
the token, its label, and the float32 bits of each kept column at that label, or 0 without one.
Where the plan's loss has weights, they are one more such row.
"""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any, Protocol

import numpy as np
import torch

from packprep.corpus.samples import IGNORE, KEPT, TOKENS, RawRows, Samples, choose_columns, clean
from packprep.errors import CorpusError, RowError
from packprep.plan.stored import Plan, StoredStep
from packprep.ragged import bounds_of, ranges
from packprep.runtime.replay.slots import packs_of
from packprep.settings.config import PlanConfig

TOKEN, LABEL, EXTRAS = range(3)


class Dataset(Protocol):
    def __getitem__(self, index: int, /) -> Any: ...


def no_values(plan: Plan, tokens: int) -> np.ndarray:
    return np.zeros((_row_count(plan), tokens), np.int32)


def _row_count(plan: Plan) -> int:
    return EXTRAS + len(plan.manifest.settings.keep_columns) + plan.manifest.is_weighted


def _weigh(plan: Plan, step: StoredStep, pieces: np.ndarray, values: np.ndarray) -> None:
    """Multiply the rows' own weights, or the mask, by these pieces' weights."""
    weights = values[-1].view(np.float32)
    if plan.manifest.is_weighted and not plan.manifest.has_row_weights:
        weights[:] = values[LABEL] != IGNORE
    if step.piece_weights is not None:
        weights *= np.repeat(step.piece_weights[pieces], step.schedule.lengths[pieces])


def values_from_plan(plan: Plan, step: StoredStep, pieces: np.ndarray) -> np.ndarray:
    """Whole packs are read, because only those have a checksum."""
    schedule = step.schedule
    packs = np.unique(packs_of(pieces, schedule))
    if not len(packs):
        return no_values(plan, 0)
    stored = plan.read_packs(step, packs)
    read = ranges(schedule.bounds[packs], np.diff(schedule.bounds)[packs])
    starts = bounds_of(schedule.lengths[read])
    lasts = starts[1:] - 1
    no_target = ~stored.loss_mask
    values = np.empty((_row_count(plan), starts[-1]), np.int32)
    values[TOKEN] = stored.input_ids
    _shift(values[TOKEN], lasts, stored.last_labels, values[LABEL])
    np.copyto(values[LABEL], IGNORE, where=no_target)
    if stored.extras is not None and stored.last_extras is not None:
        extras = values[EXTRAS : EXTRAS + len(stored.extras)]
        _shift(stored.extras, lasts, stored.last_extras, extras.view(np.float32))
        np.copyto(extras, 0, where=no_target)
    _weigh(plan, step, read, values)
    if np.array_equal(read, pieces):
        return values
    wanted = ranges(starts[np.searchsorted(read, pieces)], schedule.lengths[pieces])
    return values.take(wanted, axis=1)


def _shift(given: np.ndarray, lasts: np.ndarray, following: np.ndarray, out: np.ndarray) -> None:
    """Give each slot the next token's value, which for a piece's last slot is `following`."""
    out[..., :-1] = given[..., 1:]
    out[..., lasts] = following


def values_from_samples(
    samples: Dataset, plan: Plan, step: StoredStep, pieces: np.ndarray
) -> np.ndarray:
    """The samples' lengths and targets are checked against the plan's."""
    schedule = step.schedule
    config = plan.manifest.settings
    starts = bounds_of(schedule.lengths[pieces])
    values = no_values(plan, starts[-1])
    values[LABEL] = IGNORE
    sample_at = cache(partial(_load, samples, config))  # a split sample's pieces may share a step
    for piece, start in zip(pieces.tolist(), starts.tolist(), strict=False):
        number = int(schedule.sample_ids[piece])
        first = int(schedule.sample_offsets[piece])
        length = int(schedule.lengths[piece])
        sample = sample_at(number)
        found = len(sample.tokens)
        may_go_on = config.overlong in ("split", "truncate") and length == config.longest_piece
        may_go_on |= config.after is not None  # an earlier plan may have had the rest
        if found < first + length or (found > first + length and not may_go_on):
            planned = f"{'at least ' * may_go_on}{first + length:,}"
            raise _differs(number, f"it has {found:,} tokens, and the plan has {planned}")
        values[TOKEN, start : start + length] = sample.tokens[first : first + length]
        following = slice(first + 1, first + length + 1)
        labels = sample.tokens[following]
        if sample.is_target is not None:
            labels = np.where(sample.is_target[following], labels, IGNORE)
        labelled = slice(start, start + len(labels))  # a sample's last slot has no label
        values[LABEL, labelled] = labels
        for row, name in enumerate(config.keep_columns, EXTRAS):
            bits = sample.extras[name][following].view(np.int32)
            values[row, labelled] = np.where(labels != IGNORE, bits, 0)
    if plan.manifest.stores_tokens and len(pieces):
        wrong = step.loss_mask(pieces) != (values[LABEL] != IGNORE)
        if wrong.any():
            piece = pieces[np.searchsorted(starts, wrong.argmax(), side="right") - 1]
            raise _differs(schedule.sample_ids[piece], "its targets are not the planned ones")
    _weigh(plan, step, pieces, values)
    return values


def _differs(sample: object, problem: str) -> CorpusError:
    return CorpusError(
        f"samples[{sample}]: {problem}. Pass the dataset that the plan was made from, in the same "
        "order and with the same masks, or make the plan again."
    )


def _load(samples: Dataset, config: PlanConfig, number: int) -> Samples:
    """By the rules that the scan applies to a corpus's row."""
    place = f"samples[{number}]"
    try:
        sample = samples[number]
    except Exception as error:
        raise CorpusError(f"{place} cannot be loaded: {type(error).__name__}: {error}") from error
    if isinstance(sample, Mapping):
        names = choose_columns([name for name in sample if isinstance(name, str)], config, place)
        values = {role: sample[name] for role, name in names.items() if sample[name] is not None}
    else:
        values = {TOKENS: sample}
    for name in config.keep_columns:
        if KEPT + name not in values:
            raise _differs(number, f"it has no {name!r}, which the plan keeps")
    columns = {role: _column(value, role, place) for role, value in values.items()}
    count = len(columns.setdefault(TOKENS, np.empty(0, np.int32)))
    for role, column in columns.items():
        if len(column) != count:
            raise _differs(number, f"its {role} has {len(column):,} values for {count:,} tokens")
    try:
        return clean(RawRows(columns, np.array([0, count])), config.append_eos)
    except RowError as error:
        raise CorpusError(f"{place}: {error.problem}") from None


def _column(value: Any, role: str, place: str) -> np.ndarray:
    try:
        column = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
    except (TypeError, ValueError):
        column = np.asarray(None)
    if column.ndim == 2 and len(column) == 1:  # as a tokenizer returns tensors
        column = column[0]
    if column.ndim != 1 or column.dtype.kind not in "biuf":
        raise CorpusError(
            f"{place}: its {role} is not a flat list of numbers. A sample is its token ids, or a "
            "mapping with input_ids and any masks."
        )
    return column
