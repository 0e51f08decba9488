"""One step: when each rank runs which pack, as a chart, as text and as JSON."""

from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from packprep.costs.times import useful_costs
from packprep.errors import ConfigError
from packprep.plan.stored import Plan
from packprep.ragged import row_maxima, row_sums
from packprep.report.render.charts import BLUE, IDLE, PALE, Bands
from packprep.report.render.svg import INK, MUTED, RIGHT, Canvas, Chart, ticks, whole
from packprep.report.sources import sums_by_kind
from packprep.settings.grid import Grid
from packprep.settings.run import Run
from packprep.settings.scan_config import is_number
from packprep.simulation.simulator import Waves, pass_ends, pipeline_order, simulate
from packprep.wording import counted

MOST_ROWS = 32

_FINEST = 2  # pixels; boxes that begin within so little of each other are drawn as one
_LETTERS = 72  # across the terminal's timeline
_THINNEST = 0.05  # pixels; a thinner box is not drawn
_MOST_BARRIERS = 64  # more lines would hide the packs
_MARKS = "0123456789abcdefghij."  # forward, backward, and last of all idle
_BY_PACK = "micro_batch", "rank", "cp_size", "time"
_BY_PIECE = "sample_ids", "sample_offsets", "lengths", "padded_lengths"


class Row(NamedTuple):
    """The passes of one pipeline stage of one lane: a CP group, or with dynamic CP a rank."""

    label: str
    stage: int
    packs: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    forward: np.ndarray


class Passes(NamedTuple):
    """A step's forward and backward passes. Without a pipeline, a wave is one forward pass."""

    wave: np.ndarray
    stage: np.ndarray
    forward: np.ndarray
    starts: np.ndarray  # passes by lanes
    ends: np.ndarray


class Timeline:
    def __init__(self, plan: Plan, step: int) -> None:
        steps = plan.manifest.counts.steps
        if not is_number(step, Integral) or not 0 <= step < steps:
            raise ConfigError(f"The plan has no step {step!r}. Choose one from 0 to {steps - 1}.")
        self._step = int(step)
        self._run = run = Run.of(plan.manifest.settings)
        self._schedule = schedule = plan.step(step, None).schedule
        timing = simulate(schedule, run)
        self._time = float(timing.steps[0])
        self._balance = float(timing.busy.mean(axis=1).sum() / run.grid.pp / self._time)
        self._lane_ranks = 1 if run.grid.dynamic_cp else run.grid.cp
        packs = np.repeat(np.arange(schedule.packs), schedule.cp_size).reshape(timing.busy.shape)
        self._packs = packs[:, :: self._lane_ranks]  # waves by lanes
        lanes = timing.waves.select(np.s_[:, :: self._lane_ranks])
        self._pack_times = np.zeros(schedule.packs)
        self._pack_times[self._packs] = lanes.busy
        self._passes = _passes(lanes, run.grid)

    def as_dict(self) -> dict[str, Any]:
        columns = vars(self._schedule) | {"time": self._pack_times}
        packs = [
            {name: columns[name][pack].item() for name in _BY_PACK}
            | {name: columns[name][start:stop].tolist() for name in _BY_PIECE}
            for pack, (start, stop) in enumerate(pairwise(self._schedule.bounds))
        ]
        return {"step": self._step, "time": self._time, "balance": self._balance, "packs": packs}

    def as_text(self) -> str:
        schedule = self._schedule
        rows, note = self._rows()
        room = max(len(row.label) for row in rows)
        moments = (np.arange(_LETTERS) + 0.5) * self._time / _LETTERS
        key = "a digit is a micro-batch"
        if self._run.grid.pp > 1:
            key = "a digit is a micro-batch's forward pass, a letter its backward pass (a for 0)"
        lines = [f"Step {self._step}: {self._heading()}, simulated time {self._time:,.0f}", ""]
        lines.append(f"Ranks over time{note}: {key}, and a dot is idle.")
        for row in rows:
            now = np.minimum(np.searchsorted(row.ends, moments), len(row.ends) - 1)
            marks = schedule.micro_batch[row.packs[now]] % 10 + 10 * ~row.forward[now]
            marks[(moments < row.starts[now]) | (moments > row.ends[now])] = -1
            lines.append(f"  {row.label:>{room}}  " + "".join(_MARKS[mark] for mark in marks))
        columns = {
            "micro-batch": schedule.micro_batch,
            "rank": schedule.rank,
            "cp_size": schedule.cp_size,
            "pieces": np.diff(schedule.bounds),
            "tokens": row_sums(schedule.lengths, schedule.bounds),
            "padded": row_sums(schedule.padded_lengths, schedule.bounds),
            "longest": row_maxima(schedule.lengths, schedule.bounds),
            "time": self._pack_times,
        }
        lines += ["", "".join(f"{name:>12}" for name in columns)]
        packs = zip(*columns.values(), strict=True)
        return "\n".join(lines + ["".join(f"{value:12,.0f}" for value in pack) for pack in packs])

    def chart(self, remark: str, bands: Bands) -> Chart:
        """Bare numbers are pixels."""
        rows, note = self._rows()
        staged = self._run.grid.pp > 1
        legend = [("forward", PALE), ("backward", BLUE)] if staged else bands.legend
        colours = [colour for _, colour in legend]
        pitch = min(max(200 // len(rows), 13), 44)  # from one row to the next
        left = max(48 + 6.5 * max(len(row.label) for row in rows), 76)  # room for the labels
        title = f"Step {self._step}{remark}: {self._heading()}"
        canvas = Canvas(title, [*legend, ("idle", IDLE)], pitch * len(rows), left)
        canvas.y_axis("rank")
        marks = ticks(self._time, whole, 8, least=1)
        canvas.x_axis(f"simulated time, in tokens' work{note}", 0, self._time, marks)
        canvas.boxes([left], [canvas.top], [RIGHT - left], [pitch * len(rows)], IDLE)
        shares = self._band_shares(bands)
        for i, row in enumerate(rows):
            y = canvas.top + i * pitch
            canvas.text(left - 8, y + pitch / 2 + 4, row.label, "end", style='font-size="11"')
            heights = np.full(len(row.packs), pitch - 1.5)
            parts = np.eye(2)[1 - row.forward] if staged else shares[row.packs]
            if staged and i and not row.stage:  # a line between lanes
                canvas.line([left, RIGHT], [y - 0.7] * 2, MUTED, 0.6)
            if not staged and i + 1 < len(rows):  # the ranks of one group make one box
                heights[np.isin(row.packs, rows[i + 1].packs)] = pitch + 0.5
            _draw(canvas, row, y, heights, dict(zip(colours, parts.T, strict=True)))
        if self._run.grid.sync_point == "micro-batch" and len(self._packs) <= _MOST_BARRIERS:
            for x in canvas.x(self._passes.ends.max(axis=1)):
                canvas.line([x, x], [canvas.top - 4, canvas.bottom], INK)
        return canvas.chart()

    def _heading(self) -> str:
        tokens = counted(int(self._schedule.lengths.sum()), "token")
        return f"{tokens} in {counted(len(self._packs), 'wave')}, balance {self._balance:.1%}"

    def _band_shares(self, bands: Bands) -> np.ndarray:
        """Packs by bands of length: the share of the pack's work."""
        lengths = self._schedule.lengths
        costs = useful_costs(self._schedule, self._run.costs)
        sizes = np.diff(self._schedule.bounds)
        work = sums_by_kind(costs, sizes, bands.index(lengths), len(bands.tops))
        return work / np.maximum(work.sum(axis=1, keepdims=True), 1)

    def _rows(self) -> tuple[list[Row], str]:
        """Of many lanes, a spread from the busiest to the idlest, and a note that says so."""
        grid = self._run.grid
        width = self._lane_ranks
        lanes = np.arange(grid.ranks // width)
        most = max(MOST_ROWS // grid.pp, 1)
        note = ""
        if len(lanes) > most:
            slowest_first = np.argsort(-self._pack_times[self._packs].sum(axis=0), kind="stable")
            lanes = np.sort(slowest_first[np.linspace(0, len(lanes) - 1, most).astype(int)])
            note = f" ({most * width:,} of {grid.ranks:,} ranks, with the busiest)"
        rows = []
        for lane in lanes:
            first = lane * width
            ranks = f"{first}-{first + width - 1}" if width > 1 else str(first)
            for stage in range(0, grid.pp, -(-grid.pp // MOST_ROWS)):
                on_stage = self._passes.stage == stage
                row = Row(
                    label=f"{ranks}, stage {stage}" if grid.pp > 1 else ranks,
                    stage=stage,
                    packs=self._packs[self._passes.wave[on_stage], lane],
                    starts=self._passes.starts[on_stage, lane],
                    ends=self._passes.ends[on_stage, lane],
                    forward=self._passes.forward[on_stage],
                )
                rows.append(row)
        return rows, note


def _draw(
    canvas: Canvas, row: Row, y: float, heights: np.ndarray, parts: dict[str, np.ndarray]
) -> None:
    """`parts` has each colour's share of each box."""
    lefts = canvas.x(row.starts)
    firsts = np.flatnonzero(np.diff(lefts // _FINEST, prepend=-1))
    lasts = np.append(firsts[1:], len(lefts)) - 1  # only the last of merged boxes can be wide
    lefts = lefts[firsts]
    widths = canvas.x(row.ends[lasts]) - lefts
    widths -= widths > 4  # a gap, to tell packs apart
    for colour, shares in reversed(parts.items()):
        spans = shares[lasts] * widths
        seen = spans > _THINNEST
        canvas.boxes(lefts[seen], np.full(seen.sum(), y), spans[seen], heights[lasts][seen], colour)
        lefts = lefts + spans


def _passes(lanes: Waves, grid: Grid) -> Passes:
    busy = lanes.busy
    count = len(busy)
    plain = np.arange(count), np.zeros(count, int), np.ones(count, bool)
    if grid.sync_point == "micro-batch":
        starts = np.zeros_like(busy) + np.append(0, np.cumsum(busy.max(axis=1)))[:-1, None]
        return Passes(*plain, starts, starts + busy)
    order = pipeline_order(count, grid.pp, grid.vpp, grid.wave_multiple)
    ends = pass_ends(order, lanes)[1:]
    starts = ends - order.durations(lanes)
    if grid.pp == 1:
        return Passes(*plain, starts[order.forward], ends[~order.forward])
    return Passes(order.wave, order.stage, order.forward, starts, ends)
