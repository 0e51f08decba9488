"""The rules that turn a corpus's columns into tokens and targets. Scan and replay share them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from packprep.corpus.bundling import Bundling
from packprep.corpus.reading import Reading
from packprep.errors import CorpusError, NoSamples, RowError
from packprep.ragged import bounds_of, row_sums
from packprep.settings.scan_config import INT32_MAX, ScanConfig, folded

IGNORE = -100
TOKENS = "input_ids"
MASKS = ("loss_mask", "completion_mask", "assistant_masks")
OPTIONAL = ("labels", *MASKS, "attention_mask", "position_ids")
PACKED = ("seq_lengths", "seq_start_id", "cu_seqlens")
OTHER_MASK = "mask:"  # and its name: the role of a mask that only the scan reads
KEPT = "kept:"  # and its name: the role of a column from --keep-column
WEIGHT = "@weight"  # the last of the kept columns, wherever a row or a turn has a weight
MAX_TOKENS = 2**30  # of a sample
IF_LENGTHS = " If it holds only lengths, pass --lengths."

BLOCKS = "packprep_blocks"  # a keyword for attention: by piece, spans that see all of themselves
_CACHED = 2**15  # values that stay in the processor's cache between two passes
_EXACT = 2**24  # float32 holds every whole number up to this one


@dataclass(frozen=True)
class RawRows:
    """Rows as a file has them: flat columns of one length, keyed by their roles."""

    columns: dict[str, np.ndarray]
    bounds: np.ndarray
    faults: dict[int, str] = field(default_factory=dict)  # of rows that were left empty
    lines: Sequence[int] = ()  # where each row starts, in a file that has lines
    reading: Reading | None = None


@dataclass(frozen=True)
class Samples:
    tokens: np.ndarray  # int32
    is_target: np.ndarray | None  # by token, not yet shifted; None if all are
    bounds: np.ndarray
    padding_stripped: int = 0
    eos_appended: int = 0
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # float32 by token, by name
    skipped: tuple[tuple[int, str], ...] = ()  # bad rows, left empty: each with its place and cause
    reading: Reading | None = None
    has_other_mask: bool = False  # so the file, read in place, would give other targets or weights
    bundling: Bundling | None = None  # with it, `bounds` are those of the rows' branches
    images: Any = None  # with a processor, a table as in `corpus/images/table.py`

    @property
    def rows(self) -> int:
        return len(self.bundling.counts) if self.bundling else len(self.bounds) - 1

    def target_counts(self) -> np.ndarray:
        """Each sample's targets. Its first token is never one, as nothing predicts it."""
        lengths = np.diff(self.bounds)
        if self.is_target is None:
            return np.maximum(lengths - 1, 0)
        counts = row_sums(self.is_target, self.bounds)
        counts[lengths > 0] -= self.is_target[self.bounds[:-1][lengths > 0]]
        return counts


def join_samples(parts: Sequence[Samples]) -> Samples:
    """Where only some have a mask or weights, the others get ones."""
    if len(parts) == 1:
        return parts[0]

    def joined(columns: list[np.ndarray | None], kind: type) -> np.ndarray:
        pairs = zip(columns, parts, strict=True)
        return np.concatenate([np.ones(len(p.tokens), kind) if c is None else c for c, p in pairs])

    masks = [part.is_target for part in parts]
    names = max((list(part.extras) for part in parts), key=len)
    return Samples(
        tokens=np.concatenate([part.tokens for part in parts]),
        is_target=None if all(mask is None for mask in masks) else joined(masks, bool),
        bounds=bounds_of(np.concatenate([np.diff(part.bounds) for part in parts])),
        padding_stripped=sum(part.padding_stripped for part in parts),
        eos_appended=sum(part.eos_appended for part in parts),
        extras={n: joined([part.extras.get(n) for part in parts], np.float32) for n in names},
        has_other_mask=any(part.has_other_mask for part in parts),
    )


class _BadRows(Exception):
    """Every row that fails one check, so that skipping takes a pass for a check, not for a row."""

    def __init__(self, faults: dict[int, str]) -> None:
        self.faults = faults


def choose_columns(names: Sequence[str], settings: ScanConfig, place: str) -> dict[str, str]:
    """The file's name for the tokens, for each of `OPTIONAL` that it has, and for kept columns."""
    column = settings.column
    if settings.ignore_keys:
        names = [name for name in names if folded(name) not in settings.ignored]

    def find(wanted: str) -> str | None:
        matches = [name for name in names if folded(name) == folded(wanted)]
        if len(matches) > 1 and matches.count(wanted) != 1:
            raise CorpusError(f"{place}: several columns are named {wanted!r}. Keep one of them.")
        return wanted if wanted in matches else next(iter(matches), None)

    tokens = find(column) if column else find(TOKENS) or find("tokens")
    if tokens is None:
        wanted = repr(column) if column else "'input_ids' or 'tokens'"
        has = ", ".join(repr(name[:40]) for name in names[:12]) or "none"
        has_lengths = any(name.isdigit() or folded(name).startswith("length") for name in names)
        raise NoSamples(
            f"{place}: no column {wanted} (it has {has}). Pass --tokenizer for text or chat, or "
            f"name the column of token ids with --column.{IF_LENGTHS if has_lengths else ''}"
        )
    packed = next(filter(None, map(find, PACKED)), None)
    if packed:
        raise CorpusError(
            f"{place}: its column {packed!r} shows that each row is already a pack, whose samples "
            "would attend to each other. Pass the corpus with one sample in each row."
        )
    # Beside another `input_ids`, plain masks are that column's: chosen_input_ids has its own.
    prefix = mask_prefix(tokens)
    has_rival = find(TOKENS) not in (None, tokens)
    plain = next(filter(None, map(find, OPTIONAL)), None) if has_rival and not prefix else None
    if plain not in (None, tokens):
        raise CorpusError(
            f"{place}: {plain!r} may belong to 'input_ids' or to {tokens!r}. Remove one of them."
        )
    chosen = {TOKENS: tokens}
    for role in OPTIONAL:
        name = find(prefix + role) or (None if has_rival else find(role))
        if name and name != tokens:
            chosen[role] = name
    for kept in settings.keep_columns:
        name = find(kept)
        if name is None:
            raise CorpusError(f"{place}: no column {kept!r}. Add it, or correct --keep-column.")
        chosen[KEPT + kept] = name
    return chosen


def mask_prefix(tokens: str) -> str:
    return tokens[: -len(TOKENS)] if tokens.lower().endswith(TOKENS) else ""


def clean(raw: RawRows, append_eos: int | None) -> Samples:
    """Strip padding, check every value, join the masks and append the EOS."""
    samples = clean_or_skip(raw, append_eos)
    if samples.skipped:
        raise RowError(*samples.skipped[0])
    return samples


def clean_or_skip(raw: RawRows, append_eos: int | None) -> Samples:
    """As `clean`, but a bad row becomes an empty sample and an entry of `skipped`."""
    while True:
        try:
            samples = _clean(raw, append_eos)
        except _BadRows as bad:
            sizes = np.diff(raw.bounds)
            columns = {role: emptied(flat, sizes, bad.faults) for role, flat in raw.columns.items()}
            sizes[list(bad.faults)] = 0
            raw = RawRows(columns, bounds_of(sizes), bad.faults | raw.faults)
        else:
            skipped = tuple(sorted(raw.faults.items()))
            return replace(samples, skipped=skipped) if skipped else samples


def emptied(flat: np.ndarray, sizes: np.ndarray, faults: dict[int, str]) -> np.ndarray:
    """The values of the rows that have no fault."""
    good = np.ones(len(sizes), bool)
    good[list(faults)] = False
    return flat[np.repeat(good, sizes)] if good.any() else flat[:0]


def too_long(tokens: int) -> str:
    return f"it has {tokens:,} tokens, over the limit of {MAX_TOKENS:,} for a sample. Split it."


def name_of(role: str) -> str:
    return role.removeprefix(KEPT).removeprefix(OTHER_MASK)


def missing(role: str) -> str:
    name = name_of(role)
    return f"{name} is missing or null. Give every row of the file one, or remove the row."


def unequal(role: str, values: int, tokens: int) -> str:
    name = name_of(role)
    return f"{name} has {values:,} values for {tokens:,} tokens. Give it one value per token."


def rows_with(wrong: np.ndarray, bounds: np.ndarray) -> tuple[list[int], list[int]]:
    """The rows that have a wrong value, and the position of the first in each."""
    positions = np.flatnonzero(wrong)
    before = np.searchsorted(positions, bounds)
    rows = np.flatnonzero(np.diff(before))
    return rows.tolist(), positions[before[rows]].tolist()


def _clean(raw: RawRows, append_eos: int | None) -> Samples:
    columns = raw.columns
    bounds = raw.bounds
    if bounds[-1] > MAX_TOKENS and np.diff(bounds).max() > MAX_TOKENS:
        long = np.flatnonzero(np.diff(bounds) > MAX_TOKENS).tolist()
        raise _BadRows({row: too_long(bounds[row + 1] - bounds[row]) for row in long})
    if "attention_mask" in columns:
        columns, bounds = _strip_padding(columns, bounds)
    if "position_ids" in columns:
        _check_positions(columns["position_ids"], bounds)
    tokens = _token_ids(columns[TOKENS], bounds)
    masks = [_flags(columns[name], name, bounds) for name in MASKS if name in columns]
    other_masks = [role for role in columns if role.startswith(OTHER_MASK)]
    for role in other_masks:
        remedy = f" To hand it to the trainer instead, pass --keep-column {name_of(role)}."
        masks.append(_flags(columns[role], name_of(role), bounds, remedy))
    if "labels" in columns:
        masks.append(_labelled(columns["labels"], tokens, bounds))
    kept = [role.removeprefix(KEPT) for role in columns if role.startswith(KEPT)]
    samples = Samples(
        tokens=tokens,
        is_target=reduce(np.logical_and, masks) if masks else None,
        bounds=bounds,
        padding_stripped=int(raw.bounds[-1] - bounds[-1]),
        extras={name: _kept(columns[KEPT + name], name, bounds) for name in kept},
        has_other_mask=bool(other_masks) or WEIGHT in kept,
    )
    return _with_eos(samples, append_eos) if append_eos is not None and len(tokens) else samples


def _with_eos(samples: Samples, eos: int) -> Samples:
    """End each sample with it. It takes the mask and the extras of the token before it."""
    lengths = np.diff(samples.bounds)
    lacks = (lengths > 0) & (samples.tokens[samples.bounds[1:] - 1] != eos)
    ends = samples.bounds[1:][lacks]

    def extended(values: np.ndarray) -> np.ndarray:
        return np.insert(values, ends, values[ends - 1])

    return replace(
        samples,
        tokens=np.insert(samples.tokens, ends, eos),
        is_target=None if samples.is_target is None else extended(samples.is_target),
        bounds=bounds_of(lengths + lacks),
        eos_appended=len(ends),
        extras={name: extended(values) for name, values in samples.extras.items()},
    )


def _strip_padding(
    columns: dict[str, np.ndarray], bounds: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    real = _flags(columns["attention_mask"], "attention_mask", bounds)
    if real.all():
        return columns, bounds
    opens = real.copy()  # where a run of real tokens starts
    opens[1:] &= ~real[:-1]
    starts = bounds[:-1][np.diff(bounds) > 0]
    opens[starts] = real[starts]
    broken = row_sums(opens, bounds) > 1
    if broken.any():
        problem = (
            "attention_mask has zeros between its ones, so they are not padding. Remove those "
            "tokens, or mark them in loss_mask instead."
        )
        raise _BadRows(dict.fromkeys(np.flatnonzero(broken).tolist(), problem))
    return {name: flat[real] for name, flat in columns.items()}, bounds_of(row_sums(real, bounds))


def _check_positions(positions: np.ndarray, bounds: np.ndarray) -> None:
    restarts = np.zeros(len(positions) + 1, bool)
    restarts[1:-1] = positions[1:] <= positions[:-1]
    restarts[bounds] = False
    if restarts.any():
        problem = (
            "position_ids start again inside it, so it is already a pack, whose samples would "
            "attend to each other. Pass the corpus with one sample in each row."
        )
        raise _BadRows(dict.fromkeys(rows_with(restarts, bounds)[0], problem))


def _token_ids(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    kind = values.dtype
    tokens = _narrowed(values) if kind.kind in "iu" else None
    if tokens is not None:
        return tokens
    wide = values.astype(np.float64, copy=False)
    wrong = ~((wide >= 0) & (wide <= INT32_MAX) & (wide == np.floor(wide)))
    remedy = (
        f"Token ids are whole numbers from 0 to {INT32_MAX:,}: correct it, or if it is "
        "padding, mark it in attention_mask."
    )
    _refuse(wrong | (kind.kind == "b"), values, bounds, "the token id", remedy)
    if kind.kind == "f" and kind.itemsize < 8:
        exact = 2 ** (np.finfo(kind).nmant + 1)
        remedy = f"{kind} rounds numbers over {exact:,}: store the ids as integers."
        _refuse(wide > exact, values, bounds, "the token id", remedy)
    return values.astype(np.int32)


def _narrowed(values: np.ndarray) -> np.ndarray | None:
    """As int32, if all are token ids. Each is fetched from memory once."""
    if values.dtype.kind == "u" and values.itemsize < 4:
        return values.astype(np.int32)
    # Seen as unsigned, a negative number is a very large one.
    unsigned = values.view(values.dtype.str.replace("i", "u"))
    limit = min(np.iinfo(values.dtype).max, INT32_MAX)
    if values.dtype == np.int32:
        return values if unsigned.max(initial=0) <= limit else None
    tokens = np.empty(len(values), np.int32)
    for start in range(0, len(values), _CACHED):
        block = slice(start, start + _CACHED)
        if unsigned[block].max() > limit:
            return None
        tokens[block] = values[block]
    return tokens


def _flags(values: np.ndarray, name: str, bounds: np.ndarray, more: str = "") -> np.ndarray:
    if values.dtype == bool:
        return values
    flags = values == 1
    if flags.all():
        return flags
    remedy = f"A mask holds only 0 and 1, or false and true: correct it.{more}"
    _refuse(flags != (values != 0), values, bounds, f"the {name} value", remedy)
    return flags


def _kept(values: np.ndarray, name: str, bounds: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32, copy=False)
    if not np.abs(narrow).max(initial=0) < _EXACT:  # also if one is NaN
        remedy = "A kept column holds finite numbers that fit float32: correct it."
        _refuse(~np.isfinite(narrow), values, bounds, f"the {name} value", remedy)
        wide = values.astype(np.float64)
        rounded = (narrow != wide) & (wide == np.floor(wide)) & (np.abs(wide) <= 2**53)
        remedy = f"A kept column is stored as float32, which rounds whole numbers over {_EXACT:,}."
        _refuse(rounded, values, bounds, f"the {name} value", f"{remedy} Scale it down.")
    return narrow


def _labelled(labels: np.ndarray, tokens: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    is_target = labels != IGNORE
    wrong = is_target & (labels != tokens)
    if wrong.any():
        faults = _faults(wrong, labels, bounds, "the label")
        remedy = "Each label must equal its token, or be -100 for no target: correct it."
        shifted = (
            "labels look already shifted: each is the next token. packprep shifts them "
            "itself, so give labels that equal the tokens, with -100 where there is no target."
        )
        inner = is_target.copy()  # the targets that have a next token in their row
        inner[bounds[1:][np.diff(bounds) > 0] - 1] = False
        ahead = row_sums(inner & (labels == np.roll(tokens, -1)), bounds)
        is_shifted = (ahead > 0) & (ahead == row_sums(inner, bounds))
        raise _BadRows(
            {row: shifted if is_shifted[row] else f"{fault} {remedy}" for row, fault in faults}
        )
    return is_target


def _refuse(
    wrong: np.ndarray, values: np.ndarray, bounds: np.ndarray, what: str, remedy: str
) -> None:
    if wrong.any():
        faults = _faults(wrong, values, bounds, what)
        raise _BadRows({row: f"{fault} {remedy}" for row, fault in faults})


def _faults(
    wrong: np.ndarray, values: np.ndarray, bounds: np.ndarray, what: str
) -> Iterator[tuple[int, str]]:
    for row, at in zip(*rows_with(wrong, bounds), strict=True):
        value = repr(values[at].item()).removesuffix(".0")  # whichever parser read it
        yield row, f"{what} {value} at position {at - bounds[row]} is invalid."
