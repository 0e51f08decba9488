"""The rows of a shard: packs to an Arrow record batch, and back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from packprep.branches import Branches, column_types, is_by_span
from packprep.corpus.pieces import PieceTokens
from packprep.plan.checksums import schedule_checksums, token_checksums
from packprep.ragged import bounds_of, row_maxima, row_sums
from packprep.schedule import Schedule

# What a rank needs of every row in a shard, to find its own rows and a step's targets.
INDEX = ("step", "micro_batch", "rank", "cp_size", "loss_tokens")
PIECE_WEIGHTS = "piece_weights"
STEP_COUNTS = "step_bundles", "step_branches"  # over all ranks, in a plan with bundles
_IMAGES = {
    "image_counts": pa.int32(),
    "image_tokens": pa.int32(),
    "image_work": pa.float32(),
    "image_refs": pa.string(),
}


def shard_schema(
    token_type: str | None,
    kept: Sequence[str] = (),
    has_piece_weights: bool = False,
    branch_values: Sequence[str] | None = None,
    has_images: bool = False,
) -> pa.Schema:
    """`branch_values` is None in a plan without bundles."""
    fields = {
        "step": pa.int64(),
        "micro_batch": pa.int32(),
        "rank": pa.int32(),
        "cp_size": pa.int32(),
        "sample_ids": pa.list_(pa.int64()),
        "sample_offsets": pa.list_(pa.int64()),
        "cu_seqlens": pa.list_(pa.int32()),
        "cu_seqlens_padded": pa.list_(pa.int32()),
        "max_seqlen": pa.int32(),
        "loss_tokens": pa.int32(),
    }
    if has_piece_weights:
        fields[PIECE_WEIGHTS] = pa.list_(pa.float32())
    if branch_values is not None:
        fields |= dict.fromkeys(STEP_COUNTS, pa.int32())
        for name, kind in column_types(branch_values).items():
            fields[name] = pa.list_(pa.from_numpy_dtype(kind))
    if has_images:
        fields |= {name: pa.list_(kind) for name, kind in _IMAGES.items()}
    fields["checksum"] = pa.int64()
    if token_type:
        fields["input_ids"] = pa.list_(pa.type_for_alias(token_type))
        fields["loss_mask"] = pa.list_(pa.bool_())
        fields["last_labels"] = pa.list_(pa.int32())
        for prefix in "extra_", "last_extra_":
            fields |= {prefix + name: pa.list_(pa.float32()) for name in kept}
    return pa.schema(fields)


def token_columns(schema: pa.Schema) -> list[str]:
    """The columns after `checksum`, in the order of the fields of `PieceTokens`."""
    return schema.names[schema.names.index("checksum") + 1 :]


def as_tokens(columns: Sequence[np.ndarray]) -> PieceTokens:
    """From the flat values of the `token_columns`."""
    input_ids, loss_mask, last_labels, *extras = columns
    by_slot_and_by_piece = [extras[: len(extras) // 2], extras[len(extras) // 2 :]]
    stacked = [np.stack(values) for values in by_slot_and_by_piece if values]
    return PieceTokens(input_ids, loss_mask, last_labels, *stacked)


class BadRow(Exception):
    """The first row of a record batch that fails a check, and the check."""


def require(holds: np.ndarray, problem: str) -> None:
    if not holds.all():
        raise BadRow(int(holds.argmin()), problem)


@dataclass(frozen=True)
class Rows:
    """A record batch whose schedule has been checked. Its tokens are checked as they are read."""

    schedule: Schedule
    loss_tokens: np.ndarray
    token_checksums: np.ndarray
    piece_weights: np.ndarray | None
    step_counts: np.ndarray | None  # packs by `STEP_COUNTS`


def encode(
    schedule: Schedule,
    loss_tokens: np.ndarray,
    tokens: PieceTokens | None,
    schema: pa.Schema,
    plan_id: str,
    piece_weights: np.ndarray | None = None,
    step_counts: np.ndarray | None = None,
) -> pa.RecordBatch:
    """`tokens` always enter the checksums, and are stored if the schema has their columns."""
    bounds = schedule.bounds
    checksums = schedule_checksums(schedule, loss_tokens, plan_id, piece_weights, step_counts)
    checksums = checksums.astype(np.uint64) << 32
    if tokens:
        checksums |= token_checksums(tokens, schedule.lengths, bounds)
    columns = {
        "step": schedule.step,
        "micro_batch": schedule.micro_batch,
        "rank": schedule.rank,
        "cp_size": schedule.cp_size,
        "sample_ids": list_column(schedule.sample_ids, bounds),
        "sample_offsets": list_column(schedule.sample_offsets, bounds),
        "cu_seqlens": _running_sums(schedule.lengths, bounds),
        "cu_seqlens_padded": _running_sums(schedule.padded_lengths, bounds),
        "max_seqlen": row_maxima(schedule.padded_lengths, bounds),
        "loss_tokens": loss_tokens,
        "checksum": checksums.view(np.int64),
    }
    if piece_weights is not None:
        columns[PIECE_WEIGHTS] = list_column(piece_weights, bounds)
    if schedule.branches and step_counts is not None:
        columns |= dict(zip(STEP_COUNTS, step_counts.T, strict=True))
        spans = bounds_of(schedule.branches.span_counts)[bounds]
        for name, values in schedule.branches.columns().items():
            columns[name] = list_column(values, spans if is_by_span(name) else bounds)
    for name, values in schedule.images.columns().items() if schedule.images else ():
        columns[name] = list_column(pa.array(values, _IMAGES[name]), bounds)
    if tokens and "input_ids" in schema.names:
        slots = bounds_of(schedule.lengths)[bounds]
        bits = pa.py_buffer(np.packbits(tokens.loss_mask, bitorder="little"))
        mask = pa.Array.from_buffers(pa.bool_(), len(tokens.loss_mask), [None, bits])
        flat_columns = [tokens.input_ids, mask, tokens.last_labels]
        if tokens.extras is not None and tokens.last_extras is not None:
            flat_columns += [*tokens.extras, *tokens.last_extras]
        for name, flat in zip(token_columns(schema), flat_columns, strict=True):
            columns[name] = list_column(flat, bounds if _is_by_piece(name) else slots)
    return pa.RecordBatch.from_pydict(columns, schema)


def decode(batch: pa.RecordBatch, plan_id: str) -> Rows:
    """Raises `BadRow`. The record batch must have the schema, valid offsets and no nulls."""
    pieces = _sizes(batch["sample_ids"])
    for name, extra in ("sample_offsets", 0), ("cu_seqlens", 1), ("cu_seqlens_padded", 1):
        require(_sizes(batch[name]) == pieces + extra, f"{name} does not match sample_ids")
    bounds = bounds_of(pieces)
    schedule = Schedule(
        step=batch["step"].to_numpy(),
        micro_batch=batch["micro_batch"].to_numpy(),
        rank=batch["rank"].to_numpy(),
        cp_size=batch["cp_size"].to_numpy(),
        bounds=bounds,
        sample_ids=_flat(batch["sample_ids"]),
        sample_offsets=_flat(batch["sample_offsets"]),
        lengths=_differences(batch, "cu_seqlens", bounds),
        padded_lengths=_differences(batch, "cu_seqlens_padded", bounds),
    )
    loss_tokens = batch["loss_tokens"].to_numpy()
    checksums = batch["checksum"].to_numpy().view(np.uint64)
    weights = None
    if PIECE_WEIGHTS in batch.schema.names:
        require(_sizes(batch[PIECE_WEIGHTS]) == pieces, "piece_weights does not match sample_ids")
        weights = _flat(batch[PIECE_WEIGHTS])
    step_counts = None
    if STEP_COUNTS[0] in batch.schema.names:
        step_counts = np.column_stack([batch[name].to_numpy() for name in STEP_COUNTS])
        schedule = replace(schedule, branches=_branches(batch, bounds))
    if "image_refs" in batch.schema.names:
        from packprep.piece_images import PieceImages

        for name in _IMAGES:
            require(_sizes(batch[name]) == pieces, f"{name} does not match sample_ids")
        schedule = replace(schedule, images=PieceImages(*(_flat(batch[name]) for name in _IMAGES)))
    wanted = schedule_checksums(schedule, loss_tokens, plan_id, weights, step_counts)
    require(checksums >> 32 == wanted, "its checksum does not match")
    longest = row_maxima(schedule.padded_lengths, bounds)
    require(batch["max_seqlen"].to_numpy() == longest, "max_seqlen is wrong")
    if schedule.branches:
        _check_trees(schedule, schedule.branches)
    slots = np.diff(bounds_of(schedule.lengths)[bounds])
    for name in token_columns(batch.schema):
        sizes = pieces if _is_by_piece(name) else slots
        require(_sizes(batch[name]) == sizes, f"{name} does not match cu_seqlens")
    return Rows(schedule, loss_tokens, checksums.astype(np.uint32), weights, step_counts)


def _branches(batch: pa.RecordBatch, bounds: np.ndarray) -> Branches:
    names = batch.schema.names
    names = names[names.index(STEP_COUNTS[-1]) + 1 : names.index("checksum")]
    for name in names:
        require(is_by_span(name) | (_sizes(batch[name]) == np.diff(bounds)), f"{name} is cut")
    branches = Branches.from_columns({name: _flat(batch[name]) for name in names})
    require(row_sums(branches.span_counts < 0, bounds) == 0, "it has a negative count")
    for name in filter(is_by_span, names):
        require(_sizes(batch[name]) == row_sums(branches.span_counts, bounds), f"{name} is cut")
    return branches


def _check_trees(schedule: Schedule, branches: Branches) -> None:
    """A piece shares less than the whole branch before it, and its spans lie in what it shares."""
    before = np.append(1, (branches.shared + schedule.lengths)[:-1])
    before[schedule.bounds[:-1][np.diff(schedule.bounds) > 0]] = 1
    is_wrong = (branches.shared < 0) | (branches.shared >= before[: len(branches.shared)])
    pieces = branches.span_pieces
    starts = branches.span_starts
    stops = branches.span_stops
    is_wrong[pieces[(starts < 0) | (starts >= stops) | (stops > branches.shared[pieces])]] = True
    require(row_sums(is_wrong, schedule.bounds) == 0, "its branches do not form trees")


def _is_by_piece(name: str) -> bool:
    """Whether a token column has one value for each piece, and not one for each slot."""
    return name.startswith("last_")


def list_column(flat: np.ndarray | pa.Array, bounds: np.ndarray) -> pa.ListArray:
    return pa.ListArray.from_arrays(bounds.astype(np.int32), flat)


def _running_sums(lengths: np.ndarray, bounds: np.ndarray) -> pa.ListArray:
    """Lengths 3, 2 in one row and 4 in the next give [0, 3, 5] and [0, 4]."""
    totals = bounds_of(lengths)
    sums = totals[1:] - np.repeat(totals[bounds[:-1]], np.diff(bounds))
    with_zeros = np.insert(sums.astype(np.int32), bounds[:-1], 0)
    return list_column(with_zeros, bounds + np.arange(len(bounds)))


def _differences(batch: pa.RecordBatch, name: str, bounds: np.ndarray) -> np.ndarray:
    """The lengths that `_running_sums` was given."""
    sums = _flat(batch[name])
    firsts = bounds[:-1] + np.arange(len(bounds) - 1)
    require(sums[firsts] == 0, f"{name} does not start at 0")
    return np.delete(np.diff(sums), firsts[1:] - 1)


def _sizes(rows: pa.ListArray) -> np.ndarray:
    return np.diff(rows.offsets.to_numpy())


def _flat(rows: pa.ListArray) -> np.ndarray:
    return rows.flatten().to_numpy(zero_copy_only=False)
