"""What a blend's settings ask of its sources, and whether that can be planned."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from packprep.errors import ConfigError, CorpusError
from packprep.planner.backlog import Backlog
from packprep.settings.run import Run

MOST_PIECES = 2**34

# Where a round must end with a step, the stretches around it are short and so less balanced.
_FEWEST_ROUND_ENDS = 128  # that a run may have
_STEPS_BY_ROUND_END = 24


@dataclass(frozen=True)
class Recipe:
    """Time is counted in what the blend is weighted by: tokens or samples."""

    shares: np.ndarray
    end: float  # the time at which the draws end, if no total ends them
    draws_per_time: float
    tokens_per_piece: float
    step_tokens: float  # about, if the packs are full
    run_tokens: float  # about
    pass_tokens: np.ndarray  # the tokens of the run in which each source makes a pass
    backlog_tokens: np.ndarray  # and those in which it works off its backlog
    strict_sources: list[int]  # no step has a round of theirs before the last one is finished

    @classmethod
    def of(
        cls,
        kept: np.ndarray,
        source_bounds: np.ndarray,
        names: Sequence[str],
        run: Run,
        backlog: Backlog | None = None,
    ) -> Self:
        samples, pieces, tokens = _sizes(kept, source_bounds, names, run)
        sizes = tokens if run.blend.blend_by == "tokens" else samples
        waiting, remnants, rounds = _backlog_sizes(backlog, kept, source_bounds, run)
        sizes = sizes - remnants
        weights = np.array(run.blend.weights) if run.blend.weights else sizes
        weights = np.maximum(weights / weights.max(), 1e-100)  # keeps every time finite
        shares = weights / math.fsum(weights)
        passes = shares / sizes  # in a unit of time
        draws_per_time = math.fsum(passes * samples)
        tokens_per_time = math.fsum(passes * tokens)
        tokens_per_piece = tokens_per_time / math.fsum(passes * pieces)
        if run.steps.samples:
            step_tokens = run.steps.samples * tokens_per_time / draws_per_time
        else:
            step_tokens = run.packs_per_step * _pack_tokens(tokens_per_piece, run)
        if run.blend.total_tokens or run.blend.total_steps:
            end = math.inf
            run_tokens = run.blend.total_tokens or step_tokens * (run.blend.total_steps or 0)
        else:
            # When the last source has worked off its backlog, or if none has one made a pass.
            end = ((waiting if waiting.any() else sizes) / shares).max()
            run_tokens = end * tokens_per_time
        if run_tokens / tokens_per_piece > MOST_PIECES:
            raise _too_long(run_tokens / tokens_per_piece, run)
        pass_tokens = tokens_per_time / passes
        round_ends = rounds + run_tokens / pass_tokens
        return cls(
            shares=shares,
            end=end,
            draws_per_time=draws_per_time,
            tokens_per_piece=tokens_per_piece,
            step_tokens=step_tokens,
            run_tokens=run_tokens,
            pass_tokens=pass_tokens,
            backlog_tokens=waiting / shares * tokens_per_time,
            strict_sources=_affordable(round_ends, run_tokens / step_tokens) if backlog else [],
        )


def _backlog_sizes(
    backlog: Backlog | None, kept: np.ndarray, source_bounds: np.ndarray, run: Run
) -> np.ndarray:
    """Rows by source: the size of its backlog, that of the remnants in it, and its rounds."""
    sums = np.zeros((len(source_bounds) - 1, 3))
    if backlog:
        for number, span in enumerate(pairwise(source_bounds.tolist())):
            own = backlog.of_span(*span)
            lengths = kept[slice(*span)]
            sizes = lengths if run.blend.blend_by == "tokens" else lengths > 0
            sums[number] = own.total(sizes), sizes[own.remnants].sum(), len(own.round_sizes())
    return sums.T


def _affordable(round_ends: np.ndarray, steps: float) -> list[int]:
    """The sources with the fewest ends of rounds, as long as those are few in all."""
    order = np.argsort(round_ends, kind="stable")
    most = max(_FEWEST_ROUND_ENDS, steps / _STEPS_BY_ROUND_END)
    return order[np.cumsum(round_ends[order]) <= most].tolist()


def _pack_tokens(tokens_per_piece: float, run: Run) -> float:
    """What --cp ranks hold in a wave, where a limit on pieces may leave them short of full."""
    pieces = 1 if run.steps.scheduler == "unpacked" else run.grid.max_samples_per_pack or math.inf
    groups = max(run.grid.cp / run.grid.min_cp, 1) if run.grid.dynamic_cp else 1
    return min(run.grid.seq_len, groups * pieces * tokens_per_piece)


def _sizes(
    kept: np.ndarray, source_bounds: np.ndarray, names: Sequence[str], run: Run
) -> np.ndarray:
    """Rows of each source's samples, pieces and tokens."""
    sizes = []
    for number, (start, stop) in enumerate(pairwise(source_bounds.tolist())):
        lengths = kept[start:stop]
        samples = np.count_nonzero(lengths)
        if not samples:
            name = names[number] if names else f"Source {number + 1}"
            dropped = " or dropped as overlong" if run.overlong == "drop" else ""
            raise CorpusError(
                f"{name}: nothing to blend, as all its samples are empty{dropped}. Leave it out."
            )
        more = (lengths[lengths > run.longest_piece] - 1) // run.longest_piece
        if run.parts:
            more = run.parts.counts[start:stop][lengths > 0] - 1
        sizes.append((samples, samples + int(more.sum()), int(lengths.sum(dtype=np.int64))))
    return np.array(sizes, np.float64).T


def _too_long(pieces: float, run: Run) -> ConfigError:
    problem = f"about {pieces:.2g} pieces, and the limit is {MOST_PIECES:,}"
    if run.blend.total_tokens or run.blend.total_steps:
        flag = "--total-tokens" if run.blend.total_tokens else "--total-steps"
        total = run.blend.total_tokens or run.blend.total_steps
        return ConfigError(f"{flag} {total} needs {problem}. Lower it.")
    return ConfigError(
        f"To use every sample once, these --weights need {problem}. Set the run's length with "
        "--total-tokens or --total-steps."
    )
