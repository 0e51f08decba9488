"""Decode and process the images of this rank's packs.

A pack with no image gets a *stand-in*: a dummy piece of one small image. Every rank then runs the
encoder, as FSDP and DDP need. It has no target and no sample sees it, so it adds no gradient.
"""

import os
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from packprep.corpus.images.families import STAND_IN, Family
from packprep.corpus.images.processor import load_processor, make_family
from packprep.errors import ConfigError
from packprep.piece_images import Image
from packprep.plan.images import ImageFiles, images_in
from packprep.plan.manifest import WithImages
from packprep.ragged import aligned, bounds_of, row_sums
from packprep.runtime.replay.slots import insert_dummies
from packprep.schedule import Schedule, slice_packs
from packprep.tasks.workers import run_tasks, worker_count

_THREADS = 4  # at most, for each rank. Pillow and numpy do their work outside Python's lock

Arrays = dict[str, torch.Tensor]


class ImageLoader:
    def __init__(
        self, images: WithImages, processor: Any, root: str | os.PathLike[str] | None
    ) -> None:
        self._images = images
        self._given = processor
        self._files = ImageFiles(images, root)

    def with_stand_ins(self, packs: Schedule, alignment: int) -> Schedule:
        assert packs.images
        lacking = np.flatnonzero(row_sums(packs.images.counts, packs.bounds) == 0)
        size = aligned(np.full(len(lacking), self._images.stand_in_tokens), alignment)
        return insert_dummies(packs, lacking, size)

    def inputs(self, packs: Schedule, slots: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        """For each pack, its model's arguments. This writes the stand-ins' tokens into `slots`."""
        by_pack = [list(images_in(slice_packs(packs, n, n + 1))) for n in range(packs.packs)]
        family = self._family
        tasks = [task for own in by_pack for task in own]
        threads = min(worker_count(None), _THREADS, max(len(tasks), 1))
        processed = iter(list(run_tasks(self._process, tasks, threads)))
        starts = bounds_of(packs.padded_lengths)
        found = []
        for own, (first, stop) in zip(by_pack, pairwise(packs.bounds.tolist()), strict=True):
            parts = [next(processed) for _ in own]
            tokens = slots["tokens"][starts[first] : starts[stop]]
            if not own:
                parts = [self._stand_in]
                start = starts[stop - 1] - starts[first]
                tokens[start : start + self._images.stand_in_tokens] = self._images.token_id
            arrays = {name: torch.cat([p[name] for p in parts], family.axis) for name in parts[0]}
            positions = slots["position_ids"][starts[first] : starts[stop]]
            more = family.more_inputs(tokens == self._images.token_id, positions, arrays)
            found.append(arrays | {name: _as_tensor(value) for name, value in more.items()})
        return found

    @cached_property
    def _family(self) -> Family:
        images = self._images
        pixels = images.min_pixels, images.max_pixels
        given = self._given or images.processor
        if isinstance(given, str | os.PathLike):
            try:
                loaded = load_processor(os.fspath(given), *pixels)
            except ConfigError as error:
                raise ConfigError(f"{error} The reader takes it as processor=.") from None
            given = loaded.family.images
        return make_family(images.kind, getattr(given, "image_processor", given), {}, *pixels)

    @cached_property
    def _stand_in(self) -> Arrays:
        from PIL import Image as Picture

        grey = Picture.new("RGB", (STAND_IN, STAND_IN), (64, 64, 64))
        return self._run(grey, self._family.cheapest)

    def _process(self, task: tuple[int, Image]) -> Arrays:
        sample, image = task
        arrays = self._run(self._files.decode(sample, image), {})
        if self._family.tokens_in(arrays, self._images.stand_in_tokens) != image.tokens:
            raise ConfigError(
                f"{self._files.name(sample, image)} has {image.tokens:,} tokens in the plan, and "
                "this processor gives it another number. Use the processor that made the plan."
            )
        return arrays

    def _run(self, picture: Any, options: dict[str, Any]) -> Arrays:
        family = self._family
        arrays = family.images([picture], return_tensors="pt", **family.options | options)
        return {name: arrays[name] for name in family.arrays if name in arrays}


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value
