"""A lower bound on the simulated time of any plan. `docs/inspect.md` gives the argument."""

import numpy as np

from packprep.costs.times import attention, pack_times, piece_costs
from packprep.ragged import aligned, bounds_of, row_sums, runs
from packprep.settings.run import Run

_AT_ONCE = 2**20  # pieces


def least_times(lengths: np.ndarray, bounds: np.ndarray, run: Run) -> np.ndarray:
    """For each set of pieces, a time that no placement of them in waves can beat."""
    times = []
    for start, stop in runs(bounds, _AT_ONCE):
        set_bounds = bounds[start : stop + 1] - bounds[start]
        # One sort puts each set's pieces longest first, as the set's number fills the upper bits.
        sets = np.repeat(np.arange(stop - start), np.diff(set_bounds)) << 32
        ordered = sets - np.sort(sets - lengths[bounds[start] : bounds[stop]])
        times.append(_least_times(ordered, np.ones_like(ordered), set_bounds, run))
    return np.concatenate(times)


def least_time(pieces_by_length: np.ndarray, run: Run) -> float:
    """The same for one set of any size, from its number of pieces of each length."""
    lengths = np.flatnonzero(pieces_by_length)[::-1]
    bounds = np.array([0, len(lengths)])
    return float(_least_times(lengths, pieces_by_length[lengths], bounds, run)[0])


def least_time_in_steps(pieces_by_length: np.ndarray, steps: int, run: Run) -> float:
    """The same, of token-budget plans that have this many steps.

    In a pipeline, the last stage waits for the first pack's forward pass, and the step then ends
    with the last pack's backward pass. These packs must hold what the others have no room for, and
    cost least if that is the shortest pieces.
    """
    grid = run.grid
    least = least_time(pieces_by_length, run)
    if grid.pp == 1 or grid.dynamic_cp:
        return least
    lengths = np.flatnonzero(pieces_by_length)
    counts = pieces_by_length[lengths]
    tokens, _ = _smallest_groups(lengths, run)
    tokens_before = bounds_of(tokens * counts)
    costs_before = np.append(0, np.cumsum(piece_costs(tokens, run.costs) * counts))
    room = steps * grid.dp * grid.capacity  # of one wave in every step

    def cheapest(waves: int) -> float:
        """The mean rank's time in so many of each step's waves, without the output layer."""
        held = max(int(tokens_before[-1]) - (run.steps.waves - waves) * room, 0)
        cost = float(np.interp(held, tokens_before, costs_before))
        cost = max(cost, held * (1 + run.costs.cp_exchange * (grid.cp - 1)))
        launches = waves * steps * run.costs.launch_cost
        return (cost - run.costs.output_share * held) / grid.ranks + launches

    ends = (cheapest(2) + cheapest(1)) / 3 if run.steps.waves > 1 else cheapest(1)
    outputs = run.costs.output_share * int(tokens_before[-1]) / grid.ranks
    work = float(_mean_work(lengths, counts, np.array([0]), run)[0])
    load = work - outputs + steps * run.steps.waves * run.costs.launch_cost
    return max(least, (load + (grid.pp - 1) * ends / grid.vpp) / grid.pp + outputs)


def least_waves(lengths: np.ndarray, bounds: np.ndarray, run: Run) -> np.ndarray:
    """For each set of pieces, a number of waves that it needs."""
    tokens, _ = _smallest_groups(lengths, run)
    return _least_waves(tokens, np.ones_like(tokens), bounds, run)


def _least_waves(
    tokens: np.ndarray, counts: np.ndarray, bounds: np.ndarray, run: Run
) -> np.ndarray:
    waves = -(-row_sums(tokens * counts, bounds) // _wave_capacity(run))
    packs = run.grid.ranks // run.grid.cp_sizes[0]
    if run.grid.max_samples_per_pack:
        wave_pieces = packs * run.grid.max_samples_per_pack
        waves = np.maximum(waves, -(-row_sums(counts, bounds) // wave_pieces))
    if not run.grid.dynamic_cp:  # no two pieces of over half a pack can share one
        lone = row_sums((2 * tokens > run.grid.capacity) * counts, bounds)
        waves = np.maximum(waves, -(-lone // packs))
    return waves + -waves % run.wave_unit


def _wave_capacity(run: Run) -> int:
    return max(run.grid.capacity_for(size) * (run.grid.ranks // size) for size in run.grid.cp_sizes)


def _smallest_groups(lengths: np.ndarray, run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's least padded length, and the least size of its group."""
    sizes = run.grid.cp_sizes
    if len(sizes) == 1:
        padded = aligned(lengths.astype(np.int64), run.grid.alignment_for(sizes[0]))
        return padded, np.full(len(lengths), sizes[0])
    level = np.searchsorted([run.grid.capacity_for(size) for size in sizes], lengths)
    alignments = np.array([run.grid.alignment_for(size) for size in sizes])
    return lengths + -lengths % alignments[level], np.array(sizes)[level]


def _mean_work(lengths: np.ndarray, counts: np.ndarray, firsts: np.ndarray, run: Run) -> np.ndarray:
    """For each set, the least time of the mean rank, without launches."""
    tokens, sizes = _smallest_groups(lengths, run)
    costs = piece_costs(tokens, run.costs)
    # A piece's attention hides at most the exchange of a full pack.
    rates = run.costs.cp_exchange * (sizes - 1)
    hides = np.minimum(costs - tokens, rates.max() * run.grid.largest_capacity)
    exposed = np.maximum(np.add.reduceat((rates * tokens - hides) * counts, firsts), 0)
    return (np.add.reduceat(costs * counts, firsts) + exposed) / run.grid.ranks


def _least_times(
    lengths: np.ndarray, counts: np.ndarray, bounds: np.ndarray, run: Run
) -> np.ndarray:
    """Each set has `counts` pieces of each of its `lengths`, longest first."""
    tokens, _ = _smallest_groups(lengths, run)
    waves = _least_waves(tokens, counts, bounds, run)
    firsts = bounds[:-1]
    squares = attention(tokens, run.costs.windows)
    costs = tokens + squares / run.costs.crossover
    work = _mean_work(lengths, counts, firsts, run)
    # No group is quicker than the largest would be with the padding of the smallest.
    alone = pack_times(tokens, squares, run.grid.cp_sizes[-1], run.costs) - run.costs.launch_cost
    if run.grid.dynamic_cp and run.costs.cp_exchange > 1:  # unless the exchange outweighs the work
        alone = costs / run.grid.ranks

    if run.grid.sync_point == "pipeline":
        outputs = run.costs.output_share * row_sums(tokens * counts, bounds) / run.grid.ranks
        return _pipeline(work, outputs, alone[firsts], waves, run)
    time = np.maximum(work, alone[firsts])
    if run.grid.sync_point == "micro-batch":
        time = np.maximum(time, _by_waves(tokens * counts, costs * counts, alone, bounds, run))
    return time + run.costs.launch_cost * waves


def _by_waves(
    tokens: np.ndarray, costs: np.ndarray, alone: np.ndarray, bounds: np.ndarray, run: Run
) -> np.ndarray:
    """The k slowest waves hold at most k waves' tokens, so the next one has a piece this long.

    Each of them lasts as long as that piece, and the other waves share what they cannot hold.
    That sum is convex in k while wave k lies within one length, so only the first and the last two
    waves that begin in each length need trying.
    """
    room = _wave_capacity(run)
    starts = bounds_of(tokens)
    cost_starts = np.append(0, np.cumsum(costs))
    sets = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    origins = starts[bounds[sets]]
    # The waves of its set that begin before each length's tokens do, and before they end.
    before = -((origins - starts[:-1]) // room)
    after = -((origins - starts[1:]) // room)
    heads = np.append(0, np.cumsum((after - before) * alone))
    leading = np.flatnonzero(after > before)  # the lengths in which a wave begins
    before = before[leading]
    after = after[leading]
    sets = sets[leading]
    k = np.stack([before + 1, np.maximum(after - 1, before + 1), after])
    slowest = heads[leading] - heads[bounds[sets]] + (k - before) * alone[leading]
    last = bounds[sets + 1]
    end = np.minimum(origins[leading] + k * room, starts[last])
    rest = cost_starts[last] - np.interp(end, starts, cost_starts)
    rate = 1 + run.costs.cp_exchange * (run.grid.cp_sizes[0] - 1)
    rest = np.maximum(rest, rate * (starts[last] - end))
    times = (slowest + rest / run.grid.ranks).max(axis=0)
    return np.maximum.reduceat(times, np.flatnonzero(before == 0))


def _pipeline(
    work: np.ndarray, outputs: np.ndarray, longest: np.ndarray, waves: np.ndarray, run: Run
) -> np.ndarray:
    """The mean pipeline's load on its last stage, and the least that filling and draining add."""
    launch = run.costs.launch_cost
    later = run.grid.pp - 1  # stages after the first
    shared = work - outputs  # by all stages
    if run.grid.vpp > 1:
        load = shared + launch * (waves + later / run.grid.vpp)
        return np.maximum(load / run.grid.pp + outputs, longest + launch)
    count = run.steps.waves or np.maximum(waves, np.sqrt(later * work / 3 / max(launch, 1e-9)))
    launches = launch * np.maximum(waves, count)
    # The bubble is at least a forward pass of the heaviest pack, and of the first.
    equal_stages = (shared + launches + later * (shared / count + 2 * launch) / 3) / run.grid.pp
    last_stage = (shared + launch * (waves + later)) / run.grid.pp + outputs
    return np.maximum(np.maximum(equal_stages, last_stage), longest + launch)
