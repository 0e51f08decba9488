"""The other columns of a row of token ids. Each is honoured, refused, or listed as not used."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import numpy as np

from packprep.corpus.keys import Meaning, Place, ignored_keys, key_of, keys, or_ignore
from packprep.corpus.reading import Reading
from packprep.corpus.samples import (
    IGNORE,
    KEPT,
    MASKS,
    OTHER_MASK,
    TOKENS,
    WEIGHT,
    RawRows,
    emptied,
    mask_prefix,
)
from packprep.corpus.text.cells import BadRow
from packprep.corpus.text.marks import (
    filled,
    preference_fault,
    refuse_unsupported,
    refuse_verdict,
    take_switch,
    take_weight,
)
from packprep.ragged import bounds_of, row_sums
from packprep.settings.scan_config import ScanConfig

# Tokenizers write these, and all zeros is what they hold for a plain text.
_USUALLY_ZERO = "token_type_ids", "mm_token_type_ids", "special_tokens_mask"


class Use(Enum):
    MASK = auto()  # one under another name
    VALUE = auto()  # a key of the table, which is looked at row by row
    LIST = auto()  # unknown numbers, which must not look like a mask
    NONE = auto()


class SideColumns:
    """Of one file. `chosen` are the columns that it is read for, by role."""

    def __init__(
        self, chosen: Mapping[str, str], names: Iterable[str], settings: ScanConfig
    ) -> None:
        self._tokens = key_of(chosen[TOKENS])
        self._chosen = set(map(key_of, chosen.values()))
        self._ignored = ignored_keys(settings.ignore_keys)
        others = set(map(key_of, names)) - self._chosen
        # Beside chosen_input_ids, rejected_labels belongs to rejected_input_ids.
        self._other_prefixes = tuple(mask_prefix(n) for n in others if n.endswith("_" + TOKENS))
        # A plain input_ids that is not the chosen column has the masks with plain names.
        self._has_rival = TOKENS in others - self._ignored
        masks = set(keys(Place.IDS, Meaning.MASK)) - set(keys(Place.IDS, Meaning.SWITCH))
        present = {*chosen, *self._chosen, *others} - self._ignored
        self._has_mask = not present.isdisjoint({*MASKS, "labels", *masks})
        self._is_half_of_pair = self._tokens in keys(Place.IDS, Meaning.PREFERENCE)

    def use_of(self, name: str, is_list: bool) -> Use:
        """`is_list` says that the column holds lists of numbers."""
        key = key_of(name)
        if key in self._chosen or key in self._ignored:
            return Use.NONE
        if key in keys(Place.IDS, Meaning.PREFERENCE):
            return Use.NONE if self._is_half_of_pair else Use.VALUE
        if key in keys(Place.IDS, Meaning.PROMPT_LENGTH) and self._has_mask:
            return Use.NONE
        if key == "prompts" and not is_list:  # the text that the ids were made from
            return Use.NONE
        is_switch = key in keys(Place.IDS, Meaning.SWITCH) + keys(Place.IDS, Meaning.VERDICT)
        is_mask = key in keys(Place.IDS, Meaning.MASK)
        if key in keys(Place.IDS) and not (is_list and (is_switch or is_mask)):
            return Use.VALUE
        prefix = mask_prefix(self._tokens)
        has_prefix = bool(prefix) and key.startswith(prefix)
        if not is_list or (key.startswith(self._other_prefixes) and not has_prefix):
            return Use.NONE
        if self._has_rival and prefix and not has_prefix:
            return Use.NONE
        return Use.MASK if is_mask and not self._has_rival else Use.LIST

    def masks(self, lists: Iterable[str]) -> dict[str, str]:
        """Those of these lists that are masks, by role."""
        return {OTHER_MASK + name: name for name in lists if self.use_of(name, True) is Use.MASK}

    def reading(self, names: Collection[str], lists: Collection[str]) -> Reading:
        """Which of these columns were used, unused or ignored, for the summary."""
        reading = Reading()
        for name in names:
            use = self.use_of(name, name in lists)
            is_switch = use is Use.VALUE and key_of(name) in keys(Place.IDS, Meaning.SWITCH)
            if key_of(name) in self._ignored:
                reading.ignored.add(key_of(name))
            elif key_of(name) in self._chosen or use is Use.MASK or is_switch:
                reading.used.add(name)
            else:
                reading.unused.add(name)
        return reading


def row_weight(values: Mapping[str, Any], tokens: np.ndarray) -> float:
    """0 if it is off. `values` are its columns of `Use.VALUE`. Raises for one that has no place."""
    fields = {key_of(name): value for name, value in values.items()}
    refuse_unsupported(fields, Place.IDS, "the row")
    refuse_verdict(fields, Place.IDS, may_be_class=True)
    preferences = filled(fields, Place.IDS, Meaning.PREFERENCE)
    if preferences:
        raise BadRow(preference_fault(preferences))
    for name in filled(fields, Place.IDS, Meaning.LOOSE_PROMPT):
        prompt = fields[name]
        if not isinstance(prompt, list) or tokens[: len(prompt)].tolist() != prompt:
            raise BadRow(
                f"its token ids do not begin with its {name!r}, so the answer would be learned "
                f"without its prompt. Join the two, and add a loss_mask. {or_ignore(name)}"
            )
    for name in filled(fields, Place.IDS, Meaning.PROMPT_LENGTH):
        raise BadRow(
            f"it has {name!r} and no mask, so its prompt would be learned too. Add a loss_mask. "
            + or_ignore(name)
        )
    weight = take_weight(fields, Place.IDS, "the row")
    is_on = take_switch(fields, Place.IDS, "the row")
    for name in filled(fields, Place.IDS, Meaning.MASK):
        raise BadRow(f"its {name!r} is not a list with one number per token. {or_ignore(name)}")
    return 0.0 if is_on is False else weight


def unread_masks(
    name: str, values: np.ndarray, sizes: np.ndarray, token_counts: np.ndarray
) -> dict[int, str]:
    """The rows in which a column of `Use.LIST` looks like a mask or like labels."""
    suspect = (sizes == token_counts) & (sizes > 1)
    if not suspect.any():
        return {}
    bounds = bounds_of(sizes)
    zeros = row_sums(values == 0, bounds)
    ones = row_sums(values == 1, bounds)
    is_mask = (zeros + ones == sizes) & (zeros > 0)
    if key_of(name) in _USUALLY_ZERO:
        is_mask &= ones > 0
    has_no_label = row_sums(values.astype(np.float32, copy=False) == IGNORE, bounds) > 0
    problem = (
        f"{name[:40]!r} looks like a mask, with a value for each token, and its sense is not "
        "known. If 1 marks a target, rename it to loss_mask, and if -100 marks none, to labels. "
        + or_ignore(name[:40])
    )
    return dict.fromkeys(np.flatnonzero(suspect & (is_mask | has_no_label)).tolist(), problem)


def with_verdicts(raw: RawRows, faults: dict[int, str], weights: np.ndarray) -> RawRows:
    """Empty the rows that have these faults, mask those of weight 0, and weigh the others."""
    sizes = np.diff(raw.bounds)
    columns = dict(raw.columns)
    if not weights.all():
        columns[OTHER_MASK] = np.repeat(weights > 0, sizes)
    weights = np.where(weights > 0, weights, 1).astype(np.float32)
    if (weights[sizes > 0] != 1).any():
        columns[KEPT + WEIGHT] = np.repeat(weights, sizes)
    if faults:
        columns = {role: emptied(flat, sizes, faults) for role, flat in columns.items()}
        sizes[list(faults)] = 0
    return replace(raw, columns=columns, bounds=bounds_of(sizes), faults=faults | raw.faults)
