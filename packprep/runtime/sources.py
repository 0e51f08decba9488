"""Where pieces' tokens come from: the plan, or the trainer's own dataset.

Both give *rows*: one int32 pair of token and label for each token, piece after piece.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch

from packprep.config import PlanConfig
from packprep.errors import CorpusError, RowError
from packprep.ragged import bounds_of, ranges
from packprep.store.plan import Plan, StoredStep
from packprep.store.samples import IGNORE, TOKENS, RawRows, Samples, choose_columns, clean

TOKEN, LABEL = range(2)


class Dataset(Protocol):
    def __getitem__(self, index: int, /) -> Any: ...


def rows_from_plan(plan: Plan, step: StoredStep, pieces: np.ndarray) -> np.ndarray:
    """Whole packs are read, because only those have a checksum."""
    schedule = step.schedule
    packs = np.unique(np.searchsorted(schedule.bounds, pieces, side="right") - 1)
    if not len(packs):
        return np.empty((0, 2), np.int32)
    read = ranges(schedule.bounds[packs], np.diff(schedule.bounds)[packs])
    stored, starts = plan.read_packs(step, packs), bounds_of(schedule.lengths[read])
    rows = np.full((starts[-1], 2), IGNORE, np.int32)
    rows[:, TOKEN] = stored.input_ids
    np.copyto(rows[:-1, LABEL], stored.input_ids[1:], where=stored.loss_mask[:-1])
    rows[starts[1:] - 1, LABEL] = stored.last_labels
    if np.array_equal(read, pieces):
        return rows
    wanted = ranges(starts[np.searchsorted(read, pieces)], schedule.lengths[pieces])
    return rows.take(wanted, axis=0)


def rows_from_samples(
    samples: Dataset, plan: Plan, step: StoredStep, pieces: np.ndarray
) -> np.ndarray:
    schedule, config = step.schedule, plan.manifest.settings
    starts = bounds_of(schedule.lengths[pieces])
    rows = np.full((starts[-1], 2), IGNORE, np.int32)
    loaded: dict[int, Samples] = {}  # the pieces of a split sample may share a step
    for piece, start in zip(pieces.tolist(), starts.tolist(), strict=False):
        number, first = int(schedule.sample_ids[piece]), int(schedule.sample_offsets[piece])
        stop = first + int(schedule.lengths[piece])
        if number not in loaded:
            loaded[number] = _load(samples, number, config)
        tokens, is_target = loaded[number].tokens, loaded[number].is_target
        may_go_on = stop - first == config.longest_piece and config.overlong in (
            "split",
            "truncate",
        )
        if len(tokens) < stop or (len(tokens) > stop and not may_go_on):
            planned = f"{'at least ' * may_go_on}{stop:,}"
            raise differs(number, f"it has {len(tokens):,} tokens, and the plan has {planned}")
        own, labels = rows[start : start + stop - first], tokens[first + 1 : stop + 1]
        own[:, TOKEN] = tokens[first:stop]
        if is_target is not None:
            labels = np.where(is_target[first + 1 : stop + 1], labels, IGNORE)
        own[: len(labels), LABEL] = labels
    if plan.manifest.stores_tokens and len(pieces):
        wrong = step.loss_mask(pieces) != (rows[:, LABEL] != IGNORE)
        if wrong.any():
            piece = pieces[np.searchsorted(starts, wrong.argmax(), side="right") - 1]
            raise differs(schedule.sample_ids[piece], "its targets are not the planned ones")
    return rows


def differs(sample: object, problem: str) -> CorpusError:
    return CorpusError(
        f"samples[{sample}]: {problem}. Pass the dataset that the plan was made from, in the same "
        "order and with the same masks, or make the plan again."
    )


def _load(samples: Dataset, number: int, config: PlanConfig) -> Samples:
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
    columns = {role: _column(value, role, place) for role, value in values.items()}
    count = len(columns.setdefault(TOKENS, np.empty(0, np.int32)))
    for role, column in columns.items():
        if len(column) != count:
            raise differs(number, f"its {role} has {len(column):,} values for {count:,} tokens")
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
