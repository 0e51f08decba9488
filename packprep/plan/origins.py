"""From a plan's sample ids back to the corpus's files and rows, and on to their steps."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packprep.bundles.wholes import gather
from packprep.corpus.inputs import place_of
from packprep.errors import ConfigError
from packprep.plan.manifest import Manifest
from packprep.plan.stored import Plan
from packprep.ragged import bounds_of, row_of
from packprep.settings.run import Run


@dataclass(frozen=True)
class Origin:
    id: int
    source: str
    file: str
    row: int  # counted from 0
    place: str  # in words

    def as_dict(self) -> dict[str, Any]:
        line = re.search(r", line (\d+)$", self.place)
        known = {"id": self.id, "source": self.source, "file": self.file, "row": self.row}
        return known | {"line": int(line[1]) if line else None}


def origins_of(manifest: Manifest, ids: Sequence[int]) -> list[Origin]:
    files = bounds_of(np.array([file.samples for file in manifest.files]))
    sources = bounds_of(np.array([source.samples for source in manifest.sources]))
    wrong = [sample for sample in ids if not 0 <= sample < int(files[-1])]
    if wrong:
        raise ConfigError(
            f"There is no sample {wrong[0]}: this plan's ids run from 0 to {files[-1] - 1}. "
            "Check that the id is from this plan."
        )
    origins = []
    for sample in ids:
        source = manifest.sources[row_of(sources, sample)]
        number = row_of(files, sample)
        file = manifest.files[number]
        row = sample - int(files[number])
        place = place_of(file.path, file.format, row, manifest.settings)
        origins.append(Origin(sample, source.name, file.path, row, place))
    return origins


def steps_using(plan: Plan, ids: Sequence[int]) -> dict[int, list[int]]:
    """For each id, the step of each piece of that sample, in rising order."""
    used: dict[int, list[int]] = {sample: [] for sample in ids}
    run = Run.of(plan.manifest.settings)
    for stored in plan.parts():
        part = gather(stored, run)
        pieces = np.flatnonzero(np.isin(part.sample_ids, ids))
        steps = part.step[np.searchsorted(part.bounds, pieces, side="right") - 1]
        for sample, step in zip(part.sample_ids[pieces].tolist(), steps.tolist(), strict=True):
            used[sample].append(step)
    return used
