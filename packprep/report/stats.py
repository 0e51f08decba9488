"""The figures of a schedule or a plan. The manual defines each one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from packprep.bundles.wholes import gather
from packprep.plan.stored import Plan
from packprep.report.sources import SourceStats
from packprep.report.survey import StepStats, Survey
from packprep.schedule import Schedule, step_bounds
from packprep.settings.config import PlanConfig
from packprep.settings.run import Run
from packprep.simulation.bound import least_time, least_time_in_steps
from packprep.simulation.drift import drift_of_steps, drift_of_stream
from packprep.simulation.simulator import Waves, pipeline_ends

if TYPE_CHECKING:
    from packprep.report.images import ImageStats

TIME_USES = {
    "useful": "useful work",
    "padding": "padding",
    "launch": "launch cost",
    "exchange": "CP exchange",
    "bubble": "pipeline bubble",
    "waiting": "waiting",
}


@dataclass(frozen=True, kw_only=True)
class RankLoad:
    """Busy time over the whole run, as a multiple of the mean rank's."""

    least: float
    most: float
    deviation: float


@dataclass(frozen=True, kw_only=True)
class TimeShares:
    """Where the mean device's time goes. They add up to 1."""

    useful: float
    padding: float
    launch: float
    exchange: float
    bubble: float
    waiting: float


@dataclass(frozen=True, kw_only=True)
class Stats:
    fill: float
    padding: float
    padding_tokens: int
    balance: float
    efficiency: float
    drift: float
    worst_drift: float
    drift_cost: float
    time: float
    time_shares: TimeShares
    lower_bound: float
    above_bound: float
    micro_batches_per_step: float
    cp_sizes: dict[int, float]  # the share of the tokens that runs in groups of each size
    peak_tokens_per_rank: int
    rank_load: RankLoad
    worst_steps: list[StepStats]
    sources: list[SourceStats]
    images: "ImageStats | None" = None

    @property
    def best_efficiency(self) -> float:
        """The efficiency of a plan that met the bound."""
        return self.efficiency * self.time / self.lower_bound


def measure(schedule: Schedule, config: PlanConfig) -> Stats:
    survey = Survey(config, schedule.steps, len(schedule.lengths))
    survey.add(schedule)
    return stats_of(survey, drift_of_steps(*_steps(schedule, survey.run)))


def measure_plan(plan: Plan) -> tuple[Stats, Survey]:
    """A plan that is larger than the survey's excerpt is read a second time, for its drift."""
    manifest = plan.manifest
    counts = manifest.counts
    survey = Survey(manifest.settings, counts.steps, counts.pieces, sources=manifest.sources)
    for part in plan.parts():
        survey.add(part)
        del part  # before the next is read
    excerpt = survey.excerpt
    if len(excerpt.steps) == counts.steps:
        return stats_of(survey, drift_of_steps(excerpt.lengths, excerpt.bounds)), survey
    parts = (_steps(part, survey.run) for part in plan.parts())
    drifts = drift_of_stream(parts, survey.pieces_by_length, excerpt.lengths, excerpt.bounds)
    return stats_of(survey, drifts), survey


def _steps(schedule: Schedule, run: Run) -> tuple[np.ndarray, np.ndarray]:
    wholes = gather(schedule, run)
    return wholes.lengths, wholes.bounds[step_bounds(wholes)]


def _lower_bound(survey: Survey) -> float:
    config = survey.config
    run = survey.bounding_run
    bound = survey.step_bound
    if not config.global_batch_size:  # a step can have any of its epoch's pieces
        bound = least_time(survey.pieces_by_length // survey.epochs, run) * survey.epochs
        if config.pp > 1 and not config.ramp_up:
            bound = max(bound, least_time_in_steps(survey.pieces_by_length, survey.steps, run))
    if survey.has_bundles or survey.images:  # the mean device's work, which that run counts too low
        waves = survey.tokens / config.capacity / config.dp
        mean_work = survey.useful_work / config.ranks + waves * config.launch_cost
        bound = max(bound, mean_work / config.pp)
    return bound


def stats_of(survey: Survey, drifts: tuple[float, float]) -> Stats:
    config = survey.config
    tokens = survey.tokens
    shares = _time_shares(survey)
    loads = survey.rank_work / survey.rank_work.mean()
    bound = _lower_bound(survey)
    return Stats(
        fill=tokens / (survey.waves * config.dp * config.seq_len),
        padding=1 - tokens / survey.padded_tokens,
        padding_tokens=survey.padded_tokens - tokens,
        balance=float(survey.rank_work.mean() / config.pp / survey.time),
        efficiency=shares.useful,
        drift=drifts[0],
        worst_drift=drifts[1],
        drift_cost=_drift_cost(survey),
        time=survey.time,
        time_shares=shares,
        lower_bound=bound,
        above_bound=max(survey.time / bound - 1, 0.0),
        micro_batches_per_step=survey.waves / survey.steps,
        cp_sizes={size: n / tokens for size, n in sorted(survey.tokens_by_cp_size.items())},
        peak_tokens_per_rank=survey.peak_tokens_per_rank,
        rank_load=RankLoad(
            least=float(loads.min()), most=float(loads.max()), deviation=float(loads.std())
        ),
        worst_steps=survey.worst_steps,
        sources=survey.source_tally.result(),
        images=survey.images.result() if survey.images else None,
    )


def _time_shares(survey: Survey) -> TimeShares:
    config = survey.config
    whole = survey.time * config.ranks * config.pp
    busy = float(survey.rank_work.sum()) / whole
    padded = survey.padded_work / whole
    useful = survey.useful_work / whole
    bubble = survey.bubble / survey.time
    launch = config.launch_cost * survey.waves * config.ranks / whole

    def rest(share: float) -> float:
        return share if share > 1e-10 else 0.0  # less is only what rounding left over

    return TimeShares(
        useful=useful,
        padding=rest(padded - useful),
        launch=launch,
        exchange=rest(busy - padded - launch),
        bubble=bubble,
        waiting=rest(1 - busy - bubble),
    )


def _drift_cost(survey: Survey) -> float:
    """With no limit on drift, waves would be runs of the same packs sorted by time."""
    config = survey.config
    excerpt = survey.excerpt
    if not len(excerpt.pack_times) or (config.pp > 1 and config.ramp_up):
        return 0.0
    waves = np.sort(excerpt.pack_times).reshape(-1, config.dp)
    if config.pp > 1:  # whole steps would be such runs
        mean_output = config.output_share * survey.padded_tokens / survey.waves / config.ranks
        lanes = Waves(waves, np.minimum(mean_output, config.output_share * waves))
        waves = pipeline_ends(lanes, np.arange(0, len(waves) + 1, config.waves), survey.run)
    return max(float(1 - waves.max(axis=1).sum() / excerpt.times.sum()), 0.0)
