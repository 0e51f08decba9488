"""From packs to steps: search for the fastest waves that keep drift within its limit."""

import math
from dataclasses import dataclass

import numpy as np

from packprep.config import PlanConfig
from packprep.drift import Mix
from packprep.planner.packs import Packs
from packprep.planner.waves import (
    SLACKS,
    Arrangement,
    Block,
    Limit,
    arrange,
    deal_waves,
    heaviest_first,
)
from packprep.randomness import Purpose, permutation, stream
from packprep.workers import run_tasks

BLOCK = 2**16  # packs: their surpluses stay in cache, and each has neighbours of nearly its time

_MARGIN = 0.95  # the plain shuffle's error is an estimate, here and for whoever checks the plan
_WORST = 1.5  # the worst step's limit, as a multiple of the mean's, each against a plain shuffle
_SEARCH_ROUNDS = range(11)
_ALL_ROUNDS = range(len(SLACKS))
_PARTS = 20  # of the run, which all get the same mix of steps


@dataclass(frozen=True)
class Steps:
    packs: np.ndarray  # steps by micro-batches by DP ranks
    within_limit: bool


def form_steps(packs: Packs, config: PlanConfig, workers: int) -> Steps:
    steps = len(packs) // config.packs_per_step
    if math.isinf(config.max_drift) or steps == 1:
        waves = heaviest_first(packs.times(config)).reshape(-1, config.dp)
        dealt = waves[np.argsort(deal_waves(steps, config.micro_batches), kind="stable")]
        grid = dealt.reshape(steps, config.micro_batches, config.dp)
        return Steps(_shuffle(grid, np.arange(steps), config), True)

    pieces_by_length = np.bincount(packs.lengths)
    mix = Mix.of(pieces_by_length)
    count = max(1, min(len(packs) // max(BLOCK, 256 * config.dp), steps // 32))
    seeds = stream(config.seed, Purpose.WAVES).random_raw(count).tolist()

    def block(number: int) -> Block:
        """About every `count`-th pack, which is a fair sample of them."""
        chosen = np.arange(0, len(packs), steps)[:, None] + np.arange(number, steps, count)
        return Block.of(packs, chosen.ravel(), mix, config)

    asked = limit = _limit(pieces_by_length, steps, config)
    sample = block(0)
    reach, first = _search(sample, limit, config, seeds[0])
    while not first.holds:
        # Out of reach: settle for a little more than the least drift found.
        limit = Limit(limit.mean * first.excess * 1.05, limit.worst * first.excess * 1.05)
        reach, first = _search(sample, limit, config, seeds[0])

    def work(number: int) -> Arrangement:
        # Blocks are alike, so skip the rounds that were not enough for the first.
        rounds = _ALL_ROUNDS[max(first.rounds - 3, 0) :]
        own = block(number)
        found = arrange(own, reach, limit, rounds, config, seeds[number])
        if not found.holds and reach < math.inf:
            found = arrange(own, 0.9 * reach, limit, rounds, config, seeds[number])
        return found if found.holds else _search(own, limit, config, seeds[number])[1]

    parts = [first, *run_tasks(work, range(1, count), workers)]
    grid = np.concatenate([part.packs for part in parts])
    lean = np.concatenate([part.lean for part in parts])
    return Steps(_shuffle(grid, lean, config), limit == asked and all(p.holds for p in parts))


def _limit(pieces_by_length: np.ndarray, steps: int, config: PlanConfig) -> Limit:
    """Scale a plain shuffle's errors, measured on evenly spaced quantiles of the pieces."""
    pieces = int(pieces_by_length.sum())
    tried = min(steps, max(4, 2**18 * steps // pieces))
    count = pieces * tried // steps
    ranks = ((np.arange(count) + 0.5) * (pieces / count)).astype(np.int64)
    lengths = np.searchsorted(np.cumsum(pieces_by_length), ranks, side="right")
    budgets = np.diff(np.arange(tried + 1) * int(lengths.sum()) // tried)
    shuffles = max(1, min(-(-2048 // tried), 2**21 // count, 64))
    source = stream(config.seed, Purpose.PLAIN_SHUFFLE)
    mean, worst = Mix.of(np.bincount(lengths)).shuffled_errors(lengths, budgets, shuffles, source)
    # The worst of many steps grows about as the logarithm of their number.
    worst = mean + (worst - mean) * steps.bit_length() / tried.bit_length()
    # A step that is a large part of what it was drawn from strays less.
    factor = config.max_drift * math.sqrt((1 - 1 / steps) / (1 - 1 / tried))
    return Limit(_MARGIN * factor * (mean + 1), _WORST * factor * (worst + 1))


def _search(block: Block, limit: Limit, config: PlanConfig, seed: int) -> tuple[float, Arrangement]:
    """The reach of the fastest arrangement that holds, or else of the one that is nearest to it."""
    best = math.inf, arrange(block, math.inf, limit, _ALL_ROUNDS, config, seed)
    fastest = math.fsum(block.times[:: config.dp])
    if config.dp == 1 or (best[1].holds and best[1].time <= 1.001 * fastest):
        return best
    tried = [best]
    low, high = limit.mean / 4, limit.mean * 64
    for _ in range(8):
        reach = math.sqrt(low * high)
        found = arrange(block, reach, limit, _SEARCH_ROUNDS, config, seed)
        tried.append((reach, found))
        low, high = (reach, high) if found.holds else (low, reach)
    if held := [pair for pair in tried if pair[1].holds]:
        return min(held, key=lambda pair: pair[1].time)
    tried.append((0.0, arrange(block, 0.0, limit, _ALL_ROUNDS, config, seed)))
    return min(tried, key=lambda pair: pair[1].excess)


def _shuffle(grid: np.ndarray, lean: np.ndarray, config: PlanConfig) -> np.ndarray:
    """Order the steps at random with no trend, and let the ranks take turns at heavy packs."""
    source = stream(config.seed, Purpose.STEPS)
    steps = len(grid)
    place = np.arange(steps)
    # Steps that lean alike go to different parts of the run.
    alike = np.argsort(lean, kind="stable")
    alike = alike[np.argsort(place // _PARTS * steps + permutation(steps, source))]
    grid = grid[alike[np.argsort(place % _PARTS * steps + permutation(steps, source))]]
    grid[:, 1::2] = grid[:, 1::2, ::-1]
    turns = (source.random_raw(steps) % np.uint64(config.dp)).astype(np.int64)
    ranks = (np.arange(config.dp) + turns[:, None, None]) % config.dp
    return np.take_along_axis(grid, ranks, axis=2)
