"""The rules that turn a corpus's columns into tokens and targets. Scan and replay share them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from packprep.errors import CorpusError, RowError
from packprep.ragged import bounds_of, row_of, row_sums
from packprep.scan_config import INT32_MAX, ScanConfig

IGNORE = -100
TOKENS = "input_ids"
MASKS = ("loss_mask", "completion_mask", "assistant_masks")
OPTIONAL = ("labels", *MASKS, "attention_mask", "position_ids")
PACKED = ("seq_lengths", "seq_start_id", "cu_seqlens")
KEPT = "kept:"  # and its name: the role of a column from --keep-column


@dataclass(frozen=True)
class RawRows:
    """Rows as a file has them: flat columns of one length, keyed by their roles."""

    columns: dict[str, np.ndarray]
    bounds: np.ndarray


@dataclass(frozen=True)
class Samples:
    tokens: np.ndarray  # int32
    is_target: np.ndarray | None  # by token, not yet shifted; None if all are
    bounds: np.ndarray
    padding_stripped: int = 0
    eos_appended: int = 0
    extras: dict[str, np.ndarray] = field(default_factory=dict)  # float32 by token, by name
    skipped: tuple[tuple[int, str], ...] = ()  # bad rows, left empty: each with its place and cause

    def target_counts(self) -> np.ndarray:
        """Each sample's targets. Its first token is never one, as nothing predicts it."""
        lengths = np.diff(self.bounds)
        if self.is_target is None:
            return np.maximum(lengths - 1, 0)
        counts = row_sums(self.is_target, self.bounds)
        counts[lengths > 0] -= self.is_target[self.bounds[:-1][lengths > 0]]
        return counts


def choose_columns(names: Sequence[str], settings: ScanConfig, place: str) -> dict[str, str]:
    """The file's name for the tokens, for each of `OPTIONAL` that it has, and for kept columns."""
    column = settings.column

    def find(wanted: str) -> str | None:
        matches = [name for name in names if name.strip().lower() == wanted.lower()]
        if len(matches) > 1 and matches.count(wanted) != 1:
            raise CorpusError(f"{place}: several columns are named {wanted!r}. Keep one of them.")
        return wanted if wanted in matches else next(iter(matches), None)

    tokens = find(column) if column else find(TOKENS) or find("tokens")
    if tokens is None:
        wanted = repr(column) if column else "'input_ids' or 'tokens'"
        raise CorpusError(
            f"{place}: no column {wanted} (it has {', '.join(map(repr, names[:12])) or 'none'}). "
            "Name the column of token ids with --column, or tokenize the corpus first."
        )
    if packed := next(filter(None, map(find, PACKED)), None):
        raise CorpusError(
            f"{place}: its column {packed!r} shows that each row is already a pack, whose samples "
            "would attend to each other. Pass the corpus with one sample in each row."
        )
    # Beside another `input_ids`, plain masks are that column's: chosen_input_ids has its own.
    prefix, rival = mask_prefix(tokens), find(TOKENS) not in (None, tokens)
    if (
        rival
        and not prefix
        and (plain := next(filter(None, map(find, OPTIONAL)), tokens)) != tokens
    ):
        raise CorpusError(
            f"{place}: {plain!r} may belong to 'input_ids' or to {tokens!r}. Remove one of them."
        )
    others = {role: find(prefix + role) or (None if rival else find(role)) for role in OPTIONAL}
    chosen = {TOKENS: tokens} | {role: n for role, n in others.items() if n and n != tokens}
    for kept in settings.keep_columns:
        if (name := find(kept)) is None:
            raise CorpusError(f"{place}: no column {kept!r}. Add it, or correct --keep-column.")
        chosen[KEPT + kept] = name
    return chosen


def mask_prefix(tokens: str) -> str:
    return tokens[: -len(TOKENS)] if tokens.lower().endswith(TOKENS) else ""


def clean(raw: RawRows, append_eos: int | None) -> Samples:
    """Strip padding, check every value, join the masks and append the EOS."""
    columns, bounds = raw.columns, raw.bounds
    if "attention_mask" in columns:
        columns, bounds = _strip_padding(columns, bounds)
    if "position_ids" in columns:
        _check_positions(columns["position_ids"], bounds)
    tokens = _token_ids(columns[TOKENS], bounds)
    masks = [_flags(columns[name], name, bounds) for name in MASKS if name in columns]
    if "labels" in columns:
        masks.append(_labelled(columns["labels"], tokens, bounds))
    is_target = np.logical_and.reduce(masks) if masks else None
    extras = {
        role.removeprefix(KEPT): values.astype(np.float32, copy=False)
        for role, values in columns.items()
        if role.startswith(KEPT)
    }
    stripped, appended = int(raw.bounds[-1] - bounds[-1]), 0

    if append_eos is not None and len(tokens):
        lengths = np.diff(bounds)
        lacks = (lengths > 0) & (tokens[bounds[1:] - 1] != append_eos)
        ends = bounds[1:][lacks]
        tokens = np.insert(tokens, ends, append_eos)
        if is_target is not None:
            is_target = np.insert(is_target, ends, is_target[ends - 1])
        extras = {name: np.insert(own, ends, own[ends - 1]) for name, own in extras.items()}
        bounds, appended = bounds_of(lengths + lacks), len(ends)
    return Samples(tokens, is_target, bounds, stripped, appended, extras)


def _strip_padding(
    columns: dict[str, np.ndarray], bounds: np.ndarray
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    real = _flags(columns["attention_mask"], "attention_mask", bounds)
    if real.all():
        return columns, bounds
    opens = real.copy()
    opens[1:] &= ~real[:-1]
    starts = bounds[:-1][np.diff(bounds) > 0]
    opens[starts] = real[starts]
    if (broken := row_sums(opens, bounds) > 1).any():
        raise RowError(
            broken.argmax(),
            "attention_mask has zeros between its ones, so they are not padding. Remove those "
            "tokens, or mark them in loss_mask instead.",
        )
    return {name: flat[real] for name, flat in columns.items()}, bounds_of(row_sums(real, bounds))


def _check_positions(positions: np.ndarray, bounds: np.ndarray) -> None:
    restarts = np.zeros(len(positions) + 1, bool)
    restarts[1:-1] = positions[1:] <= positions[:-1]
    restarts[bounds] = False
    if restarts.any():
        raise RowError(
            row_of(bounds, restarts.argmax()),
            "position_ids start again inside it, so it is already a pack, whose samples would "
            "attend to each other. Pass the corpus with one sample in each row.",
        )


def _token_ids(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    whole = values.dtype.kind in "iu"
    if not whole or values.min(initial=0) < 0 or values.max(initial=0) > INT32_MAX:
        wide = values.astype(np.float64)
        wrong = ~((wide >= 0) & (wide <= INT32_MAX) & (wide == np.floor(wide)))
        remedy = (
            f"Token ids are whole numbers from 0 to {INT32_MAX:,}: correct it, or if it is "
            "padding, mark it in attention_mask."
        )
        _refuse(wrong | (values.dtype == bool), values, bounds, "the token id", remedy)
    return values.astype(np.int32, copy=False)


def _flags(values: np.ndarray, name: str, bounds: np.ndarray) -> np.ndarray:
    flags = values == 1
    remedy = "A mask holds only 0 and 1, or false and true: correct it."
    _refuse(~flags & (values != 0), values, bounds, f"the {name} value", remedy)
    return flags


def _labelled(labels: np.ndarray, tokens: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    is_target = labels != IGNORE
    wrong = is_target & (labels != tokens)
    if wrong.any():
        row = row_of(bounds, wrong.argmax())
        start, stop = bounds[row], bounds[row + 1]
        ahead = (labels[start : stop - 1] == tokens[start + 1 : stop])[is_target[start : stop - 1]]
        if len(ahead) and ahead.all():
            raise RowError(
                row,
                "labels look already shifted: each is the next token. packprep shifts them "
                "itself, so give labels that equal the tokens, with -100 where there is no target.",
            )
        remedy = "Each label must equal its token, or be -100 for no target: correct it."
        _refuse(wrong, labels, bounds, "the label", remedy)
    return is_target


def _refuse(
    wrong: np.ndarray, values: np.ndarray, bounds: np.ndarray, what: str, remedy: str
) -> None:
    if wrong.any():
        at = int(wrong.argmax())
        row = row_of(bounds, at)
        value = values[at].item()
        raise RowError(row, f"{what} {value} at position {at - bounds[row]} is invalid. {remedy}")
