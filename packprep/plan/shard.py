"""One shard of a plan, copied in parts from a disk or from object storage."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from packprep.corpus.pieces import PieceTokens
from packprep.errors import CorpusError, PlanError
from packprep.plan.changes import OpenedPlan
from packprep.plan.checksums import index_checksum
from packprep.plan.manifest import Manifest, Shard
from packprep.plan.rows import (
    INDEX,
    BadRow,
    Rows,
    as_tokens,
    decode,
    require,
    shard_schema,
    token_columns,
)
from packprep.plan.shard_bytes import ShardBytes
from packprep.ragged import bounds_of, row_sums
from packprep.schedule import Schedule, join_schedules
from packprep.storage.mirror import Mirror
from packprep.storage.values import Runs, read_values

_NOT_COVERED = "its wave does not cover every rank once"


class ShardFile:
    """It is read in three stages, and each is checked before it is used.

    Opening reads the index. `rows` reads a record batch's schedule into the mirror, where Arrow
    parses it. `read_tokens` copies straight to the caller, so the mirror stays nearly empty.
    """

    def __init__(self, plan: OpenedPlan, shard: Shard, manifest: Manifest) -> None:
        self._listed = shard
        self._manifest = manifest
        self._bytes = ShardBytes(plan, shard)
        self._mirror = Mirror(self._bytes)
        self._stamp = self._bytes.stamp()
        self._fetched: set[int] = set()  # the record batches whose schedule has come
        self._last: tuple[int, Rows] | None = None
        with self.checking():
            self._read_index()
        self._check_index()
        self.steps = np.ascontiguousarray(self.index[:, 0])
        # By token column, where each row's values lie in the file. `rows` fills these in.
        self._runs: dict[str, Runs] = {}
        for name in token_columns(self._reader.schema):
            kind = self._reader.schema.field(name).type.value_type
            self._runs[name] = Runs(kind, *np.zeros((2, shard.packs), np.int64))

    def __len__(self) -> int:
        return len(self.batch_bounds) - 1

    def batches_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.batch_bounds, rows, side="right") - 1

    def fetch_all(self) -> None:
        """For a caller that will read every token: a few large requests."""
        self._bytes.fetch_all()

    def check_bytes(self) -> None:
        """This also finds a change to bytes that no reader looks at, such as Arrow's padding."""
        if self._listed.checksum not in (None, self._bytes.checksum()):
            raise self._bytes.fault("the checksum of its bytes does not match")

    def check_order(self) -> None:
        """The rows make whole steps, of waves that cover every rank once."""
        config = self._manifest.settings
        step, wave, rank, cp_size, _ = self.index.T
        ends = rank + cp_size
        # The first row follows a whole wave of the step before.
        step_before = np.append(self._listed.first_step - 1, step[:-1])
        wave_before = np.append(-1, wave[:-1])
        end_before = np.append(config.ranks, ends[:-1])
        new_wave = end_before == config.ranks
        new_step = new_wave & (step == step_before + 1) & (wave == 0)
        follows = (step == step_before) & (wave == wave_before + new_wave)
        whole = (wave + 1) % config.wave_multiple == 0
        if config.waves:
            sizes = np.array([*(size for size, _ in config.ramp), config.waves])
            phase_ends = np.cumsum([steps for _, steps in config.ramp])
            whole = wave + 1 == sizes[np.searchsorted(phase_ends, step, side="right")]
        with self.checking():
            require(np.isin(cp_size, config.cp_sizes), "its group has a size that is not allowed")
            covers = (rank == end_before % config.ranks) & (rank % cp_size == 0)
            require(covers & (ends <= config.ranks), _NOT_COVERED)
            require(new_step | follows, "it is out of order")
            ends_step = np.append(new_step[1:], True)
            require(~ends_step | whole, "its step has a wrong number of micro-batches")

    def schedule(self) -> Schedule:
        """All its packs, as a copy that does not keep the mirror."""
        self.check_order()
        return join_schedules([rows.schedule for rows in self.rows_of(range(len(self)))])

    def rows_of(self, numbers: Sequence[int]) -> list[Rows]:
        """Of some record batches, fetched together."""
        self._fetch_schedules(numbers)
        return [self.rows(number) for number in numbers]

    def rows(self, number: int) -> Rows:
        """Of one record batch. No token is touched."""
        last = self._last  # read once, as another thread may replace it
        if last is None or last[0] != number:
            self._fetch_schedules([number])
            with self.checking(self.batch_bounds[number]):
                last = self._last = number, self._decode(number)
        return last[1]

    def read_tokens(self, rows: np.ndarray) -> PieceTokens:
        """Of rows whose record batches have been through `rows`. The tokens are unchecked."""
        wanted = [
            Runs(kind, starts[rows], sizes[rows]) for kind, starts, sizes in self._runs.values()
        ]
        return as_tokens(read_values(self._bytes, wanted))

    def read_mask(self, rows: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Parts of some rows of `loss_mask`. Only whole rows have a checksum.

        So all bytes are checked if the file was written to since it was opened.
        """
        kind, starts, _ = self._runs["loss_mask"]
        (mask,) = read_values(self._bytes, [Runs(kind, starts[rows] + offsets, sizes)])
        stamp = self._bytes.stamp()
        if stamp != self._stamp:
            self.check_bytes()
            self._stamp = stamp
        return mask

    @contextmanager
    def checking(self, first_row: int = 0) -> Iterator[None]:
        """Turn faults in the rows from `first_row` on into errors that name this shard."""
        try:
            yield
        except BadRow as fault:
            raise self.bad_row(first_row + fault.args[0], fault.args[1]) from None
        except CorpusError:  # an index-only plan's corpus is at fault, and not its shard
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise self._bytes.fault(f"it cannot be read ({str(error)!r:.300})") from None

    def bad_row(self, row: int, problem: str) -> PlanError:
        step, micro_batch, rank = self.index[row, :3]
        place = f"row {row} (step {step}, micro-batch {micro_batch}, rank {rank})"
        return self._bytes.fault(problem, f"{self._bytes.path}, {place}")

    def _read_index(self) -> None:
        manifest = self._manifest
        self._bodies = self._mirror.fetch_metadata()
        options = pa.ipc.IpcReadOptions(use_threads=False)
        self._reader = pa.ipc.open_file(self._mirror.buffer, options=options)
        token_type = manifest.token_type if manifest.stores_tokens else None
        by_sample = manifest.settings.loss_mean == "sample"
        values = manifest.bundles.values if manifest.bundles else None
        schema = shard_schema(
            token_type, manifest.extra_columns, by_sample, values, bool(manifest.images)
        )
        if self._reader.schema != schema:
            raise self._bytes.fault("its columns are not this plan's")
        table = self._reader.read_all().select(INDEX)
        table.validate()
        arrays = [array for column in table.columns for array in column.chunks]
        buffers = [buffer for array in arrays for buffer in array.buffers() if buffer]
        starts = [self._mirror.place_of(buffer) for buffer in buffers]
        self._mirror.fetch(starts, [self._mirror.place_of(part) + part.size for part in buffers])
        self.index = np.column_stack([column.to_numpy() for column in table.columns])
        self.batch_bounds = bounds_of(np.fromiter(map(len, table.column(0).chunks), np.int64))

    def _check_index(self) -> None:
        listed = self._listed
        index = self.index
        if index.dtype != np.int64 or index_checksum(index) != listed.index_checksum:
            raise self._bytes.fault("the checksum of its steps, ranks and targets does not match")
        last = listed.first_step + listed.steps - 1
        if len(index) != listed.packs or (index[0, 0], index[-1, 0]) != (listed.first_step, last):
            raise self._bytes.fault("it does not hold the steps and packs that the manifest says")
        if index[-1, 2] + index[-1, 3] != self._manifest.settings.ranks:
            raise self.bad_row(len(index) - 1, _NOT_COVERED)

    def _decode(self, number: int) -> Rows:
        batch = self._reader.get_batch(number)
        batch.validate(full=True)
        columns = batch.columns
        values = [column.values for column in columns if isinstance(column, pa.ListArray)]
        if any(array.null_count for array in columns + values):
            raise self._bytes.fault("it has nulls")
        rows = decode(batch, self._manifest.plan_id)
        self._check_room(rows.schedule)
        in_batch = slice(*self.batch_bounds[number : number + 2])
        for name, (kind, starts, sizes) in self._runs.items():
            column = batch[name]
            if len(column.values):
                first = self._mirror.place_of(column.values.buffers()[1]) * 8 // kind.bit_width
                offsets = column.offsets.to_numpy().astype(np.int64)
                starts[in_batch] = first + offsets[:-1]
                sizes[in_batch] = np.diff(offsets)
        return rows

    def _check_room(self, part: Schedule) -> None:
        """What a reader takes from the manifest must hold for these packs."""
        manifest = self._manifest
        totals = row_sums(part.padded_lengths, part.bounds)
        allowed = np.zeros(part.packs, bool)
        for size in manifest.cp_sizes:
            capacity = manifest.settings.capacity_for(size)
            fits = (part.cp_size != size) | (totals <= capacity)
            require(fits, f"it is over the capacity of {capacity:,} tokens")
            allowed |= part.cp_size == size
        if manifest.peak_pieces:
            allowed &= np.diff(part.bounds) <= manifest.peak_pieces
        require(allowed, "the manifest does not allow for its pieces or its group's size")

    def _fetch_schedules(self, numbers: Sequence[int]) -> None:
        """All of each record batch but the values of its token columns."""
        due = set(numbers) - self._fetched
        if not due:
            return
        starts = []
        stops = []
        with self.checking():
            for number in due:
                start, stop = self._bodies[number]
                batch = self._reader.get_batch(number)
                for name in self._runs:
                    values = batch[name].values.buffers()[1]
                    if values:
                        starts.append(start)
                        stops.append(self._mirror.place_of(values))
                        start = stops[-1] + values.size
                starts.append(start)
                stops.append(stop)
        self._mirror.fetch(starts, stops)
        self._fetched |= due
