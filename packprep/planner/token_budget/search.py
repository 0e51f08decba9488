"""Stage 5: search for the fastest waves that keep drift within its limit.

`waves.arrange` has two dials. A longer *reach* puts more packs of nearly equal time in a wave,
which is faster and drifts more. Rounds of swaps with more *slack* let waves grow slower, to drift
less. A *trial* is one call of it, and *holds* if its drift ends within the limit.

A *block* is a fair sample of the packs. The dials are set on the first, and used for the others.
The numbers here are tuned: they trade the planner's time against the plan's, never its validity.
"""

import math
from functools import partial

import numpy as np

from packprep.planner.token_budget.blocks import Block
from packprep.planner.token_budget.packs import Packs
from packprep.planner.token_budget.waves import Arrangement, Limit, Round, arrange
from packprep.randomness import Purpose, stream
from packprep.settings.run import Run
from packprep.simulation.drift import BUCKETS, Mix
from packprep.tasks.workers import run_tasks

BLOCK = 2**16  # packs: their surpluses stay in cache, and each has neighbours of nearly its time
_BLOCK_WAVES = 256  # at least, so that the packs of a wave are close in time even with many ranks
_BLOCK_STEPS = 32  # at least, so that swaps have steps to choose from
# A plan of so many packs has smaller blocks, and a higher price on rounds. It is then made in two
# thirds of the time, and may run up to 0.2% slower.
_LARGE_PLAN = 2**21
_SMALL_BLOCK = 2**14
_TILE = 8  # neighbouring packs that go to one block, which is quicker to read

# Slack grows by about half each round, so the limit is met with little more than it needs.
_SLACKS = [0, 0, 0, 1e-4, 2e-4, 3e-4, 5e-4, 7e-4, 1e-3, 1.4e-3, 2e-3]
_SLACKS += [3e-3, 4e-3, 6e-3, 8e-3, 0.012, 0.017, 0.024, 0.034]
_ALL_ROUNDS = [Round(slack) for slack in _SLACKS]
# The first rounds gain most, so a trial ends early if it is still this many times the limit.
_FIRST_TRIAL = _ALL_ROUNDS[:3] + [Round(slack, hopeless=3) for slack in _SLACKS[3:]]
_HOPELESS = [math.inf, math.inf, 2, 1.5, 1.3, 1.2, 1.15, 1.1, 1.1, 1.05, 1.05]
_QUICK_TRIAL = list(map(Round, _SLACKS, _HOPELESS))
_PATIENT_TRIAL = _ALL_ROUNDS[:13]  # for a small block, where rounds are cheap

_FAST_ENOUGH = 1.001  # times the fastest waves possible: a search could gain next to nothing
_OCTAVES = -1.0, 5.0  # the reaches to search: from half the limit on the mean error to 32 times it
_NARROWINGS = 5  # each keeps a third of that range, so the last is a 40th of an octave wide
_NEARLY_HELD = 1.5  # times the limit: a first trial that ends below it shows that slack works well
_BOLDER = 0.12, 0.3  # octaves beyond the best reach, which more slack may then make up for
_SETTLE = 1.05  # times the least drift found: a limit that the next search is likely to meet
_ROUND_PRICE = 5e-6  # the share of the run's time that is worth a round of swaps in one block
_LARGE_ROUND_PRICE = 1.5e-5
_PRICED_BLOCKS = 50  # at most, so that a large plan does not give up much speed to be made sooner
_BLOCKS_PER_SKIP = 8  # early rounds save a little slack; one is skipped for each so many blocks
_KEPT_ROUNDS = 4  # of those that the first block needed, since one round alone does too little
_LAST_TRIES = _ALL_ROUNDS[-1:] * 3  # cheaper than a new search, for a block that just misses
_ROUNDING_MARGIN = 3  # the limit must be this many times what rounding can hide, to be trusted


def arrange_blocks(
    packs: Packs, times: np.ndarray, mix: Mix, asked: Limit, run: Run, workers: int
) -> tuple[np.ndarray, np.ndarray, bool]:
    """`Arrangement.packs` and `Arrangement.lean` for all steps, and whether the limit holds."""
    steps = len(packs) // run.packs_per_step
    is_large = len(packs) >= _LARGE_PLAN
    blocks = max(1, min(len(packs) // _least_packs(is_large, run), steps // _BLOCK_STEPS))
    seeds = stream(run.seed, Purpose.WAVES).random_raw(blocks).tolist()

    def draw_block(number: int) -> Block:
        """See the packs as a table with `steps` columns. Blocks take turns at tiles of columns."""
        tiles = np.arange(number * _TILE, steps, blocks * _TILE)
        columns = (tiles[:, None] + np.arange(_TILE)).ravel()
        chosen = np.arange(0, len(packs), steps)[:, None] + columns[columns < steps]
        return Block.of(packs, times, chosen.ravel(), mix, run)

    first_block = draw_block(0)
    limit = asked
    trials = _search(first_block, limit, run, seeds[0], workers)
    while not any(trial.holds for trial in trials):  # the limit cannot be met, so loosen it
        excess = _SETTLE * min(trial.excess for trial in trials)
        limit = Limit(limit.mean * excess, limit.worst * excess)
        trials = _search(first_block, limit, run, seeds[0], workers)
    price = (_LARGE_ROUND_PRICE if is_large else _ROUND_PRICE) * min(blocks - 1, _PRICED_BLOCKS)
    best_trials = [trial for trial in trials if trial.holds]
    best_trials.sort(key=lambda trial: trial.time * (1 + price * trial.rounds))

    def arrange_like_first(number: int) -> Arrangement:
        """Blocks are alike, so what held for the first nearly always holds."""
        block = draw_block(number)
        tried = []
        for trial in best_trials:
            skipped = max(min(trial.rounds - _KEPT_ROUNDS, blocks // _BLOCKS_PER_SKIP), 0)
            rounds = _ALL_ROUNDS[skipped:] + _LAST_TRIES
            tried.append(arrange(block, trial.reach, limit, rounds, run, seeds[number]))
            if tried[-1].holds:
                return tried[-1]
        tried += _search(block, limit, run, seeds[number], 1)
        return min(tried, key=lambda trial: (max(trial.excess, 1), trial.time))

    parts = [best_trials[0], *run_tasks(arrange_like_first, range(1, blocks), workers)]
    grid = np.concatenate([part.packs for part in parts])
    lean = np.concatenate([part.lean for part in parts])
    # Surpluses are rounded, which can hide all the drift there is among pieces of a few tokens.
    hidden = BUCKETS / 2 * run.packs_per_step / first_block.scale
    trusted = _ROUNDING_MARGIN * hidden < limit.mean
    return grid, lean, limit == asked and trusted and all(part.holds for part in parts)


def _least_packs(is_large: bool, run: Run) -> int:
    """Of a block."""
    usual = max(BLOCK, _BLOCK_WAVES * run.grid.dp)
    return min(usual, max(_SMALL_BLOCK, 2 * _BLOCK_WAVES * run.grid.dp)) if is_large else usual


def _search(block: Block, limit: Limit, run: Run, seed: int, workers: int) -> list[Arrangement]:
    """All trials: an endless reach, and if that is slow or fails, a search for the longest one."""
    endless = arrange(block, math.inf, limit, _FIRST_TRIAL, run, seed)
    trials = [endless]
    fastest = math.fsum(block.times[:: run.grid.dp])
    if run.grid.dp == 1 or (endless.holds and endless.time <= _FAST_ENOUGH * fastest):
        return trials

    def attempt(rounds: list[Round], octave: float) -> Arrangement:
        """The reach is about `limit.mean * 2**octave`, in a form that rounds alike everywhere."""
        whole, fraction = divmod(octave, 1)
        reach = math.ldexp(limit.mean * (1 + fraction), int(whole))
        return arrange(block, reach, limit, rounds, run, seed)

    # Like bisection, but in thirds, so that two trials can run at once.
    rounds = _QUICK_TRIAL if len(block.times) > BLOCK // 2 else _PATIENT_TRIAL
    low, high = _OCTAVES
    width = high - low
    for _ in range(_NARROWINGS):
        width /= 3
        near, far = run_tasks(partial(attempt, rounds), (low + width, low + 2 * width), workers)
        trials += [near, far]
        if far.holds:
            low += 2 * width
        elif near.holds:
            low += width
    if 1 < endless.excess < _NEARLY_HELD:
        octaves = [low + extra for extra in _BOLDER]
        trials += run_tasks(partial(attempt, _ALL_ROUNDS), octaves, workers)
    if not any(trial.holds for trial in trials):  # the last resort: the least drift there is
        trials.append(arrange(block, 0.0, limit, _ALL_ROUNDS, run, seed))
    return trials
