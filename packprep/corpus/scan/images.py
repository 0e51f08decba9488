"""From a scanned corpus with images to the pieces that a plan holds of it."""

from dataclasses import replace

from packprep.corpus.images.cuts import cut_around_images
from packprep.corpus.images.pieces import CorpusImages
from packprep.corpus.scan.whole import Corpus
from packprep.errors import ConfigError, CorpusError
from packprep.settings.config import PlanConfig
from packprep.settings.conflicts import image_conflicts
from packprep.settings.run import Run


def with_cuts_around_images(corpus: Corpus, images: CorpusImages, config: PlanConfig) -> Corpus:
    conflicts = list(image_conflicts(config))  # a store's images show only now
    if corpus.bundling:
        conflicts.append("The corpus has both bundles and images. Plan them apart.")
    if conflicts:
        raise ConfigError("\n".join(conflicts))
    kept, cuts, overlong = cut_around_images(corpus.lengths, images.table, Run.of(config))
    if not kept.any():
        raise CorpusError(
            "--overlong drop leaves no sample. Raise --seq-len and any --max-images-per-pack."
        )
    images = images.with_cost(config)
    return replace(corpus, lengths=kept, images=images, cuts=cuts, overlong=overlong)
