"""Steps in the form that the kernels of `balanced` take. Every stage of the method reads these.

- A *level* is an index into the sizes that a group of ranks may have, smallest first. Without
  dynamic CP there is only level 0.
- A piece's *load* is its padded tokens and its *cost*, the time that one rank would need for it.
  Padding depends on the group's size, so a piece has a load at each level.
- A *lane* is the packs whose times add up before ranks wait for each other. Where they wait after
  every wave, each pack is a lane. Where they wait only after the step, the lanes are `by_rank`:
  each has all the packs of one group of ranks, and the whole step counts as one wave.
"""

from typing import Any, NamedTuple

import numpy as np

from packprep.costs.times import piece_costs
from packprep.planner.jit import inner, part
from packprep.planner.sample_count.placement import Batches
from packprep.ragged import aligned, stable_order
from packprep.settings.run import Run

Record = Any  # one element of an array of records. Setting a field of it changes the array


def record(**fields: type) -> np.dtype:
    """The dtype of an array whose elements have named fields. Kernels read `packs[3].tokens`."""
    return np.dtype(list(fields.items()), align=True)


LOAD = record(tokens=float, cost=float)
GROUP = record(
    ranks=float,
    per_rank=float,  # 1 / ranks, as multiplying is quicker than dividing
    capacity=float,  # of its pack, in padded tokens
    rate=float,  # the least cost of a token: 1, plus the time to exchange it within the group
)


class Tables(NamedTuple):
    """Many steps. The kernels number each step's pieces from the longest to the shortest."""

    order: np.ndarray  # by piece: its position before that sort
    bounds: np.ndarray  # step i has the pieces from bounds[i] up to bounds[i + 1]
    loads: np.ndarray  # a LOAD by piece and level
    groups: np.ndarray  # a GROUP by level
    ranks: int
    max_pieces: int  # in a pack
    launch: float  # the fixed time of a wave
    by_rank: bool

    @classmethod
    def of(cls, steps: Batches, run: Run) -> "Tables":
        order = stable_order((steps.step + 1 << 32) - steps.lengths)  # by step, then longest first
        lengths = steps.lengths.take(order)
        padded = np.empty((len(order), len(run.grid.cp_sizes)), np.int64)
        for level, size in enumerate(run.grid.cp_sizes):
            padded[:, level] = aligned(lengths.astype(np.int64), run.grid.alignment_for(size))
        costs = piece_costs(padded, run.costs, steps.squares_of(order[:, None]))
        return _tables(order, steps.bounds, padded, costs, run)

    @classmethod
    def of_packs(cls, tokens: np.ndarray, costs: np.ndarray, run: Run) -> "Tables":
        """Token-budget steps in which each pack counts as one piece, in the order given."""
        bounds = np.arange(0, len(tokens) + 1, run.packs_per_step)
        tables = _tables(np.arange(len(tokens)), bounds, tokens[:, None], costs[:, None], run)
        return tables._replace(max_pieces=1)

    def with_attention_times(self, factor: float) -> "Tables":
        loads = self.loads.copy()
        loads["cost"] = loads["tokens"] + factor * (loads["cost"] - loads["tokens"])
        return self._replace(loads=loads)

    def sorted(self, placement: np.ndarray) -> np.ndarray:
        """The placement with its pieces in the kernels' order."""
        return placement.take(self.order, axis=1)

    def unsorted(self, placement: np.ndarray) -> np.ndarray:
        """The placement with its pieces back in their first order."""
        result = np.empty_like(placement)
        for row, values in zip(result, placement, strict=True):  # far quicker than all rows at once
            row[self.order] = values
        return result


def _tables(
    order: np.ndarray, bounds: np.ndarray, tokens: np.ndarray, costs: np.ndarray, run: Run
) -> Tables:
    groups = [
        (size, 1 / size, run.grid.capacity_for(size), 1 + run.costs.cp_exchange * (size - 1))
        for size in run.grid.cp_sizes
    ]
    loads = np.empty(tokens.shape, LOAD)
    loads["tokens"] = tokens
    loads["cost"] = costs
    return Tables(
        order=order,
        bounds=bounds,
        loads=loads,
        groups=np.array(groups, GROUP),
        ranks=run.grid.ranks,
        max_pieces=run.grid.max_samples_per_pack or len(order),
        launch=float(run.costs.launch_cost),
        by_rank=run.grid.sync_point == "step" and not run.grid.dynamic_cp,
    )


class Step(NamedTuple):
    """One step of the `Tables`, with its pieces numbered from 0."""

    number: int
    start: int  # its pieces in the tables
    stop: int
    loads: np.ndarray
    groups: np.ndarray
    ranks: int
    max_pieces: int
    launch: float
    by_rank: bool


@inner
def one_step(tables: Tables, number: int) -> Step:
    start = tables.bounds[number]
    stop = tables.bounds[number + 1]
    limits = tables.groups, tables.ranks, tables.max_pieces, tables.launch, tables.by_rank
    return Step(number, start, stop, tables.loads[start:stop], *limits)


@part
def group_time(group: Record, tokens: float, cost: float) -> float:
    """How long a group takes for a load, without the launch.

    The exchange runs alongside attention, so the longer of the two counts. On 2 ranks with a rate
    of 1.5, 10 tokens take 10 if they cost 20. If they cost 12, the exchange shows: they take 7.5.
    """
    time: float = max(cost, group.rate * tokens) / group.ranks
    return time
