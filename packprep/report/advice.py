"""What keeps a plan from being faster, and which settings would gain how much."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from packprep.errors import ConfigError
from packprep.report.estimate import Workload
from packprep.report.forecast import lacking_gib
from packprep.report.stats import Stats
from packprep.report.survey import Survey
from packprep.settings.config import PlanConfig
from packprep.settings.flags import flag
from packprep.settings.run import Run
from packprep.wording import counted

NOTABLE = 0.02  # a smaller loss or gain is not worth a sentence

_FEW = 0.01  # the share of the pieces that may be advised to be split
_FEWEST_STEPS = 4  # in an epoch. With fewer, the half-empty last step decides the time
# Regrouping loses little to padding if a rank's tokens are this many times what a piece is padded
# by, which with CP is seldom less than `_USUAL_PADDING`.
_ROOMY = 8
_USUAL_PADDING = 8
_FULL = 0.9  # a lower fill is blamed on --max-samples-per-pack
_LARGER_STEPS = "Each step is twice as large, which changes training."


@dataclass(frozen=True)
class Advice:
    cause: str
    settings: dict[str, Any]  # the fields of `PlanConfig` to change, as JSON has them
    flags: str  # the same for the command line
    gain: float  # in simulated speed
    price: str


@dataclass(frozen=True)
class _Remedy:
    cause: str
    settings: dict[str, Any]
    price: str
    # Of the time that the plan is above its ideal, and of `drift_cost`: the share that it saves.
    # These are the usual shares in plans that were made both ways.
    closes_gap: float = 0
    saves_drift: float = 0


def advise(stats: Stats, survey: Survey) -> list[Advice]:
    """The greatest gain first."""
    config = survey.config
    remedies = list(_remedies(stats, survey))
    if not remedies or stats.images:  # the estimates know no encoder
        return []
    workload = Workload(survey)
    gap = workload.time / workload.ideal_time(survey.like_its_pieces(survey.run)) - 1
    advice = []
    for remedy in remedies:
        settings = dict(remedy.settings)
        try:
            advised = PlanConfig.from_json(config.to_json() | settings)
            if config.overlong != "error" and advised.longest_piece > config.longest_piece:
                settings["max_sample_len"] = config.longest_piece  # or the pieces would change
                advised = replace(advised, max_sample_len=config.longest_piece)
        except ConfigError:  # it does not go with the plan's other settings
            continue
        if lacking_gib(advised) > lacking_gib(config):
            continue
        ideal = workload.ideal_time(survey.like_its_pieces(Run.of(advised)))
        time = ideal * (1 + gap * (1 - remedy.closes_gap))
        gain = workload.time / time / (1 - remedy.saves_drift * stats.drift_cost) - 1
        flags = " ".join(flag(k) if v is True else f"{flag(k)} {v}" for k, v in settings.items())
        if gain >= NOTABLE:
            advice.append(Advice(remedy.cause, settings, flags, gain, remedy.price))
    return sorted(advice, key=lambda tip: -tip.gain)


def by_cause(advice: Iterable[Advice]) -> dict[str, list[Advice]]:
    causes: dict[str, list[Advice]] = {}
    for tip in advice:
        causes.setdefault(tip.cause, []).append(tip)
    return causes


def _remedies(stats: Stats, survey: Survey) -> Iterator[_Remedy]:
    config = survey.config
    shares = stats.time_shares
    if config.waves and survey.steps_per_epoch < _FEWEST_STEPS:
        if config.waves > 1:  # the bound does not foresee such a run, so nothing else is advised
            steps = counted(survey.steps_per_epoch, "step")
            cause = f"The corpus makes only {steps}, whose packs are {stats.fill:.1%} full."
            yield _Remedy(cause, {"micro_batches": config.waves // 2}, "Steps are smaller.")
        return
    if config.scheduler != "balanced":  # the other estimates hold only for ours
        cause = f"The scheduler's plan takes {stats.above_bound:.0%} longer than the bound."
        price = "Each step keeps its samples." if config.global_batch_size else "Steps hold more."
        yield _Remedy(cause, {"scheduler": "balanced"}, price, closes_gap=0.98)
        return
    sharing = shares.exchange + shares.padding * (config.cp > 1)
    waits = max(shares.waiting, stats.drift_cost) >= NOTABLE
    waiting = _cause_of_waiting(stats, config)
    exchange = f"The CP exchange and its padding take {sharing:.1%} of the time."
    if _can_regroup(survey) and (waits or sharing >= NOTABLE):
        cause = waiting if shares.waiting > sharing else exchange
        yield _Remedy(cause, {"dynamic_cp": True}, "The trainer must support it.", closes_gap=0.95)
    if waits:
        yield from _against_waiting(waiting, survey)
    if sharing >= NOTABLE and not config.dynamic_cp:
        yield from _smaller_groups(exchange, survey)
    if shares.bubble >= NOTABLE:
        cause = f"The pipeline's bubble takes {shares.bubble:.1%} of the time."
        if not waits:
            yield from _larger_steps(cause, survey)
        yield _Remedy(cause, {"vpp": 2 * config.vpp}, "Stages exchange twice as many activations.")
    if shares.launch >= 2 * NOTABLE:
        yield from _fuller_packs(stats, survey)


def _can_regroup(survey: Survey) -> bool:
    """Not where a limit keeps packs from merging, nor where padding would undo the gain."""
    config = survey.config
    on_each_rank = survey.tokens / survey.waves / config.ranks
    roomy = on_each_rank >= _ROOMY * max(config.pad_multiple, _USUAL_PADDING)
    return roomy and not (config.dynamic_cp or config.max_samples_per_pack or survey.has_bundles)


def _cause_of_waiting(stats: Stats, config: PlanConfig) -> str:
    if stats.drift_cost >= NOTABLE:
        return (
            f"--max-drift {config.max_drift:g} costs {stats.drift_cost:.1%} of the simulated "
            "speed: to keep each step's mix of lengths, unequal packs must share a wave."
        )
    why = "few packs can match those that hold the longest pieces"
    if config.global_batch_size:
        why = "a step has too few samples to keep them busy beside its longest"
    elif config.no_shuffle:
        why = "keeping the corpus's order leaves few packs to choose a wave from"
    return f"Ranks wait {stats.time_shares.waiting:.1%} of the time: {why}."


def _against_waiting(cause: str, survey: Survey) -> Iterator[_Remedy]:
    config = survey.config
    wider = 4 * survey.run.steps.reorder_steps
    yield from _larger_steps(cause, survey)
    if config.limits_drift:
        price = "Steps then differ in their mix of lengths."
        yield _Remedy(cause, {"max_drift": "inf"}, price, saves_drift=1)
    elif config.waves and survey.steps_per_epoch >= wider:
        price = "Samples move further from their place."
        yield _Remedy(cause, {"window": wider}, price, closes_gap=0.7)
    # Under another policy, splitting would bring back lost tokens.
    if config.overlong in ("error", "split") and not survey.has_bundles:
        longer = survey.pieces_by_length.sum() - np.cumsum(survey.pieces_by_length)
        limit = int(np.argmax(longer <= _FEW * longer[0]))
        limit += -limit % 2 ** max(limit.bit_length() - 4, 0)  # a round number
        if limit < survey.longest:
            pieces = counted(int(longer[limit]) // survey.epochs, "piece")
            price = f"It splits {pieces}, whose parts cannot attend to each other."
            settings = {"max_sample_len": limit, "overlong": "split"}
            yield _Remedy(cause, settings, price, closes_gap=1 - limit / survey.longest)


def _larger_steps(cause: str, survey: Survey) -> Iterator[_Remedy]:
    config = survey.config
    if survey.steps_per_epoch < _FEWEST_STEPS:
        return
    if config.global_batch_size:
        yield _Remedy(cause, {"global_batch_size": 2 * config.global_batch_size}, _LARGER_STEPS)
    else:
        yield _Remedy(cause, {"micro_batches": 2 * config.waves}, _LARGER_STEPS, saves_drift=0.6)


def _smaller_groups(cause: str, survey: Survey) -> Iterator[_Remedy]:
    """The ranks, and the tokens on each, stay as they are."""
    config = survey.config
    half = config.cp // 2
    if config.cp % 2 == 0 and config.capacity_for(half) >= survey.longest:
        settings = {"seq_len": config.seq_len // 2, "dp": 2 * config.dp, "cp": half}
        if config.max_sample_len:
            settings["max_sample_len"] = min(config.max_sample_len, config.capacity_for(half))
        yield _Remedy(cause, settings, "Every piece still fits.")


def _fuller_packs(stats: Stats, survey: Survey) -> Iterator[_Remedy]:
    config = survey.config
    cause = f"The fixed cost of each micro-batch takes {stats.time_shares.launch:.1%} of the time."
    if config.max_samples_per_pack and stats.fill < _FULL:
        settings = {"max_samples_per_pack": 2 * config.max_samples_per_pack}
        yield _Remedy(cause, settings, "Steps hold more." if config.waves else "Packs hold more.")
        return
    settings = {"seq_len": 2 * config.seq_len}
    price = "A rank holds twice the activations."
    if config.waves and config.waves % (2 * config.wave_multiple) == 0:
        settings["micro_batches"] = config.waves // 2
    elif config.waves:
        price += f" {_LARGER_STEPS}"
    yield _Remedy(cause, settings, price)
