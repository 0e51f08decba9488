"""Fetch and decode the images that a plan refers to. Only a plan with images loads this."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from packprep.corpus.images.processor import require_pillow
from packprep.errors import CorpusError
from packprep.piece_images import Image
from packprep.plan.manifest import WithImages
from packprep.plan.stored import Plan
from packprep.schedule import Schedule
from packprep.tasks.workers import run_tasks, worker_count
from packprep.wording import printable


class ImageFiles:
    """`moved_to` is where the plan's root folder of images is now."""

    def __init__(self, images: WithImages, moved_to: str | os.PathLike[str] | None) -> None:
        require_pillow()
        self._root = os.path.abspath(moved_to) if moved_to else images.root

    def decode(self, sample: int, image: Image) -> Any:
        from packprep.corpus.images.embedded import fetch
        from packprep.corpus.images.files import decode

        with self._blamed(sample, image):
            return decode(fetch(image, os.path.join(self._root, image.path)))

    def name(self, sample: int, image: Image) -> str:
        path = printable(os.path.join(self._root, image.path))
        return f"{path}: {'this' if image.kind == 'file' else 'an'} image of sample {sample}"

    @contextmanager
    def _blamed(self, sample: int, image: Image) -> Iterator[None]:
        from packprep.corpus.images.files import BadImage

        try:
            yield
        except BadImage as fault:
            raise CorpusError(
                f"{self.name(sample, image)} {fault}. Restore it, or plan again. If the folder "
                f"{printable(self._root)} has moved, give its place as image_root= or --image-root."
            ) from None


def images_in(part: Schedule) -> Iterator[tuple[int, Image]]:
    """Each with its sample's id."""
    assert part.images
    for piece in part.images.counts.nonzero()[0].tolist():
        for image in part.images.of_piece(piece):
            yield int(part.sample_ids[piece]), image


def decode_all(plan: Plan, files: ImageFiles, advance: Callable[[int], None]) -> None:
    def check(task: tuple[int, Image]) -> None:
        files.decode(*task)

    tasks = (task for part in plan.parts() for task in images_in(part))
    for _ in run_tasks(check, tasks, worker_count(None)):
        advance(1)
