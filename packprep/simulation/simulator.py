"""How long a schedule takes, by where its ranks wait for each other."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from packprep.costs.times import attention_in, output_times, pack_times
from packprep.ragged import bounds_of, row_sums, runs
from packprep.schedule import Schedule
from packprep.settings.run import Run

_CELLS = 2**22  # finish times held at once


class Waves(NamedTuple):
    """Each array is waves by ranks, or waves by steps by ranks."""

    busy: np.ndarray  # the time of the rank's pack, over all pipeline stages
    outputs: np.ndarray | None = None  # the part of that in the output layer
    leads: np.ndarray | None = None  # with dynamic CP: whether the rank is the first of its group

    def select(self, index: Any) -> "Waves":
        outputs, leads = (None if array is None else array[index] for array in self[1:])
        return Waves(self.busy[index], outputs, leads)


@dataclass(frozen=True)
class Timing:
    waves: Waves
    wave_bounds: np.ndarray  # where each step's waves start, and then their number
    steps: np.ndarray  # each step's time
    bubbles: np.ndarray  # by step: how long the mean stage idles before its pipeline has drained

    @property
    def busy(self) -> np.ndarray:
        return self.waves.busy


@dataclass(frozen=True)
class PipelineOrder:
    """The forward and backward passes of a step, each after the two that it waits for.

    Passes are numbered from 1, and 0 stands for none. The stages share a pack's time equally, but
    for the output layer's part, which the last one has alone.
    """

    wave: np.ndarray
    share: np.ndarray  # of its pack's time
    tilt: np.ndarray  # what it has more, as a share of the output layer's time
    previous: np.ndarray  # the pass before it on its stage
    feeder: np.ndarray  # the pass that gives it its input
    stage: np.ndarray
    forward: np.ndarray

    def durations(self, waves: Waves, passes: Any = slice(None)) -> np.ndarray:
        """How long one pass takes, or each of them."""
        chosen = waves.select(self.wave[passes])
        durations = self.share[passes] * chosen.busy.T
        if chosen.outputs is not None:
            durations += self.tilt[passes] * chosen.outputs.T
        return durations.T


def simulate(schedule: Schedule, run: Run) -> Timing:
    tokens = row_sums(schedule.padded_lengths, schedule.bounds)
    squares = row_sums(attention_in(schedule, run.costs.windows), schedule.bounds)
    times = pack_times(tokens, squares, schedule.cp_size, run.costs)

    def by_rank(by_pack: np.ndarray) -> np.ndarray:
        return np.repeat(by_pack, schedule.cp_size).reshape(-1, run.grid.ranks)

    outputs = (
        by_rank(output_times(tokens, schedule.cp_size, run.costs)) if run.grid.pp > 1 else None
    )
    firsts = np.flatnonzero(schedule.micro_batch[schedule.rank == 0] == 0)
    leads = group_leads(schedule, run) if run.grid.dynamic_cp else None
    waves = Waves(by_rank(times), outputs, leads)
    wave_bounds = np.append(firsts, len(waves.busy))
    lanes = waves if run.grid.dynamic_cp else waves.select(np.s_[:, :: run.grid.cp])
    if schedule.images is None:
        return Timing(waves, wave_bounds, *step_times(lanes, wave_bounds, run))
    encoder = by_rank(row_sums(schedule.images.work, schedule.bounds))
    both = waves._replace(busy=waves.busy + encoder)
    return Timing(
        both, wave_bounds, *step_times(with_encoder(lanes, encoder, run), wave_bounds, run)
    )


def with_encoder(lanes: Waves, encoder: np.ndarray, run: Run) -> Waves:
    """Ranks that wait after each micro-batch also wait for the slowest encoder within it."""
    if run.grid.sync_point == "micro-batch":
        encoder = encoder.max(axis=1, keepdims=True)
    return lanes._replace(busy=lanes.busy + encoder)


def step_times(lanes: Waves, wave_bounds: np.ndarray, run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Each step's time, and its bubble. With equal groups, one rank of each is enough."""
    firsts = wave_bounds[:-1]
    bubbles = np.zeros(len(firsts))
    if run.grid.sync_point == "micro-batch":
        return np.add.reduceat(lanes.busy.max(axis=1), firsts), bubbles
    if lanes.leads is not None or run.grid.pp > 1:
        ends = pipeline_ends(lanes, wave_bounds, run)
    else:
        ends = np.add.reduceat(lanes.busy, firsts)
    if run.grid.pp > 1:
        mean_stage = np.add.reduceat(lanes.busy.mean(axis=1), firsts) / run.grid.pp
        bubbles = ends.mean(axis=1) - mean_stage
    return ends.max(axis=1), bubbles


def group_leads(schedule: Schedule, run: Run) -> np.ndarray:
    """Waves by ranks: whether the rank is the first of its group."""
    firsts = np.repeat(schedule.rank, schedule.cp_size).reshape(-1, run.grid.ranks)
    return firsts == np.arange(run.grid.ranks)


def pipeline_ends(waves: Waves, wave_bounds: np.ndarray, run: Run) -> np.ndarray:
    """Steps by ranks: when each is done. Steps with equally many waves are timed side by side."""
    counts = np.diff(wave_bounds)
    ranks = waves.busy.shape[1]
    ends = np.empty((len(counts), ranks))
    for count in np.unique(counts).tolist():
        order = pipeline_order(count, run.grid.pp, run.grid.vpp, run.grid.wave_multiple)
        alike = np.flatnonzero(counts == count)
        cells = np.full(len(alike), len(order.wave) * ranks)
        for start, stop in runs(bounds_of(cells), _CELLS):
            steps = alike[start:stop]
            side_by_side = waves.select(np.arange(count)[:, None] + wave_bounds[steps])
            ends[steps] = pass_ends(order, side_by_side).max(axis=0)
    return ends


def pass_ends(order: PipelineOrder, waves: Waves) -> np.ndarray:
    """Passes by steps by ranks: when each pass is done."""
    done = np.zeros((len(order.wave) + 1, *waves.busy.shape[1:]))
    passes = zip(order.wave, order.previous, order.feeder, strict=True)
    for number, (wave, previous, feeder) in enumerate(passes, 1):
        ready = np.maximum(done[previous], done[feeder])
        if waves.leads is not None:  # a group starts when its last rank is ready
            firsts = np.flatnonzero(waves.leads[wave])
            latest = np.maximum.reduceat(ready.ravel(), firsts)
            ready = np.repeat(latest, np.diff(firsts, append=ready.size)).reshape(ready.shape)
        done[number] = ready + order.durations(waves, number - 1)
    return done


@lru_cache(maxsize=256)
def pipeline_order(waves: int, pp: int, vpp: int, turn: int) -> PipelineOrder:
    """1F1B, interleaved if `vpp` is above 1. A backward pass takes twice a forward one.

    A stage runs `turn` waves through one of its virtual stages before it goes on to the next.
    """
    layers = pp * vpp  # layer l is virtual stage l // pp of stage l % pp
    queues = [_stage_queue(stage, waves, pp, vpp, turn)[::-1] for stage in range(pp)]
    numbers: dict[tuple[int, int, int], int] = {}
    rows: list[tuple[int, float, float, int, int, int, bool]] = []
    last = [0] * pp
    while any(queues):
        before = len(rows)
        for stage, queue in enumerate(queues):
            while queue:
                direction, wave, layer = queue[-1]
                outside = not 0 <= layer - direction < layers
                feeder = 0 if outside else numbers.get((direction, wave, layer - direction))
                if feeder is None:
                    break
                share = (1 if direction > 0 else 2) / (3 * layers)
                tilt = share * (layers - 1 if layer == layers - 1 else -1)
                rows.append((wave, share, tilt, last[stage], feeder, stage, direction > 0))
                last[stage] = numbers[queue.pop()] = len(rows)
        assert len(rows) > before, "the config refuses the settings that deadlock"
    return PipelineOrder(*map(np.array, zip(*rows, strict=True)))


def _stage_queue(
    stage: int, waves: int, pp: int, vpp: int, turn: int
) -> list[tuple[int, int, int]]:
    """A stage's passes as (1 for forward or -1, wave, layer): a warm-up, then one of each."""
    visits = [
        (wave, virtual)
        for first in range(0, waves, turn)
        for virtual in range(vpp)
        for wave in range(first, min(first + turn, waves))
    ]
    forward = [(1, wave, virtual * pp + stage) for wave, virtual in visits]
    backward = [(-1, wave, (vpp - 1 - virtual) * pp + stage) for wave, virtual in visits]
    later = pp - 1 - stage
    warm = later if vpp == 1 else 2 * later + (vpp - 1) * turn
    queue = forward[:warm]
    for i, back in enumerate(backward):
        queue += [*forward[warm + i : warm + i + 1], back]
    return queue
