"""Rows of token ids that are bundles: pairs, a prompt with its completion, or labelled rows.

Each *side* of such a row, such as its chosen answer, is read as a file of flat samples would be,
through a *view* that gives its columns their plain names. The sides are then joined.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from packprep.branches import LABEL
from packprep.corpus.bundling import NO_KEY, Bundling, Key, RowValues
from packprep.corpus.keys import VALUES, Meaning, Place, ignored_keys, key_of, keys
from packprep.corpus.reading import IDS, Reading
from packprep.corpus.samples import OPTIONAL, TOKENS, RawRows, Samples, clean_or_skip, join_samples
from packprep.corpus.text.branch_values import as_verdict, bundle_key, read_values
from packprep.corpus.text.cells import BadRow, is_absent, quoted
from packprep.errors import CorpusError
from packprep.ragged import bounds_of, ranges, row_sums
from packprep.settings.scan_config import ScanConfig, folded
from packprep.storage.values import take_rows

_PAIRS = ("chosen_input_ids", "rejected_input_ids"), ("chosen_ids", "rejected_ids")
_COMPLETIONS = "completion_ids", "completion_input_ids", "response_ids"
_PROMPTS = "prompt_ids", "prompt_input_ids"
_VERDICTS = keys(Place.IDS, Meaning.VERDICT)


@dataclass(frozen=True)
class Sides:
    """Of one file, by the keys of their ids. A lone answer under its plain name has none."""

    answers: tuple[str | None, ...]
    prompt: str | None
    verdict: str | None
    settings: ScanConfig

    @property
    def all(self) -> tuple[str | None, ...]:
        return (*self.answers, self.prompt) if self.prompt else self.answers

    def is_note(self, name: str) -> bool:
        """Whether the column says something of whole branches."""
        key = key_of(name)
        if key not in VALUES:
            return key == self.verdict or self.is_key(name)
        kept = map(key_of, self.settings.keep_columns)
        return self.is_key(name) or not (key in kept or _is_ignored(key, self.settings))

    def is_key(self, name: str) -> bool:
        return key_of(name) == key_of(self.settings.bundle_by or "")

    def view(self, names: Collection[str], side: str | None) -> dict[str, str]:
        """From the file's names to the plain ones, for the columns that this side has."""
        return _view(self, tuple(names), side)

    def settings_for(self, side: str | None) -> ScanConfig:
        kept = () if side and side == self.prompt else self.settings.keep_columns
        changes: dict[str, Any] = {"column": TOKENS} if side else {}
        return replace(self.settings, keep_columns=kept, bundle_by=None, **changes)


def find_sides(
    names: Sequence[str], switches: Collection[str], settings: ScanConfig
) -> Sides | None:
    """None for a file of flat samples. `switches` are its columns of true and false."""
    found = {key_of(name) for name in names if not _is_ignored(name, settings)}
    answers: tuple[str | None, ...] = (None,)
    prompt = next(filter(found.__contains__, _PROMPTS), None)
    if not settings.column:
        lone = [(key,) for key in _COMPLETIONS if prompt and found.isdisjoint((TOKENS, "tokens"))]
        answers = next((pair for pair in (*_PAIRS, *lone) if found.issuperset(pair)), answers)
    has_sides = answers[0] is not None
    # Beside plain ids, a label of 0 or 1 is more often a class.
    sure = {"kto_tag", "kto_label", *map(key_of, switches), *(_VERDICTS if has_sides else ())}
    verdict = next((key for key in _VERDICTS if key in found & sure), None)
    if not (has_sides or verdict or settings.bundle_by):
        return None
    return Sides(answers, prompt if has_sides else None, verdict, settings)


def require_key(sides: Sides, names: Collection[str], place: str) -> None:
    if sides.settings.bundle_by and not any(map(sides.is_key, names)):
        raise CorpusError(f"{place}: no column {sides.settings.bundle_by!r}. Correct --bundle-by.")


def _is_ignored(name: str, settings: ScanConfig) -> bool:
    return key_of(name) in ignored_keys(settings.ignore_keys)


def _prefix(side: str) -> str:
    return side.removesuffix("ids").removesuffix("input_")


@lru_cache(maxsize=1024)
def _view(sides: Sides, names: tuple[str, ...], side: str | None) -> dict[str, str]:
    names = tuple(name for name in names if not _is_ignored(name, sides.settings))
    if side is None:
        return {name: name for name in names if not sides.is_note(name)}
    prefixes = tuple(_prefix(one) for one in sides.all if one)
    is_prompt = side == sides.prompt
    own = {}
    common = {}
    for name in names:
        key = key_of(name)
        plain = key.removeprefix(_prefix(side))
        if key == side:
            own[name] = TOKENS
        elif is_prompt:
            if plain != key and plain in ("mask", "attention_mask"):
                own[name] = "attention_mask"
        elif sides.is_note(name):
            continue
        elif plain != key:
            own[name] = plain if len(sides.answers) > 1 or plain in OPTIONAL else name
        elif not key.startswith(prefixes):
            common[name] = name
    if TOKENS in map(folded, common):  # the masks with plain names are then that column's
        common = {name: name for name in common if folded(name) not in (TOKENS, *OPTIONAL)}
    taken = set(map(folded, own.values()))
    return {name: name for name in common if folded(name) not in taken} | own


@dataclass(frozen=True)
class BundleRows:
    """A batch whose sides are read."""

    sides: Sides
    raws: list[RawRows]  # in the order of `sides.all`
    notes: list[dict[str, Any] | str] | None  # by row, or its fault. None if the file has none
    names: Collection[str]  # of the columns that the batch has

    @property
    def lines(self) -> Sequence[int]:
        return self.raws[0].lines

    @property
    def faults(self) -> dict[int, str]:
        return {row: problem for raw in self.raws for row, problem in raw.faults.items()}


class _Notes(NamedTuple):
    values: list[RowValues]
    keys: list[Key]
    faults: dict[int, str]


def join_sides(rows: BundleRows) -> Samples:
    """Each answer of each row in turn, after its prompt."""
    sides = rows.sides
    cleaned = []
    faults: dict[int, str] = {}
    for side, raw in zip(sides.all, rows.raws, strict=True):
        is_prompt = side is not None and side == sides.prompt
        cleaned.append(clean_or_skip(raw, None if is_prompt else sides.settings.append_eos))
        for row, problem in cleaned[-1].skipped:
            faults.setdefault(row, f"in its {_prefix(side)[:-1]}, {problem}" if side else problem)
    count = len(sides.answers)
    sizes = np.column_stack([np.diff(one.bounds) for one in cleaned])
    is_filled = sizes.sum(axis=1) > 0
    for row in np.flatnonzero(is_filled & ~sizes[:, :count].all(axis=1)).tolist():
        faults.setdefault(row, "an answer has no tokens. Fill it in, or remove the row.")
    reading = _reading(rows)
    notes = _read_notes(rows, is_filled, reading.used)
    faults = notes.faults | faults
    sizes[list(faults)] = 0
    reading.kinds["pair of token ids" if count > 1 else IDS] = int(sizes.any(axis=1).sum())
    return replace(
        _joined(cleaned, sizes, sides),
        skipped=tuple(sorted(faults.items())),
        reading=reading,
        bundling=_bundling(len(sizes), count, notes, faults),
    )


def _reading(rows: BundleRows) -> Reading:
    settings = rows.sides.settings
    reading = Reading()
    for side, raw in zip(rows.sides.all, rows.raws, strict=True):
        used = raw.reading.used if raw.reading else set()
        reading.used |= {
            name for name, as_ in rows.sides.view(rows.names, side).items() if as_ in used
        }
    reading.ignored = {key_of(name) for name in rows.names if _is_ignored(name, settings)}
    reading.unused = {name for name in rows.names if not _is_ignored(name, settings)} - reading.used
    return reading


def _read_notes(rows: BundleRows, is_filled: np.ndarray, used: set[str]) -> _Notes:
    notes = _Notes([], [], {})
    for number, row in enumerate(rows.notes or ()):
        values: RowValues = {}
        key = NO_KEY
        try:
            if isinstance(row, str):
                raise BadRow(row)
            if is_filled[number]:
                values, key = _read_note(row, rows.sides, used)
        except BadRow as fault:
            notes.faults[number] = str(fault)
        notes.values.append(values)
        notes.keys.append(key)
    return notes


def _read_note(row: Mapping[str, Any], sides: Sides, used: set[str]) -> tuple[RowValues, Key]:
    count = len(sides.answers)
    columns = [name for name in row if key_of(name) in VALUES and not sides.is_key(name)]
    values = read_values(row, columns, count, count > 1, used)
    for name, value in row.items():
        if key_of(name) == sides.verdict and not is_absent(value):
            verdict = as_verdict(value)
            if verdict is None or count > 1:
                raise BadRow(
                    f"its {name!r} is {quoted(value)}. Give only a lone answer a label, of true or "
                    f"false, or pass --ignore-key {name}."
                )
            values[LABEL] = [verdict]
            used.add(name)
    if not sides.settings.bundle_by:
        return values, NO_KEY
    name = next(filter(sides.is_key, row), "")
    key = bundle_key(row.get(name), sides.settings.bundle_by)
    used.add(name)
    return values, key


def _bundling(rows: int, count: int, notes: _Notes, faults: dict[int, str]) -> Bundling:
    bundling = Bundling(np.full(rows, count, np.int32))
    if notes.keys:
        row_keys = [NO_KEY if row in faults else key for row, key in enumerate(notes.keys)]
        bundling = Bundling.of_rows([count] * rows, notes.values, row_keys)
    labels = {LABEL: np.tile(np.array([1, 0], np.float32), rows)} if count > 1 else {}
    return replace(bundling, values=bundling.values | labels)


def _joined(cleaned: list[Samples], sizes: np.ndarray, sides: Sides) -> Samples:
    """`sizes` is rows by sides, with zeros for a bad row."""
    count = len(sides.answers)
    if sides.prompt:
        prompt = cleaned[-1]
        cleaned = [*cleaned[:-1], replace(prompt, is_target=np.zeros(len(prompt.tokens), bool))]
    whole = join_samples(cleaned)
    starts = whole.bounds[:-1].reshape(len(cleaned), -1).T
    lengths = sizes[:, :count]
    if sides.prompt:  # each branch is two runs of tokens
        known = _repeated_prompts(whole.tokens, starts, sizes, sides)[:, None]
        starts = np.stack(np.broadcast_arrays(starts[:, -1:], starts[:, :count] + known), axis=2)
        sizes = np.stack(np.broadcast_arrays(sizes[:, -1:], lengths - known), axis=2)
        lengths = sizes.sum(axis=2)

    # Runs are equal or apart, so each is one stretch between these cuts.
    cuts = np.sort(np.append(starts, starts + sizes))
    stretches = np.searchsorted(cuts, starts[sizes > 0], side="right") - 1

    def in_order(values: np.ndarray) -> np.ndarray:
        return take_rows(values, cuts, stretches)

    return replace(
        whole,
        tokens=in_order(whole.tokens),
        is_target=None if whole.is_target is None else in_order(whole.is_target),
        bounds=bounds_of(lengths.ravel()),
        extras={name: in_order(values) for name, values in whole.extras.items()},
    )


def _repeated_prompts(
    tokens: np.ndarray, starts: np.ndarray, sizes: np.ndarray, sides: Sides
) -> np.ndarray:
    """By row, how many of each answer's tokens are its prompt: TRL has had both forms."""
    if sides.answers != _PAIRS[0]:
        return np.zeros(len(sizes), np.int64)
    known = sizes[:, -1] * (sizes[:, :-1] > sizes[:, -1:]).all(axis=1)
    prompts = tokens[ranges(starts[:, -1], known)]
    differs = np.any([tokens[ranges(start, known)] != prompts for start in starts.T[:-1]], axis=0)
    return known * (row_sums(differs, bounds_of(known)) == 0)
