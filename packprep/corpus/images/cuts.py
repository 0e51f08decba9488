"""`--overlong truncate` and `split`, moved back so that no cut goes through an image."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from packprep.branches import Parts
from packprep.costs.times import attention
from packprep.errors import RowError
from packprep.ragged import aligned, bounds_of
from packprep.settings.run import Run


def cut_around_images(
    lengths: np.ndarray, images: pa.Table, run: Run
) -> tuple[np.ndarray, Parts | None, int]:
    """The tokens that each sample keeps, its pieces if any is cut, and how many are overlong.

    A sample is also overlong if it has more images than a pack may hold.
    """
    bounds = np.searchsorted(images["sample"].to_numpy(), np.arange(len(lengths) + 1))
    most = run.config.max_images_per_pack or len(images)
    has_too_many = np.diff(bounds) > most
    if run.overlong == "error":
        for sample in np.flatnonzero(has_too_many)[:1].tolist():
            raise RowError(
                sample,
                f"its {np.diff(bounds)[sample]:,} images do not fit --max-images-per-pack {most}. "
                "Raise that, or pass --overlong split, truncate or drop.",
            )
        return lengths, None, 0  # the planner reports those that are too long
    overlong = np.flatnonzero(has_too_many | (lengths > run.longest_piece))
    if not len(overlong):
        return lengths, None, 0
    spans = np.column_stack([images[name].to_numpy() for name in ("start", "stop")])
    kept = lengths.astype(np.int64)
    counts = (kept > 0).astype(np.int64)
    cuts = []
    for sample in overlong.tolist():
        own = spans[bounds[sample] : bounds[sample + 1]]
        ends = _ends(sample, int(lengths[sample]), own, most, run)
        wanted = {"drop": 0, "truncate": 1}.get(run.overlong)
        cuts.append([0, *(ends if wanted is None else [next(ends) for _ in range(wanted)])])
        kept[sample] = cuts[-1][-1]
        counts[sample] = len(cuts[-1]) - 1
    firsts = bounds_of(counts)[:-1]
    sizes = np.repeat(kept, counts).astype(np.int32)
    offsets = np.zeros(len(sizes), np.int64)
    for first, edges in zip(firsts[overlong].tolist(), cuts, strict=True):
        offsets[first : first + len(edges) - 1] = edges[:-1]
        sizes[first : first + len(edges) - 1] = np.diff(edges)
    squares = attention(aligned(sizes, run.grid.alignment), run.costs.windows)
    return kept, Parts(counts, firsts, offsets, sizes, squares), len(overlong)


def _ends(sample: int, length: int, spans: np.ndarray, most: int, run: Run) -> Iterator[int]:
    start = 0
    while start < length:
        stop = min(start + run.longest_piece, length)
        ahead = spans[np.searchsorted(spans[:, 0], start) :]
        whole = min(int(np.searchsorted(ahead[:, 1], stop, side="right")), most)
        if whole < len(ahead):
            stop = min(stop, int(ahead[whole, 0]))
        if stop == start:
            raise RowError(
                sample,
                f"an image takes {ahead[0, 1] - start:,} tokens, a piece holds "
                f"{run.longest_piece:,}, and an image is never cut. Raise --seq-len, lower the "
                "processor's size or --max-pixels, or pass --overlong drop.",
            )
        yield stop
        start = stop
