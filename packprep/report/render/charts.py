"""The figures of a whole run. Their size does not depend on the run's."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from packprep.costs.times import piece_costs
from packprep.report.render.svg import INK, Canvas, Chart, percent, ticks, whole
from packprep.report.sources import sums_by_kind
from packprep.report.stats import TIME_USES, Stats
from packprep.report.survey import COLUMNS, Survey
from packprep.wording import printable

BLUE = "#2a6fb0"
PALE = "#b9d5ee"
ORANGE = "#e08a2e"
IDLE = "#e9ecef"
_BLUES = "#b9d5ee", "#82b3dd", "#4b8cc6", "#23629f", "#0d3a69"
_TIME_COLOURS = BLUE, "#e8c547", "#7f6bb3", "#3aa38b", ORANGE, "#c9483d"
_SOURCE_COLOURS = BLUE, ORANGE, "#3aa38b", "#c9483d", "#7f6bb3", "#e8c547", "#82b3dd", "#9aa3ad"
_BINS = 60  # of lengths, at most
_BINS_PER_DOUBLING = 8  # at most


@dataclass(frozen=True)
class Bands:
    """Up to five ranges of length that hold about equally many of the run's tokens."""

    tops: np.ndarray
    legend: list[tuple[str, str]]

    @classmethod
    def of(cls, pieces_by_length: np.ndarray) -> Self:
        lengths = np.flatnonzero(pieces_by_length)
        tokens = lengths * pieces_by_length[lengths]
        bands = ((np.cumsum(tokens) - tokens / 2) / tokens.sum() * len(_BLUES)).astype(int)
        used, firsts = np.unique(bands, return_index=True)
        tops = lengths[np.append(firsts[1:], len(lengths)) - 1]
        labels = [
            f"{low:,} to {top:,}" if low < top else f"{top:,}"
            for low, top in zip(lengths[firsts], tops, strict=True)
        ]
        labels[0] = f"pieces of {labels[0]} tokens"
        return cls(tops, [(label, _BLUES[band]) for label, band in zip(labels, used, strict=True)])

    def index(self, lengths: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.tops[:-1], lengths)


def time_chart(stats: Stats) -> Chart:
    shares = asdict(stats.time_shares)
    row = 24  # pixels
    canvas = Canvas("Where the time goes", [], row * len(shares), left=130)
    high = max(shares.values()) + 0.08  # room for the longest bar's label
    canvas.x_axis("share of the simulated time", 0, high, ticks(min(high, 1), percent, 10))
    for i, (name, share) in enumerate(shares.items()):
        y = canvas.top + i * row
        end = float(canvas.x(share))
        canvas.boxes([canvas.left], [y + 2], [end - canvas.left], [row - 7], _TIME_COLOURS[i])
        canvas.text(canvas.left - 8, y + 15, TIME_USES[name], "end")
        canvas.text(end + 6, y + 15, f"{share:.1%}", "start", colour=INK)
    return canvas.chart()


def length_chart(survey: Survey) -> Chart:
    lengths = np.flatnonzero(survey.pieces_by_length)
    counts = survey.pieces_by_length[lengths]
    low = int(lengths[0] - 1).bit_length() - 1  # every length is in (2**low, 2**high]
    high = int(lengths[-1] - 1).bit_length()
    per_doubling = min(_BINS // (high - low), _BINS_PER_DOUBLING)
    edges = np.logspace(low, high, (high - low) * per_doubling + 1, base=2)
    # Whole edges, since bins narrower than one token would show as a comb.
    edges = np.unique(np.maximum(np.floor(edges + 1e-6), 0.5))
    bins = np.searchsorted(edges, lengths) - 1
    costs = piece_costs(lengths, survey.like_its_pieces(survey.run).costs)
    kinds = counts, counts * lengths, counts * costs
    pieces, tokens, work = (np.bincount(bins, kind, len(edges) - 1) / kind.sum() for kind in kinds)
    legend = [("pieces", PALE), ("tokens", BLUE), ("simulated work", ORANGE)]
    canvas = Canvas("The distribution of lengths", legend, 190)
    top = 1.08 * max(pieces.max(), tokens.max(), work.max())
    canvas.y_axis("share in each bin", top, ticks(min(top, 1), percent))
    powers = range(max(low, 0), high + 1, -(-(high - low) // 10))
    canvas.x_axis("tokens in a piece (log scale)", low, high, {k: whole(2**k) for k in powers})
    edges = np.log2(edges)
    canvas.band(edges, np.zeros_like(pieces), pieces, PALE)
    for shares, colour in (work, ORANGE), (tokens, BLUE):
        canvas.stairs(edges, shares, colour)
    return canvas.chart()


def step_time_chart(survey: Survey) -> Chart:
    edges = survey.column_bounds
    sizes = np.diff(edges)
    mean = survey.time / survey.steps
    legend = []
    if survey.steps > COLUMNS:
        legend = [(f"mean of {sizes[0]:,} steps", BLUE), ("least to most", PALE)]
    canvas = Canvas("Step time across the run", legend, 170)
    top = 1.1 * survey.column_longest.max() / mean
    canvas.y_axis("time ÷ the mean step's", top, ticks(top, "{:.3g}".format))
    _step_axis(canvas, "step", survey.steps)
    canvas.band(edges - 0.5, survey.column_shortest / mean, survey.column_longest / mean, PALE)
    canvas.stairs(edges - 0.5, survey.column_times / sizes / mean, BLUE)
    return canvas.chart()


def length_mix_chart(survey: Survey, bands: Bands) -> Chart:
    kinds = bands.index(np.arange(bands.tops[-1] + 1)).astype(np.uint8)[survey.excerpt.lengths]
    return _mix_chart("Each step's mix of lengths", survey, bands.legend, kinds)


def source_mix_chart(survey: Survey, stats: Stats) -> Chart:
    """The smallest sources share the last colour."""
    names = [printable(source.name) for source in stats.sources]
    most = len(_SOURCE_COLOURS)
    kinds = np.arange(len(names)).astype(np.uint8)
    if len(names) > most:
        largest = np.sort(np.argsort(-survey.source_tally.shares, kind="stable")[: most - 1])
        kinds[:] = most - 1
        kinds[largest] = np.arange(most - 1)
        names = [*(names[i] for i in largest), f"{len(names) - most + 1:,} others"]
    legend = list(zip(names, _SOURCE_COLOURS, strict=False))
    return _mix_chart("Each step's mix of sources", survey, legend, kinds[survey.excerpt.sources])


def _mix_chart(
    title: str, survey: Survey, legend: Sequence[tuple[str, str]], kinds: np.ndarray
) -> Chart:
    """Single steps are drawn, because the mean of many would hide how far each one strays."""
    excerpt = survey.excerpt
    chosen, pieces = excerpt.spread(COLUMNS)
    sizes = excerpt.sizes[chosen]
    sums = sums_by_kind(excerpt.lengths[pieces], sizes, kinds[pieces], len(legend)).cumsum(axis=1)
    tops = sums / np.maximum(sums[:, -1:], 1)
    canvas = Canvas(title, legend, 150)
    canvas.y_axis("share of its tokens", 1, ticks(1, percent))
    some = f" ({len(chosen):,} single steps are shown)" if len(chosen) < survey.steps else ""
    _step_axis(canvas, "step" + some, survey.steps)
    edges = np.append(excerpt.steps[chosen], survey.steps) - 0.5
    for i in reversed(range(len(legend))):
        canvas.band(edges, np.zeros(len(chosen)), tops[:, i], legend[i][1])
    return canvas.chart()


def _step_axis(canvas: Canvas, label: str, steps: int) -> None:
    canvas.x_axis(label, -0.5, steps - 0.5, ticks(steps - 1, whole, 8, least=1))
