"""From a scanned corpus with images to the pieces that a plan holds of it."""

import logging
from dataclasses import replace

from packprep.corpus.scan.whole import Corpus
from packprep.errors import ConfigError, CorpusError
from packprep.settings.config import PlanConfig
from packprep.settings.conflicts import image_conflicts
from packprep.settings.run import Run

_log = logging.getLogger("packprep")


def with_cuts_around_images(corpus: Corpus, config: PlanConfig) -> Corpus:
    if corpus.images is None:
        names = "max_images_per_pack", "encoder_scale"
        config.refuse_any(names, "has no effect, as the corpus has no image. Leave it out")
        if config.processor:
            _log.warning("The corpus has no image, so the plan is one of text.")
        return corpus
    from packprep.corpus.images.cuts import cut_around_images

    conflicts = list(image_conflicts(config))  # a store's images show only now
    if corpus.bundling:
        conflicts.append("The corpus has both bundles and images. Plan them apart.")
    if conflicts:
        raise ConfigError("\n".join(conflicts))
    kept, cuts, overlong = cut_around_images(corpus.lengths, corpus.images.table, Run.of(config))
    if not kept.any():
        raise CorpusError(
            "--overlong drop leaves no sample. Raise --seq-len and any --max-images-per-pack."
        )
    images = corpus.images.with_cost(config)
    return replace(corpus, lengths=kept, images=images, cuts=cuts, overlong=overlong)
