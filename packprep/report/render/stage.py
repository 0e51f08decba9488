"""What a plan bundles, continues, holds out and weighs."""

from collections.abc import Iterator

from packprep.plan.manifest import Manifest
from packprep.report.render.bundles import bundle_lines
from packprep.settings.ramp import ramp_steps
from packprep.storage.names import HOLDOUT
from packprep.wording import counted, printable


def stage_lines(manifest: Manifest) -> Iterator[str]:
    config = manifest.settings
    stage = manifest.stage
    yield from bundle_lines(manifest)
    if manifest.images:
        images = manifest.images
        yield (
            f"Holds {counted(images.count, 'image')} under {printable(images.root)}, as "
            f"{images.tokens / manifest.counts.tokens:.1%} of the tokens."
        )
    for link in manifest.chain:
        trained = f"{counted(link.steps, 'step')} and {counted(link.tokens, 'token')}"
        yield f"Follows {trained} of {printable(link.path)}."
    if len(manifest.chain) > 1:
        yield f"Its step 0 is the run's step {manifest.first_step:,}."
    if stage and stage.held_out:
        yield f"Held out {counted(stage.held_out, 'sample')}, in the plan's folder {HOLDOUT}."
    if stage and stage.holdout_of:
        yield f"This is the holdout of plan {stage.holdout_of}."
    if config.ramp:
        unit = "sample" if config.global_batch_size else "wave"
        steps = counted(ramp_steps(config.ramp), "step")
        yield f"Ramps up from {counted(config.ramp[0][0], unit)}, over the first {steps}."
    if config.loss_mean == "sample":
        yield "Each sample counts equally in a step's loss."
    if manifest.has_row_weights:
        yield "Rows or turns have weights, which multiply their loss."
