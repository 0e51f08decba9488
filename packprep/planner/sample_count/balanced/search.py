"""Stages 2 and 3 of `balanced`, joined: draft each step in several ways, and polish the best draft.

A *draft* is a greedy placement (`draft.py`), made by a *recipe*. Its *score* is the time to expect
after *polishing*, which trades pieces between packs for some *rounds* (`polish.py`).
"""

from functools import cache

import numpy as np

from packprep.planner.sample_count.balanced.draft import RECIPE, Choices, Drafts, draft_steps
from packprep.planner.sample_count.balanced.fill import (
    HAS_TIME,
    IS_FULLEST,
    NEEDS_ATTENTION,
    Pipeline,
)
from packprep.planner.sample_count.balanced.polish import polish_steps
from packprep.planner.sample_count.balanced.tables import Tables
from packprep.planner.sample_count.placement import quickest
from packprep.ragged import sizes_of
from packprep.settings.run import Run

_SMALL = 512  # samples. Smaller steps are coarse and gain most from a wide search, and it is cheap
_DRAFTS_IF_SMALL = 4  # that are kept for a trial polish. A large step keeps one,
_DRAFTS_IF_DYNAMIC = 2  # but for dynamic CP, as polishing cannot change a draft's groups
_HOPELESS = 1.2  # times the best score: polishing would not close such a gap
_VISITS = 12_000  # a step's pieces times its rounds, so that steps take about equally long,
_ROUND_LIMITS = 12, 160  # but the marks need some rounds to close in, and tiny steps soon settle
_CP_ROUNDS = 4  # times as many with CP, where there is padding and exchange to save too
_TRIAL_DIVISOR = 8  # a trial has 1/8 of the rounds, as it only has to rank the drafts
_UNLIMITED = 2**31  # waves

# Recipes as (rule, tilt, leeway). The further ones differ in all three, to give unlike drafts.
_USUAL = [(NEEDS_ATTENTION, 0, 1.0)]
_IF_CP_OR_SMALL = [(HAS_TIME, 1, 1.1), (NEEDS_ATTENTION, 1, 1)]
_IF_SMALL = [(HAS_TIME, 0, 1.25), (IS_FULLEST, 1, 1.6)]
_TIGHTEST = IS_FULLEST, 0, 1e9  # the last resort: only a piece's tokens get it a larger group


def search(tables: Tables, start: np.ndarray, fewest: np.ndarray, run: Run) -> np.ndarray:
    """A placement with at least `fewest` waves in each step, or `start` where that is quicker."""
    small = 0 < run.steps.samples < _SMALL
    kept = _DRAFTS_IF_SMALL if small else _DRAFTS_IF_DYNAMIC if run.grid.dynamic_cp else 1
    placements = np.empty((kept + 1, *start.shape), np.int32)
    placements[-1] = start
    scores = draft_only(tables, placements[:-1], fewest, run)

    rounds = (_VISITS // sizes_of(tables.bounds)).clip(*_ROUND_LIMITS)
    if run.grid.cp_sizes[-1] > 1:
        rounds *= _CP_ROUNDS
    no_rounds = np.zeros_like(rounds)  # which only times a placement; -1 skips it
    trial = rounds // _TRIAL_DIVISOR if kept > 1 else no_rounds
    hopeful = np.isfinite(scores) & (scores <= _HOPELESS * scores.min(axis=1, keepdims=True))
    trials = [np.where(hopeful[:, draft], trial, -1) for draft in range(kept)]
    trials.append(trial if small else no_rounds)  # for the start
    times = [
        polish_steps(tables, placement, trial, run.wave_unit)
        for placement, trial in zip(placements, trials, strict=True)
    ]
    best = quickest(placements, np.array(times), tables.bounds)
    polish_steps(tables, best, rounds, run.wave_unit)
    return best


def draft_only(tables: Tables, placements: np.ndarray, fewest: np.ndarray, run: Run) -> np.ndarray:
    """Fill `placements` with each step's best drafts, and return their scores by step."""
    scores = np.full((len(fewest), len(placements)), np.inf)
    most = np.full(len(fewest), run.steps.waves or _UNLIMITED)
    recipes = _recipes(0 < run.steps.samples < _SMALL, tuple(run.grid.cp_sizes))
    choices = Choices(fewest, most, run.wave_unit, recipes, Pipeline(np.empty(0), 0.0))
    draft_steps(tables, choices, Drafts(placements, scores))
    return scores


@cache
def _recipes(small: bool, cp_sizes: tuple[int, ...]) -> np.ndarray:
    """In the order in which they are tried, each with every group size as its least."""
    kinds = list(_USUAL)
    if small or cp_sizes[-1] > 1:
        kinds += _IF_CP_OR_SMALL
    if small:
        kinds += _IF_SMALL
    levels = range(len(cp_sizes))
    recipes = [(*kind, level) for kind in kinds for level in levels]
    recipes += [(*_TIGHTEST, level) for level in reversed(levels)]
    return np.array(recipes, RECIPE)
