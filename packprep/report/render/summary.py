"""What `packprep plan` ends with."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from packprep.errors import PlanError
from packprep.plan.manifest import Manifest
from packprep.plan.stored import Plan
from packprep.report.advice import Advice, advise
from packprep.report.forecast import plan_figures
from packprep.report.render.forecast import forecast_lines, gain_lines
from packprep.report.render.reading_summary import nothing_changed, reading_lines
from packprep.report.render.stage import stage_lines
from packprep.report.render.text import advice_lines, drift_warning, passes_text, place_of
from packprep.report.sources import SourceTally
from packprep.report.stats import Stats, stats_of
from packprep.report.survey import EXCERPT_PIECES, Survey
from packprep.simulation.drift import drift_of_steps
from packprep.storage.files import is_remote
from packprep.storage.names import MANIFEST
from packprep.wording import counted, printable

# Enough to stand for the start, the middle and the end, and few enough to be read in seconds.
_FEWEST_SHARDS = 3
_MOST_SHARDS = 16
_BYTES = 2**29  # of the shards to read, as each record batch takes time
_MOST_SOURCES = 12


class Summary:
    """What `make_plan` returns. `print` gives the text that `packprep plan` ends with.

    The plan is read on first use. So a caller who wants only the plan neither waits for its
    summary, nor sees an error after the plan was committed.
    """

    def __init__(self, folder: Path, plan_id: str) -> None:
        self._folder = folder if is_remote(folder) else folder.absolute()
        self._plan_id = plan_id

    @cached_property
    def figures(self) -> dict[str, Any]:
        """The plan's id, its counts as `inspect --json` has them, and what the text reports.

        In a large plan, `fill` and `drift` are of some steps. `speed` is a multiple of that of
        packing in order.
        """
        manifest = self._plan.manifest
        simulated = manifest.simulated
        assert simulated is not None
        stats, _ = self._glance
        expected = plan_figures(manifest)
        return {
            "plan_id": manifest.plan_id,
            **asdict(manifest.counts),
            "bytes": sum(shard.size for shard in manifest.shards),
            "fill": stats.fill,
            "drift": stats.drift,
            "balance": simulated.busy / simulated.time,
            "efficiency": simulated.useful / simulated.time,
            "speed": expected["gains"]["in_order"],
            **expected,
        }

    def __repr__(self) -> str:
        manifest = self._plan.manifest
        counts = manifest.counts
        stats, survey = self._glance
        figures = self.figures
        gain, *remarks = gain_lines(manifest)
        targets = None if manifest.settings.lengths else counts.loss_tokens
        tokens = manifest.branch_tokens
        some_steps = f" on {survey.steps:,} of the steps" if survey.steps < counts.steps else ""
        lines = [
            f"Read {counted(counts.samples_read, 'sample')} "
            f"with {counted(counts.tokens_read, 'token')} "
            f"from {counted(len(manifest.files), 'file')}.",
            *(counts.changes() or [nothing_changed(manifest.left_out, "skipped, cut or split")]),
            *reading_lines(manifest.reading, manifest.left_out, tokens, targets, MANIFEST),
            *stage_lines(manifest),
            *(_repeats(manifest) if manifest.is_blend else []),
            f"Wrote {_steps(manifest)} to {place_of(self._plan)} "
            f"({figures['bytes'] / 1e6:,.1f} MB): "
            f"fill {stats.fill:.1%}, drift {stats.drift:.2f}{some_steps}.",
            f"Simulated: balance {figures['balance']:.1%}, "
            f"efficiency {figures['efficiency']:.1%}, {gain}",
            *remarks,
            *forecast_lines(manifest),
            *drift_warning(manifest, stats),
            *_brief_advice(advise(stats, survey)),
        ]
        return "\n".join(lines)

    @cached_property
    def _plan(self) -> Plan:
        plan = Plan(self._folder)
        if plan.manifest.plan_id != self._plan_id:
            raise PlanError(
                f"{self._folder}: the plan was replaced before its summary was read. Print the "
                "summary right after make_plan, or call inspect_plan for the plan that is there."
            )
        return plan

    @cached_property
    def _glance(self) -> tuple[Stats, Survey]:
        return _glance(self._plan)


def _steps(manifest: Manifest) -> str:
    """Such as "12 steps of 8 packs"."""
    config = manifest.settings
    counts = manifest.counts
    size = counted(config.packs_per_step, "pack")
    if config.global_batch_size:
        size = counted(min(config.global_batch_size, counts.samples // config.epochs), "sample")
    elif config.dynamic_cp:
        size = counted(config.waves, "wave")
    epochs = f", in {len(manifest.epoch_steps)} epochs," if manifest.epoch_steps[1:] else ""
    return f"{counted(counts.steps, 'step')} of {size}{epochs}"


def _brief_advice(advice: list[Advice]) -> Iterator[str]:
    # The limit on drift is a default that users may not know of, so its price is always stated.
    yield from advice_lines([tip for tip in advice if "max_drift" in tip.settings])
    gains = [tip.gain for tip in advice if "max_drift" not in tip.settings]
    if gains:
        yield f"Other settings would be about {max(gains):.0%} faster: see packprep inspect."


def _glance(plan: Plan) -> tuple[Stats, Survey]:
    """The figures of a few evenly spaced shards, so that the wait does not grow with the plan."""
    config = plan.manifest.settings
    counts = plan.manifest.counts
    shards = plan.manifest.shards
    share = min(EXCERPT_PIECES / counts.pieces, _BYTES / sum(shard.size for shard in shards))
    count = min(max(int(len(shards) * share), _FEWEST_SHARDS), _MOST_SHARDS)
    epochs = config.epochs
    if count < len(shards):
        shards = [shards[(2 * i + 1) * len(shards) // (2 * count)] for i in range(count)]
        epochs = 1
    steps = sum(shard.steps for shard in shards)
    survey = Survey(config, steps, counts.pieces * steps // counts.steps, epochs=epochs)
    for shard in shards:
        survey.add(next(plan.parts(shard.first_step)))
    drifts = drift_of_steps(survey.excerpt.lengths, survey.excerpt.bounds)
    return stats_of(survey, drifts), survey


def _repeats(manifest: Manifest) -> Iterator[str]:
    """Of very many sources, those that repeat most."""
    config = manifest.settings
    sources = SourceTally(manifest.sources, config).result()
    if len(sources) > _MOST_SOURCES:
        sources.sort(key=lambda source: -source.passes)
    for source in sources[:_MOST_SOURCES]:
        yield (
            f"Drew {source.planned_share:.1%} of the {config.blend_by} from "
            f"{printable(source.name)}: {passes_text(source.passes)} passes over it."
        )
    rest = len(sources) - _MOST_SOURCES
    if rest > 0:
        yield f"Drew the rest from {counted(rest, 'more source')}, none of them more often."
