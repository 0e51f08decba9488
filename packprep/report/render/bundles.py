"""What a plan says of its bundles."""

from collections.abc import Iterator

from packprep.plan.manifest import Manifest
from packprep.wording import counted


def bundle_lines(manifest: Manifest) -> Iterator[str]:
    bundles = manifest.bundles
    if bundles is None:
        return
    counts = manifest.counts
    kind = counted(counts.samples, "pair" if bundles.are_pairs else "bundle")
    values = f", with values for {', '.join(bundles.values)}" if bundles.values else ""
    yield f"Holds {kind} as {counted(counts.pieces, 'branch')}{values}."
    for name in bundles.incomplete:
        yield f"Some branches have no number for {name}, and get NaN."
    if manifest.settings.share_prefixes:
        whole = manifest.branch_tokens
        yield (
            f"Sharing prefixes saves {bundles.tokens_saved:,} of {counted(whole, 'token')} "
            f"({bundles.tokens_saved / whole:.1%})."
        )
    if bundles.parted:
        yield f"Parted {counted(bundles.parted, 'bundle')} over several packs, by --overlong split."
