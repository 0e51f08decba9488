"""Stage 4: form a block's packs into waves, and its waves into steps, fast and with little drift.

Packs are numbered from the heaviest to the lightest. Each has a *surplus*: a row of numbers, one
for each bucket of lengths, that says how its mix differs from the corpus's (see `blocks.py`). The
surplus of several packs is the sum of their rows, and their *error* adds up its absolute values.
So [3, -1] has the error 4, and together with [-2, 1] the error 1. Drift is the steps' error.

A wave lasts as long as its heaviest pack, so the fastest waves are consecutive packs. But those are
alike, and their surpluses pile up. So a wave takes consecutive packs, its *head*, only while their
error is within a *reach*. The lightest packs, left over at the end, fill the gaps at random.

Swaps then lower the errors. They cost no time at first, since a wave can take any pack up to its
heaviest. Later rounds also let each wave grow by a little *slack*.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from packprep.planner.jit import lean_kernel, part, prefetch, scaled_below
from packprep.planner.token_budget.blocks import Block, heaviest_first, prefetch_row
from packprep.randomness import permutation
from packprep.settings.run import Run
from packprep.simulation.drift import BUCKETS

_AHEAD = 8  # offers: a row is asked for this early, to hide the wait for memory
_CHEAP_OFFERS = 2**13  # take next to no time, so a small block makes several passes a round
_MOST_PASSES = 16  # over the packs in a round: more would mostly repeat the same offers
_WAVE_PASSES = 8  # at most for each pass over the packs, since waves are fewer and swap at no cost
_WEIGHT_RANGE = 0.5, 9  # keeps every head's reach within 0.7 to 3 times the one asked for


@dataclass(frozen=True)
class Round:
    """One round of swaps."""

    slack: float  # how much a wave may grow, as a part of the mean pack's time
    hopeless: float = math.inf  # give up before it, if the drift is this many times the limit


@dataclass(frozen=True)
class Limit:
    """The largest error that the mean step and the worst step may have, in tokens."""

    mean: float
    worst: float


@dataclass(frozen=True)
class Arrangement:
    packs: np.ndarray  # steps by waves by DP ranks, heaviest first in each wave
    lean: np.ndarray  # by step: above 0 if its pieces are shorter than the corpus's
    time: float  # of all waves
    excess: float  # the drift as a multiple of the limit
    reach: float
    rounds: int  # that it took

    @property
    def holds(self) -> bool:
        return self.excess <= 1


class _Books(NamedTuple):
    """Who is where, and the sums that follow from that. Every swap keeps them all true."""

    wave_of_pack: np.ndarray
    step_of_wave: np.ndarray
    pack_surplus: np.ndarray
    wave_surplus: np.ndarray
    step_surplus: np.ndarray
    step_error: np.ndarray


def by_time(times: np.ndarray, run: Run) -> np.ndarray:
    """The fastest waves, whatever their drift, as steps by waves by DP ranks."""
    steps = len(times) // run.packs_per_step
    waves = heaviest_first(times).reshape(-1, run.grid.dp)
    dealt = waves[np.argsort(_deal_waves(steps, run.steps.waves), kind="stable")]
    return dealt.reshape(steps, run.steps.waves, run.grid.dp)


def arrange(
    block: Block, reach: float, limit: Limit, rounds: Sequence[Round], run: Run, seed: int
) -> Arrangement:
    """Form waves with this reach, then swap until the limit holds or the rounds run out."""
    bits = np.random.PCG64(seed)
    books, head_times = _first_waves(block, reach, run, bits)
    packs = len(block.times)
    waves = len(head_times)
    steps = len(books.step_error)

    def excess() -> float:
        mean = int(books.step_error.sum()) / steps
        worst = int(books.step_error.max())
        return max(mean / limit.mean, worst / limit.worst) / block.scale

    mean_time = _total(block.times) / packs
    pack_offers = max(packs, min(_MOST_PASSES * packs, _CHEAP_OFFERS))
    # Steps of few waves have few ways to trade them, and steps of one would only trade names.
    wave_passes = min(_WAVE_PASSES, run.steps.waves**2 - 1)
    wave_offers = min(pack_offers, wave_passes * waves * pack_offers // packs)
    done = 0
    while done < len(rounds) and 1 < excess() <= rounds[done].hopeless:
        ceilings = head_times + rounds[done].slack * mean_time
        heaviest_allowed = np.searchsorted(-block.times, -ceilings)
        _swap_waves(books, bits.random_raw(wave_offers))
        _swap_packs(books, heaviest_allowed, bits.random_raw(pack_offers))
        done += 1

    # Sort the packs by wave. Keys that end in the pack's number are faster than a stable argsort.
    shift = packs.bit_length()
    keys = np.sort(books.wave_of_pack << shift | np.arange(packs))
    members = keys.reshape(waves, run.grid.dp) & (2**shift - 1)
    by_step = members[np.argsort(books.step_of_wave, kind="stable")]
    return Arrangement(
        packs=block.packs[by_step].reshape(steps, run.steps.waves, run.grid.dp),
        lean=books.step_surplus.sum(axis=1),
        time=_total(block.times[members[:, 0]]),
        excess=excess(),
        reach=reach,
        rounds=done,
    )


def _first_waves(
    block: Block, reach: float, run: Run, bits: np.random.PCG64
) -> tuple[_Books, np.ndarray]:
    """The books before any swap, and each wave's time."""
    waves = len(block.times) // run.grid.dp
    steps = waves // run.steps.waves
    reaches = _reach_by_pack(block.times) * (reach * block.scale)
    heads = np.empty(waves + 1, np.int64)
    _take_heads(block.surplus, reaches, run.grid.dp, np.empty(BUCKETS, np.int32), heads)
    in_heads = np.repeat(np.arange(waves), np.diff(heads))
    gaps = np.repeat(np.arange(waves), run.grid.dp - np.diff(heads))
    wave_of_pack = np.append(in_heads, gaps[permutation(len(gaps), bits)])
    step_of_wave = _deal_waves(steps, run.steps.waves)
    by_wave = np.zeros((waves, BUCKETS), np.int32)
    by_step = np.zeros((steps, BUCKETS), np.int32)
    errors = np.zeros(steps, np.int64)
    books = _Books(wave_of_pack, step_of_wave, block.surplus, by_wave, by_step, errors)
    _add_up(books)
    return books, block.times[heads[:-1]]


def _deal_waves(steps: int, waves_per_step: int) -> np.ndarray:
    """The step of each wave, heaviest first: to and fro, so that each gets heavy and light ones."""
    step = np.tile(np.arange(steps), (waves_per_step, 1))
    step[1::2] = step[1::2, ::-1]
    return step.ravel()


def _total(times: np.ndarray) -> float:
    """A sum that does not depend on the order in which a machine adds."""
    return float(np.rint(times).sum())


def _reach_by_pack(times: np.ndarray) -> np.ndarray:
    """Drift buys most time where packs are heaviest, so heads that start there reach further."""
    heavy_half = times[: (len(times) + 1) // 2]
    light = times[len(times) * 3 // 4]  # the middle of the light half
    typical = max(_total(heavy_half) / len(heavy_half) - light, 1.0)
    return np.sqrt(np.clip((times - light) / typical, *_WEIGHT_RANGE))


@lean_kernel
def _take_heads(
    surplus: np.ndarray, reaches: np.ndarray, dp: int, total: np.ndarray, heads: np.ndarray
) -> None:
    """Write `heads`: wave w starts with the packs from `heads[w]` up to `heads[w + 1]`.

    Each wave takes the next pack, and then more, up to `dp`, while their error is within the reach
    of its first. `total` is scratch space for their surplus. O(packs * buckets).

    With the surpluses [4], [3], [-1], [1], [-3], [-4], a `dp` of 3 and a reach of 5, wave 0 takes
    pack 0 alone, since 4 + 3 is too much. Wave 1 takes packs 1 to 3, and 4 and 5 are left over.
    """
    pack = 0
    for wave in range(len(heads) - 1):
        heads[wave] = pack
        for bucket in range(len(total)):
            total[bucket] = 0
        for taken in range(dp):
            error = np.uint32(0)  # the casts keep the sum in 32 bits, for twice the SIMD lanes
            for bucket in range(len(total)):
                total[bucket] += surplus[pack, bucket]
                error = np.uint32(error + np.uint32(abs(total[bucket])))
            if taken > 0 and error > reaches[heads[wave]]:
                break
            pack += 1
    heads[-1] = pack


@lean_kernel
def _add_up(books: _Books) -> None:
    """From zeros, sum packs into waves, waves into steps, and each step's surplus into its error.

    A step with the packs [3, -1] and [-2, 1] gets [1, 0], and the error 1. O(packs * buckets).
    """
    buckets = books.pack_surplus.shape[1]
    for pack in range(len(books.wave_of_pack)):
        wave = books.wave_of_pack[pack]
        for bucket in range(buckets):
            books.wave_surplus[wave, bucket] += books.pack_surplus[pack, bucket]
    for wave in range(len(books.step_of_wave)):
        step = books.step_of_wave[wave]
        for bucket in range(buckets):
            books.step_surplus[step, bucket] += books.wave_surplus[wave, bucket]
    for step in range(len(books.step_error)):
        error = 0
        for bucket in range(buckets):
            error += abs(books.step_surplus[step, bucket])
        books.step_error[step] = error


@lean_kernel
def _swap_waves(books: _Books, draws: np.ndarray) -> None:
    """Offer each wave in turn to trade steps with a random wave. Each random draw is one offer.

    Waves stay whole, so no time changes, and the sum of the steps' squared errors only falls.
    O(draws * buckets). Steps of the waves [3], [2] and [-3], [-2] have the errors 5 and 5. Trading
    [2] for [-3] leaves 0 and 0.
    """
    step_of_wave = books.step_of_wave
    waves = len(step_of_wave)
    wave = -1
    for i in range(len(draws)):
        if i + _AHEAD < len(draws):
            prefetch_row(books.wave_surplus, scaled_below(draws[i + _AHEAD], waves))
        wave = wave + 1 if wave + 1 < waves else 0
        other = scaled_below(draws[i], waves)
        steps = (step_of_wave[wave], step_of_wave[other])
        if _trade(books, books.wave_surplus, (wave, other), steps):
            step_of_wave[other], step_of_wave[wave] = steps


@lean_kernel
def _swap_packs(books: _Books, heaviest_allowed: np.ndarray, draws: np.ndarray) -> None:
    """Offer each pack in turn to trade waves with a random heavier one. Each draw is one offer.

    Wave w never gets a pack numbered below `heaviest_allowed[w]`, which bounds its time. The other
    wave gets a lighter pack, so it needs no check. The sum of the steps' squared errors only falls.
    O(draws * buckets).

    Packs 0 to 3 have the surpluses [3], [2], [-2], [-3], in two steps of one wave: {0, 1} and
    {2, 3}. If the second wave is allowed pack 1, trading pack 2 for it lowers both errors from 5
    to 1. If it is allowed only packs from 2 on, nothing moves.
    """
    wave_of_pack = books.wave_of_pack
    light = -1
    for i in range(len(draws)):
        light = light + 1 if light + 1 < len(wave_of_pack) else 0
        if light + _AHEAD < len(wave_of_pack) and i + _AHEAD < len(draws):
            likely = _heavier(books, heaviest_allowed, light + _AHEAD, draws[i + _AHEAD])
            prefetch_row(books.pack_surplus, likely)
            prefetch(wave_of_pack, likely)
        heavy = _heavier(books, heaviest_allowed, light, draws[i])
        waves = (wave_of_pack[light], wave_of_pack[heavy])
        steps = (books.step_of_wave[waves[0]], books.step_of_wave[waves[1]])
        if _trade(books, books.pack_surplus, (light, heavy), steps):
            wave_of_pack[heavy], wave_of_pack[light] = waves
            _exchange(books.pack_surplus, (light, heavy), books.wave_surplus, waves)


@part
def _heavier(books: _Books, heaviest_allowed: np.ndarray, pack: int, draw: np.uint64) -> int:
    """A random pack before this one that its wave may hold, or the pack itself if there is none."""
    first = heaviest_allowed[books.wave_of_pack[pack]]
    return first + scaled_below(draw, pack - first)


@part
def _trade(
    books: _Books, surplus: np.ndarray, rows: tuple[int, int], steps: tuple[int, int]
) -> bool:
    """Whether two `rows` of `surplus` should trade their `steps`. If so, book it for those steps.

    They should if the sum of the two squared errors falls. Squares press hardest on the worst step.
    """
    row_a, row_b = rows
    step_a, step_b = steps
    if step_a == step_b:
        return False
    error_a = np.uint32(0)  # the casts keep the sums in 32 bits, for twice the SIMD lanes
    error_b = np.uint32(0)
    for bucket in range(surplus.shape[1]):
        change = np.int32(surplus[row_b, bucket] - surplus[row_a, bucket])
        new_a = np.int32(books.step_surplus[step_a, bucket] + change)
        new_b = np.int32(books.step_surplus[step_b, bucket] - change)
        error_a = np.uint32(error_a + np.uint32(abs(new_a)))
        error_b = np.uint32(error_b + np.uint32(abs(new_b)))
    errors = books.step_error
    before = float(errors[step_a]) ** 2 + float(errors[step_b]) ** 2
    if float(error_a) ** 2 + float(error_b) ** 2 >= before:
        return False
    errors[step_a] = error_a
    errors[step_b] = error_b
    _exchange(surplus, rows, books.step_surplus, steps)
    return True


@part
def _exchange(
    surplus: np.ndarray, rows: tuple[int, int], sums: np.ndarray, owners: tuple[int, int]
) -> None:
    """Update two `sums`, as each of the two `rows` of `surplus` leaves its owner for the other."""
    row_a, row_b = rows
    owner_a, owner_b = owners
    for bucket in range(surplus.shape[1]):
        sums[owner_a, bucket] += surplus[row_b, bucket] - surplus[row_a, bucket]
    for bucket in range(surplus.shape[1]):
        sums[owner_b, bucket] -= surplus[row_b, bucket] - surplus[row_a, bucket]
