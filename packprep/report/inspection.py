"""All that `packprep inspect` shows, as one object."""

import json
import os
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np

from packprep.plan.stored import Plan
from packprep.report.advice import advise
from packprep.report.forecast import plan_figures
from packprep.report.render import charts, page
from packprep.report.render import text as render
from packprep.report.render.charts import Bands
from packprep.report.render.svg import Chart
from packprep.report.render.timeline import Timeline
from packprep.report.stats import measure_plan


def inspect_plan(plan: str | os.PathLike[str]) -> "Report":
    """Measure the plan in this folder or at this URL, as `packprep inspect` does.

    Printing the result gives the command's text, and a notebook shows it as a page.
    """
    return Report(Plan(plan))


class Report:
    """`print` gives the terminal's text."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._stats, self._survey = measure_plan(plan)
        self._advice = advise(self._stats, self._survey)

    @cached_property
    def figures(self) -> dict[str, Any]:
        """What `inspect --json` prints."""
        manifest = self._plan.manifest
        fields = {"plan_id": manifest.plan_id, **asdict(manifest.counts), **asdict(self._stats)}
        fields |= plan_figures(manifest)
        images = fields.pop("images")
        if manifest.images:
            fields["images"] = {"count": manifest.images.count, "tokens": manifest.images.tokens}
            fields["images"] |= images
        if manifest.stage:
            fields["first_step"] = manifest.first_step
            fields["chain"] = [asdict(link) for link in manifest.chain]
            fields["held_out"] = manifest.stage.held_out
        fields["advice"] = [asdict(tip) for tip in self._advice]
        fields["settings"] = manifest.settings.to_json()
        return json.loads(json.dumps(fields))

    @cached_property
    def charts(self) -> dict[str, Chart]:
        """The page's charts by name. `source_mix` is there only with several sources."""
        stats = self._stats
        survey = self._survey
        excerpt = survey.excerpt
        typical = excerpt.steps[np.argsort(excerpt.balance, kind="stable")[len(excerpt.steps) // 2]]
        made = {
            "time": charts.time_chart(stats),
            "step_times": charts.step_time_chart(survey),
            "typical_step": self._timeline(", a typical one", int(typical)),
            "worst_step": self._timeline(", the least balanced", stats.worst_steps[0].step),
            "lengths": charts.length_chart(survey),
            "length_mix": charts.length_mix_chart(survey, self._bands),
        }
        if len(stats.sources) > 1:
            made["source_mix"] = charts.source_mix_chart(survey, stats)
        return made

    def step(self, step: int) -> Chart:
        """The timeline of any step."""
        return self._timeline("", step)

    def html(self) -> str:
        """What `inspect --html` writes."""
        return page.document(self._plan, self._repr_html_())

    def _repr_html_(self) -> str:
        return page.body(self._plan, self._stats, self._advice, self.charts)

    def __repr__(self) -> str:
        return render.as_text(self._plan, self._stats, self._advice)

    @cached_property
    def _bands(self) -> Bands:
        return Bands.of(self._survey.pieces_by_length)

    def _timeline(self, remark: str, step: int) -> Chart:
        return Timeline(self._plan, step).chart(remark, self._bands)
