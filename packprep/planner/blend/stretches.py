"""Cut a blend's draws into stretches of whole steps, and plan each as a corpus of its own.

The planner shuffles only within a stretch. So short stretches keep a source's passes apart, and
long ones give it more packs to balance waves with.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from packprep.errors import ConfigError, RowError
from packprep.planner.blend.draws import Draws
from packprep.planner.blend.recipe import Recipe
from packprep.planner.pieces import count_by_sample
from packprep.randomness import Purpose, seed_of_epoch, stream
from packprep.schedule import Schedule, chain_schedules, select_packs, step_bounds
from packprep.settings.ramp import phases_from
from packprep.settings.run import BlendGoal, Run

Planner = Callable[[np.ndarray, Run], Schedule]

# The size of a stretch.
MOST_PIECES = 2**21
_MOST_PACKS = 2**18
_MOST_CELLS = 2**24  # packs times sources
_FEWEST_STEPS = 24
_FEWEST_PACKS = 256
_MOST_STRETCHES = 128  # that are made for the sake of passes: each has a fixed cost

_LONGEST_DRAWS = 16  # a stretch could hold the longest sample this often, so that it is no outlier
_STRETCH_DRIFT = 2.5  # over its steps: the measured cost of a stretch's mix being off the run's
_LEAST_DRIFT = 0.1  # a tighter --max-drift makes stretches no longer

# The trial that measures what a step holds.
_TRIAL_PACKS = 2**12
_TRIAL_DRAWS = 2**16
_TRIAL_PIECES = 64  # of one sample, so that a huge one does not make the trial slow

# The search for the draws that fill a stretch's last step.
_LOOK_AHEAD = 1.5  # times the tokens that it expects to need
_TRIES = 12
_GUESSES = 4  # the first tries scale the tokens, and later ones bisect
_LAST_STEP = 1 / 32  # how full a step too many is taken to be, at the first try
_MARGIN = 1 / 8192  # the share of tokens that is given up besides, at the first try
_NEARLY_ALL = 2048  # a count of packs may fall short by one in this many


@dataclass(frozen=True)
class Stretch:
    schedule: Schedule  # its sample ids count the draws
    ids: np.ndarray  # of each draw, in the corpus
    sources: np.ndarray  # of each draw
    run: Run  # the blend's, with a seed of its own


class _NoRoom(RowError):
    """The next draw needs more steps than are left."""


def plan_stretches(draws: Draws, recipe: Recipe, run: Run, plan: Planner) -> Iterator[Stretch]:
    """Where a long sample does not fit the last steps, the stretch before is spread over them."""
    latest = None
    steps_left = run.blend.total_steps or 0
    try:
        for stretch in _stretches(draws, recipe, run, plan):
            if latest:
                yield latest
                steps_left -= latest.schedule.steps
            latest = stretch
    except _NoRoom as error:
        if latest is None:
            raise RowError(error.row, error.problem) from None
        schedule = _spread_over(steps_left, latest.schedule, _unblended(latest.run), plan)
        latest = replace(latest, schedule=schedule)
    assert latest
    yield latest


def _unblended(run: Run) -> Run:
    plain = replace(run, blend=BlendGoal())
    if not run.steps.chooses_samples:  # the draws are in a good order already
        return plain.with_steps(no_shuffle=True)
    return plain


def _stretches(draws: Draws, recipe: Recipe, run: Run, plan: Planner) -> Iterator[Stretch]:
    plain = _unblended(run)
    step_tokens = _step_tokens(draws, recipe, plain, plan)
    steps_left = run.blend.total_steps or math.inf
    fewest, most = _step_range(recipe, step_tokens, int(draws.kept.max()), run)
    for number in count():
        steps = most
        if run.steps.limits_drift:
            # End where a pass does, so that the planner cannot mix it with the next.
            since = draws.tokens_taken - recipe.backlog_tokens
            passes = np.ceil((since + fewest * step_tokens) / recipe.pass_tokens)
            steps = round(min((passes * recipe.pass_tokens - since).min() / step_tokens, most))
        # The last stretch takes what is left, so that it is no sliver.
        spare = fewest if _packs_alike(run) else max(fewest, steps // 4)
        is_last = steps_left < steps + spare
        if is_last:
            steps = int(steps_left)
        most_draws: float | None = None
        if recipe.strict_sources and run.steps.chooses_samples:
            ahead = (_LOOK_AHEAD * steps + spare) * step_tokens
            clear = draws.before_new_round(recipe.strict_sources, ahead)
            if clear is not None:  # whole steps up to there, and then one that has both rounds
                whole = int(draws.kept[clear].sum() / step_tokens)
                most_draws = len(clear) if whole else math.inf
                steps = min(steps, max(whole, 1))
                is_last = steps == steps_left and not whole
        seeded = replace(plain, seed=seed_of_epoch(run.seed, number))
        is_whole_run = not number and (steps + spare) * step_tokens >= recipe.run_tokens
        if run.steps.limits_drift and not is_whole_run:
            limit = run.steps.max_drift
            seeded = seeded.with_steps(
                max_drift=max(limit - _STRETCH_DRIFT / steps / limit, limit / 2)
            )
        cut = _Cut(draws, seeded, plan, steps, is_last or most_draws is not None, most_draws)
        if run.steps.chooses_samples:
            ids, schedule = cut.fitted(step_tokens, spare)
        else:
            ids, schedule = cut.counted()
        if schedule.steps > steps_left:
            raise _NoRoom(
                ids[0],
                f"its {draws.kept[ids[0]]:,} tokens need more steps than {_limit(run)} leaves. "
                "Raise that, or pass --overlong truncate or drop.",
            )
        if is_last and schedule.steps < steps and len(draws.peek(math.inf, len(ids))) > len(ids):
            schedule = _spread_over(steps, schedule, seeded, plan)
        yield Stretch(schedule, ids, draws.take(len(ids)), replace(run, seed=seeded.seed))
        steps_left -= schedule.steps
        if not steps_left or not len(draws.peek(0)):
            return


def plan_ramp(
    draws: Draws, recipe: Recipe, run: Run, plan: Planner, first_step: int
) -> Iterator[Stretch]:
    """Each phase is a short run of its own, over the same draws. They may end before it does."""
    full_size = run.steps.samples or run.steps.waves
    for number, (size, steps) in enumerate(phases_from(run.ramp, first_step)):
        if not len(draws.peek(0)):
            return
        seed = int(stream(run.seed, Purpose.RAMP, number).random_raw())
        goal = replace(run.blend, total_steps=steps)
        phase = replace(run.with_step_size(size), blend=goal, seed=seed)
        step_tokens = recipe.step_tokens * size / full_size
        scaled = replace(recipe, step_tokens=step_tokens, run_tokens=steps * step_tokens)
        yield from plan_stretches(draws, scaled, phase, plan)


def _limit(run: Run) -> str:
    return "a phase of --ramp-up" if run.ramp else "--total-steps"


def _packs_alike(run: Run) -> bool:
    """Whether the number of packs is the same however they are grouped into steps."""
    return run.steps.limits_drift and not run.grid.dynamic_cp


def _pack_by_pack(run: Run) -> Run:
    """With one pack a step, the planner counts packs and spends no time on waves."""
    return run.as_one_wave(1).with_steps(max_drift=math.inf)


def _step_tokens(draws: Draws, recipe: Recipe, run: Run, plan: Planner) -> float:
    """What a step holds, by a trial where it is cheap: some lengths cannot fill their packs."""
    if not _packs_alike(run):
        return recipe.step_tokens
    ids = draws.peek(_TRIAL_PACKS * run.grid.seq_len, _TRIAL_DRAWS)
    lengths = np.minimum(draws.kept[ids], _TRIAL_PIECES * run.grid.seq_len)
    if run.parts:  # they are planned whole
        lengths = draws.kept[ids]
    packs = plan(lengths, _pack_by_pack(run.of_samples(ids))).packs
    return int(lengths.sum()) / packs * run.packs_per_step


def _step_range(recipe: Recipe, step_tokens: float, longest: int, run: Run) -> tuple[int, int]:
    """The fewest and the most steps of a stretch."""
    packs = step_tokens / run.grid.seq_len if run.steps.samples else run.packs_per_step
    most_packs = min(_MOST_PACKS, _MOST_CELLS / len(recipe.shares))
    most = math.ceil(min(MOST_PIECES * recipe.tokens_per_piece / step_tokens, most_packs / packs))
    if not run.steps.limits_drift:
        most = max(most, run.steps.reorder_steps if run.steps.chooses_samples else 1)
        return -(-most // 4), most
    most = max(most, _FEWEST_STEPS)
    for_drift = _FEWEST_STEPS / min(max(run.steps.max_drift, _LEAST_DRIFT), 1) ** 2
    tokens = max(recipe.run_tokens / _MOST_STRETCHES, _LONGEST_DRAWS * longest)
    return math.ceil(min(max(tokens / step_tokens, for_drift, _FEWEST_PACKS / packs), most)), most


@dataclass(frozen=True)
class _Cut:
    """Where a stretch of about `steps` steps ends. If `strict`, only a lone draw may have more."""

    draws: Draws
    run: Run
    planner: Planner
    steps: int
    strict: bool
    most_draws: float | None

    def counted(self) -> tuple[np.ndarray, Schedule]:
        """Steps that take a fixed number of samples, or of pieces."""
        per_step = self.run.steps.samples or self.run.packs_per_step
        wanted = self.steps * per_step
        ids = self.draws.peek(math.inf, wanted)
        ends = np.arange(1, len(ids) + 1)
        if not self.run.steps.samples:
            ends = np.cumsum(count_by_sample(self.draws.kept, ids, self.run))
        taken = int(np.searchsorted(ends, wanted, side="right"))
        if not self.strict and taken < len(ids):  # a sample's pieces stay in one stretch
            whole = np.flatnonzero(ends[:taken] % per_step == 0)
            taken = int(whole[-1]) + 1 if len(whole) else taken
        ids = ids[: max(taken, 1)]
        return ids, self._plan(ids, self.run)

    def fitted(self, step_tokens: float, spare: int) -> tuple[np.ndarray, Schedule]:
        """Token-budget steps, with as many draws as keep the last of them full.

        Draws that end within `spare` more steps are all taken.
        """
        run = self.run
        tokens = self.steps * step_tokens
        ids = self.draws.peek(_LOOK_AHEAD * tokens + spare * step_tokens)
        ids = ids[: int(min(self.most_draws or math.inf, len(ids)))]
        ends = np.cumsum(self.draws.kept[ids])
        if not self.strict and ends[-1] <= tokens + spare * step_tokens:
            return ids, self._plan(ids, run)
        if _packs_alike(run):
            packs = self.steps * run.packs_per_step
            fewest = packs - packs // _NEARLY_ALL
            taken, _ = self._search(ids, tokens, _pack_by_pack(run), fewest, packs)
            tokens = ends[max(taken, 1) - 1]
        least = self.steps if self.strict else 0
        most = self.steps if self.strict or _packs_alike(run) else self.steps + spare // 2
        taken, schedule = self._search(ids, tokens, run, least, most)
        return (ids[:taken], schedule) if schedule else (ids[:1], self._plan(ids[:1], run))

    def _search(
        self, ids: np.ndarray, tokens: float, run: Run, least: int, most: int
    ) -> tuple[int, Schedule | None]:
        """Find a number of draws that make `least` to `most` steps, or else the best with fewer."""
        ends = np.cumsum(self.draws.kept[ids])
        low = 0  # so many draws fit
        high = len(ids) + 1  # and so many do not
        best = None
        for attempt in count():
            if high - low == 1 or (attempt >= _TRIES and best):
                break
            taken = int(np.searchsorted(ends, tokens, side="right"))
            taken = min(max(taken, low + 1), high - 1)
            if low and high <= len(ids) and attempt >= _GUESSES:
                taken = (low + high) // 2
            schedule = self._plan(ids[:taken], run)
            if schedule.steps > most:
                high = taken
                # The last step may be needed for a single pack, so give up only a little at first.
                needed = schedule.steps - 1 + min(_LAST_STEP * 4**attempt, 1)
                tokens = ends[taken - 1] * most / needed * (1 - _MARGIN * 2**attempt)
                continue
            low = taken
            best = schedule
            if schedule.steps >= least:
                break
            tokens = ends[taken - 1] * most / schedule.steps
        return low, best

    def _plan(self, ids: np.ndarray, run: Run) -> Schedule:
        try:
            return self.planner(self.draws.kept[ids], run.of_samples(ids))
        except RowError as error:
            raise RowError(ids[error.row], error.problem) from None


def _spread_over(steps: int, schedule: Schedule, run: Run, plan: Planner) -> Schedule:
    """Halve the fullest steps until there are enough: the next sample was too long to be drawn."""
    bounds = step_bounds(schedule)
    parts = [select_packs(schedule, np.arange(*bounds[i : i + 2])) for i in range(schedule.steps)]
    parts = [replace(part, step=np.zeros_like(part.step)) for part in parts]
    while len(parts) < steps:
        at = int(np.argmax([part.lengths.sum() * (len(part.lengths) > 1) for part in parts]))
        whole = parts[at]
        halves = []
        for half in np.array_split(np.argsort(whole.sample_ids, kind="stable"), 2):
            lengths = whole.lengths[half]
            squares = None if whole.squares is None else whole.squares[half]
            step = plan(lengths, run.of_pieces(lengths, squares)) if len(half) else None
            if step is None or step.steps > 1:
                raise ConfigError(
                    f"The samples are too long to fill exactly the steps of {_limit(run)}. Raise "
                    "those, or pass --overlong truncate or drop."
                )
            pieces = half[step.sample_ids]
            step = replace(step, sample_ids=whole.sample_ids[pieces])
            halves.append(replace(step, sample_offsets=whole.sample_offsets[pieces]))
        parts[at : at + 1] = halves
    return chain_schedules(parts)
